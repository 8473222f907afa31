//! The one error type of every layer.

mod kind;

use std::{borrow::Cow, error::Error as StdError, fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, StatusCode, Uri};
use tokio::{sync::Semaphore, time::Instant};

pub use self::kind::{ErrorKind, Reason};
use crate::{
    Bill, BoxError, Class, Party, Scope, Verdict,
    util::{time::later, url::redact_urls},
    verdict::{Disposition, failure},
};

/// The minimum interval between two tries at an open route, however many requests wait for it.
const TURN_INTERVAL: Duration = Duration::from_millis(50);

/// Why a request returned no validated response.
///
/// Match on [`kind`](Self::kind) to decide what to do. `Display` says what happened and names
/// the rule that failed. Neither it nor `Debug` prints headers, bodies, credentials or a URL's
/// query values.
pub struct Error(Box<Inner>);

struct Inner {
    kind: ErrorKind,
    reason: Option<Reason>,
    verdict: Verdict,
    attempts: Vec<Verdict>,
    uri: Option<Uri>,
    headers: Option<HeaderMap>,
    /// The reason phrase of the gateway's answer. It is shown once any secret in it is hidden.
    phrase: Option<String>,
    body: Bytes,
    bill: Option<Bill>,
    retry_at: Option<Instant>,
    outage: Option<Outage>,
    /// Whether the request is in a dead-letter queue, or why it is not.
    parked: Option<Result<(), String>>,
    source: Option<BoxError>,
}

/// The state of the open route that has refused a request.
#[derive(Clone)]
pub(crate) struct Outage {
    /// Where refused requests take turns to try again. It closes when all of them may go.
    pub(crate) turns: Arc<Semaphore>,
    /// For how long nothing had passed.
    pub(crate) lasted: Duration,
}

impl Error {
    /// Wraps and judges another error, as the layers do with those of an inner service. An `Error`
    /// is returned unchanged.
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
                uri: inner.uri.clone(),
                headers: inner.headers.clone(),
                phrase: inner.phrase.clone(),
                body: inner.body.clone(),
                bill: inner.bill.clone(),
                outage: inner.outage.clone(),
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

    /// Adds the reason phrase of the gateway's answer to a [`connect_refused`](Self::connect_refused)
    /// error. `GatewayAuthLayer` puts it in the message.
    #[must_use]
    pub fn with_reason_phrase(mut self, phrase: impl Into<String>) -> Self {
        self.0.phrase = Some(phrase.into());
        self
    }

    /// Creates the error with which your own layer rejects a request before it is sent.
    ///
    /// It does not count as an attempt, or against any host, route or session. `kind` says what the
    /// caller should do: [`Terminal`](ErrorKind::Terminal) to drop the request, or
    /// [`Overloaded`](ErrorKind::Overloaded) to park it for later.
    ///
    /// ```
    /// use tower_egress::{Error, ErrorKind};
    ///
    /// let error = Error::refused(ErrorKind::Terminal, "this customer may not fetch /cart");
    /// assert!(!error.verdict().may_have_been_sent());
    /// assert_eq!(error.to_string(), "this customer may not fetch /cart");
    /// ```
    pub fn refused(kind: ErrorKind, why: impl Into<Cow<'static, str>>) -> Self {
        Self::local(kind, why)
    }

    /// A failure to connect to the gateway, for a custom transport to return.
    ///
    /// The request was not sent, and the failure counts against no host, route or session.
    pub fn gateway_unreachable(source: impl Into<BoxError>) -> Self {
        let source = source.into();
        let cause = failure::root_cause(&*source);
        let verdict = Verdict::unreachable(format!("cannot connect to the gateway: {cause}"));
        Self::judged(verdict).caused_by(source)
    }

    /// The error for a failed attempt that you have judged yourself.
    pub fn from_verdict(verdict: Verdict) -> Self {
        Self::judged(verdict)
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Why the retry layer gave up, for [`ErrorKind::Exhausted`]. For [`ErrorKind::Gateway`], it is
    /// [`Reason::Spent`] if a spending cap is the cause.
    pub fn reason(&self) -> Option<Reason> {
        self.0.reason
    }

    /// The verdict that ended the request.
    pub fn verdict(&self) -> &Verdict {
        &self.0.verdict
    }

    /// The verdict of each attempt that `IdentityRetryLayer` made, oldest first. In a
    /// [`flow`](crate::flow()), these are the failed attempts of all its steps and restarts.
    pub fn attempts(&self) -> &[Verdict] {
        &self.0.attempts
    }

    /// Whether the failure shows that the request is not worth making again.
    ///
    /// That is so for a 400, 404, 405, 410, 411, 414, 415, 416, 422, 501 or 505, for a URL that is
    /// invalid or disallowed, and for what a `gone` or `status` rule, or a layer of your own, calls Terminal.
    /// Any other
    /// [`Terminal`](ErrorKind::Terminal) error, such as a 401 or a bad certificate, may pass later,
    /// and is parked.
    pub fn is_permanent(&self) -> bool {
        matches!(self.0.kind, ErrorKind::Terminal | ErrorKind::Disallowed)
            && self.0.verdict.is_permanent()
    }

    /// Whether the site may have acted on the request, so that sending it again could repeat that.
    pub fn may_have_been_applied(&self) -> bool {
        self.0.verdict.may_have_been_applied()
    }

    /// The URL that failed, which after a redirect is the last hop's. It needs a retry or redirect layer.
    pub fn uri(&self) -> Option<&Uri> {
        self.0.uri.as_ref()
    }

    /// The status of the last response.
    pub fn status(&self) -> Option<StatusCode> {
        self.0.verdict.status
    }

    /// The headers of the last response.
    pub fn headers(&self) -> Option<&HeaderMap> {
        self.0.headers.as_ref()
    }

    /// The body of the last response that `IdentityRetryLayer` refused.
    ///
    /// It is all that `ClassifyLayer` has read, which is the whole page up to
    /// [`body_limit`](crate::Rules::body_limit). A body that has not been read is given 250 ms and 256 KiB.
    pub fn body(&self) -> &[u8] {
        &self.0.body
    }

    /// What the request has cost, over all of its attempts and redirects. See [`Bill`].
    pub fn billed_bytes(&self) -> u64 {
        self.0.bill.as_ref().map_or(0, Bill::bytes)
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

    /// Why the request is not in a dead-letter queue, if `DeadLetterLayer` tried to park it.
    pub fn parking_failure(&self) -> Option<&str> {
        self.0.parked.as_ref()?.as_ref().err().map(String::as_str)
    }

    /// Creates the error for a failed attempt, before any layer acts on it.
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
            uri: None,
            headers: None,
            phrase: None,
            body: Bytes::new(),
            bill: None,
            outage: None,
            parked: None,
            source: None,
        }))
    }

    /// A refusal by this process, before anything was sent.
    pub(crate) fn local(kind: ErrorKind, why: impl Into<Cow<'static, str>>) -> Self {
        let lasting = matches!(
            kind,
            ErrorKind::Terminal | ErrorKind::Disallowed | ErrorKind::Config | ErrorKind::Gateway
        );
        let class = if lasting {
            Class::Terminal
        } else {
            Class::Transient
        };
        let verdict = Verdict {
            disposition: Disposition::Refused,
            ..Verdict::new(class, Party::Local, why)
        };
        Self::judged(verdict).with_kind(kind)
    }

    /// A spending cap has been reached.
    pub(crate) fn spent(why: String) -> Self {
        let mut error = Self::local(ErrorKind::Gateway, why);
        error.0.reason = Some(Reason::Spent);
        error
    }

    /// The request is to try again in its turn, and at once when `turns` is closed.
    pub(crate) fn deferred(why: &'static str, turns: Arc<Semaphore>) -> Self {
        let lasted = Duration::ZERO;
        Self::local(ErrorKind::Transport, why).with_outage(Outage { turns, lasted })
    }

    pub(crate) fn is_deferred(&self) -> bool {
        self.0.kind == ErrorKind::Transport && self.0.outage.is_some()
    }

    /// The gateway's `refusal`, once it is known to apply to only one host or lease.
    pub(crate) fn barred(refusal: Verdict) -> Self {
        Self::judged(refusal.lasting()).exhausted(Reason::Barred)
    }

    /// The gateway's latest failure, once the account is refused or the gateway was `waited` for.
    pub(crate) fn gateway_stopped(failure: Verdict, waited: Option<Duration>) -> Self {
        let mut verdict = failure.lasting();
        if let Some(waited) = waited {
            let cause = verdict.to_string();
            verdict.status = None;
            verdict.rule =
                format!("the gateway has been unavailable for {waited:?}: {cause}").into();
        }
        Self::judged(verdict).with_kind(ErrorKind::Gateway)
    }

    /// Marks an error that was copied from another request's failure. This one was never sent.
    pub(crate) fn not_attempted(mut self) -> Self {
        self.0.verdict.disposition = Disposition::Refused;
        self.0.verdict.sent = false;
        self
    }

    /// The same failure, with the headers and the source of the `original`.
    pub(crate) fn in_place_of(mut self, original: Self) -> Self {
        self.0.verdict.sent = original.0.verdict.sent;
        self.0.headers = original.0.headers;
        self.0.source = original.0.source;
        self
    }

    pub(crate) fn take_reason_phrase(&mut self) -> Option<String> {
        self.0.phrase.take()
    }

    pub(crate) fn set_uri(&mut self, uri: Uri) {
        self.0.uri = Some(uri);
    }

    pub(crate) fn set_bill(&mut self, bill: Bill) {
        self.0.bill = Some(bill);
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

    /// Sets [`retry_after`](Self::retry_after), which is also when a parked request is due.
    #[must_use]
    pub fn come_back_in(mut self, wait: Duration) -> Self {
        self.0.retry_at = Some(later(Instant::now(), wait));
        self
    }

    pub(crate) fn with_outage(mut self, outage: Outage) -> Self {
        self.0.outage = Some(outage);
        self
    }

    /// For how long nothing had passed on the route that refused the request.
    pub(crate) fn outage_length(&self) -> Duration {
        let outage = self.0.outage.as_ref();
        outage.map_or(Duration::ZERO, |outage| outage.lasted)
    }

    /// When the request is worth sending again, if the site or a layer said.
    pub(crate) fn retry_at(&self) -> Option<Instant> {
        self.0.retry_at
    }

    /// Waits until a request that was refused may try again.
    pub(crate) async fn next_turn(&self) {
        let _turn = match &self.0.outage {
            Some(outage) => match outage.turns.acquire().await {
                Ok(turn) => Some(turn),
                Err(_closed) => return,
            },
            None => None,
        };
        let soonest = Instant::now() + TURN_INTERVAL;
        let at = self.0.retry_at.map_or(soonest, |at| at.max(soonest));
        tokio::time::sleep_until(at).await;
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    pub(crate) fn set_kind(&mut self, kind: ErrorKind) {
        self.0.kind = kind;
    }

    pub(crate) fn exhausted(mut self, reason: Reason) -> Self {
        self.0.reason = Some(reason);
        self.with_kind(ErrorKind::Exhausted)
    }

    /// The same failure, with its source, under another verdict.
    pub(crate) fn rejudged(self, verdict: Verdict) -> Self {
        let mut error = Self::judged(verdict);
        error.0.source = self.0.source;
        error
    }

    pub(crate) fn verdict_mut(&mut self) -> &mut Verdict {
        &mut self.0.verdict
    }

    pub(crate) fn set_attempts(&mut self, attempts: Vec<Verdict>) {
        self.0.attempts = attempts;
    }

    pub(crate) fn set_body(&mut self, body: Bytes) {
        self.0.body = body;
    }

    #[cfg(feature = "dead-letter")]
    pub(crate) fn set_parked(&mut self, parked: Result<(), String>) {
        self.0.parked = Some(parked);
    }

    /// Marks a failure that came before the request was handed over.
    pub(crate) fn unsent(mut self) -> Self {
        let verdict = &mut self.0.verdict;
        verdict.sent = false;
        if verdict.party == Party::Site {
            verdict.party = Party::Local;
            verdict.scope = Scope::None;
        }
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.verdict)?;
        let answered = self.0.verdict.party == Party::Gateway && self.0.verdict.status.is_some();
        if self.0.kind == ErrorKind::Gateway && answered {
            f.write_str("; check the account, its password and its quota")?;
        }
        if let Some(reason @ (Reason::Barred | Reason::SetUp)) = self.0.reason {
            write!(f, "; {reason}")?;
        } else if let Some(reason) = self.0.reason.filter(|it| *it != Reason::Spent) {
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
        // A cause's own `Debug` may hold the request's URL, in any form.
        let causes = failure::chain(self).skip(1);
        let causes: Vec<_> = causes.map(|it| redact_urls(it.to_string())).collect();
        f.debug_struct("Error")
            .field("kind", &self.0.kind)
            .field("message", &self.to_string())
            .field("source", &causes)
            .finish_non_exhaustive()
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
