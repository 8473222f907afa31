//! The verdict on one attempt, and what a status means.

use std::{borrow::Cow, fmt, time::Duration};

use http::{HeaderMap, StatusCode};

use tokio::time::Instant;

use super::{
    class::{Class, Party, Scope},
    quota::{Quota, asks_to_wait, retry_after},
};
use crate::SessionId;

/// The rule of a verdict that the status decided.
pub(crate) const BY_STATUS: &str = "status";
/// The rule of a verdict that the user's `status` rule decided.
pub(crate) const BY_STATUS_RULE: &str = "status rule";
/// These are about the request itself, and not about who sent it, from where, or when.
const PERMANENT_STATUSES: [u16; 11] = [400, 404, 405, 410, 411, 414, 415, 416, 422, 501, 505];

/// The judgement of one attempt. It is in the response's extensions, or in the
/// [`Error`](crate::Error).
///
/// A layer of your own can override the layers below it by replacing the verdict:
///
/// ```
/// use tower_egress::{Class, Party, Verdict};
///
/// let mut response = http::Response::new("Please sign in");
/// let verdict = Verdict::new(Class::Identity, Party::Site, "sign-in wall");
/// let verdict = verdict.with_status(response.status());
/// response.extensions_mut().insert(verdict);
/// ```
#[derive(Clone, Debug)]
pub struct Verdict {
    pub(crate) class: Class,
    pub(crate) party: Party,
    pub(crate) scope: Scope,
    pub(crate) rule: Cow<'static, str>,
    pub(crate) status: Option<StatusCode>,
    pub(crate) wait: Option<Duration>,
    pub(crate) sent: bool,
    pub(crate) disposition: Disposition,
    pub(crate) defect: Option<Defect>,
    /// It is a block on a pool's new session while others of the pool are served, or on a cheaper tier.
    /// Finding good exits is routine work, so it says nothing about the host.
    pub(crate) on_trial: bool,
    /// The request goes on with a dearer tier than the one at this index.
    pub(crate) left_tier: Option<usize>,
    /// With `Scope::Pace`: whether it would have come at any pace.
    pub(crate) noise: NoiseOdds,
    pub(crate) body: BodyRead,
    pub(crate) is_lookalike: bool,
    /// It has its attempt's number and session. One that a user's layer has made does not, at first.
    pub(crate) is_labelled: bool,
    pub(crate) attempt: u32,
    pub(crate) session: Option<SessionId>,
}

/// What a failure costs its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Disposition {
    /// It is an attempt, and its retry needs a backoff and the budget.
    Counted,
    /// It is an attempt, but its cause is gone, as when the password has changed. The retry needs no
    /// backoff or budget.
    Cured,
    /// It is an attempt, but any request would have failed, so it does not count towards
    /// `max_attempts`. The layer that says so bounds how often it does.
    Excused,
    /// As `Excused`, but the attempt might have served, and another exit is asked at once.
    Refetch,
    /// The site has said that it did not process the request, as HTTP/2 can. It is an attempt unless
    /// it becomes `Resend`.
    Unprocessed,
    /// It is no attempt, and the request is sent again at once.
    Resend,
    /// It is no attempt: the gateway could not take the request, which waits for it again.
    Requeue,
    /// It is no attempt: a layer has rejected the request.
    Refused,
}

/// Something wrong with a reply, which the layers above treat specially.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Defect {
    BadCertificate,
    /// The reply to this request, or to its TLS handshake, could not be parsed or decoded.
    UnreadableReply,
    /// Something on an HTTP/2 connection could not, which may have been another request's reply.
    #[cfg_attr(not(feature = "hyper"), allow(dead_code))]
    UnreadableConnection,
    /// The request was sent, and the reply did not come in time.
    TimedOut,
    /// A `logged_out` rule has matched, at this time.
    LoggedOut(Instant),
    /// A `gone` rule has matched.
    Gone,
    /// The body ended with its connection, and looks cut short.
    Unfinished(Unfinished),
}

/// How much of a body had been read when it was judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BodyRead {
    None,
    Start,
    /// It is in memory, so the site is no longer serving it.
    Whole,
}

/// Where a body that looks cut short ended. If it ends there again, that is how the site sends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Unfinished {
    pub(crate) length: u64,
    /// A hash of its last bytes.
    pub(crate) tail: u64,
}

/// How likely it is that a refusal, though attributed to the pace, would have come at any pace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum NoiseOdds {
    /// Its retry is free.
    #[default]
    Unlikely,
    /// Its retry is taken from the budget, but is made even if the budget is spent.
    Even,
    /// Its retry needs the budget, like any other.
    Likely,
}

impl Verdict {
    /// A verdict by `rule`, with the [`Scope`] that is usual for its class and party.
    ///
    /// The request counts as sent if the party is the site.
    pub fn new(class: Class, party: Party, rule: impl Into<Cow<'static, str>>) -> Self {
        Self {
            class,
            party,
            scope: usual_scope(class, party),
            rule: rule.into(),
            status: None,
            wait: None,
            sent: party == Party::Site,
            disposition: Disposition::Counted,
            defect: None,
            on_trial: false,
            left_tier: None,
            noise: NoiseOdds::Unlikely,
            body: BodyRead::None,
            is_lookalike: false,
            is_labelled: false,
            attempt: 1,
            session: None,
        }
    }

    /// Sets the scope that the verdict counts against.
    #[must_use]
    pub fn with_scope(mut self, scope: Scope) -> Self {
        self.scope = scope;
        self
    }

    /// Sets the status of the response.
    #[must_use]
    pub fn with_status(mut self, status: StatusCode) -> Self {
        self.status = Some(status);
        self
    }

    /// Sets the wait that the response asked for.
    #[must_use]
    pub fn with_wait(mut self, wait: Duration) -> Self {
        self.wait = Some(wait);
        self
    }

    /// The scope that the verdict counts against.
    pub fn scope(&self) -> Scope {
        self.scope
    }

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

    /// The status of the response, if there was one.
    pub fn status(&self) -> Option<StatusCode> {
        self.status
    }

    /// The wait that the response asked for.
    pub fn wait(&self) -> Option<Duration> {
        self.wait
    }

    /// Whether the site may have received the request.
    pub fn may_have_been_sent(&self) -> bool {
        self.sent
    }

    /// Whether only the start of the body was judged.
    pub fn is_partial(&self) -> bool {
        self.body == BodyRead::Start
    }

    /// Whether the page looks like those of the host's other URLs, and could not be shown to be a block.
    ///
    /// It may be an empty search, a soft 404 or an app's shell. See
    /// [`Rules::lookalikes`](crate::Rules::lookalikes).
    pub fn is_lookalike(&self) -> bool {
        self.is_lookalike
    }

    /// Which attempt this was, from 1. On a response, that is how many attempts it took.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The session that the attempt was sent under, if its lease was sticky.
    pub fn session(&self) -> Option<SessionId> {
        self.session
    }

    /// A failure on the way to or from the site.
    pub(crate) fn transport(rule: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Class::Transient, Party::Site, rule).with_scope(Scope::Exit)
    }

    /// A reply that arrived, and cannot be read. It says nothing about the route.
    pub(crate) fn unreadable(why: &str) -> Self {
        let rule = format!("the reply cannot be read: {why}");
        Self {
            defect: Some(Defect::UnreadableReply),
            ..Self::new(Class::Transient, Party::Site, rule).with_scope(Scope::Request)
        }
    }

    /// A failure to reach the gateway.
    pub(crate) fn unreachable(rule: String) -> Self {
        Self::new(Class::Transient, Party::Gateway, rule)
    }

    /// The site has not processed the request, which can be sent again without counting a failure.
    pub(crate) fn to_resend(why: &'static str) -> Self {
        Self {
            scope: Scope::None,
            disposition: Disposition::Unprocessed,
            ..Self::new(Class::Transient, Party::Local, why)
        }
    }

    /// The gateway was reached, but opened no tunnel. The exit may be the cause.
    pub(crate) fn no_tunnel(rule: String) -> Self {
        Self::new(Class::Transient, Party::Gateway, rule).with_scope(Scope::Exit)
    }

    /// Judges the site's answer by its status and headers.
    pub(crate) fn of_head(status: StatusCode, headers: &HeaderMap) -> Self {
        let mut verdict = Self::new(Class::Ok, Party::Site, BY_STATUS).with_status(status);
        if status.as_u16() >= 400 {
            verdict.reclass(class_of_refusal(status, headers), BY_STATUS, headers);
        }
        verdict
    }

    /// Reclassifies the site's response, by `rule`.
    pub(crate) fn reclass(
        &mut self,
        class: Class,
        rule: impl Into<Cow<'static, str>>,
        headers: &HeaderMap,
    ) {
        self.class = class;
        self.rule = rule.into();
        self.scope = usual_scope(class, self.party);
        self.wait = match class {
            Class::Transient => retry_after(headers),
            Class::Rate => retry_after(headers).or_else(|| Quota::wait_after_refusal(headers)),
            Class::Ok | Class::Identity | Class::Terminal => None,
        };
    }

    /// Judges the gateway's own answer: to a CONNECT, or to a request that it was to `forward`.
    pub(crate) fn of_gateway(status: StatusCode, headers: &HeaderMap, forward: bool) -> Self {
        let (class, scope) = match status.as_u16() {
            429 => (Class::Rate, Scope::Gateway),
            401 | 402 | 407 | 509 => (Class::Terminal, Scope::Gateway),
            408 | 500..=599 => (Class::Transient, Scope::Exit),
            // A gateway cannot know that a URL is dead.
            _ => (Class::Transient, Scope::Gateway),
        };
        Self {
            status: Some(status),
            wait: retry_after(headers),
            // A gateway that fails while forwarding may have passed the request on first.
            sent: forward && scope == Scope::Exit,
            scope,
            ..Self::new(class, Party::Gateway, BY_STATUS)
        }
    }

    /// The gateway's failure, once it is known that trying again now would not help.
    pub(crate) fn lasting(self) -> Self {
        Self {
            class: Class::Terminal,
            party: Party::Gateway,
            scope: Scope::Gateway,
            is_labelled: false,
            ..self
        }
    }

    /// Whether it counts as an attempt.
    pub(crate) fn is_attempt(&self) -> bool {
        use Disposition::{Refused, Requeue, Resend};
        !matches!(self.disposition, Resend | Requeue | Refused)
    }

    /// Whether it is an attempt that does not count towards `max_attempts`.
    pub(crate) fn is_excused(&self) -> bool {
        matches!(
            self.disposition,
            Disposition::Excused | Disposition::Refetch
        )
    }

    /// Whether its retry needs no backoff or budget.
    pub(crate) fn needs_no_wait(&self) -> bool {
        matches!(self.disposition, Disposition::Cured | Disposition::Refetch)
    }

    /// Whether all of the body has been read, and is in memory.
    pub fn is_buffered(&self) -> bool {
        self.body == BodyRead::Whole
    }

    pub(crate) fn has_bad_certificate(&self) -> bool {
        self.defect == Some(Defect::BadCertificate)
    }

    pub(crate) fn is_unreadable(&self) -> bool {
        matches!(
            self.defect,
            Some(Defect::UnreadableReply | Defect::UnreadableConnection)
        )
    }

    pub(crate) fn logged_out_at(&self) -> Option<Instant> {
        match self.defect {
            Some(Defect::LoggedOut(at)) => Some(at),
            _ => None,
        }
    }

    pub(crate) fn unfinished(&self) -> Option<Unfinished> {
        match self.defect {
            Some(Defect::Unfinished(unfinished)) => Some(unfinished),
            _ => None,
        }
    }

    /// Whether the site may have acted on the request.
    pub(crate) fn may_have_been_applied(&self) -> bool {
        let turned_away = matches!(
            self.status,
            Some(StatusCode::MISDIRECTED_REQUEST | StatusCode::TOO_MANY_REQUESTS)
        );
        self.sent && !turned_away
    }

    /// Whether a Terminal verdict would be the same at any later time.
    pub(crate) fn is_permanent(&self) -> bool {
        let is_listed = |status: StatusCode| PERMANENT_STATUSES.contains(&status.as_u16());
        self.is_local_refusal()
            || self.rule == BY_STATUS_RULE
            || self.defect == Some(Defect::Gone)
            || (self.party == Party::Site && self.status.is_some_and(is_listed))
    }

    /// Whether the site itself asked to slow down.
    pub(crate) fn is_site_rate(&self) -> bool {
        self.class == Class::Rate && self.party == Party::Site
    }

    /// Whether the request stopped in this process, so that it cost nothing.
    pub(crate) fn is_local_refusal(&self) -> bool {
        self.party == Party::Local && !self.sent
    }

    /// Whether this is a failure with no response, which was attributed to the site because no
    /// other cause is known.
    pub(crate) fn is_unexplained(&self) -> bool {
        self.class == Class::Transient
            && self.party == Party::Site
            && self.status.is_none()
            && matches!(self.defect, None | Some(Defect::TimedOut))
    }
}

fn usual_scope(class: Class, party: Party) -> Scope {
    match (party, class) {
        (Party::Local, _) | (_, Class::Ok) => Scope::None,
        (Party::Gateway, _) => Scope::Gateway,
        (Party::Site, Class::Transient) => Scope::Route,
        (Party::Site, Class::Rate) => Scope::Pace,
        (Party::Site, Class::Identity) => Scope::Exit,
        (Party::Site, Class::Terminal) => Scope::Request,
    }
}

/// The class of a site's status of 400 or more.
fn class_of_refusal(status: StatusCode, headers: &HeaderMap) -> Class {
    match status.as_u16() {
        // 420, 430 and 529 are some sites' equivalents of 429.
        420 | 429 | 430 | 529 => Class::Rate,
        403 | 413 | 503 if asks_to_wait(headers) => Class::Rate,
        // LinkedIn blocks with 999.
        403 | 999 => Class::Identity,
        501 | 505 => Class::Terminal,
        408 | 421 | 425 | 500..=599 => Class::Transient,
        _ => Class::Terminal,
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failure_with_no_answer_and_no_known_cause_is_unexplained() {
        let of = |class, party| Verdict::new(class, party, "a rule");
        let unexplained = of(Class::Transient, Party::Site);
        assert!(unexplained.is_unexplained());
        assert!(!of(Class::Terminal, Party::Site).is_unexplained());
        assert!(!of(Class::Transient, Party::Gateway).is_unexplained());
        let answered = unexplained.with_status(StatusCode::BAD_GATEWAY);
        assert!(!answered.is_unexplained());
    }

    #[test]
    fn a_gateway_that_fails_while_it_forwards_may_have_sent_the_request() {
        let may_have_sent = |status, forward| {
            Verdict::of_gateway(status, &HeaderMap::new(), forward).may_have_been_sent()
        };
        assert!(may_have_sent(StatusCode::BAD_GATEWAY, true));
        assert!(!may_have_sent(StatusCode::BAD_GATEWAY, false));
        assert!(!may_have_sent(StatusCode::TOO_MANY_REQUESTS, true));
    }
}
