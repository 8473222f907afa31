//! Watches one kind of refusal, and raises an alarm when it is too frequent.

use super::{
    alarm::{Refusals, Stretch},
    cures::Cures,
    noise::Noise,
    observation::{Observation, Signal},
    rate::{Confidence, Growth, Measure, RateSearch, SHORTEST_MEASURE},
    traffic::Traffic,
};
use crate::limit::gate::Ticket;

/// The threshold for an alarm.
#[derive(Clone, Copy)]
pub(super) struct Bar {
    /// The log-likelihood ratio that is needed on a site with no noise.
    surprise: f64,
    /// Each refusal that noise causes could raise a false alarm. The threshold rises to keep those
    /// at least this many seconds apart.
    spacing: f64,
}

/// While the pace is above the measured rate, a limit is expected, and two refusals in a row show
/// it.
pub(super) const EXPECTED_ALARM: Bar = Bar {
    surprise: 4.0,
    spacing: 3.0,
};
/// At other times, it takes three.
pub(super) const UNEXPECTED_ALARM: Bar = Bar {
    surprise: 8.0,
    spacing: 300.0,
};
/// Until the first calibration, a false alarm costs only that calibration, and retries are free.
pub(super) const UNCALIBRATED_ALARM: Bar = Bar {
    spacing: EXPECTED_ALARM.spacing,
    ..UNEXPECTED_ALARM
};
/// A surge is an alarm even if there were this much noise, so it does not wait for a measurement.
const SURGE_NOISE: f64 = 0.3;
/// Six refusals in a row are a surge, or eight on a noisy site. A route opens at ten, by default.
const SURGE_ALARM: f64 = 6.0;
const NOISY_SURGE_ALARM: f64 = 8.0;
/// Noise alone seldom reaches this log-likelihood ratio.
const UNUSUAL: f64 = 4.5;

/// After a step, a run of refusals is a silence if noise would cause it less often than this...
const SILENCE_CHANCE: f64 = 0.01;
/// ...given at least this much noise. That makes it three.
const SILENCE_NOISE: f64 = 0.2;
/// This many refusals after a step, with no answer, are a silence in any order.
const SILENCE_REFUSALS: usize = 12;

/// A measurement adds back only this share of the noise. If it added too much, the limit's own
/// refusals would be learned as noise.
pub(super) const BELIEVED_NOISE: f64 = 0.5;

/// Among broken URLs, a measurement keeps at least this share of the rate that was sent.
const DEEPEST_MASKED_STEP: f64 = 0.5;

/// A span whose mean is under this share of the last pace was mostly growth, and measures too low.
const STEADY_SHARE: f64 = 0.7;
/// A stretch with fewer answers than this is too coarse to raise a measurement.
const FINE_STRETCH: f64 = 8.0;

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Watch {
    pub(super) noise: Noise,
    /// The refusals since the allowance last changed.
    pub(super) refusals: Refusals,
    pub(super) cures: Cures,
    /// How many refusals were no evidence. They must not count as successes either.
    left_out: u64,
    /// A retry has passed since the refusal of one was last taken as evidence.
    has_retry_passed: bool,
}

impl Watch {
    pub(super) fn push(&mut self, seen: &Observation, by_sticky_exit: bool) {
        self.refusals.push(seen, by_sticky_exit, self.left_out);
    }

    pub(super) fn leave_out(&mut self) {
        self.left_out += 1;
    }

    /// Whether a refusal says something about the pace. If not, it is left out.
    ///
    /// While `others_pass`, a retry's refusal may be its URL's. So one counts only for each retry that
    /// has passed.
    pub(super) fn is_evidence(&mut self, seen: &Observation, others_pass: bool) -> bool {
        let is_evidence =
            seen.retried.is_none() || std::mem::take(&mut self.has_retry_passed) || !others_pass;
        if !is_evidence {
            self.leave_out();
        }
        is_evidence
    }

    /// Counts a result towards the share of broken URLs. It is a refusal if it has a signal, and
    /// `is_old` if it retries one from an earlier allowance. Returns whether it proves that there are many.
    pub(super) fn count_for_urls(
        &mut self,
        signal: Option<Signal>,
        seen: &Observation,
        is_old: bool,
        is_watched: impl Fn(Signal) -> bool,
    ) -> bool {
        let urls = &mut self.noise.broken_urls;
        let is_refused = signal.is_some_and(&is_watched);
        let mut is_proof = false;
        match seen.retried.map(Signal::of) {
            None => is_proof = urls.first_attempt(is_refused, seen.ticket.at),
            Some(before) if !is_watched(before) => {}
            Some(_) if is_refused => urls.refused_retry(seen.ticket.at),
            Some(_) if signal.is_some() => {}
            Some(_) => {
                self.has_retry_passed = true;
                match is_old {
                    true => urls.restart(),
                    false => urls.answered_retry(),
                }
            }
        }
        if self.is_masked() && !self.cures.come_at_any_pace() {
            self.noise.forget_other_causes();
        }
        is_proof && self.is_masked()
    }

    /// Whether many URLs are broken, so that the share of refusals says little about the pace.
    pub(super) fn is_masked(&self) -> bool {
        self.noise.broken_urls.are_many()
    }

    pub(super) fn growth(&self) -> Growth {
        if !self.is_masked() || !self.cures.are_known() || self.cures.come_at_any_pace() {
            Growth::Usual
        } else if self.cures.are_recent() {
            Growth::Held
        } else {
            Growth::Slow
        }
    }

    /// The stretch that has too many refusals for noise, if there is one. `rate` is the traffic's.
    pub(super) fn alarm(&self, bar: Bar, rate: f64) -> Option<Stretch> {
        let chances = self.noise.share() * rate * bar.spacing;
        let stretch = self.refusals.worst_stretch(self.noise.bound())?;
        let is_alarm = stretch.surprise >= bar.surprise + chances.ln_1p() || self.is_surge();
        is_alarm.then_some(stretch)
    }

    /// Whether the refusals may all be of broken URLs, so that a step must wait for a retry to pass.
    pub(super) fn needs_cure(&self, is_retry_due: bool) -> bool {
        match self.is_masked() {
            true => !self.cures.are_recent(),
            false => is_retry_due && !self.cures.are_known(),
        }
    }

    /// What the site was accepting up to an alarm. Returns `None` if it is too soon to tell.
    pub(super) fn measure(
        &self,
        stretch: Stretch,
        signal: Signal,
        refused: Ticket,
        search: &RateSearch,
        traffic: &Traffic,
    ) -> Option<Measure> {
        if self.is_masked() {
            let sent = search.pace().unwrap_or(f64::INFINITY).min(traffic.rate());
            return Some(self.measure_masked(stretch, sent));
        }
        let is_paced = search.pace().is_some();
        if !is_paced && !self.is_surge() {
            return measure_stretch(stretch, self.noise.share());
        }
        let noise = BELIEVED_NOISE * self.noise.share();
        let whole = search.measure(refused, signal, noise, 0.0, traffic);
        let latest = measure_stretch(stretch, noise);

        let pace = search.pace().unwrap_or_default().min(traffic.rate());
        let was_growing = whole.rate < STEADY_SHARE * pace;
        let can_measure_stretch =
            pace * SHORTEST_MEASURE >= FINE_STRETCH && !self.is_surge() && !self.noise.is_high();
        if was_growing && can_measure_stretch {
            let latest = latest?;
            if stretch.accepted >= FINE_STRETCH && latest.rate > whole.rate {
                return Some(latest);
            }
        }
        // Fast growth spends the site's burst too. Only what was accepted after that reflects the
        // limit.
        let grew_fast = is_paced && search.tolerance().is_none();
        let latest = latest.filter(|latest| {
            grew_fast && latest.confidence == Confidence::Measured && latest.rate < whole.rate
        });
        Some(latest.unwrap_or(whole))
    }

    /// The site counts the requests for broken URLs too. So it accepts all that are `sent`, but for the
    /// share that is refused beyond the noise.
    fn measure_masked(&self, stretch: Stretch, sent: f64) -> Measure {
        let accepted = (1.0 - stretch.share) / (1.0 - self.noise.share());
        Measure {
            rate: sent * accepted.clamp(DEEPEST_MASKED_STEP, 1.0),
            confidence: match self.cures.are_known() {
                true => Confidence::Measured,
                false => Confidence::Unsure,
            },
        }
    }

    /// Whether there are more refusals than usual, though perhaps too few for an alarm.
    pub(super) fn has_many_refusals(&self) -> bool {
        let stretch = self.refusals.worst_stretch(self.noise.share());
        stretch.is_some_and(|it| it.surprise >= UNUSUAL)
    }

    pub(super) fn is_surge(&self) -> bool {
        let bar = if self.noise.is_high() {
            NOISY_SURGE_ALARM
        } else {
            SURGE_ALARM
        };
        let noise = self.noise.bound().max(SURGE_NOISE);
        let stretch = self.refusals.worst_stretch(noise);
        stretch.is_some_and(|stretch| stretch.surprise >= bar)
    }

    /// Whether the refusals since a step, with no answer among them, are too many to be chance.
    pub(super) fn is_silence(&self) -> bool {
        let noise = self.noise.share().max(SILENCE_NOISE);
        let is_unlikely = noise.powi(self.refusals.run() as i32) < SILENCE_CHANCE;
        is_unlikely || self.refusals.len() >= SILENCE_REFUSALS
    }
}

/// The rate that was accepted since refusals began, once that has been long enough to measure.
fn measure_stretch(stretch: Stretch, noise: f64) -> Option<Measure> {
    let is_long_enough = stretch.time >= SHORTEST_MEASURE || stretch.is_longest;
    (is_long_enough && stretch.time > 0.0).then(|| Measure {
        rate: stretch.accepted / stretch.time / (1.0 - noise),
        confidence: if stretch.accepted > 0.0 {
            Confidence::Measured
        } else {
            Confidence::Unsure
        },
    })
}

#[cfg(test)]
mod tests {
    use super::{EXPECTED_ALARM, UNEXPECTED_ALARM, Watch};
    use crate::limit::pace::observation::{Observation, Outcome};

    /// How many refusals in a row it takes.
    fn run_for(holds: impl Fn(&Watch) -> bool) -> Option<u64> {
        let mut watch = Watch::default();
        (1..20).find(|number| {
            let seen = Observation::example(*number, 1.0, Outcome::Answered);
            watch.push(&seen, false);
            holds(&watch)
        })
    }

    #[test]
    fn many_refusals_with_no_answer_are_a_silence_even_if_others_are_still_in_flight() {
        let mut watch = Watch::default();
        let count = (1..20).find(|count| {
            let seen = Observation::example(2 * count, 1.0, Outcome::Answered);
            watch.push(&seen, false);
            watch.is_silence()
        });
        assert_eq!(count, Some(12));
    }

    #[test]
    fn a_quiet_site_needs_only_a_few_refusals_in_a_row() {
        assert_eq!(
            run_for(|watch| watch.alarm(EXPECTED_ALARM, 20.0).is_some()),
            Some(2)
        );
        assert_eq!(
            run_for(|watch| watch.alarm(UNEXPECTED_ALARM, 20.0).is_some()),
            Some(3)
        );
        assert_eq!(run_for(Watch::is_silence), Some(3));
        assert_eq!(run_for(Watch::is_surge), Some(6));
    }
}
