//! Counters and histograms for a span of time, and the outcomes that they count.

use std::{sync::Arc, time::Duration};

use hdrhistogram::Histogram;

use crate::{
    Class, ErrorKind,
    attempt::{DialOutcome, DialReport, LookalikeEvent, Saving},
};

/// One attempt, as it is counted.
pub(super) struct Sample {
    pub(super) class: Class,
    /// It returned a validated 2xx.
    pub(super) page: bool,
    /// It returned a 304.
    pub(super) not_modified: bool,
    pub(super) tier: Option<Arc<str>>,
    /// The class of the failure that it retried.
    pub(super) retried: Option<Class>,
    pub(super) latency: Duration,
    /// The part of that since the request was sent, if the site answered.
    pub(super) site_time: Option<Duration>,
}

/// Metrics for the attempts in a span of time. A ratio is `None` while its denominator is zero.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    attempts: [u64; Class::ALL.len()],
    retries: [u64; Class::ALL.len()],
    pub(super) requests: [u64; Outcome::COUNT],
    pages: u64,
    not_modified: u64,
    pub(super) bytes: u64,
    pub(super) estimated_bytes: u64,
    dials: [u64; DialOutcome::ALL.len()],
    raced_dials: u64,
    cache_hits: u64,
    cache_revalidations: u64,
    saved_bytes: u64,
    saved_cost: Option<f64>,
    pub(super) lookalikes: [u64; LookalikeEvent::ALL.len()],
    latency: Durations<2>,
    // Every route has these, so they are coarser, and an eighth of the size.
    setup_time: Durations<1>,
    site_time: Durations<1>,
}

impl Figures {
    /// Returns how many requests have ended, in any way, whether or not they were ever sent.
    ///
    /// This and the other request metrics need
    /// [`StatsLayer::requests`](super::StatsLayer::requests). A request counts under its first
    /// URL's host.
    pub fn requests(&self) -> u64 {
        self.requests.iter().sum()
    }

    /// Returns how many requests ended with a response, and no error from its body.
    pub fn requests_ok(&self) -> u64 {
        self.requests[Outcome::Ok.index()]
    }

    /// Returns how many requests ended with an error.
    pub fn requests_failed(&self) -> u64 {
        self.requests() - self.requests_ok() - self.requests[Outcome::Cancelled.index()]
    }

    /// Returns how many requests ended with an error of this kind.
    pub fn requests_failed_with(&self, kind: ErrorKind) -> u64 {
        self.requests[Outcome::Failed(kind).index()]
    }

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

    /// Returns how many returned 304 Not Modified, which is a success, but not a page.
    pub fn not_modified(&self) -> u64 {
        self.not_modified
    }

    /// The part of [`bytes`](Self::bytes) that is an estimate, since the transport counts none.
    pub fn estimated_bytes(&self) -> u64 {
        self.estimated_bytes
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
        self.latency.quantile(0.5)
    }

    /// The 95th percentile of the time from an attempt's start to its verdict.
    pub fn p95(&self) -> Option<Duration> {
        self.latency.quantile(0.95)
    }

    /// A quantile, from 0 to 1, of the time that a dial takes until its connection is ready, within
    /// 7%. A request does not wait for it if the tunnel was dialled ahead.
    ///
    /// This and the other dial metrics need `GatewayClient` below.
    pub fn setup_time(&self, quantile: f64) -> Option<Duration> {
        self.setup_time.quantile(quantile)
    }

    /// A quantile, from 0 to 1, of the time from sending a request on an open connection to the
    /// verdict on the site's answer, within 7%.
    pub fn site_time(&self, quantile: f64) -> Option<Duration> {
        self.site_time.quantile(quantile)
    }

    /// Returns how many dials to the gateway have ended.
    pub fn dials(&self) -> u64 {
        self.dials.iter().sum()
    }

    /// Returns how many of them ended in this way.
    pub fn dials_of(&self, outcome: DialOutcome) -> u64 {
        self.dials[outcome as usize]
    }

    /// Returns how many dials were so slow that they were raced.
    pub fn raced_dials(&self) -> u64 {
        self.raced_dials
    }

    /// Returns how often this step in finding unnamed block pages was taken.
    pub fn lookalikes(&self, event: LookalikeEvent) -> u64 {
        self.lookalikes[event as usize]
    }

    /// Returns how many requests a cache has answered with nothing sent. This and the next three need
    /// [`StatsLayer::requests`](super::StatsLayer::requests).
    pub fn cache_hits(&self) -> u64 {
        self.cache_hits
    }

    /// Returns how many it has answered after a 304.
    pub fn cache_revalidations(&self) -> u64 {
        self.cache_revalidations
    }

    /// The bytes that it has saved, going by what each page cost when it was fetched.
    pub fn saved_bytes(&self) -> u64 {
        self.saved_bytes
    }

    /// What they would have cost.
    pub fn saved_cost(&self) -> Option<f64> {
        self.saved_cost
    }

    /// Bytes per attempt.
    pub fn bytes_per_request(&self) -> Option<f64> {
        ratio(self.bytes, self.attempts())
    }

    /// Bytes per validated page: what a page costs, failures included.
    pub fn bytes_per_page(&self) -> Option<f64> {
        ratio(self.bytes, self.pages)
    }

    /// Each way in which a request has ended, with how many did.
    pub(super) fn outcomes(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let names = Outcome::all().map(Outcome::as_str);
        names.zip(self.requests).filter(|(_, count)| *count > 0)
    }

    fn first_attempts(&self) -> u64 {
        self.attempts() - self.retries.iter().sum::<u64>()
    }

    pub(super) fn count(&mut self, sample: &Sample) {
        self.attempts[sample.class as usize] += 1;
        if sample.page {
            self.pages += 1;
        }
        self.not_modified += u64::from(sample.not_modified);
        if let Some(class) = sample.retried {
            self.retries[class as usize] += 1;
        }
        self.latency.record(sample.latency);
        if let Some(time) = sample.site_time {
            self.site_time.record(time);
        }
    }

    pub(super) fn count_saving(&mut self, saving: &Saving) {
        match saving.was_revalidated {
            true => self.cache_revalidations += 1,
            false => self.cache_hits += 1,
        }
        self.add_saved(saving.bytes, saving.cost);
    }

    fn add_saved(&mut self, bytes: u64, cost: Option<f64>) {
        self.saved_bytes = self.saved_bytes.saturating_add(bytes);
        if let Some(cost) = cost {
            *self.saved_cost.get_or_insert_default() += cost;
        }
    }

    pub(super) fn count_dial(&mut self, dial: &DialReport) {
        self.dials[dial.outcome() as usize] += 1;
        self.raced_dials += u64::from(dial.is_rival());
        if let Some(time) = dial.setup_time() {
            self.setup_time.record(time);
        }
    }

    pub(super) fn add(&mut self, other: &Self) {
        for class in Class::ALL {
            self.attempts[class as usize] += other.attempts[class as usize];
            self.retries[class as usize] += other.retries[class as usize];
        }
        for (ours, theirs) in self.requests.iter_mut().zip(other.requests) {
            *ours += theirs;
        }
        self.pages += other.pages;
        self.cache_hits += other.cache_hits;
        self.cache_revalidations += other.cache_revalidations;
        self.add_saved(other.saved_bytes, other.saved_cost);
        self.not_modified += other.not_modified;
        self.estimated_bytes = self.estimated_bytes.saturating_add(other.estimated_bytes);
        self.bytes = self.bytes.saturating_add(other.bytes);
        for outcome in DialOutcome::ALL {
            self.dials[outcome as usize] += other.dials[outcome as usize];
        }
        self.raced_dials += other.raced_dials;
        for (ours, theirs) in self.lookalikes.iter_mut().zip(other.lookalikes) {
            *ours += theirs;
        }
        self.latency.add(&other.latency);
        self.setup_time.add(&other.setup_time);
        self.site_time.add(&other.site_time);
    }
}

fn ratio(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

/// The histogram's unit.
const TICK: Duration = Duration::from_micros(100);
/// Longer durations are recorded as this, which bounds the histogram's size.
const LONGEST: Duration = Duration::from_secs(3600);

/// A histogram of durations.
///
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

/// How a request ended, after all of its attempts and redirects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Ok,
    /// Its future was dropped.
    Cancelled,
    Failed(ErrorKind),
}

impl Outcome {
    pub(super) const COUNT: usize = 2 + ErrorKind::ALL.len();

    /// In the order of their indices.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let failures = ErrorKind::ALL.map(Self::Failed);
        [Self::Ok, Self::Cancelled].into_iter().chain(failures)
    }

    pub(super) fn index(self) -> usize {
        match self {
            Self::Ok => 0,
            Self::Cancelled => 1,
            Self::Failed(kind) => 2 + kind as usize,
        }
    }

    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Cancelled => "cancelled",
            Self::Failed(kind) => kind.as_str(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Outcome;

    #[test]
    fn each_outcome_has_its_own_index() {
        assert!(Outcome::all().map(Outcome::index).eq(0..Outcome::COUNT));
    }
}
