//! Estimates the share of URLs that are always refused, from what happens to their retries.
//!
//! A limit or a blocked exit refuses a retry no more often than a first attempt, and a broken URL
//! refuses every retry. So this part of the noise is found at no cost in speed.

use super::{alarm::LEAST_EXCESS, noise::Tally};

/// The counts are halved at this many results.
const FIRST_ATTEMPTS: u32 = 600;
const RETRIES: u32 = 100;
pub(super) const LEAST_RETRIES: u32 = 10;
/// Retries are futile once this many have been refused, and none has passed.
const FUTILE_RETRIES: u32 = 20;

/// Refusals come sooner than pages. An answer that is older than them by more seconds than this may be
/// from before an outage.
const OVERTAKING: f64 = 1.0;

/// The results for one kind of refusal.
#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct BrokenUrls {
    first_attempts: Tally,
    retries: Tally,
    /// Retries that have been refused, and when the first of them was sent. They count only if the next
    /// first attempt is answered, since the whole site may be down.
    unconfirmed: u32,
    unconfirmed_since: f64,
}

impl BrokenUrls {
    pub(super) fn first_attempt(&mut self, refused: bool, sent_at: f64) {
        let confirmed = match sent_at + OVERTAKING >= self.unconfirmed_since {
            true => std::mem::take(&mut self.unconfirmed),
            false => 0,
        };
        if !refused {
            self.retries.add(Tally {
                results: confirmed,
                refusals: confirmed,
            });
        }
        self.first_attempts.count(refused);
        self.first_attempts.fade_at(FIRST_ATTEMPTS);
        self.retries.fade_at(RETRIES);
    }

    pub(super) fn retry(&mut self, refused: bool, sent_at: f64) {
        if self.unconfirmed == 0 {
            self.unconfirmed_since = sent_at;
        }
        match refused {
            true => self.unconfirmed = self.unconfirmed.saturating_add(1),
            false => self.retries.count(false),
        }
    }

    pub(super) fn do_most_retries_fail(&self) -> bool {
        self.retries.results >= LEAST_RETRIES && self.retries.share() > 0.5
    }

    pub(super) fn are_retries_futile(&self) -> bool {
        self.retries.refusals >= FUTILE_RETRIES && self.retries.refusals == self.retries.results
    }

    /// Whether a retry has passed, or none has been refused.
    pub(super) fn may_retries_pass(&self) -> bool {
        self.retries.refusals == 0 || self.retries.refusals < self.retries.results
    }

    /// Whether there are enough of them to use up the retry budget.
    pub(super) fn are_many(&self) -> bool {
        self.estimate().0 >= LEAST_EXCESS || self.do_most_retries_fail()
    }

    /// The share, and how many results it is based on.
    pub(super) fn estimate(&self) -> (f64, f64) {
        let first = self.first_attempts.share();
        // It errs low: each retry that passed counts twice, and one more is assumed.
        let refused = f64::from(self.retries.refusals);
        let passed = f64::from(self.retries.results) - refused;
        let again = refused / (refused + 2.0 * passed + 1.0);
        let share = match again > first {
            true => first * (again - first) / (1.0 - first),
            false => 0.0,
        };
        (share, self.first_attempts.results.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The estimate where these shares of URLs are broken, and of other requests are refused.
    fn estimate(broken: f64, chance: f64) -> f64 {
        let mut dice = fastrand::Rng::with_seed(1);
        let mut urls = BrokenUrls::default();
        for _ in 0..2000 {
            let is_broken = dice.f64() < broken;
            let mut refused = is_broken || dice.f64() < chance;
            urls.first_attempt(refused, 1.0);
            for _ in 0..3 {
                if refused {
                    refused = is_broken || dice.f64() < chance;
                    urls.retry(refused, 1.0);
                }
            }
        }
        urls.estimate().0
    }

    #[test]
    fn an_answer_to_an_earlier_request_does_not_show_that_the_site_is_up() {
        let mut urls = BrokenUrls::default();
        (0..FUTILE_RETRIES).for_each(|_| urls.retry(true, 2.5));
        urls.first_attempt(false, 1.0);
        assert!(!urls.are_retries_futile());
        urls.first_attempt(false, 3.0);
        assert!(urls.are_retries_futile());
    }

    #[test]
    fn only_refusals_that_stay_with_their_urls_are_counted() {
        assert_eq!(estimate(0.0, 0.3), 0.0);
        assert_eq!(estimate(0.0, 0.9), 0.0);
        assert!((estimate(0.3, 0.0) - 0.3).abs() < 0.04);
        assert!((estimate(0.3, 0.1) - 0.3).abs() < 0.08);
    }
}
