//! The reports that observers receive.

use std::{fmt, time::Duration};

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
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Block(..400) => f.write_str("a block page"),
            Self::Rate(status) | Self::ServerError(status) | Self::Block(status) => status.fmt(f),
            Self::Reset => f.write_str("a reset"),
        }
    }
}
