//! How many workers share a limit, as far as this one can trust Redis's count.

use std::time::Duration;

use tokio::time::Instant;

use super::Epoch;

/// A higher count is believed at once. A lower one may come from a key that Redis has lost, so it is
/// believed only once every live worker has had the time to be counted again.
#[derive(Default)]
pub(crate) struct Census {
    workers: usize,
    decline: Option<Decline>,
}

/// A run of counts within one epoch, all lower than the one that is believed.
#[derive(Clone, Copy)]
struct Decline {
    since: Instant,
    epoch: Epoch,
    highest: usize,
}

impl Census {
    /// The workers, this one included. `None` before the first count.
    pub(crate) fn workers(&self) -> Option<usize> {
        (self.workers > 0).then_some(self.workers)
    }

    /// Takes a count of the workers that Redis has seen within `presence`. Returns the count that
    /// is believed, which is at least 1.
    pub(crate) fn note(&mut self, count: usize, presence: Duration, epoch: Epoch) -> usize {
        let count = count.max(1);
        let earlier = self.decline.take().filter(|it| it.epoch == epoch);
        let decline = Decline {
            since: earlier.map_or_else(Instant::now, |it| it.since),
            epoch,
            highest: earlier.map_or(count, |it| it.highest.max(count)),
        };
        if count >= self.workers || decline.since.elapsed() >= presence {
            self.workers = decline.highest;
        } else {
            self.decline = Some(decline);
        }
        self.workers
    }
}
