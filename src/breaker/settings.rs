use std::time::Duration;

use crate::settings::{ensure, settings};

settings! {
    /// When [`CircuitBreakerLayer`](super::CircuitBreakerLayer) opens and closes a host's routes.
    pub struct Breaker => #[derive(PartialEq)] BreakerValues {
        /// Whether each country is a route of its own. On by default; without it, the host is.
        per_country: bool = true,
        /// How many of the latest results make up a route's health: 1 to 128. The default is 50.
        health_window: u32 = 50,
        /// The share of successes under which a route is degraded. The default is 0.7.
        degraded_below: f64 = 0.7,
        /// How many results a route needs before it can be degraded. The default is 10.
        degraded_min_results: u32 = 10,
        /// The share of successes under which a route opens. The default is 0.3, which chance
        /// seldom reaches on a site where two URLs in five always fail.
        open_below: f64 = 0.3,
        /// How many results a route needs before `open_below` applies. The default is 20.
        open_min_results: u32 = 20,
        /// How many failures in a row open a route. The default is 10.
        failures_in_a_row: u32 = 10,
        /// Whether a route opens as soon as it is degraded. Off by default: with a fifth of exits
        /// blocked, chance alone would then stop a healthy crawl within about 150 requests.
        open_when_degraded: bool = false,
        /// How long a route may answer nothing but Rate before it opens. The default is 300 s.
        rate_patience: Duration = Duration::from_secs(300),
        /// The longest wait between two probes of an open route. The first wait is 2 s, and each
        /// failed probe doubles it. The default is 30 s.
        cooldown: Duration = Duration::from_secs(30),
        /// How many successful probes close a route. The default is 2.
        probes: u32 = 2,
        /// How long a probe may take before another is sent. The default is 60 s.
        probe_timeout: Duration = Duration::from_secs(60),
    }
}

impl BreakerValues {
    fn check(&self) -> Result<(), String> {
        let share = 0.0..=1.0;
        ensure(
            (1..=128).contains(&self.health_window),
            "`health_window` must be from 1 to 128",
        )?;
        ensure(
            share.contains(&self.degraded_below),
            "`degraded_below` must be from 0 to 1",
        )?;
        ensure(
            share.contains(&self.open_below),
            "`open_below` must be from 0 to 1",
        )?;
        ensure(
            self.failures_in_a_row > 0,
            "`failures_in_a_row` must be at least 1",
        )?;
        ensure(self.probes > 0, "`probes` must be at least 1")?;
        ensure(
            !self.probe_timeout.is_zero(),
            "`probe_timeout` must be above zero",
        )
    }
}
