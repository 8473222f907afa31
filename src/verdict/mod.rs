//! What an attempt's result means.

pub(crate) mod failure;
pub(crate) mod quota;
pub(crate) mod wait;

use std::{borrow::Cow, fmt, time::Duration};

use http::{HeaderMap, Response, StatusCode, header::RETRY_AFTER};

use self::quota::Quota;
use crate::{Error, SessionId};

/// The five things that an attempt can mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Class {
    /// A real answer.
    Ok,
    /// A failure that may pass. It is retried under the same identity.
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
    #[cfg(any(feature = "serde", feature = "stats"))]
    pub(crate) const ALL: [Self; 5] = [
        Self::Ok,
        Self::Transient,
        Self::Rate,
        Self::Identity,
        Self::Terminal,
    ];

    /// The name in snake case, as events and metrics give it.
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

/// What a failure is held against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blame {
    /// Neither route nor session.
    Nobody,
    /// The route alone: the site itself failed.
    Route,
    /// The route and the session.
    Exit,
    /// Neither: the gateway could not be reached.
    Unreachable,
    /// Neither, nor the retry budget: the password had changed.
    StalePassword,
}

/// The judgement of one attempt. It is in the response's extensions, or in the [`Error`].
#[derive(Clone, Debug)]
pub struct Verdict {
    pub(crate) class: Class,
    pub(crate) party: Party,
    pub(crate) rule: Cow<'static, str>,
    pub(crate) status: Option<StatusCode>,
    pub(crate) wait: Option<Duration>,
    pub(crate) sent: bool,
    pub(crate) blame: Blame,
    /// A layer turned the request away, so there was no attempt.
    pub(crate) refused: bool,
    pub(crate) partial: bool,
    /// The whole body is in memory, so the site is no longer serving it.
    pub(crate) buffered: bool,
    pub(crate) attempt: u32,
    pub(crate) session: Option<SessionId>,
}

/// Headers with which gateways mark an error as their own.
const GATEWAY_HEADERS: [&str; 7] = [
    "x-brd-err-code",
    "x-brd-error",
    "x-luminati-error",
    "x-error-description",
    "x-error-message",
    "x-webshare-reason",
    "x-squid-error",
];

const BY_STATUS: &str = "status";

impl Verdict {
    /// What the attempt means.
    pub fn class(&self) -> Class {
        self.class
    }

    /// The rule that decided: `status`, a signature's name, a user's rule, or a failure's cause.
    pub fn rule(&self) -> &str {
        &self.rule
    }

    /// Who answered.
    pub fn party(&self) -> Party {
        self.party
    }

    /// The status of the answer, if one came.
    pub fn status(&self) -> Option<StatusCode> {
        self.status
    }

    /// The wait that the answer asked for.
    pub fn wait(&self) -> Option<Duration> {
        self.wait
    }

    /// Whether the site may have received the request.
    pub fn may_have_been_sent(&self) -> bool {
        self.sent
    }

    /// Whether only the start of the body was judged.
    pub fn is_partial(&self) -> bool {
        self.partial
    }

    /// Which attempt this was, from 1. On a response, that is how many attempts it took.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The session that the attempt was sent under, if its lease was sticky.
    pub fn session(&self) -> Option<SessionId> {
        self.session
    }

    pub(crate) fn new(class: Class, party: Party, rule: impl Into<Cow<'static, str>>) -> Self {
        Self {
            class,
            party,
            rule: rule.into(),
            status: None,
            wait: None,
            sent: party == Party::Site,
            blame: Blame::Nobody,
            refused: false,
            partial: false,
            buffered: false,
            attempt: 1,
            session: None,
        }
    }

    /// A failure on the way to or from the site.
    pub(crate) fn transport(rule: impl Into<Cow<'static, str>>) -> Self {
        Self {
            blame: Blame::Exit,
            ..Self::new(Class::Transient, Party::Site, rule)
        }
    }

    /// A failure to reach the gateway.
    pub(crate) fn unreachable(rule: String) -> Self {
        Self {
            blame: Blame::Unreachable,
            ..Self::new(Class::Transient, Party::Gateway, rule)
        }
    }

    /// The verdict that a layer below gave, or else the one that the head implies.
    pub(crate) fn of<B>(result: &Result<Response<B>, Error>, plain: bool) -> Cow<'_, Self> {
        match result {
            Ok(response) => match response.extensions().get() {
                Some(verdict) => Cow::Borrowed(verdict),
                None => Cow::Owned(Self::of_head(response.status(), response.headers(), plain)),
            },
            Err(error) => Cow::Borrowed(error.verdict()),
        }
    }

    /// Judges by status and headers. `plain` says that a gateway could have answered.
    #[inline]
    pub(crate) fn of_head(status: StatusCode, headers: &HeaderMap, plain: bool) -> Self {
        let mut verdict = Self::new(Class::Ok, Party::Site, BY_STATUS);
        verdict.status = Some(status);
        if status.as_u16() >= 400 {
            verdict.refusal(status, headers, plain);
        }
        verdict
    }

    fn refusal(&mut self, status: StatusCode, headers: &HeaderMap, plain: bool) {
        if plain && is_gateways(status, headers) {
            *self = Self::of_gateway(status, headers, true);
            return;
        }
        let asks_to_wait =
            || headers.contains_key(RETRY_AFTER) || Quota::of(headers).is_some_and(Quota::is_spent);
        let class = match status.as_u16() {
            429 => Class::Rate,
            403 | 413 | 503 if asks_to_wait() => Class::Rate,
            403 | 999 => Class::Identity,
            501 | 505 => Class::Terminal,
            408 | 421 | 425 | 500..=599 => Class::Transient,
            _ => Class::Terminal,
        };
        self.reclass(class, BY_STATUS, headers);
    }

    /// Puts the site's answer in another class, by `rule`.
    #[cold]
    pub(crate) fn reclass(
        &mut self,
        class: Class,
        rule: impl Into<Cow<'static, str>>,
        headers: &HeaderMap,
    ) {
        (self.class, self.rule) = (class, rule.into());
        (self.blame, self.wait) = match class {
            Class::Transient => (Blame::Route, wait::retry_after(headers)),
            Class::Identity => (Blame::Exit, None),
            Class::Rate => {
                let reset = || Quota::of(headers).filter(|quota| quota.is_spent())?.reset;
                (Blame::Nobody, wait::retry_after(headers).or_else(reset))
            }
            Class::Ok | Class::Terminal => (Blame::Nobody, None),
        };
    }

    /// Judges the gateway's own answer: to a CONNECT, or to a request that it was to `forward`.
    pub(crate) fn of_gateway(status: StatusCode, headers: &HeaderMap, forward: bool) -> Self {
        let (class, blame) = match status.as_u16() {
            429 => (Class::Rate, Blame::Nobody),
            509 => (Class::Terminal, Blame::Nobody),
            408 | 500..=599 => (Class::Transient, Blame::Exit),
            _ => (Class::Terminal, Blame::Nobody),
        };
        Self {
            status: Some(status),
            wait: wait::retry_after(headers),
            // A gateway that fails while forwarding may have passed the request on first.
            sent: forward && class == Class::Transient,
            blame,
            ..Self::new(class, Party::Gateway, BY_STATUS)
        }
    }

    /// Whether the site may have acted on the request.
    pub(crate) fn may_have_been_applied(&self) -> bool {
        self.sent
            && !self
                .status
                .is_some_and(|status| matches!(status.as_u16(), 421 | 429))
    }

    /// Whether the site itself asked to slow down.
    pub(crate) fn is_site_rate(&self) -> bool {
        self.class == Class::Rate && self.party == Party::Site
    }

    /// Whether a layer refused the request, so that it cost nothing.
    pub(crate) fn is_local_refusal(&self) -> bool {
        self.party == Party::Local && !self.sent
    }
}

/// Whether an answer to a plain http request is marked as the gateway's own.
pub(crate) fn is_gateways(status: StatusCode, headers: &HeaderMap) -> bool {
    status == StatusCode::PROXY_AUTHENTICATION_REQUIRED
        || (status.as_u16() >= 400
            && GATEWAY_HEADERS
                .iter()
                .any(|name| headers.contains_key(*name)))
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(status) = self.status else {
            return f.write_str(&self.rule);
        };
        let who = if self.party == Party::Gateway {
            "gateway"
        } else {
            "site"
        };
        write!(f, "the {who} answered {}", status.as_u16())?;
        if self.rule != BY_STATUS {
            write!(f, " ({})", self.rule)?;
        }
        Ok(())
    }
}
