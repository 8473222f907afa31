//! The enums that make up a verdict.

use std::fmt;

/// The class of an attempt's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Class {
    /// A valid response.
    Ok,
    /// A failure that may be temporary. It is retried under the same identity.
    Transient,
    /// A request to slow down. It is waited out under the same identity.
    Rate,
    /// A block of this exit. It is retried under a new identity.
    Identity,
    /// A failure that would happen again. It is never retried.
    Terminal,
}

impl Class {
    /// In the order of their discriminants.
    #[cfg(any(feature = "dead-letter", feature = "serde", feature = "stats"))]
    pub(crate) const ALL: [Self; 5] = [
        Self::Ok,
        Self::Transient,
        Self::Rate,
        Self::Identity,
        Self::Terminal,
    ];

    /// The name in snake case, as it appears in events and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Transient => "transient",
            Self::Rate => "rate",
            Self::Identity => "identity",
            Self::Terminal => "terminal",
        }
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// Who answered, or failed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Party {
    /// The site, or the path from the exit to it.
    Site,
    /// The gateway.
    Gateway,
    /// This process.
    Local,
}

/// What a failure is attributed to. It counts against that scope only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scope {
    /// This request alone, as for a 404.
    Request,
    /// The connection, which broke. Concurrent failures on it count once against the route. It
    /// counts against a sticky session too.
    Connection,
    /// The exit. It counts against a sticky session, and once for each exit against the route.
    Exit,
    /// The host's pace. It counts against no session, and no route that has worked. Its retry
    /// spends no budget, unless the limiter suspects that the refusal would have come at any pace.
    Pace,
    /// The route: the site itself failed.
    Route,
    /// The gateway. It counts against no host, session, route or retry budget.
    Gateway,
    /// Nothing: a success, or a failure in this process.
    None,
}
