//! The kinds of failure, and the reasons for giving up.

use std::fmt;

/// What kind of failure an [`Error`](crate::Error) is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A retry now would fail too: a 404, a 401, a bad certificate, a redirect loop.
    /// [`Error::is_permanent`](crate::Error::is_permanent) says whether it ever could pass.
    Terminal,
    /// The gateway refuses the account or has been down for too long, the spending cap is reached,
    /// the password cannot be read, or every host has a bad certificate. Stop the job.
    Gateway,
    /// The retry layer gave up. [`Error::reason`](crate::Error::reason) says why.
    Exhausted,
    /// The route's circuit breaker is open, or the site's robots.txt cannot be had.
    RouteUnavailable,
    /// The host's queue is full or too slow, the host asked for a long pause, or Redis is
    /// unavailable and fallback is off.
    Overloaded,
    /// The exit of a [`flow`](crate::flow()) was blocked, or its ttl expired.
    SessionRetired,
    /// One attempt failed in a way that may be temporary, and no layer retried it.
    Transport,
    /// The request or the configuration is invalid.
    Config,
    /// A dead-letter queue could not be read or written.
    Storage,
    /// A [shutdown](crate::shutdown) refused the request, or ended it.
    Shutdown,
    /// The site's robots.txt bars the URL.
    Disallowed,
}

impl ErrorKind {
    /// In the order of their discriminants.
    #[cfg(feature = "stats")]
    pub(crate) const ALL: [Self; 11] = [
        Self::Terminal,
        Self::Gateway,
        Self::Exhausted,
        Self::RouteUnavailable,
        Self::Overloaded,
        Self::SessionRetired,
        Self::Transport,
        Self::Config,
        Self::Storage,
        Self::Shutdown,
        Self::Disallowed,
    ];

    /// The name in snake case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Terminal => "terminal",
            Self::Gateway => "gateway",
            Self::Exhausted => "exhausted",
            Self::RouteUnavailable => "route_unavailable",
            Self::Overloaded => "overloaded",
            Self::SessionRetired => "session_retired",
            Self::Transport => "transport",
            Self::Config => "config",
            Self::Storage => "storage",
            Self::Shutdown => "shutdown",
            Self::Disallowed => "disallowed",
        }
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// Why a request was given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// Every allowed attempt was made.
    Attempts,
    /// The host's retry budget is spent.
    Budget,
    /// The deadline passed, or would have during the next wait.
    Deadline,
    /// The site may have acted on a request that is not idempotent.
    UnsafeToRepeat,
    /// The response asked for a longer wait than is allowed.
    WaitTooLong,
    /// The request's body could not be copied.
    BodyNotCopied,
    /// The request was blocked, and nothing below can change its identity.
    FixedIdentity,
    /// The gateway refuses this host or lease.
    Barred,
    /// A spending cap is reached. The error's kind is [`Gateway`](ErrorKind::Gateway).
    Spent,
    /// The host's set-up step has failed, and is not run again for a while.
    SetUp,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Attempts => "no attempts are left",
            Self::Budget => "the host's retry budget is spent",
            Self::Deadline => "the deadline leaves no time",
            Self::UnsafeToRepeat => "the request may have been applied, and is unsafe to repeat",
            Self::WaitTooLong => "the wait asked for is too long",
            Self::BodyNotCopied => "the request's body cannot be copied",
            Self::FixedIdentity => {
                "the identity cannot change without GatewayAuthLayer and a gateway"
            }
            Self::Spent => "a spending cap is reached",
            Self::SetUp => "the host's set-up step has failed",
            Self::Barred => "the gateway bars this host or lease",
        })
    }
}
