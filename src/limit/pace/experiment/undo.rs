//! Keeps the noise up to date, and undoes the steps that it turns out to explain.

use super::{Context, Experiment};
use crate::limit::pace::{
    calibration::Calibration,
    noise::Noise,
    observation::Signal,
    rate::{Confidence, Measure},
    watch::BELIEVED_NOISE,
};

/// Seconds after which high noise is calibrated again, in case it now hides a limit.
const CALIBRATION_LIFETIME: f64 = 900.0;

impl Experiment {
    /// Notes that a 429 has set the pace, which no undoing may then raise or lift.
    pub(in crate::limit::pace) fn note_stated_limit(&mut self) {
        self.had_pace = true;
        self.highest_measure = 0.0;
    }

    /// Counts a fresh result towards the noise and the levels. It is a refusal if it has a signal.
    pub(super) fn count(&mut self, signal: Option<Signal>, context: &mut Context<'_>) {
        let seen = context.seen;
        if self.calibration.is_some() {
            return self.count_in_calibration(signal, context);
        }
        if seen.retried.is_some() {
            return;
        }
        if context.search.pace().is_some() {
            let is_cause = signal.is_some_and(|signal| self.is_slowed_for(signal));
            self.levels.count(seen, is_cause);
        }
        let is_free = context.search.pace().is_none() && self.slots.is_none();
        // A first measurement can be a little too high, and the limit's refusals are not noise.
        if is_free || (context.search.is_safe() && self.has_calibrated()) {
            for (index, watch) in self.watches.iter_mut().enumerate() {
                let refused = signal.is_some_and(|signal| signal as usize == index);
                watch.noise.learn(refused);
            }
        }
    }

    /// High noise may hide a limit, so it is measured again when it is old or has grown.
    pub(super) fn recalibrate_if_due(&mut self, context: &mut Context<'_>) {
        let seen = context.seen;
        let is_old = seen.now >= self.calibrated_at + CALIBRATION_LIFETIME;
        let is_due = |noise: &&Noise| {
            (is_old && noise.rests_on_calibration()) || noise.has_outgrown_calibration()
        };
        let noise = self.watches.iter().map(|it| &it.noise).find(is_due);
        let Some(noise) = noise.filter(|_| self.calibration.is_none()) else {
            return;
        };
        let sent = context.traffic.rate();
        let accepted = sent * (1.0 - noise.share());
        self.calibration = Some(Calibration::new(accepted, seen.now));

        // The growth is as good as an alarm: the tolerance has been measured too high.
        if noise.has_outgrown_calibration() && context.search.tolerance().is_some() {
            let measure = Measure {
                rate: accepted / (1.0 - BELIEVED_NOISE * noise.share()),
                confidence: Confidence::Measured,
            };
            self.highest_measure = self.highest_measure.max(sent);
            context
                .search
                .step(measure, seen.ticket.into(), 0.0, seen.now);
        }
    }

    fn count_in_calibration(&mut self, signal: Option<Signal>, context: &mut Context<'_>) {
        let seen = context.seen;
        let Some(calibration) = &mut self.calibration else {
            return;
        };
        let Some(tallies) = calibration.count(seen, signal) else {
            return;
        };
        let has_seen_retries = seen.can_be_retried && calibration.has_seen_retries(seen.now);
        let has_cures = self.watches.iter().any(|it| it.cures.come_at_any_pace());
        let mut found_more = calibration.is_thorough() && has_cures;
        for (watch, tally) in self.watches.iter_mut().zip(tallies) {
            if !watch.noise.calibrate(tally) || watch.is_masked() {
                continue;
            }
            found_more = true;
            // Noise that no retry cures is of broken URLs, and may mask a limit.
            if has_seen_retries && !watch.cures.are_in_calibrations() {
                watch.noise.broken_urls.assume(tally);
                self.highest_measure = 0.0;
            }
        }
        self.end_calibration(found_more, context);
    }

    pub(super) fn end_calibration(&mut self, found_more_noise: bool, context: &mut Context<'_>) {
        let seen = context.seen;
        self.calibration = None;
        self.calibrated_at = seen.now;
        self.change(seen.now);
        if found_more_noise {
            self.slots = None;
            context
                .search
                .restore(self.highest_measure, seen.ticket, seen.now);
        } else {
            context.search.confirm(seen.ticket, seen.now);
        }
        self.highest_measure = 0.0;
    }
}
