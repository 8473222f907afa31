//! Detects when one kind of refusal has become too common to be noise.
//!
//! Refusals come back sooner than pages, and a fleet's results come in batches. So refusals are
//! ordered by ticket number, and every request between them is assumed to have succeeded, but for the
//! refusals that were left out as no evidence.

use super::{observation::Observation, traffic::Mark};

/// How many refusals are remembered.
const MEMORY: usize = 64;
/// The least noise that is assumed, so that two stray refusals do not raise an alarm.
const LEAST_NOISE: f64 = 0.01;
/// A share this near to the noise is not worth slowing down for.
pub(super) const LEAST_EXCESS: f64 = 0.05;
/// One bad exit can explain all of its own concurrent refusals. An alarm needs this many others.
const INDEPENDENT_REFUSALS: usize = 2;

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
struct Refused {
    sent: Mark,
    heard_at: f64,
    /// The refusal could be the fault of a sticky exit.
    by_sticky_exit: bool,
    /// How many refusals had been left out as no evidence.
    #[cfg_attr(feature = "redis", serde(default))]
    left_out: u64,
}

impl Refused {
    /// How many requests were sent after `earlier` and up to this one, but for those left out.
    fn sends_since(&self, earlier: &Self) -> u64 {
        let left_out = self.left_out.saturating_sub(earlier.left_out);
        (self.sent.number - earlier.sent.number).saturating_sub(left_out)
    }
}

/// The latest refusals of one kind, in the order in which they were sent.
#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Refusals(Vec<Refused>);

/// The stretch of requests, up to the latest refusal, that noise explains least well.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stretch {
    /// The log-likelihood ratio of its own refusal share against the noise.
    pub(super) surprise: f64,
    /// The share of its requests that were refused.
    pub(super) share: f64,
    /// Its length in seconds.
    pub(super) time: f64,
    /// How many of its requests succeeded.
    pub(super) accepted: f64,
    /// It holds every refusal that is remembered, so waiting would not lengthen it.
    pub(super) is_longest: bool,
}

impl Refusals {
    pub(super) fn push(&mut self, seen: &Observation, by_sticky_exit: bool, left_out: u64) {
        let refused = Refused {
            sent: seen.ticket.into(),
            heard_at: seen.now,
            by_sticky_exit,
            left_out,
        };
        let place = self
            .0
            .partition_point(|other| other.sent.number <= refused.sent.number);
        self.0.insert(place, refused);
        if self.0.len() > MEMORY {
            self.0.remove(0);
        }
    }

    pub(super) fn clear(&mut self) {
        self.0 = Vec::new();
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether one of them was sent at `time` or later.
    pub(super) fn any_since(&self, time: f64) -> bool {
        self.0.last().is_some_and(|last| last.sent.at >= time)
    }

    /// How many requests in a row, up to the latest refusal, were all refused.
    pub(super) fn run(&self) -> usize {
        let pairs = self.0.windows(2).rev();
        let adjacent = pairs.take_while(|pair| pair[1].sends_since(&pair[0]) <= 1);
        self.0.len().min(1) + adjacent.count()
    }

    /// A generalized likelihood ratio test, over each stretch that starts at a refusal.
    pub(super) fn worst_stretch(&self, noise: f64) -> Option<Stretch> {
        let noise = noise.max(LEAST_NOISE);
        let last = self.0.last()?;
        let stretches = self.0.iter().enumerate().filter_map(|(index, first)| {
            // The first refusal only marks the start, so it is not counted.
            let rest = &self.0[index + 1..];
            let refusals = rest.len() as f64;
            let sends = (last.sends_since(first) as f64).max(refusals);
            let share = refusals / sends.max(1.0);
            let is_evidence = share >= noise + LEAST_EXCESS && is_independent(first, rest);
            is_evidence.then(|| Stretch {
                surprise: sends * divergence(share, noise),
                share,
                time: last.sent.at - first.sent.at,
                accepted: sends - refusals,
                is_longest: self.0.len() == MEMORY && rest.len() >= MEMORY / 2,
            })
        });
        stretches.max_by(|one, other| one.surprise.total_cmp(&other.surprise))
    }
}

/// Whether there are more refusals than one bad exit's concurrent requests can explain.
fn is_independent(first: &Refused, rest: &[Refused]) -> bool {
    let independent = rest
        .iter()
        .filter(|other| !other.by_sticky_exit || other.sent.at >= first.heard_at);
    !first.by_sticky_exit || independent.count() >= INDEPENDENT_REFUSALS
}

/// The Kullback-Leibler divergence between two probabilities, of which `share` is the higher.
fn divergence(share: f64, noise: f64) -> f64 {
    let term = |seen: f64, expected: f64| {
        if seen > 0.0 {
            seen * (seen / expected).ln()
        } else {
            0.0
        }
    };
    term(share, noise) + term(1.0 - share, 1.0 - noise)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limit::pace::observation::Outcome;

    fn refusals(numbers: impl IntoIterator<Item = u64>) -> Refusals {
        let mut refusals = Refusals::default();
        for number in numbers {
            let seen = Observation::example(number, number as f64, Outcome::Answered);
            refusals.push(&seen, false, 0);
        }
        refusals
    }

    fn surprise(refusals: &Refusals, noise: f64) -> f64 {
        let stretch = refusals.worst_stretch(noise);
        stretch.map_or(0.0, |stretch| stretch.surprise)
    }

    #[test]
    fn a_share_is_surprising_only_above_the_noise() {
        let every_fourth = refusals((1..200).step_by(4));
        assert!(surprise(&every_fourth, 0.01) > 100.0);
        assert_eq!(surprise(&every_fourth, 0.25), 0.0);
    }

    #[test]
    fn the_order_of_arrival_does_not_matter() {
        let sorted = refusals([1, 10, 11, 12, 13]);
        let shuffled = refusals([13, 10, 1, 12, 11]);
        assert_eq!(surprise(&sorted, 0.1), surprise(&shuffled, 0.1));
        assert_eq!(shuffled.run(), 4);
    }

    #[test]
    fn what_one_sticky_exit_had_under_way_is_no_evidence() {
        let mut refusals = Refusals::default();
        let mut push = |number, at| {
            let mut seen = Observation::example(number, at, Outcome::Answered);
            seen.now = at + 1.0;
            refusals.push(&seen, true, 0);
            surprise(&refusals, 0.0)
        };
        for number in 1..=16 {
            assert_eq!(push(number, 1.0), 0.0);
        }
        assert_eq!(push(17, 2.0), 0.0);
        assert!(push(18, 2.0) > 50.0);
    }

    #[test]
    fn a_refusal_that_is_left_out_does_not_end_a_run() {
        let mut refusals = Refusals::default();
        for (number, left_out) in [(1, 0), (3, 0), (5, 1), (8, 3)] {
            let seen = Observation::example(number, 1.0, Outcome::Answered);
            refusals.push(&seen, false, left_out);
        }
        assert_eq!(refusals.run(), 3);
    }
}
