//! The share of requests that a site refuses at any pace, as when some exits are blocked.

use super::broken_urls::BrokenUrls;

/// Up to this share is learned from ordinary traffic. More could be a limit, so it needs a
/// calibration.
pub(super) const UNTESTED_CEILING: f64 = 0.06;
/// The upper bound on the estimate, which keeps divisions by `1 - share` finite.
pub(super) const HIGHEST: f64 = 0.9;
/// The estimate is based on about this many results.
const MEMORY: f64 = 600.0;
/// Results join the estimate in blocks of this many. An alarm discards the block that it falls in.
const BLOCK: u32 = 32;

/// A count of results, and of the refusals among them.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Tally {
    pub(super) results: u32,
    pub(super) refusals: u32,
}

impl Tally {
    pub(super) fn count(&mut self, refused: bool) {
        self.results = self.results.saturating_add(1);
        self.refusals = self.refusals.saturating_add(u32::from(refused));
    }

    pub(super) fn add(&mut self, other: Self) {
        self.results = self.results.saturating_add(other.results);
        self.refusals = self.refusals.saturating_add(other.refusals);
    }

    /// Halves the counts once there are this many results.
    pub(super) fn fade_at(&mut self, results: u32) {
        if self.results >= results {
            self.results /= 2;
            self.refusals /= 2;
        }
    }

    pub(super) fn share(self) -> f64 {
        f64::from(self.refusals) / f64::from(self.results.max(1))
    }
}

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Noise {
    share: f64,
    /// How many results `share` is based on.
    weight: f64,
    /// The most that the last calibration allows it to be.
    ceiling: f64,
    block: Tally,
    /// The noise is at least their share.
    pub(super) broken_urls: BrokenUrls,
}

impl Noise {
    pub(super) fn share(&self) -> f64 {
        self.estimate().0.min(HIGHEST)
    }

    /// The share, with one standard error added.
    pub(super) fn bound(&self) -> f64 {
        let (share, weight) = self.estimate();
        (share + standard_error(share, weight)).min(HIGHEST)
    }

    /// The share, and how many results it is based on.
    fn estimate(&self) -> (f64, f64) {
        match self.broken_urls.estimate().0 > self.share {
            true => self.broken_urls.estimate(),
            false => (self.share, self.weight),
        }
    }

    /// Whether many requests are refused at any pace.
    pub(super) fn is_high(&self) -> bool {
        self.share() > UNTESTED_CEILING
    }

    /// Whether it is higher than can be accepted without a calibration.
    pub(super) fn rests_on_calibration(&self) -> bool {
        self.share > UNTESTED_CEILING.max(self.broken_urls.estimate().0)
    }

    /// Whether ordinary traffic shows more than the last calibration allows, so that a limit may have
    /// been learned as noise.
    pub(super) fn has_outgrown_calibration(&self) -> bool {
        self.rests_on_calibration() && self.share >= self.ceiling
    }

    /// Counts a result that came while the pace was not near a limit.
    pub(super) fn learn(&mut self, refused: bool) {
        self.block.count(refused);
        if self.block.results < BLOCK {
            return;
        }
        let block = std::mem::take(&mut self.block);
        self.weight = (self.weight + f64::from(BLOCK)).min(MEMORY);
        self.share += (block.share() - self.share) * f64::from(BLOCK) / self.weight;
        self.share = self.share.min(self.ceiling.max(UNTESTED_CEILING));
    }

    /// Leaves only the share of broken URLs.
    pub(super) fn forget_other_causes(&mut self) {
        self.share = 0.0;
        self.ceiling = 0.0;
    }

    pub(super) fn discard_block(&mut self) {
        self.block = Tally::default();
    }

    /// Applies a calibration's counts. Returns whether there is much more noise than was known.
    pub(super) fn calibrate(&mut self, tally: Tally) -> bool {
        let known = self.bound();
        let share = tally.share().min(HIGHEST);
        let weight = f64::from(tally.results);
        let error = standard_error(share, weight);
        self.ceiling = (share + 2.0 * error).min(HIGHEST);
        let is_higher = share - error > known;
        if is_higher || self.ceiling < self.share {
            self.share = share;
            self.weight = weight;
            self.discard_block();
        }
        is_higher
    }
}

fn standard_error(share: f64, results: f64) -> f64 {
    (share * (1.0 - share) / results.max(1.0)).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn learn_one_in(noise: &mut Noise, period: u32) {
        for number in 0..5000 {
            noise.learn(number % period == 0);
        }
    }

    #[test]
    fn only_a_calibration_lets_much_noise_be_learned() {
        let mut noise = Noise::default();
        learn_one_in(&mut noise, 4);
        assert_eq!(noise.share(), UNTESTED_CEILING);

        let tally = Tally {
            results: 60,
            refusals: 12,
        };
        assert!(noise.calibrate(tally));
        learn_one_in(&mut noise, 4);
        assert!((noise.share() - 0.25).abs() < 0.01);
        assert!(!noise.calibrate(tally));

        learn_one_in(&mut noise, 100);
        assert!(noise.share() < 0.02);
    }

    #[test]
    fn a_calibration_that_finds_much_less_noise_replaces_the_estimate() {
        let mut noise = Noise::default();
        let shares = [30, 27, 6].map(|refusals| {
            noise.calibrate(Tally {
                results: 60,
                refusals,
            });
            noise.share()
        });
        assert_eq!(shares, [0.5, 0.5, 0.1]);
        assert!((noise.bound() - 0.139).abs() < 0.001);
    }
}
