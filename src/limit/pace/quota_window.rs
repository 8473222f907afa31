//! Follows a quota that the site does not state, while it answers nothing but Rate.

use super::observation::{Observation, Outcome};

/// A run of Rate verdicts that lasts this many seconds marks the end of a quota's window.
const WINDOW_END: f64 = 10.0;

/// The requests that a quota's present window has let through.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct QuotaWindow {
    began: f64,
    answers: u32,
}

impl QuotaWindow {
    /// Counts a result. Every result since `only_rate_since` has been Rate.
    pub(super) fn count(&mut self, seen: &Observation, only_rate_since: Option<f64>) {
        if seen.outcome != Outcome::Answered {
            return;
        }
        let is_refilled = only_rate_since.is_some_and(|since| seen.now - since >= WINDOW_END);
        if is_refilled || self.answers == 0 {
            *self = Self {
                began: seen.ticket.at,
                answers: 0,
            };
        }
        self.answers = self.answers.saturating_add(1);
    }

    /// What to tell the user, if the quota has been spent since `only_rate_since`.
    pub(super) fn advice(&self, only_rate_since: f64, now: f64) -> Option<String> {
        let Self { began, answers } = *self;
        let length = now - began;
        (answers > 0 && now - only_rate_since >= WINDOW_END).then(|| {
            let rate = f64::from(answers) / length;
            format!(
                "the site has allowed {answers} requests in {length:.0} s, so only a `rate` under \
                 {rate:.4} can fit its quota"
            )
        })
    }
}
