//! Searches for the number of requests at once that a site tolerates.

use super::{noise::Tally, observation::Observation};

/// Requests that were sent with this many others in flight, or more, are counted together.
const MAX_LEVEL: usize = 256;
/// A level is the limit if at least this share of the requests from it upward were refused. A
/// limit on the rate, when it is just passed, refuses up to half.
const REFUSED_ABOVE: f64 = 0.6;
/// A level is worth trying, whatever its share, if it predicts this many times the measured rate.
const PROMISE: f64 = 1.05;
/// Refusals by a limit on concurrency start near the pace that it allows. A level that allows less
/// than this share of the pace is a coincidence.
const LEAST_OF_PACE: f64 = 0.7;
/// One refusal proves nothing.
const LEAST_REFUSALS: u32 = 2;

/// Seconds before more slots are tried. It doubles each time that they are refused.
const FIRST_HOLD: f64 = 10.0;
const LONGEST_HOLD: f64 = 160.0;
/// A number of slots is judged on this many results for each of them, and on at least `LEAST_TRIAL`.
const TRIAL_ROUNDS: usize = 3;
const LEAST_TRIAL: usize = 10;

/// Results, by how many other requests were under way when each was sent.
#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Levels {
    tallies: Vec<Tally>,
    /// The total duration of the successful requests, in seconds.
    time: f64,
}

impl Levels {
    pub(super) fn count(&mut self, seen: &Observation, refused: bool) {
        let level = seen.ticket.beside.min(MAX_LEVEL);
        if self.tallies.len() <= level {
            self.tallies.resize(level + 1, Tally::default());
        }
        self.tallies[level].count(refused);
        if !refused {
            self.time += seen.now - seen.ticket.at;
        }
    }

    /// The number of requests at once under which there are no refusals but `noise`, if that
    /// explains them well, or would yield more pages than `rate_to_beat`.
    pub(super) fn limit(&self, noise: f64, pace: f64, rate_to_beat: Option<f64>) -> Option<usize> {
        let excess = |tally: Tally| f64::from(tally.refusals) - noise * f64::from(tally.results);
        let all = sum(&self.tallies);
        let slots = (0..self.tallies.len())
            .find(|&level| excess(sum(&self.tallies[..=level])) > excess(all) / 3.0)?;
        let below = sum(&self.tallies[..slots]);
        let above = sum(&self.tallies[slots..]);
        if above.refusals < LEAST_REFUSALS || below.results == below.refusals {
            return None;
        }
        let explains = above.share() >= REFUSED_ABOVE + (1.0 - REFUSED_ABOVE) * noise;
        // Little's law.
        let rate = slots as f64 * f64::from(all.results - all.refusals) / self.time;
        let promises = rate_to_beat.is_some_and(|to_beat| rate >= PROMISE * to_beat);
        let keeps_up = rate >= LEAST_OF_PACE * pace;
        (keeps_up && (explains || promises)).then_some(slots)
    }
}

fn sum(tallies: &[Tally]) -> Tally {
    let mut sum = Tally::default();
    for tally in tallies {
        sum.add(*tally);
    }
    sum
}

/// Holds a host to a number of slots, and now and then tries more.
#[derive(Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct SlotSearch {
    /// The most that are known to work.
    proven: usize,
    /// Whether that has been seen, and not just inferred.
    is_confirmed: bool,
    /// How many more are being tried.
    extra: usize,
    changed_at: f64,
    hold: f64,
    /// The results since the last change.
    trial: Tally,
}

impl SlotSearch {
    pub(super) fn new(slots: usize, now: f64) -> Self {
        Self {
            proven: slots,
            is_confirmed: false,
            extra: 0,
            changed_at: now,
            hold: FIRST_HOLD,
            trial: Tally::default(),
        }
    }

    pub(super) fn slots(&self) -> usize {
        self.proven.saturating_add(self.extra)
    }

    pub(super) fn proven(&self) -> usize {
        self.proven
    }

    pub(super) fn is_confirmed(&self) -> bool {
        self.is_confirmed
    }

    /// Counts an answer to a request that was sent at `sent_at`.
    pub(super) fn answer(&mut self, sent_at: f64, now: f64) {
        if sent_at < self.changed_at {
            return;
        }
        self.trial.count(false);
        let needed = self.slots().saturating_mul(TRIAL_ROUNDS).max(LEAST_TRIAL);
        if (self.trial.results as usize) < needed {
            return;
        }
        self.is_confirmed = true;
        if self.extra > 0 {
            self.proven = self.slots();
            self.hold = FIRST_HOLD;
            self.try_extra(self.extra.saturating_mul(2), now);
        } else if now >= self.changed_at + self.hold {
            self.try_extra(1, now);
        }
    }

    /// Counts a refusal. Returns whether it ended a trial of more slots.
    pub(super) fn refusal(&mut self, noise: f64, now: f64) -> bool {
        self.trial.count(true);
        let explained = 2.0 * noise * f64::from(self.trial.results);
        let failed = f64::from(self.trial.refusals) >= f64::from(LEAST_REFUSALS) + explained;
        if self.extra == 0 || !failed {
            return false;
        }
        if self.extra == 1 {
            self.hold = (2.0 * self.hold).min(LONGEST_HOLD);
        }
        self.try_extra(0, now);
        true
    }

    fn try_extra(&mut self, extra: usize, now: f64) {
        self.extra = extra;
        self.changed_at = now;
        self.trial = Tally::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limit::pace::observation::Outcome;

    /// Each pair is the answers and the refusals at one level, from 0. An answer takes a second.
    fn limit(counts: &[(u32, u32)], rate_to_beat: f64) -> Option<usize> {
        let tally = |&(answers, refusals): &(u32, u32)| Tally {
            results: answers + refusals,
            refusals,
        };
        let levels = Levels {
            tallies: counts.iter().map(tally).collect(),
            time: counts.iter().map(|(answers, _)| f64::from(*answers)).sum(),
        };
        levels.limit(0.0, rate_to_beat, Some(rate_to_beat))
    }

    #[test]
    fn a_limit_on_concurrency_is_a_level_from_which_requests_are_refused() {
        assert_eq!(
            limit(&[(9, 0), (9, 0), (9, 0), (0, 2), (0, 1)], 3.0),
            Some(3)
        );
        assert_eq!(limit(&[(9, 0), (9, 0), (9, 0), (20, 3)], 3.0), None);
        assert_eq!(limit(&[(9, 0), (9, 0), (9, 0), (20, 3)], 2.5), Some(3));
        assert_eq!(limit(&[(9, 0), (9, 0), (0, 2)], 3.0), None);
        assert_eq!(limit(&[(9, 3), (9, 3), (0, 2)], 1.0), None);
    }

    #[test]
    fn more_slots_are_tried_after_a_hold_and_kept_unless_they_are_refused() {
        let mut search = SlotSearch::new(3, 0.0);
        let answer = |search: &mut SlotSearch, now: f64| {
            for _ in 0..12 {
                search.answer(now, now);
            }
            search.slots()
        };
        assert_eq!(answer(&mut search, 9.0), 3);
        assert_eq!(answer(&mut search, 10.0), 4);
        assert!(!search.refusal(0.0, 10.0) && search.refusal(0.0, 10.0));
        assert_eq!(answer(&mut search, 29.0), 3);
        assert_eq!(answer(&mut search, 30.0), 4);
        assert_eq!(answer(&mut search, 31.0), 6);
    }

    #[test]
    fn a_level_must_refuse_more_than_the_noise_does_and_keep_up_with_the_pace() {
        let limit = |refused_at_top: u64, pace| {
            let mut levels = Levels::default();
            for (beside, refused) in [2, 2, refused_at_top].into_iter().enumerate() {
                for number in 0..10 {
                    let mut seen = Observation::example(number, 5.0, Outcome::Answered);
                    seen.ticket.beside = beside;
                    seen.now = 5.5;
                    levels.count(&seen, number < refused);
                }
            }
            levels.limit(0.2, pace, None)
        };
        // Two slots and half a second a page allow 4 a second.
        assert_eq!(
            [limit(7, 5.5), limit(7, 6.0), limit(6, 5.5)],
            [Some(2), None, None]
        );
    }

    #[test]
    fn slots_are_confirmed_only_by_requests_that_were_sent_under_them() {
        let mut search = SlotSearch::new(3, 5.0);
        let confirmed = [4.0, 5.0].map(|sent_at| {
            for _ in 0..LEAST_TRIAL {
                search.answer(sent_at, 6.0);
            }
            search.is_confirmed()
        });
        assert_eq!(confirmed, [false, true]);
    }
}
