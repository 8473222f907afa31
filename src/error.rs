//! The one error type of every layer.

use std::{borrow::Cow, error::Error as StdError, fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    BoxError, Class, Party, Verdict,
    util::time::later,
    verdict::{Blame, failure},
};

/// Why a request gave no validated response.
///
/// Match on [`kind`](Self::kind) to decide what to do. `Display` says what happened and names
/// the rule that failed. Neither it nor `Debug` prints headers, bodies or credentials.
pub struct Error(pub(crate) Box<Inner>);

pub(crate) struct Inner {
    pub(crate) kind: ErrorKind,
    pub(crate) reason: Option<Reason>,
    pub(crate) verdict: Verdict,
    pub(crate) attempts: Vec<Verdict>,
    pub(crate) headers: Option<HeaderMap>,
    pub(crate) body: Bytes,
    pub(crate) retry_at: Option<Instant>,
    /// Where requests that wait for an open route take turns. It closes when the route does.
    pub(crate) turns: Option<Arc<Semaphore>>,
    /// Whether the request is in a dead-letter queue, or why it is not.
    pub(crate) parked: Option<Result<(), String>>,
    pub(crate) source: Option<BoxError>,
}

/// What kind of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request would fail again: a 404, a bad certificate, a redirect loop.
    Terminal,
    /// The gateway refused the credentials, its quota is spent, or there is no password to give
    /// it. Stop the job.
    Gateway,
    /// Retries were given up. [`Error::reason`] says why.
    Exhausted,
    /// The route's circuit breaker is open.
    RouteUnavailable,
    /// The host's queue is full or too slow, the host asked for a long pause, or a store that
    /// the layer must have is unavailable.
    Overloaded,
    /// The exit of a [`flow`](crate::flow()) was blocked, or its ttl lapsed.
    SessionRetired,
    /// One attempt failed in a way that may pass, and no layer retried it.
    Transport,
    /// A request or a set-up that cannot work.
    Config,
    /// A dead-letter queue could not be read or written.
    Storage,
}

impl ErrorKind {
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
        }
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// Why retries were given up.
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
    /// The answer asked for a longer wait than is allowed.
    WaitTooLong,
    /// The request's body could not be copied.
    BodyNotCopied,
    /// The request was blocked, and nothing below can change its identity.
    FixedIdentity,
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
            Self::FixedIdentity => "the identity cannot change without GatewayAuthLayer",
        })
    }
}

impl Error {
    /// Wraps and judges another error, as the layers do with those of an inner service.
    /// An `Error` comes back as it is.
    #[cold]
    pub fn new(source: impl Into<BoxError>) -> Self {
        let source = match source.into().downcast::<Self>() {
            Ok(error) => return *error,
            Err(source) => source,
        };
        let ours = failure::chain(&*source).find_map(|cause| cause.downcast_ref::<Self>());
        let error = match ours {
            Some(Self(inner)) => Self(Box::new(Inner {
                verdict: inner.verdict.clone(),
                attempts: inner.attempts.clone(),
                headers: inner.headers.clone(),
                body: inner.body.clone(),
                turns: inner.turns.clone(),
                parked: inner.parked.clone(),
                source: None,
                ..**inner
            })),
            None => Self::judged(failure::judge(&*source)),
        };
        error.caused_by(source)
    }

    /// The gateway's refusal of a CONNECT, for a custom transport to return.
    pub fn connect_refused(status: StatusCode, headers: HeaderMap) -> Self {
        Self::judged(Verdict::of_gateway(status, &headers, false)).with_headers(headers)
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Why retries were given up, for [`ErrorKind::Exhausted`].
    pub fn reason(&self) -> Option<Reason> {
        self.0.reason
    }

    /// The verdict that ended the request.
    pub fn verdict(&self) -> &Verdict {
        &self.0.verdict
    }

    /// The verdict of each attempt that `IdentityRetryLayer` made, oldest first.
    pub fn attempts(&self) -> &[Verdict] {
        &self.0.attempts
    }

    /// The status of the last answer.
    pub fn status(&self) -> Option<StatusCode> {
        self.0.verdict.status
    }

    /// The headers of the last answer.
    pub fn headers(&self) -> Option<&HeaderMap> {
        self.0.headers.as_ref()
    }

    /// The start of the last answer's body: at most 2 KiB.
    pub fn body(&self) -> &[u8] {
        &self.0.body
    }

    /// How long from now to wait before trying again, if the site or a layer said.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0
            .retry_at
            .map(|at| at.saturating_duration_since(Instant::now()))
    }

    /// Whether the request is safely in a dead-letter queue.
    pub fn is_parked(&self) -> bool {
        matches!(self.0.parked, Some(Ok(())))
    }

    /// The error that a failed attempt is, before any layer acts on it.
    #[cold]
    pub(crate) fn judged(verdict: Verdict) -> Self {
        let fatal = verdict.party == Party::Gateway
            && verdict
                .status
                .is_some_and(|s| matches!(s.as_u16(), 401 | 402 | 407 | 509));
        let kind = match verdict.class {
            Class::Terminal if fatal => ErrorKind::Gateway,
            Class::Terminal => ErrorKind::Terminal,
            _ => ErrorKind::Transport,
        };
        Self(Box::new(Inner {
            kind,
            reason: None,
            retry_at: verdict.wait.map(|wait| later(Instant::now(), wait)),
            verdict,
            attempts: Vec::new(),
            headers: None,
            body: Bytes::new(),
            turns: None,
            parked: None,
            source: None,
        }))
    }

    /// A refusal by this process, before anything was sent.
    #[cold]
    pub(crate) fn local(kind: ErrorKind, why: impl Into<Cow<'static, str>>) -> Self {
        let lasting = matches!(
            kind,
            ErrorKind::Terminal | ErrorKind::Config | ErrorKind::Gateway
        );
        let class = if lasting {
            Class::Terminal
        } else {
            Class::Transient
        };
        let mut error = Self::judged(Verdict {
            refused: true,
            ..Verdict::new(class, Party::Local, why)
        });
        error.0.kind = kind;
        error
    }

    pub(crate) fn config(why: impl Into<Cow<'static, str>>) -> Self {
        Self::local(ErrorKind::Config, why)
    }

    pub(crate) fn caused_by(mut self, source: impl Into<BoxError>) -> Self {
        self.0.source = Some(source.into());
        self
    }

    pub(crate) fn with_headers(mut self, headers: HeaderMap) -> Self {
        self.0.headers = Some(headers);
        self
    }

    pub(crate) fn come_back_in(mut self, wait: Duration) -> Self {
        self.0.retry_at = Some(later(Instant::now(), wait));
        self
    }

    pub(crate) fn exhausted(mut self, reason: Reason) -> Self {
        (self.0.kind, self.0.reason) = (ErrorKind::Exhausted, Some(reason));
        self
    }

    /// Marks a failure that came before the request was handed over.
    pub(crate) fn unsent(mut self) -> Self {
        let verdict = &mut self.0.verdict;
        (verdict.party, verdict.sent, verdict.blame) = (Party::Local, false, Blame::Nobody);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.verdict)?;
        if self.0.kind == ErrorKind::Gateway && self.0.verdict.party == Party::Gateway {
            f.write_str("; check the account, its password and its quota")?;
        }
        if let Some(reason) = self.0.reason {
            let attempts = self.0.attempts.len();
            let plural = if attempts == 1 { "" } else { "s" };
            write!(f, "; gave up after {attempts} attempt{plural}: {reason}")?;
        }
        if let Some(Err(why)) = &self.0.parked {
            write!(f, "; the request was not parked: {why}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.0.kind)
            .field("message", &self.to_string())
            .field("source", &self.0.source)
            .finish_non_exhaustive()
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
