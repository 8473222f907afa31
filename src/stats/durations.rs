//! A histogram of durations.

use std::time::Duration;

use hdrhistogram::Histogram;

/// The histogram's unit.
const TICK: Duration = Duration::from_micros(100);
/// Longer durations are recorded as this, which bounds the histogram's size.
const LONGEST: Duration = Duration::from_secs(3600);

/// It is allocated on first use. Two significant `DIGITS` keep quantiles within 1%, and one within 7%.
#[derive(Clone, Debug, Default)]
pub(super) struct Durations<const DIGITS: u8>(Option<Histogram<u64>>);

impl<const DIGITS: u8> Durations<DIGITS> {
    pub(super) fn record(&mut self, time: Duration) {
        let ticks = time.min(LONGEST).as_micros() as u64 / TICK.as_micros() as u64;
        if let Some(histogram) = self.histogram() {
            histogram.record(ticks).ok();
        }
    }

    pub(super) fn add(&mut self, other: &Self) {
        if let Some(theirs) = &other.0
            && let Some(histogram) = self.histogram()
        {
            histogram.add(theirs).ok();
        }
    }

    pub(super) fn quantile(&self, quantile: f64) -> Option<Duration> {
        let ticks = self.0.as_ref()?.value_at_quantile(quantile);
        Some(TICK * u32::try_from(ticks).ok()?)
    }

    fn histogram(&mut self) -> Option<&mut Histogram<u64>> {
        if self.0.is_none() {
            self.0 = Histogram::new(DIGITS).ok();
        }
        self.0.as_mut()
    }
}
