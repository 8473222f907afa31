//! The settings of parking.

use std::time::Duration;

use crate::settings::{HostSettings, LayerConfig, LayerState, PerHost, settings};

settings! {
    /// How [`DeadLetterLayer`](super::DeadLetterLayer) parks a host's requests.
    pub struct Parking => ParkingValues {
        /// How long after parking a letter is due. A site that asks for longer gets up to a day.
        /// The default is 1 hour.
        replay_after: Duration = Duration::from_secs(3600),
        /// Whether sensitive headers, and a login in the URL, are stored. Off by default.
        ///
        /// A header is sensitive if it is marked so, or its name contains `auth`, `cookie`, `token`,
        /// `secret`, `password`, `session`, `key` or the like. A letter that lacks one is not sent
        /// until its replay supplies it. `Proxy-Authorization` is never stored.
        sensitive_headers: bool = false,
        /// The longest request body that is parked, in bytes. The default is 16 MiB.
        max_body: usize = 16 << 20,
    }
}

impl ParkingValues {
    fn check(&self) -> Result<(), String> {
        Ok(())
    }
}

impl From<&LayerConfig<HostSettings<Parking>>> for PerHost<ParkingValues> {
    fn from(config: &LayerConfig<HostSettings<Parking>>) -> Self {
        config.settings.resolve()
    }
}

impl LayerState<HostSettings<Parking>> for PerHost<ParkingValues> {}
