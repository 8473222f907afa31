//! Decides when a body arrives so slowly that another exit would be quicker.

use std::time::Duration;

use crate::util::time::seconds;

/// The means are over about this many bodies, and are not used before there are `LEAST_BODIES`.
const MEMORY: f64 = 32.0;
const LEAST_BODIES: f64 = 8.0;

/// A body is slow at under this share of the speed of the host's whole requests.
const SLOW_SHARE: f64 = 0.25;

/// It is first judged once it has taken as long as a whole request does, and at least this long.
const LEAST_PATIENCE: Duration = Duration::from_millis(500);

/// How many bodies may be given up at first, and how many more for each that is read.
const RESERVE: f64 = 5.0;
const BUDGET: f64 = 0.1;

/// How fast one host's responses arrive.
#[derive(Debug, Default)]
pub(super) struct Speeds {
    bodies: f64,
    /// The means of a body's bytes, and of the seconds from its request to its end.
    bytes: f64,
    seconds: f64,
    /// How much of the reserve is used.
    spent: f64,
}

/// How far a body has got.
pub(super) struct Download {
    pub(super) elapsed: Duration,
    pub(super) bytes: u64,
    /// Its whole length, if the head says.
    pub(super) length: Option<u64>,
}

impl Speeds {
    /// Counts a body that has been read, `took` after its request was sent.
    pub(super) fn count(&mut self, bytes: u64, took: Duration) {
        self.bodies = MEMORY.min(self.bodies + 1.0);
        self.bytes += (bytes as f64 - self.bytes) / self.bodies;
        self.seconds += (took.as_secs_f64() - self.seconds) / self.bodies;
        self.spent = (self.spent - BUDGET).max(0.0);
    }

    /// How long to wait between two looks at a body.
    pub(super) fn patience(&self) -> Duration {
        LEAST_PATIENCE.max(seconds(self.seconds))
    }

    /// Returns whether to give a body up, and if so takes that from the budget.
    pub(super) fn give_up(&mut self, download: &Download) -> bool {
        let speed = download.bytes as f64 / download.elapsed.as_secs_f64();
        let usual_speed = self.bytes / self.seconds;
        // The rest must take longer than a new request for all of it.
        let is_worth_it = download.length.is_none_or(|length| {
            let rest = length.saturating_sub(download.bytes) as f64 / speed;
            rest > self.patience().as_secs_f64() + length as f64 / usual_speed
        });
        let gives_up = self.bodies >= LEAST_BODIES
            && speed < SLOW_SHARE * usual_speed
            && is_worth_it
            && self.spent + 1.0 <= RESERVE;
        self.spent += f64::from(gives_up);
        gives_up
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// A host whose requests carry 100 KB a second.
    fn after(bodies: usize) -> Speeds {
        let mut speeds = Speeds::default();
        for _ in 0..bodies {
            speeds.count(100_000, SECOND);
        }
        speeds
    }

    fn download(bytes: u64, length: Option<u64>) -> Download {
        Download {
            elapsed: SECOND,
            bytes,
            length,
        }
    }

    #[test]
    fn only_a_body_that_is_far_slower_and_far_from_its_end_is_given_up() {
        assert!(after(8).give_up(&download(20_000, None)));
        assert!(after(8).give_up(&download(20_000, Some(100_000))));
        assert!(!after(8).give_up(&download(20_000, Some(30_000))));
        assert!(!after(8).give_up(&download(30_000, None)));
        assert!(!after(7).give_up(&download(0, None)));
    }

    #[test]
    fn the_budget_is_five_and_a_tenth_of_the_bodies() {
        let mut speeds = after(8);
        let drain = |speeds: &mut Speeds| {
            let given_up = (0..99).filter(|_| speeds.give_up(&download(0, None)));
            given_up.count()
        };
        assert_eq!(drain(&mut speeds), 5);
        for _ in 0..25 {
            speeds.count(100_000, SECOND);
        }
        assert_eq!(drain(&mut speeds), 2);
    }
}
