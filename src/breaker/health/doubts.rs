//! Bounds the failed probes that are put down to their URLs, and so start no cooldown.

use crate::breaker::evidence::Failure;

/// As many URLs as open a route, by default.
const MOST_URLS: usize = 10;
/// As many retries as those have, by default.
const MOST_RETRIES: u32 = 30;

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Doubts {
    urls: Vec<u32>,
    retries: u32,
    /// The last probes have bounds of their own.
    are_last: bool,
}

impl Doubts {
    /// Counts a failed probe. Returns false if it is past the bounds.
    pub(super) fn admit(&mut self, failure: &Failure, is_last: bool) -> bool {
        if is_last && !self.are_last {
            *self = Self::default();
            self.are_last = true;
        }
        if failure.is_retry && self.urls.contains(&failure.url) {
            self.retries = self.retries.saturating_add(1);
            return self.retries <= MOST_RETRIES;
        }
        let has_room = self.urls.len() < MOST_URLS;
        if has_room {
            self.urls.push(failure.url);
        }
        has_room
    }
}
