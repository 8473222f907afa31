//! A rate that a host has asked for, beside the one that is set.

use std::time::Duration;

use tokio::time::Instant;

use super::settings::LimitValues;

/// A lower ceiling holds against a higher one for this long after it was last asked for.
const HOLDS_FOR: Duration = Duration::from_secs(60);

/// A request extension that holds the request's host to one request in this time, with no burst. It
/// never raises a set [`rate`](super::Limit::rate).
///
/// It lasts until a request brings another. `RobotsLayer` passes a `Crawl-delay` on in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MinInterval(pub Duration);

pub(super) struct Ceiling {
    interval: Duration,
    asked_at: Instant,
    /// The host's limits without it.
    pub(super) configured: LimitValues,
}

impl Ceiling {
    pub(super) fn new(configured: LimitValues) -> Self {
        Self {
            interval: Duration::ZERO,
            asked_at: Instant::now(),
            configured,
        }
    }

    pub(super) fn ask(&mut self, MinInterval(interval): MinInterval) {
        if interval >= self.interval || self.asked_at.elapsed() >= HOLDS_FOR {
            self.interval = interval;
            self.asked_at = Instant::now();
        }
    }

    pub(super) fn limit(&self) -> LimitValues {
        let mut limit = self.configured.clone();
        if !self.interval.is_zero() {
            limit.rate = limit.rate.min(self.interval.as_secs_f64().recip());
            limit.burst = 1;
        }
        limit
    }
}
