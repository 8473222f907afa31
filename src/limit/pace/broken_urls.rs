//! Estimates the share of URLs that are always refused.
//!
//! A limit or a blocked exit lets some retries pass, and a broken URL lets none. So the estimate counts
//! only *stretches* of requests in which no retry has passed, and more have been confirmed as refused
//! than chance explains.

use super::{alarm::LEAST_EXCESS, noise::Tally};

/// The log-likelihood ratio at which a stretch counts...
const PROVEN: f64 = 6.0;
/// ...or how many first attempts it has, if too few are refused for that.
const LONGEST_STRETCH: u32 = 100;
/// Retries are assumed to be refused by chance at least this often, since a limit can begin at any time.
const LEAST_CHANCE: f64 = 0.2;
/// The estimate is based on about this many first attempts.
const MEMORY: u32 = 600;
/// It is dropped once this many more retries have passed than have been refused, and as many as it has
/// refusals.
const CURES_TO_FORGET: u32 = 40;
/// How many refused retries can wait to be confirmed.
const MOST_UNCONFIRMED: usize = 32;

/// The results for one kind of refusal.
#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct BrokenUrls {
    /// The first attempts of the stretches that have counted.
    proven: Tally,
    /// How many more retries have passed than have been refused, since the last of them.
    cures: u32,
    stretch: Stretch,
    /// When the latest refused retries were sent. Each counts only if the next first attempt to be sent
    /// is answered, since the whole site may be refusing. They outlast a cure: on a fast host with blocked
    /// exits, one comes before any answer does.
    unconfirmed: Vec<f64>,
}

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
struct Stretch {
    follows_cure: bool,
    first_attempts: Tally,
    refused_retries: u32,
}

impl BrokenUrls {
    /// Returns whether it has ended a stretch that proves some URLs broken.
    pub(super) fn first_attempt(&mut self, refused: bool, sent_at: f64) -> bool {
        let bar = self.bar();
        let stretch = &mut self.stretch;
        stretch.first_attempts.count(refused);
        let earlier = self.unconfirmed.extract_if(.., |at| *at <= sent_at);
        let confirmed = earlier.count() as u32;
        if refused {
            return false;
        }
        stretch.refused_retries = stretch.refused_retries.saturating_add(confirmed);
        let chance = stretch.first_attempts.share().max(LEAST_CHANCE);
        let is_proven = -chance.ln() * f64::from(stretch.refused_retries) >= bar;
        let is_quiet = stretch.first_attempts.results >= LONGEST_STRETCH
            && stretch.first_attempts.share() < LEAST_EXCESS;
        if is_proven || is_quiet {
            let Stretch {
                mut first_attempts,
                follows_cure,
                ..
            } = std::mem::take(stretch);
            if !is_proven {
                first_attempts.refusals = 0;
            }
            // One that follows a cure may have a limit's refusals too.
            if !follows_cure || !self.are_many() {
                self.proven.add(first_attempts);
                self.proven.fade_at(MEMORY);
            }
            self.cures = 0;
        }
        is_proven
    }

    /// Each cure begins a stretch, and so gives chance another try. The first proof allows for that.
    fn bar(&self) -> f64 {
        match self.are_many() {
            true => PROVEN,
            false => PROVEN + f64::from(self.cures).ln_1p(),
        }
    }

    /// Counts the first attempts of a calibration in which no retry passed.
    pub(super) fn assume(&mut self, first_attempts: Tally) {
        self.proven.add(first_attempts);
        self.cures = 0;
    }

    pub(super) fn refused_retry(&mut self, sent_at: f64) {
        self.cures = self.cures.saturating_sub(1);
        if self.unconfirmed.len() < MOST_UNCONFIRMED {
            self.unconfirmed.push(sent_at);
        }
    }

    pub(super) fn answered_retry(&mut self) {
        self.restart();
        self.cures = self.cures.saturating_add(1);
        if self.cures >= CURES_TO_FORGET.max(self.proven.refusals) {
            self.proven = Tally::default();
        }
    }

    /// Drops the present stretch, since a retry has passed.
    pub(super) fn restart(&mut self) {
        self.stretch = Stretch {
            follows_cure: true,
            ..Stretch::default()
        };
    }

    pub(super) fn are_many(&self) -> bool {
        self.proven.share() >= LEAST_EXCESS
    }

    /// The share, and how many results it is based on.
    pub(super) fn estimate(&self) -> (f64, f64) {
        (self.proven.share(), self.proven.results.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Crawls a site where these shares of URLs are broken, and of other requests are refused. Returns
    /// the estimate.
    fn crawl(urls: &mut BrokenUrls, broken: f64, chance: f64) -> f64 {
        let mut dice = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let is_broken = dice.f64() < broken;
            let mut is_refused = || is_broken || dice.f64() < chance;
            let refusals = (0..4).take_while(|_| is_refused()).count();
            urls.first_attempt(refusals > 0, 1.0);
            (1..refusals).for_each(|_| urls.refused_retry(1.0));
            if (1..4).contains(&refusals) {
                urls.answered_retry();
            }
        }
        urls.estimate().0
    }

    #[test]
    fn an_answer_to_an_earlier_request_does_not_show_that_the_site_is_up() {
        let mut urls = BrokenUrls::default();
        (0..20).for_each(|_| urls.refused_retry(2.5));
        assert!(!urls.first_attempt(false, 2.4));
        assert!(urls.first_attempt(false, 3.0));
    }

    #[test]
    fn only_refusals_that_stay_with_their_urls_are_counted() {
        let estimate = |broken, chance| crawl(&mut BrokenUrls::default(), broken, chance);
        assert_eq!(estimate(0.0, 0.3), 0.0);
        assert_eq!(estimate(0.0, 0.9), 0.0);
        assert!((estimate(0.3, 0.0) - 0.3).abs() < 0.04);
        assert!((estimate(0.3, 0.1) - 0.3).abs() < 0.08);
    }

    #[test]
    fn urls_that_are_mended_are_forgotten() {
        for chance in [0.0, 0.3] {
            let urls = &mut BrokenUrls::default();
            assert!(crawl(urls, 0.3, 0.0) > 0.25);
            crawl(urls, 0.0, chance);
            assert!(!urls.are_many());
        }
    }
}
