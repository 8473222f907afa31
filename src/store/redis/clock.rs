//! This worker's reading of Redis's clock, which times everything that a fleet shares.

use std::time::UNIX_EPOCH;

use parking_lot::Mutex;
use tokio::time::Instant;

/// An instant here, and the seconds on Redis's clock at that instant.
pub(super) struct ServerClock(Mutex<(Instant, f64)>);

impl ServerClock {
    /// Until Redis has answered, this machine's clock is the best guess.
    pub(super) fn new() -> Self {
        let wall = UNIX_EPOCH.elapsed().unwrap_or_default();
        Self(Mutex::new((Instant::now(), wall.as_secs_f64())))
    }

    pub(super) fn now(&self) -> f64 {
        let (instant, seconds) = *self.0.lock();
        seconds + instant.elapsed().as_secs_f64()
    }

    /// Updates the clock from the reply, just received, to a call that was made at `asked`.
    pub(super) fn set(&self, seconds: f64, asked: Instant) {
        let round_trip = asked.elapsed().as_secs_f64();
        let estimate = seconds + round_trip / 2.0;
        // A smaller difference is within the error of the reading.
        if (estimate - self.now()).abs() > round_trip / 2.0 {
            *self.0.lock() = (Instant::now(), estimate);
        }
    }
}
