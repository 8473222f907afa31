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
/// One cure reaches this on a host that has few.
const UNUSUAL: f64 = 2.0;
/// The threshold rises with the traffic, to keep false alarms about this many seconds apart.
const SPACING: f64 = 300.0;
/// A measurement keeps at least this share of the rate that was sent.
const DEEPEST_STEP: f64 = 0.65;

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Cures {
    /// Recent answers, and those in calibrations since cures last began one. A cure counts as a refusal.
    recent: Tally,
    calibration: Tally,
    /// The answers since `surprise` was last 0, and the first of them.
    run: Tally,
    start: Mark,
    surprise: f64,
}

impl Cures {
    /// Counts an answer to the request `sent`.
    pub(super) fn count(&mut self, is_cure: bool, is_calibrating: bool, sent: Mark) {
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
        self.recent.count(is_cure);
        self.recent.fade_at(MEMORY);
        if is_calibrating {
            self.calibration.count(is_cure);
        }
    }

    pub(super) fn begin_calibration(&mut self) {
        self.calibration = Tally::default();
    }

    /// Whether calibrations have had cures too.
    pub(super) fn come_at_any_pace(&self) -> bool {
        self.calibration.refusals >= NOISY_CALIBRATION
    }

    /// Whether the latest answers have had more cures than usual.
    pub(super) fn are_unusual(&self) -> bool {
        self.surprise >= UNUSUAL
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
    fn measure(cures: &mut Cures, period: u64, is_calibrating: bool) -> Option<f64> {
        cures.clear();
        (1..=300).find_map(|number| {
            let at = number as f64 / 10.0;
            let sent = Mark { number, at };
            cures.count(number % period == 0, is_calibrating, sent);
            let alarm = cures.alarm(sent).filter(|_| !is_calibrating);
            alarm.map(|measure| measure.rate.round())
        })
    }

    #[test]
    fn frequent_cures_show_a_limit_unless_a_calibration_has_had_as_many() {
        let cures = &mut Cures::default();
        assert_eq!(measure(cures, 50, false), None);
        assert_eq!(measure(cures, 4, false), Some(8.0));
        measure(cures, 4, true);
        assert_eq!(measure(cures, 4, false), None);
        assert!(measure(cures, 2, false).is_some());
    }
}
