use std::time::Duration;

use hdrhistogram::Histogram;

use crate::Class;

/// Latencies are kept in these units, up to an hour.
const TICK: Duration = Duration::from_micros(100);
const LONGEST: u64 = 36_000_000;

/// One attempt, as it is counted.
pub(super) struct Sample {
    pub(super) class: Class,
    /// It gave a validated 2xx.
    pub(super) page: bool,
    /// The class of the failure that it retried.
    pub(super) retried: Option<Class>,
    pub(super) latency: Duration,
}

/// The attempts of some span of time. A ratio is `None` while it has nothing to divide by.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    attempts: [u64; 5],
    retries: [u64; 5],
    pages: u64,
    pub(super) bytes: u64,
    latency: Option<Histogram<u64>>,
}

impl Figures {
    /// How many attempts were made, retries included.
    pub fn attempts(&self) -> u64 {
        self.attempts.iter().sum()
    }

    /// How many of them got a verdict of this class.
    pub fn attempts_of(&self, class: Class) -> u64 {
        self.attempts[class as usize]
    }

    /// How many gave a validated 2xx. A redirect is a success, but not a page.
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

    /// Retries for each first attempt. A rise here is the earliest sign of trouble.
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

    /// The 95th percentile of the same.
    pub fn p95(&self) -> Option<Duration> {
        self.quantile(0.95)
    }

    /// Bytes for each attempt.
    pub fn bytes_per_request(&self) -> Option<f64> {
        ratio(self.bytes, self.attempts())
    }

    /// Bytes for each validated page: what a page costs, failures included.
    pub fn bytes_per_page(&self) -> Option<f64> {
        ratio(self.bytes, self.pages)
    }

    fn first_attempts(&self) -> u64 {
        self.attempts() - self.retries.iter().sum::<u64>()
    }

    fn quantile(&self, quantile: f64) -> Option<Duration> {
        Some(TICK * u32::try_from(self.latency.as_ref()?.value_at_quantile(quantile)).ok()?)
    }

    fn histogram(&mut self) -> Option<&mut Histogram<u64>> {
        self.latency = self.latency.take().or_else(|| Histogram::new(2).ok());
        self.latency.as_mut()
    }

    pub(super) fn count(&mut self, sample: &Sample) {
        self.attempts[sample.class as usize] += 1;
        self.pages += u64::from(sample.page);
        if let Some(class) = sample.retried {
            self.retries[class as usize] += 1;
        }
        let ticks = (sample.latency.as_micros() / TICK.as_micros()).min(LONGEST.into());
        self.histogram()
            .and_then(|histogram| histogram.record(ticks as u64).ok());
    }

    pub(super) fn add(&mut self, other: &Self) {
        for class in Class::ALL {
            self.attempts[class as usize] += other.attempts[class as usize];
            self.retries[class as usize] += other.retries[class as usize];
        }
        self.pages += other.pages;
        self.bytes = self.bytes.saturating_add(other.bytes);
        if let Some(theirs) = &other.latency {
            self.histogram()
                .and_then(|histogram| histogram.add(theirs).ok());
        }
    }
}

fn ratio(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}
