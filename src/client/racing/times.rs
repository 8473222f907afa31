//! How long dials take.
//!
//! The dials that have finished are the fast ones, so their times alone would make every dial of a
//! burst look slow. A Kaplan–Meier estimate also counts those that are under way or were abandoned,
//! as censored samples.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

/// How many dials that have ended are remembered.
const HISTORY: usize = 1024;
/// How many dials are timed at once. The others are skipped, which does not bias the estimate.
const MAX_TIMED: usize = 256;
/// The fewest samples that are needed for an estimate.
const MIN_SAMPLES: usize = 16;

#[derive(Default)]
pub(super) struct Times {
    /// When each dial that has ended began, and how it went.
    ended: VecDeque<(Instant, Sample)>,
    /// When the last dial that has been forgotten ended. Of the dials that began before then, only
    /// the slow ones are remembered, so all are left out.
    complete_since: Option<Instant>,
    /// When each dial that is being timed began.
    under_way: Vec<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Sample {
    time: Duration,
    /// It had not finished by then.
    is_censored: bool,
}

impl Times {
    /// Returns whether the dial is timed. If so, [`end`](Self::end) must follow.
    pub(super) fn begin(&mut self, now: Instant) -> bool {
        let is_timed = self.under_way.len() < MAX_TIMED;
        if is_timed {
            self.under_way.push(now);
        }
        is_timed
    }

    pub(super) fn end(&mut self, began: Instant, has_finished: bool, now: Instant) {
        if let Some(at) = self.under_way.iter().position(|it| *it == began) {
            self.under_way.swap_remove(at);
        }
        if self.ended.len() == HISTORY {
            let forgotten = self.ended.pop_front();
            self.complete_since = forgotten.map(|(began, sample)| began + sample.time);
        }
        let sample = Sample {
            time: now - began,
            is_censored: !has_finished,
        };
        self.ended.push_back((began, sample));
    }

    /// The time within which each of these shares of dials finishes, where that is known yet.
    pub(super) fn quantiles<const N: usize>(
        &self,
        shares: [f64; N],
        now: Instant,
    ) -> [Option<Duration>; N] {
        let under_way = self.under_way.iter().map(|began| {
            let sample = Sample {
                time: now - *began,
                is_censored: true,
            };
            (*began, sample)
        });
        let mut samples: Vec<_> = (self.ended.iter().copied())
            .chain(under_way)
            .filter(|(began, _)| Some(*began) >= self.complete_since)
            .map(|(_, sample)| sample)
            .collect();
        let mut quantiles = [None; N];
        if samples.len() < MIN_SAMPLES {
            return quantiles;
        }
        samples.sort_unstable();
        let mut unfinished = 1.0;
        for (passed, sample) in samples.iter().enumerate() {
            if sample.is_censored {
                continue;
            }
            unfinished *= 1.0 - 1.0 / (samples.len() - passed) as f64;
            for (quantile, share) in quantiles.iter_mut().zip(shares) {
                if 1.0 - unfinished >= share {
                    quantile.get_or_insert(sample.time);
                }
            }
        }
        quantiles
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::Instant;

    use super::Times;

    /// The quantiles in ms, `elapsed` ms into a burst of 100 dials that take from 1 to 100 ms.
    fn during_a_burst(elapsed: u64) -> [Option<u128>; 2] {
        let mut times = Times::default();
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        for _ in 0..100 {
            assert!(times.begin(start));
        }
        for ms in 1..=elapsed {
            times.end(start, true, at(ms));
        }
        let quantiles = times.quantiles([0.495, 0.895], at(elapsed));
        quantiles.map(|time| Some(time?.as_millis()))
    }

    #[test]
    fn a_quantile_is_unknown_until_that_share_has_finished() {
        assert_eq!(during_a_burst(40), [None, None]);
        assert_eq!(during_a_burst(80), [Some(50), None]);
        assert_eq!(during_a_burst(95), [Some(50), Some(90)]);
    }

    #[test]
    fn a_steady_stream_does_not_look_slower_than_it_is() {
        let mut times = Times::default();
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        // One dial begins each millisecond, and every tenth takes 900 ms, not 10.
        for ms in 0..5000 {
            assert!(times.begin(at(ms)));
            for time in [10, 900] {
                let began = ms.checked_sub(time);
                if let Some(began) = began.filter(|it| (it % 10 == 0) == (time == 900)) {
                    times.end(at(began), true, at(ms));
                }
            }
        }
        let expected = [Some(Duration::from_millis(10))];
        assert_eq!(times.quantiles([0.89], at(5000)), expected);
    }

    #[test]
    fn dials_that_were_given_up_early_do_not_count_as_fast() {
        let mut times = Times::default();
        let start = Instant::now();
        for (ms, has_finished) in [(1, false), (1, false), (70, true)].repeat(20) {
            times.begin(start);
            times.end(start, has_finished, start + Duration::from_millis(ms));
        }
        let expected = [Some(Duration::from_millis(70))];
        assert_eq!(times.quantiles([0.5], start), expected);
    }
}
