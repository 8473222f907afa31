//! Measures the noise, at a pace so low that no limit can be the cause of a refusal.

use super::{
    noise::Tally,
    observation::{Observation, Signal},
    rate::SLOWEST,
};

/// It runs at this share of the rate that the site was accepting.
const PACE_SHARE: f64 = 0.5;
/// It ends early after this many results with no refusal, which happens one time in 30 if a fifth
/// of exits are blocked.
const CLEAN_RESULTS: u32 = 15;
/// Otherwise it ends after this many results, or this many refusals.
const RESULTS: u32 = 60;
const REFUSALS: u32 = 12;
/// A slow host would take too long over those, so it also ends after this many seconds.
const LONGEST: f64 = 120.0;
/// Its first refusals have been retried after this many seconds.
const TIME_FOR_RETRIES: f64 = 5.0;

#[derive(Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Calibration {
    pace: f64,
    began: f64,
    tallies: [Tally; Signal::SILENT],
    /// It never ends early, or before it has seen retries.
    #[cfg_attr(feature = "redis", serde(default))]
    is_thorough: bool,
}

impl Calibration {
    pub(super) fn new(accepted_rate: f64, now: f64) -> Self {
        Self {
            pace: PACE_SHARE * accepted_rate.max(SLOWEST),
            began: now,
            tallies: Default::default(),
            is_thorough: false,
        }
    }

    pub(super) fn thorough(accepted_rate: f64, now: f64) -> Self {
        Self {
            is_thorough: true,
            ..Self::new(accepted_rate, now)
        }
    }

    pub(super) fn is_thorough(&self) -> bool {
        self.is_thorough
    }

    /// Whether it has lasted long enough to see its refusals retried.
    pub(super) fn has_seen_retries(&self, now: f64) -> bool {
        now >= self.began + TIME_FOR_RETRIES
    }

    pub(super) fn pace(&self) -> f64 {
        self.pace
    }

    /// Counts a result, which is a refusal if it has a `signal`. Once there are enough, returns
    /// the tally for each signal.
    pub(super) fn count(
        &mut self,
        seen: &Observation,
        signal: Option<Signal>,
    ) -> Option<[Tally; Signal::SILENT]> {
        let sent_at_pace = seen.ticket.allowance.rate.unwrap_or(f64::INFINITY);
        if seen.ticket.at <= self.began || sent_at_pace > self.pace {
            return None;
        }
        // A retry may be of a broken URL.
        if seen.retried.is_none() {
            for (index, tally) in self.tallies.iter_mut().enumerate() {
                tally.count(signal.is_some_and(|signal| signal as usize == index));
            }
        }
        let worst = self.tallies.iter().max_by_key(|tally| tally.refusals)?;
        let is_clean = worst.refusals == 0 && worst.results >= CLEAN_RESULTS;
        let has_enough = match self.is_thorough {
            true => worst.results >= RESULTS && self.has_seen_retries(seen.now),
            false => is_clean || worst.results >= RESULTS || worst.refusals >= REFUSALS,
        };
        if !has_enough && seen.now < self.began + LONGEST {
            return None;
        }
        // Refusals come back sooner, so the requests that are still under way are mostly pages.
        let under_way = Tally {
            results: seen.under_way.try_into().unwrap_or(u32::MAX),
            refusals: 0,
        };
        Some(self.tallies.map(|mut tally| {
            tally.add(under_way);
            tally
        }))
    }

    /// Excludes a run of refusals that turned out to be the start of a silence.
    pub(super) fn discount(&mut self, signal: Signal, run: u32) {
        if let Some(tally) = self.tallies.get_mut(signal as usize) {
            tally.results = tally.results.saturating_sub(run);
            tally.refusals = tally.refusals.saturating_sub(run);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{attempt::Refusal, limit::pace::observation::Outcome};

    /// How many results it takes if each one in `period` is a block, and the share that it finds.
    fn calibrate(period: u64) -> (u64, f64) {
        let mut calibration = Calibration::new(10.0, 0.0);
        let ended = (1..).find_map(|number| {
            let mut seen = Observation::example(number, 1.0, Outcome::Answered);
            seen.ticket.allowance.rate = Some(calibration.pace());
            let signal = (number % period == 0).then_some(Signal::Block);
            let tallies = calibration.count(&seen, signal)?;
            Some((number, tallies[Signal::Block as usize].share()))
        });
        ended.unwrap()
    }

    #[test]
    fn it_ends_as_soon_as_the_answer_is_clear() {
        assert_eq!(calibrate(100), (15, 0.0));
        assert_eq!(calibrate(10), (60, 0.1));
        assert_eq!(calibrate(2), (24, 0.5));
    }

    #[test]
    fn it_never_stops_a_host_or_slows_it_for_long() {
        let mut calibration = Calibration::new(0.0, 0.0);
        assert_eq!(calibration.pace(), 0.05);
        let mut seen = Observation::example(1, LONGEST, Outcome::Answered);
        seen.ticket.allowance.rate = Some(calibration.pace());
        seen.retried = Some(Refusal::Reset);
        let tallies = calibration.count(&seen, None).unwrap();
        assert_eq!(tallies[0].results, 0);
    }

    #[test]
    fn it_counts_no_request_that_was_sent_earlier_or_faster_and_no_silence() {
        let mut calibration = Calibration::new(10.0, 2.0);
        for (at, rate) in [(1.0, 5.0), (3.0, 6.0), (3.0, 5.0), (3.0, 4.0), (3.0, 5.0)] {
            let mut seen = Observation::example(1, at, Outcome::Answered);
            seen.ticket.allowance.rate = Some(rate);
            calibration.count(&seen, Some(Signal::Block));
        }
        calibration.discount(Signal::Block, 2);
        assert_eq!(calibration.tallies[Signal::Block as usize].refusals, 1);
    }
}
