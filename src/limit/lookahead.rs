//! How many requests at the front of a host's queue should have a tunnel dialled ahead.
//!
//! By Little's law, that is as many as leave the queue in one lead time. Counting departures,
//! rather than predicting them, accounts for whatever limits the host: slots, pace, quota or the
//! fleet. While slots wait for tunnels the count is low, but each round of dialling ahead raises
//! it.

use crate::attempt::ahead::MAX_IDLE;

/// A turn that may be more than this many seconds away gets no tunnel yet. It would be closed
/// unused too often.
pub(super) const HORIZON: f64 = MAX_IDLE.as_secs_f64() / 2.0;

#[derive(Debug, Default)]
pub(super) struct Lookahead {
    /// An exponentially decaying count of departures, with a time constant of one lead time.
    departures: f64,
    latest: f64,
    /// How many more must leave before the queue counts as moving again.
    stalled_for: usize,
}

impl Lookahead {
    /// Counts a request that leaves after it has `waited`. Times are in seconds.
    pub(super) fn depart(&mut self, waited: f64, lead_time: f64, slots: usize, now: f64) {
        let gap = (now - self.latest).max(0.0);
        let lead_time = lead_time.clamp(f64::MIN_POSITIVE, HORIZON);
        self.departures = self.departures * (-gap / lead_time).exp() + 1.0;
        self.latest = now;
        // The requests of a slow site leave in waves, and one wave says nothing about the next.
        self.stalled_for = if gap.min(waited) > HORIZON {
            slots
        } else {
            self.stalled_for.saturating_sub(1)
        };
    }

    pub(super) fn window(&self, now: f64) -> usize {
        if self.stalled_for > 0 || now - self.latest > HORIZON {
            return 0;
        }
        // The margin is one standard deviation of such a count. The half corrects for reading it
        // just after a departure.
        (self.departures + self.departures.sqrt() - 0.5) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::Lookahead;

    /// The window after each of 200 departures, which come `together` once in each `period`.
    fn windows(together: usize, period: f64) -> Vec<usize> {
        let mut lookahead = Lookahead::default();
        let depart = |number: usize| {
            let waited = (number / together) as f64 * period;
            lookahead.depart(waited, 1.0, 8, 1.0 + waited);
            lookahead.window(1.0 + waited)
        };
        (0..200).map(depart).collect()
    }

    #[test]
    fn the_window_is_what_leaves_in_a_lead_time_and_a_margin() {
        assert_eq!(Lookahead::default().window(1.0), 0);
        let last = |period| windows(1, period)[199];
        assert_eq!([0.04, 0.1, 1.0, 4.0].map(last), [30, 13, 2, 1]);
    }

    #[test]
    fn a_queue_that_moves_seldom_has_no_window() {
        assert_eq!(windows(1, 6.0)[1..].iter().max(), Some(&0));
        assert_eq!(windows(8, 30.0)[8..].iter().max(), Some(&0));
    }

    #[test]
    fn a_pause_closes_the_window_until_the_queue_moves_again() {
        let mut lookahead = Lookahead::default();
        lookahead.depart(0.0, 1.0, 2, 1.0);
        assert_eq!([5.0, 7.0].map(|now| lookahead.window(now)), [1, 0]);
        let after = [60.0, 60.1, 60.2].map(|now| {
            lookahead.depart(59.0, 1.0, 2, now);
            lookahead.window(now)
        });
        assert_eq!(after, [0, 0, 3]);
    }
}
