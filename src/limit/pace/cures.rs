//! Detects a limit that refuses in the same way as many broken URLs.
//!
//! Such a limit barely changes the share of refusals. But a broken URL never passes, so a *cure*, which
//! is an answer to the retry of a refusal, has some other cause. Cures that are much more common than
//! usual come from a limit, unless they go on in a calibration. The test is a CUSUM.

use super::{
    noise::{HIGHEST, Tally, UNTESTED_CEILING},
    rate::{Confidence, Measure, SHORTEST_MEASURE},
    traffic::Mark,
};

/// This is added to the usual share of cures, since that is an estimate.
const MARGIN: f64 = 0.02;
/// The usual share is estimated as if there had been this many more answers with no cure.
const PRIOR_ANSWERS: f64 = 30.0;
/// Counts are halved at this many answers.
const MEMORY: u32 = 600;
/// A calibration that has this many cures shows that they come at any pace.
const NOISY_CALIBRATION: u32 = 2;
/// The test is most sensitive to a limit that refuses this share of requests.
const LIMITED: f64 = 0.2;
/// The log-likelihood ratio for an alarm, on a host with little traffic.
const ALARM: f64 = 5.0;
/// The threshold rises with the traffic, to keep false alarms about this many seconds apart.
const SPACING: f64 = 300.0;
/// A measurement keeps at least this share of the rate that was sent.
const DEEPEST_STEP: f64 = 0.5;

/// A cure is recent for this many answers.
const RECENT: u32 = 20;
/// This many answers with no cure show that cures do not come at every pace. In a calibration it takes
/// fewer.
const LONG_ABSENCE: u32 = 200;
const CALIBRATING_ABSENCE: u32 = 30;
/// A host with no pace forgets a cure after this many answers.
const REMEMBERED: u32 = 1000;

/// Under what allowance an answer came.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Unpaced,
    Paced,
    Calibrating,
}

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Cures {
    /// The answers that give the usual share. A cure counts as a refusal.
    recent: Tally,
    /// The cures in calibrations, since the last long absence.
    in_calibrations: u32,
    /// The answers since `surprise` was last 0, and the first of them.
    run: Tally,
    start: Mark,
    surprise: f64,
    /// The answers since the last cure, while that is remembered.
    since_last: Option<u32>,
}

impl Cures {
    /// Counts an answer to the request `sent`.
    pub(super) fn count(&mut self, is_cure: bool, stage: Stage, sent: Mark) {
        if self.surprise == 0.0 {
            self.run = Tally::default();
            self.start = sent;
        }
        let usual = self.usual_share();
        let likelihood = match is_cure {
            true => (usual + LIMITED * (1.0 - usual)) / usual,
            false => 1.0 - LIMITED,
        };
        self.surprise = (self.surprise + likelihood.ln()).max(0.0);
        self.run.count(is_cure);
        self.remember(is_cure, stage);
        if stage != Stage::Paced || self.come_at_any_pace() {
            self.recent.count(is_cure);
            self.recent.fade_at(MEMORY);
        }
        if stage == Stage::Calibrating && is_cure {
            self.in_calibrations = self.in_calibrations.saturating_add(1);
        }
    }

    /// Notes that a cure is known, though it may say nothing about the present allowance.
    pub(super) fn note(&mut self) {
        self.since_last = Some(self.since_last.unwrap_or(RECENT).min(RECENT));
    }

    fn remember(&mut self, is_cure: bool, stage: Stage) {
        let since_last = self.since_last.map(|answers| answers.saturating_add(1));
        self.since_last = match is_cure {
            true => Some(0),
            false => since_last.filter(|answers| stage != Stage::Unpaced || *answers < REMEMBERED),
        };
        let long_absence = match stage {
            Stage::Calibrating => CALIBRATING_ABSENCE,
            Stage::Paced | Stage::Unpaced => LONG_ABSENCE,
        };
        if self.since_last >= Some(long_absence) {
            self.in_calibrations = 0;
        }
    }

    pub(super) fn are_known(&self) -> bool {
        self.since_last.is_some()
    }

    pub(super) fn are_in_calibrations(&self) -> bool {
        self.in_calibrations > 0
    }

    /// Whether calibrations have had cures too.
    pub(super) fn come_at_any_pace(&self) -> bool {
        self.in_calibrations >= NOISY_CALIBRATION
    }

    pub(super) fn are_recent(&self) -> bool {
        self.since_last.is_some_and(|answers| answers < RECENT)
    }

    /// Drops the evidence for an alarm.
    pub(super) fn clear(&mut self) {
        self.surprise = 0.0;
    }

    /// If there are too many cures, returns what the site was accepting up to the request `latest`.
    pub(super) fn alarm(&self, latest: Mark) -> Option<Measure> {
        let time = latest.at - self.start.at;
        let sent = latest.number.saturating_sub(self.start.number) as f64 / time;
        let usual = self.usual_share();
        let bar = ALARM + (usual * sent * SPACING).ln_1p();
        let accepted = (1.0 - self.run.share()) / (1.0 - usual);
        (time >= SHORTEST_MEASURE && self.surprise >= bar).then(|| Measure {
            rate: sent * accepted.clamp(DEEPEST_STEP, 1.0),
            confidence: Confidence::Measured,
        })
    }

    /// More than a few cures could be a limit's, so they are usual only if a calibration agrees.
    fn usual_share(&self) -> f64 {
        let answers = f64::from(self.recent.results) + PRIOR_ANSWERS;
        let share = f64::from(self.recent.refusals) / answers;
        let ceiling = match self.come_at_any_pace() {
            true => HIGHEST,
            false => UNTESTED_CEILING,
        };
        share.min(ceiling) + MARGIN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends ten requests a second, of which each one in `period` is a cure. Returns the rate that
    /// the first alarm measures.
    fn measure(cures: &mut Cures, period: u64, stage: Stage) -> Option<f64> {
        cures.clear();
        (1..=300).find_map(|number| {
            let at = number as f64 / 10.0;
            let sent = Mark { number, at };
            cures.count(number % period == 0, stage, sent);
            let alarm = cures.alarm(sent).filter(|_| stage != Stage::Calibrating);
            alarm.map(|measure| measure.rate.round())
        })
    }

    #[test]
    fn frequent_cures_show_a_limit_unless_a_calibration_has_had_as_many() {
        let cures = &mut Cures::default();
        assert_eq!(measure(cures, 50, Stage::Unpaced), None);
        assert_eq!(measure(cures, 4, Stage::Unpaced), Some(8.0));
        measure(cures, 4, Stage::Calibrating);
        assert_eq!(measure(cures, 4, Stage::Unpaced), None);
        assert!(measure(cures, 2, Stage::Unpaced).is_some());
    }

    #[test]
    fn a_cure_is_recent_for_a_while_and_known_for_as_long_as_the_host_is_paced() {
        let after = |answers, stage| {
            let mut cures = Cures::default();
            (0..2).for_each(|_| cures.count(true, Stage::Calibrating, Mark::default()));
            (0..answers).for_each(|_| cures.count(false, stage, Mark::default()));
            [
                cures.are_recent(),
                cures.come_at_any_pace(),
                cures.are_known(),
            ]
        };
        assert_eq!(after(19, Stage::Unpaced), [true, true, true]);
        assert_eq!(after(199, Stage::Unpaced), [false, true, true]);
        assert_eq!(after(999, Stage::Unpaced), [false, false, true]);
        assert_eq!(after(1000, Stage::Unpaced), [false, false, false]);
        assert_eq!(after(5000, Stage::Paced), [false, false, true]);
    }
}
