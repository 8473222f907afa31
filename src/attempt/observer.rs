//! Listeners to an attempt, and the reports that they receive.

use std::{
    any::TypeId,
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use crate::gateway::status::GatewayStatus;

/// Receives events about an attempt from other layers. Add one with
/// [`Attempt::observe`](crate::Attempt::observe).
///
/// A method can be called from any thread, and after the attempt has ended. It must not block.
pub trait Observer: Send + Sync {
    /// Called when the connection to the gateway has carried `count` more bytes, in either
    /// direction.
    fn on_bytes(&self, count: u64) {
        let _ = count;
    }

    /// Called with the same bytes and the name of their tier, if `GatewayAuthLayer` has tiers.
    fn on_tier_bytes(&self, tier: &str, count: u64) {
        let _ = (tier, count);
    }

    /// Called when a dial for the request's route has been used, or has ended unused.
    fn on_dial(&self, dial: &DialReport) {
        let _ = dial;
    }

    /// Called with the pace of the request's host, after its result has been counted.
    fn on_pace(&self, pace: &Pace) {
        let _ = pace;
    }

    /// Called with the state of the request's route.
    fn on_route_state(&self, state: RouteState) {
        let _ = state;
    }

    /// Called when a page has been compared with its host's others, and something has come of it.
    fn on_lookalike(&self, event: LookalikeEvent) {
        let _ = event;
    }

    /// Called with the state of the gateway, after the request's result has been counted.
    fn on_gateway(&self, status: &GatewayStatus) {
        let _ = status;
    }
}

/// An attempt's observers, at most one of each type. Clones are cheap.
#[derive(Clone, Default)]
pub(crate) struct Observers(Arc<[Entry]>);

type Entry = (TypeId, Arc<dyn Observer>);

impl Observers {
    pub(super) fn insert<O: Observer + 'static>(&mut self, observer: Arc<O>) {
        self.extend(&Self(Arc::new([(TypeId::of::<O>(), observer)])));
    }

    /// Adds all of `others`, in place of any of the same type.
    pub(super) fn extend(&mut self, others: &Self) {
        let is_kept = |(kind, _): &&Entry| others.0.iter().all(|(other, _)| other != kind);
        let kept = self.0.iter().filter(is_kept);
        self.0 = kept.chain(&*others.0).cloned().collect();
    }

    pub(crate) fn downgrade(&self) -> WeakObservers {
        let weak = |(kind, observer): &Entry| (*kind, Arc::downgrade(observer));
        WeakObservers(self.0.iter().map(weak).collect())
    }

    fn each(&self, tell: impl Fn(&dyn Observer)) {
        for (_, observer) in &*self.0 {
            tell(&**observer);
        }
    }
}

/// Weak references to observers.
#[derive(Default)]
pub(crate) struct WeakObservers(Vec<(TypeId, Weak<dyn Observer>)>);

impl WeakObservers {
    pub(crate) fn upgrade(&self) -> Observers {
        let strong = |(kind, observer): &(TypeId, Weak<_>)| Some((*kind, observer.upgrade()?));
        Observers(self.0.iter().filter_map(strong).collect())
    }
}

impl Observer for Observers {
    fn on_bytes(&self, count: u64) {
        self.each(|observer| observer.on_bytes(count));
    }

    fn on_tier_bytes(&self, tier: &str, count: u64) {
        self.each(|observer| observer.on_tier_bytes(tier, count));
    }

    fn on_dial(&self, dial: &DialReport) {
        self.each(|observer| observer.on_dial(dial));
    }

    fn on_pace(&self, pace: &Pace) {
        self.each(|observer| observer.on_pace(pace));
    }

    fn on_route_state(&self, state: RouteState) {
        self.each(|observer| observer.on_route_state(state));
    }

    fn on_lookalike(&self, event: LookalikeEvent) {
        self.each(|observer| observer.on_lookalike(event));
    }

    fn on_gateway(&self, status: &GatewayStatus) {
        self.each(|observer| observer.on_gateway(status));
    }
}

/// The state of a route's circuit breaker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum RouteState {
    /// Requests are allowed, and enough of them succeed.
    #[default]
    Healthy,
    /// Requests are allowed, but too many of them fail.
    Degraded,
    /// Only probes are allowed.
    Open,
}

impl RouteState {
    /// The name in snake case, as it appears in events.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Degraded => "degraded",
            Self::Open => "open",
        }
    }
}

impl fmt::Display for RouteState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// The outcome of one dial to the gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DialReport {
    pub(crate) outcome: DialOutcome,
    pub(crate) setup_time: Option<Duration>,
    pub(crate) is_rival: bool,
}

impl DialReport {
    /// Whether the dial served a request.
    pub fn outcome(&self) -> DialOutcome {
        self.outcome
    }

    /// How long it took until the connection was ready, if it ever was.
    pub fn setup_time(&self) -> Option<Duration> {
        self.setup_time
    }

    /// Whether it was started to race a slow dial.
    pub fn is_rival(&self) -> bool {
        self.is_rival
    }
}

/// Whether a dial served a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DialOutcome {
    /// Its connection was handed to an HTTP client.
    Used,
    /// It lost a race, its request was cancelled, or its tunnel was closed while it waited.
    Wasted,
    /// It ended in an error.
    Failed,
}

impl DialOutcome {
    #[cfg(feature = "stats")]
    pub(crate) const ALL: [Self; 3] = [Self::Used, Self::Wasted, Self::Failed];

    /// The name in snake case, as it appears in metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Used => "used",
            Self::Wasted => "wasted",
            Self::Failed => "failed",
        }
    }
}

impl fmt::Display for DialOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// A step in finding block pages that no rule names. See [`Rules::lookalikes`](crate::Rules::lookalikes).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LookalikeEvent {
    /// An extra request is sent, to see what another exit is shown.
    Asked,
    /// A page is delivered, and marked as a lookalike.
    Marked,
    /// A page is refused as a block.
    Blocked,
    /// A block page has been learned, and is refused on sight from now on.
    Learned,
}

impl LookalikeEvent {
    #[cfg(feature = "stats")]
    pub(crate) const ALL: [Self; 4] = [Self::Asked, Self::Marked, Self::Blocked, Self::Learned];

    /// The name in snake case, as it appears in metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Asked => "asked",
            Self::Marked => "marked",
            Self::Blocked => "blocked",
            Self::Learned => "learned",
        }
    }
}

/// A host's current rate limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pace {
    pub(crate) rate: Option<f64>,
    pub(crate) learned: Option<LearnedLimit>,
}

impl Pace {
    /// The host's limit in requests per second, from a configured rate or the adaptive pace.
    pub fn rate(&self) -> Option<f64> {
        self.rate
    }

    /// The limit that the host was found to have, if any.
    pub fn learned(&self) -> Option<LearnedLimit> {
        self.learned
    }
}

/// A limit that a site does not state, inferred from its refusals.
///
/// It prints as a conclusion, such as `limited to 20 a second; refuses with 503`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LearnedLimit {
    pub(crate) rate: Option<f64>,
    pub(crate) concurrency: Option<usize>,
    pub(crate) refusal: Refusal,
}

impl LearnedLimit {
    /// The requests per second that the site tolerates, if it limits the rate.
    pub fn rate(&self) -> Option<f64> {
        self.rate
    }

    /// The concurrent requests that the site tolerates, if it limits concurrency.
    pub fn concurrency(&self) -> Option<usize> {
        self.concurrency
    }
}

impl fmt::Display for LearnedLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("limited to ")?;
        match self.rate {
            Some(rate) if rate < 10.0 => write!(f, "{rate:.1} a second")?,
            Some(rate) => write!(f, "{rate:.0} a second")?,
            None => {}
        }
        if let Some(concurrency) = self.concurrency {
            let and = if self.rate.is_some() { " and " } else { "" };
            write!(f, "{and}{concurrency} at once")?;
        }
        write!(f, "; refuses with {}", self.refusal)
    }
}

/// How a site refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Refusal {
    /// A Rate verdict, with this status.
    Rate(u16),
    /// A 5xx.
    ServerError(u16),
    /// An Identity verdict, with this status.
    Block(u16),
    /// The connection broke after the request was sent.
    Reset,
    /// Answers came too late, or nearly.
    Timeout,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Block(..400) => f.write_str("a block page"),
            Self::Rate(status) | Self::ServerError(status) | Self::Block(status) => status.fmt(f),
            Self::Reset => f.write_str("a reset"),
            Self::Timeout => f.write_str("a timeout"),
        }
    }
}
