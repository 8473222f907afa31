//! Decides which Rate verdicts slow a host. Some sites send stray 429s that are unrelated to the
//! rate.

use super::{
    observation::{Observation, Signal},
    rate::{Confidence, RateSearch},
    traffic::Traffic,
};

/// A refusal counts as one strike, or one for each second of its wait. More than this many cause a
/// step.
const STRIKES: f64 = 4.0;
/// The part of a strike that each answer forgives, so a share of refusals under this causes no
/// step.
const FORGIVEN: f64 = 0.05;
/// Each answer also forgives this many times the noise.
const FORGIVEN_NOISE: f64 = 3.0;
/// The noise is a moving average over about this many results, and never more than `MAX_NOISE`.
const NOISE_MEMORY: f64 = 100.0;
const MAX_NOISE: f64 = 0.1;
/// It takes two refusals at a safe pace to exceed this noise. The site is then known to send stray
/// 429s, and a step for each would add up.
const STRAYS: f64 = 0.012;
/// After this many seconds with no refusal, one shows that the pace has grown past the limit.
const QUIET: f64 = 15.0;
/// A retry may be for a URL that is always refused. It takes this many in a row to blame the host.
const RETRIES_IN_A_ROW: u32 = 4;

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Stated {
    strikes: f64,
    last_refusal: f64,
    /// The share of requests that are refused even under the measured tolerance.
    noise: f64,
    /// The one step that a lone refusal with a wait may cause has been taken.
    lone_step_taken: bool,
    /// Refusals since the last answer, and whether one was of a first attempt.
    run: u32,
    run_has_first_attempt: bool,
    has_retry_passed: bool,
    /// When the latest pause ends.
    paused_until: f64,
}

impl Stated {
    /// Counts an answer to a request that is not stale.
    pub(super) fn answer(&mut self, seen: &Observation, search: &RateSearch) {
        self.run = 0;
        self.run_has_first_attempt = false;
        self.has_retry_passed |= seen.retries > 0;
        self.strikes = (self.strikes - FORGIVEN - FORGIVEN_NOISE * self.noise).max(0.0);
        self.learn_noise(search, 0.0);
    }

    /// Counts a refusal that asked for `wait` seconds, or for none with 0. Returns whether it
    /// caused a step.
    pub(super) fn refusal(
        &mut self,
        seen: &Observation,
        wait: f64,
        search: &mut RateSearch,
        traffic: &Traffic,
    ) -> bool {
        self.run = self.run.saturating_add(1);
        self.run_has_first_attempt |= seen.retries == 0;
        let is_evidence =
            self.run_has_first_attempt || self.has_retry_passed || self.run >= RETRIES_IN_A_ROW;
        let stepped = is_evidence && self.step_if_due(seen, wait, search, traffic);

        let pause_ends = seen.now + wait;
        search.count_pause((pause_ends - self.paused_until.max(seen.now)).max(0.0));
        self.paused_until = self.paused_until.max(pause_ends);
        stepped
    }

    fn step_if_due(
        &mut self,
        seen: &Observation,
        wait: f64,
        search: &mut RateSearch,
        traffic: &Traffic,
    ) -> bool {
        search.count_refusal(Signal::Rate);
        let is_first = self.last_refusal == 0.0;
        let was_quiet = seen.now - self.last_refusal > QUIET;
        self.last_refusal = seen.now;
        if search.is_stale(seen.ticket) {
            return false;
        }

        let Some(pace) = search.pace() else {
            // If the pace was lifted since the last refusal, this may be another stray.
            if !is_first && self.strike(seen, wait) {
                return false;
            }
            let mut measure = search.measure(seen.ticket, Signal::Rate, 0.0, wait, traffic);
            if is_first && traffic.is_idle() && self.strike(seen, wait) {
                measure.confidence = Confidence::Provisional;
            }
            search.first_step(measure, seen.ticket, wait, seen.now);
            return true;
        };

        self.learn_noise(search, 1.0);
        let is_lone = self.strike(seen, wait);
        let may_step_alone = if was_quiet {
            traffic.uses(pace)
        } else {
            wait > 0.0 && !self.lone_step_taken
        };
        let is_stray = was_quiet && search.is_safe() && self.noise > STRAYS;
        if is_lone && (is_stray || !may_step_alone) {
            return false;
        }
        self.lone_step_taken = is_lone && !was_quiet;
        let measure = search.measure(seen.ticket, Signal::Rate, self.noise, wait, traffic);
        search.step(measure, seen.ticket.into(), wait, seen.now);
        true
    }

    /// Returns whether the refusal may still be a stray one. Strays seldom hit one request three times.
    fn strike(&mut self, seen: &Observation, wait: f64) -> bool {
        self.strikes = (self.strikes + wait.max(1.0)).min(STRIKES + 1.0);
        self.strikes <= STRIKES && !(self.has_retry_passed && seen.retries >= 2)
    }

    /// A refusal at a pace that should be safe is not the pace's fault.
    fn learn_noise(&mut self, search: &RateSearch, refused: f64) {
        if search.is_safe() {
            self.noise = (self.noise + (refused - self.noise) / NOISE_MEMORY).min(MAX_NOISE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limit::pace::observation::Outcome;

    /// Which of these refusals, a tenth of a second apart at a measured pace, cause a step.
    fn steps(retries: &[bool]) -> Vec<bool> {
        let mut search = RateSearch::default();
        search.resume_at(10.0, 1.0);
        let mut stated = Stated::default();
        let refuse = |(&is_retry, number): (&bool, u64)| {
            let mut seen =
                Observation::example(number, 2.0 + number as f64 / 10.0, Outcome::Answered);
            seen.ticket.allowance.rate = search.pace();
            seen.retries = u32::from(is_retry);
            stated.refusal(&seen, 0.0, &mut search, &Traffic::default())
        };
        retries.iter().zip(1..).map(refuse).collect()
    }

    #[test]
    fn the_fifth_strike_is_a_step_and_retries_count_only_in_a_run() {
        assert_eq!(steps(&[false; 5]), [false, false, false, false, true]);
        assert_eq!(steps(&[true; 8]).iter().position(|step| *step), Some(7));
    }
}
