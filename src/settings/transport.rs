//! The settings of `GatewayClient`.

use std::time::Duration;

/// Those that are unset are inherited. As a request extension, this carries a config's
/// `[transport]` table from `EgressLayer`, which does not know its transport's type.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct TransportSettings {
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) max_cached: Option<usize>,
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) max_spare: Option<usize>,
    pub(crate) race_budget: Option<f64>,
}

impl TransportSettings {
    /// Fills the gaps in `self` from `base`.
    #[cfg(any(feature = "hyper", all(feature = "serde", feature = "tower-http")))]
    pub(crate) fn or(self, base: Self) -> Self {
        Self {
            connect_timeout: self.connect_timeout.or(base.connect_timeout),
            max_cached: self.max_cached.or(base.max_cached),
            idle_timeout: self.idle_timeout.or(base.idle_timeout),
            max_spare: self.max_spare.or(base.max_spare),
            race_budget: self.race_budget.or(base.race_budget),
        }
    }
}
