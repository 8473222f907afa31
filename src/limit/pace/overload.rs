//! Finds the concurrency of a site that queues requests, and never refuses one.
//!
//! Such a site's delay is proportional to the number of requests at once (Little's law), so one round
//! of results gives the number at which the delay would be on target. A site that is slow for any
//! other reason serves fewer pages under that number, and the cut is undone.
//!
//! Delays are shares of the timeout.

use super::observation::{Observation, Outcome};

/// Above this delay, timeouts are near.
const SLOW: f64 = 0.6;

/// The delay that the number of slots aims at.
const TARGET: f64 = 0.4;

/// A cut is kept while the throughput is at least this share of what it was.
const KEPT_THROUGHPUT: f64 = 0.8;

/// A round has this many results while the slots are not limited, and one for each slot otherwise...
const FREE_ROUND: usize = 8;
const LEAST_ROUND: usize = 2;

/// ...but ends early once its delays add up to this.
const ROUND_DELAY: f64 = 4.0;

/// Seconds for which slow answers alone cause no cut, after one has cost throughput.
const DOUBT: f64 = 300.0;

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Overload {
    slots: Option<usize>,
    /// Requests that were sent before this time say nothing about the present slots.
    changed_at: f64,
    round: Round,
    /// The throughput when the slots were last cut, or were last unlimited.
    throughput: f64,
    /// The site may still be working on requests that have timed out.
    is_draining: bool,
    doubted_until: f64,
}

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
struct Round {
    timeouts: usize,
    answers: usize,
    /// Sums over the answers: of their delays, and of the requests that were open with each.
    delay: f64,
    open: f64,
}

impl Round {
    /// Answers in the time of one timeout.
    fn throughput(&self) -> f64 {
        self.open / self.delay.max(f64::EPSILON)
    }

    /// The number of slots at which the delay would be on target, if all of it is queueing.
    fn slots_on_target(&self) -> usize {
        ((TARGET * self.throughput()) as usize).max(1)
    }

    fn has_delay_of(&self, delay: f64) -> bool {
        self.delay >= delay * self.answers as f64
    }
}

impl Overload {
    pub(super) fn slots(&self) -> Option<usize> {
        self.slots
    }

    /// The number of requests at once, if the site has answered under it.
    pub(super) fn concurrency(&self) -> Option<usize> {
        self.slots.filter(|_| !self.is_draining)
    }

    /// Whether more requests were open with this one than are allowed now.
    pub(super) fn explains(&self, seen: &Observation) -> bool {
        self.slots.is_some_and(|slots| seen.ticket.beside >= slots)
    }

    /// Counts an answer or a timeout. Returns whether it has cut the slots.
    pub(super) fn count(&mut self, seen: &Observation, max_slots: usize) -> bool {
        if seen.ticket.at < self.changed_at {
            return false;
        }
        let round = &mut self.round;
        if seen.outcome == Outcome::TimedOut {
            round.timeouts += 1;
        } else {
            round.answers += 1;
            round.delay += seen.delay;
            round.open += seen.ticket.beside as f64 + 1.0;
        }
        let length = (self.slots).map_or(FREE_ROUND, |slots| slots.max(LEAST_ROUND));
        let delay = round.delay + round.timeouts as f64;
        if round.answers + round.timeouts < length && delay < ROUND_DELAY {
            return false;
        }
        let before = self.slots.unwrap_or(max_slots);
        let was_draining = self.is_draining;
        let after = self.review(before, seen.now).min(max_slots);
        self.slots = (after < max_slots).then_some(after);
        if after != before || was_draining {
            self.changed_at = seen.now;
        }
        after < before
    }

    /// Ends a round that had `slots`, and returns those of the next.
    fn review(&mut self, slots: usize, now: f64) -> usize {
        let round = std::mem::take(&mut self.round);
        let was_draining = std::mem::take(&mut self.is_draining);
        // Timeouts among quick answers come from exits or URLs that hang.
        if round.timeouts >= round.answers && round.has_delay_of(TARGET) {
            self.is_draining = true;
            if round.answers > 0 {
                self.throughput = round.throughput();
            }
            return round.slots_on_target().min(slots);
        }
        if was_draining {
            return slots;
        }
        // No answer came before the cut, so it may have been for an outage.
        if self.slots.is_some() && self.throughput == 0.0 {
            self.throughput = round.throughput();
            return round.slots_on_target().max(slots.saturating_mul(2));
        }
        if self.slots.is_some() && round.throughput() < KEPT_THROUGHPUT * self.throughput {
            self.doubted_until = now + DOUBT;
            return slots.saturating_mul(2);
        }
        let is_slow = round.has_delay_of(SLOW) && now >= self.doubted_until;
        if is_slow || self.slots.is_none() {
            self.throughput = round.throughput();
        }
        match is_slow {
            true => round.slots_on_target().min(slots),
            false => round.slots_on_target().max(slots),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The slots after each of some rounds, where `delay` depends on the requests at once.
    fn slots_over_time(overload: &mut Overload, delay: impl Fn(f64) -> f64) -> Vec<usize> {
        let mut history = vec![overload.slots().unwrap_or(16)];
        for number in 0..200 {
            let slots = overload.slots().unwrap_or(16);
            let delay = delay(slots as f64);
            let outcome = match delay < 1.0 {
                true => Outcome::Answered,
                false => Outcome::TimedOut,
            };
            let mut seen = Observation::example(number, overload.changed_at + 1.0, outcome);
            seen.ticket.beside = slots - 1;
            seen.delay = delay;
            overload.count(&seen, 16);
            history.push(overload.slots().unwrap_or(16));
        }
        history.dedup();
        history
    }

    #[test]
    fn a_queue_is_cut_to_its_target_in_one_step() {
        let history = slots_over_time(&mut Overload::default(), |slots| slots / 21.0);
        assert_eq!(history, [16, 8]);
    }

    #[test]
    fn after_nothing_but_timeouts_the_slots_grow_back_from_one() {
        let history = slots_over_time(&mut Overload::default(), |slots| slots / 11.0);
        assert_eq!(history, [16, 1, 4]);
    }

    #[test]
    fn a_cut_that_does_not_shorten_the_delay_is_undone() {
        let history = slots_over_time(&mut Overload::default(), |_| 0.7);
        assert_eq!(history, [16, 9, 16]);
    }

    #[test]
    fn a_slow_site_gets_its_slots_back_after_an_outage() {
        let overload = &mut Overload::default();
        slots_over_time(overload, |_| 0.5);
        assert_eq!(slots_over_time(overload, |_| 1.0), [16, 1]);
        assert_eq!(slots_over_time(overload, |_| 0.5), [1, 2, 4, 8, 16]);
    }

    #[test]
    fn a_site_that_was_down_from_the_start_is_tried_with_more_slots() {
        let overload = &mut Overload::default();
        assert_eq!(slots_over_time(overload, |_| 1.0), [16, 1]);
        assert_eq!(slots_over_time(overload, |_| 0.5)[..2], [1, 2]);
    }
}
