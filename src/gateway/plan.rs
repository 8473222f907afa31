//! An account's limits and price.

use std::time::Duration;

use crate::settings::ensure;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Plan {
    pub(crate) max_connections: usize,
    pub(crate) wait_for_gateway: Duration,
    pub(crate) max_bytes: Option<u64>,
    pub(crate) max_cost: Option<f64>,
    pub(crate) price_per_gigabyte: Option<f64>,
}

impl Plan {
    pub(crate) const DEFAULT: Self = Self {
        max_connections: usize::MAX,
        wait_for_gateway: Duration::from_secs(60),
        max_bytes: None,
        max_cost: None,
        price_per_gigabyte: None,
    };

    pub(crate) fn check(&self) -> Result<(), String> {
        ensure(
            self.max_connections > 0,
            "`max_connections` must be at least 1",
        )?;
        let cost = self.max_cost.unwrap_or_default();
        ensure(
            cost.is_finite() && cost >= 0.0,
            "`max_cost` must be a number, 0 or more",
        )?;
        let price = self.price_per_gigabyte.unwrap_or_default();
        ensure(
            price.is_finite() && price >= 0.0,
            "`price_per_gigabyte` must be a number, 0 or more",
        )
    }
}
