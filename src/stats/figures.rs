//! Counters and a latency histogram for a span of time.

use std::time::Duration;

use hdrhistogram::Histogram;

use crate::Class;

/// The unit of the latency histogram.
const TICK: Duration = Duration::from_micros(100);
/// Longer latencies are recorded as this, which bounds the histogram's size.
const MAX_LATENCY: Duration = Duration::from_secs(3600);
/// The histogram's precision: two digits keep quantiles within 1%.
const SIGNIFICANT_DIGITS: u8 = 2;

/// One attempt, as it is counted.
pub(super) struct Sample {
    pub(super) class: Class,
    /// It returned a validated 2xx.
    pub(super) page: bool,
    /// The class of the failure that it retried.
    pub(super) retried: Option<Class>,
    pub(super) latency: Duration,
}

/// Metrics for the attempts in a span of time. A ratio is `None` while its denominator is zero.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    attempts: [u64; Class::ALL.len()],
    retries: [u64; Class::ALL.len()],
    pages: u64,
    pub(super) bytes: u64,
    latency: Option<Histogram<u64>>,
}

impl Figures {
    /// Returns how many attempts were made, retries included.
    pub fn attempts(&self) -> u64 {
        self.attempts.iter().sum()
    }

    /// Returns how many of them got a verdict of this class.
    pub fn attempts_of(&self, class: Class) -> u64 {
        self.attempts[class as usize]
    }

    /// Returns how many returned a validated 2xx. A redirect is a success, but not a page.
    pub fn pages(&self) -> u64 {
        self.pages
    }

    /// Bytes sent and received.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The share of attempts whose verdict was Ok.
    pub fn success_rate(&self) -> Option<f64> {
        ratio(self.attempts_of(Class::Ok), self.attempts())
    }

    /// Retries per first attempt. A rise here is the earliest sign of trouble.
    pub fn retry_ratio(&self) -> Option<f64> {
        ratio(self.retries.iter().sum(), self.first_attempts())
    }

    /// The part of [`retry_ratio`](Self::retry_ratio) that followed a failure of this class.
    pub fn retry_ratio_of(&self, class: Class) -> Option<f64> {
        ratio(self.retries[class as usize], self.first_attempts())
    }

    /// The median time from an attempt's start to its verdict, within 1%.
    pub fn p50(&self) -> Option<Duration> {
        self.quantile(0.5)
    }

    /// The 95th percentile of the time from an attempt's start to its verdict.
    pub fn p95(&self) -> Option<Duration> {
        self.quantile(0.95)
    }

    /// Bytes per attempt.
    pub fn bytes_per_request(&self) -> Option<f64> {
        ratio(self.bytes, self.attempts())
    }

    /// Bytes per validated page: what a page costs, failures included.
    pub fn bytes_per_page(&self) -> Option<f64> {
        ratio(self.bytes, self.pages)
    }

    fn first_attempts(&self) -> u64 {
        self.attempts() - self.retries.iter().sum::<u64>()
    }

    fn quantile(&self, quantile: f64) -> Option<Duration> {
        let ticks = self.latency.as_ref()?.value_at_quantile(quantile);
        Some(TICK * u32::try_from(ticks).ok()?)
    }

    fn histogram(&mut self) -> Option<&mut Histogram<u64>> {
        if self.latency.is_none() {
            self.latency = Histogram::new(SIGNIFICANT_DIGITS).ok();
        }
        self.latency.as_mut()
    }

    pub(super) fn count(&mut self, sample: &Sample) {
        self.attempts[sample.class as usize] += 1;
        if sample.page {
            self.pages += 1;
        }
        if let Some(class) = sample.retried {
            self.retries[class as usize] += 1;
        }
        let ticks = sample.latency.min(MAX_LATENCY).as_micros() / TICK.as_micros();
        if let Some(histogram) = self.histogram() {
            histogram.record(ticks as u64).ok();
        }
    }

    pub(super) fn add(&mut self, other: &Self) {
        for class in Class::ALL {
            self.attempts[class as usize] += other.attempts[class as usize];
            self.retries[class as usize] += other.retries[class as usize];
        }
        self.pages += other.pages;
        self.bytes = self.bytes.saturating_add(other.bytes);
        if let Some(theirs) = &other.latency
            && let Some(histogram) = self.histogram()
        {
            histogram.add(theirs).ok();
        }
    }
}

fn ratio(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}
