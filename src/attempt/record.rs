//! The record of one attempt.
//!
//! hyper drops a request's extensions when it sends, and a timeout drops the inner future, so each
//! layer keeps a handle to the record.

mod observing;
mod standing;

use std::{
    fmt,
    future::poll_fn,
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
    },
};

use http::{Extensions, Request, Response};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    ahead::Scout,
    bill::Bill,
    observer::Observers,
    pacer::{Checkpoint, Pacer, SendCheck},
    phase::Phase,
    stall::Stall,
};
use crate::{
    Class, Error, Scope, Verdict,
    gateway::body_meter::BodyMeter,
    identity::{chain::Chain, exit::Exit, pool::Loan, strikes::Retirement},
    verdict::Unfinished,
};

/// How many forks an attempt remembers. Only a request that is kept as a template has more.
const MAX_FORKS: usize = 16;
/// How many times a request that the site did not process is sent again at no cost. A server that
/// closes connections early may reject a request a few times; one that always does is broken.
const MAX_RESENDS: u32 = 32;

/// One try at sending a request. It is in the request's extensions, and clones share it.
///
/// `IdentityRetryLayer` starts a new one for each try. Without it, the first layer that needs one
/// adds it. See the [module docs](crate::attempt).
#[derive(Clone)]
pub struct Attempt(Arc<Record>);

struct Record {
    facts: Facts,
    phase: AtomicU8,
    /// A bit for each [`Stage`] that has seen the request.
    stages: AtomicU8,
    /// The index of the first checkpoint that the request has not passed.
    unpassed: AtomicU8,
    /// Flags that describe the result, once there is one. See `standing`.
    conclusion: AtomicU8,
    metered: AtomicBool,
    timed_out: AtomicBool,
    /// These three say whether `links` is worth locking.
    is_stalled: AtomicBool,
    has_forks: AtomicBool,
    is_observed: AtomicBool,
    /// A rotating exit has no state to keep.
    has_rotating_exit: AtomicBool,
    session_exit: OnceLock<Exit>,
    scout: OnceLock<Box<Scout>>,
    links: Mutex<Links>,
}

#[derive(Default)]
struct Links {
    pacer: Option<Arc<dyn Pacer>>,
    observers: Observers,
    /// Set if the response's body must be billed, or kept within a cap.
    body_meter: Option<BodyMeter>,
    /// When the request was handed to a connection, if the transport says so.
    sent_at: Option<Instant>,
    /// The pooled session, which is held until the attempt ends.
    loan: Option<Arc<Loan>>,
    stall: Option<Stall>,
    /// Oldest first.
    forks: Vec<Attempt>,
}

/// What is known of an attempt when it starts.
#[derive(Clone, Default)]
pub(crate) struct Facts {
    /// How many attempts at this request came before.
    pub(crate) retries: u32,
    /// How many of the request's dials the gateway has failed. These do not count as attempts.
    pub(crate) failed_dials: u32,
    /// How many times the site did not process the request. These do not count either.
    pub(crate) resends: u32,
    /// How many exits have presented a bad certificate to the request, or to its flow.
    pub(crate) bad_certificates: u32,
    /// Where the latest body that looked cut short ended.
    pub(crate) unfinished: Option<Unfinished>,
    /// When the request, or its flow, first arrived.
    pub(crate) arrival: Option<Instant>,
    /// Whether this is a retry or a later step of a flow, and so was already admitted once.
    pub(crate) resumed: bool,
    /// The class of the failure that this attempt retries.
    #[cfg_attr(not(feature = "stats"), allow(dead_code))]
    pub(crate) cause: Option<Class>,
    /// From the request's start to its deadline, if it has one.
    pub(crate) time_allowed: Option<Range<Instant>>,
    /// When failures retire a session. With `None`, they never do.
    pub(crate) retirement: Option<Retirement>,
    /// The bill that the request's attempts share.
    pub(crate) bill: Option<Bill>,
}

impl Facts {
    /// Whether `IdentityRetryLayer` made the attempt, and so may make another.
    pub(crate) fn can_be_retried(&self) -> bool {
        self.retirement.is_some()
    }
}

/// A step that runs once per attempt. If a request reaches the same stage twice, a layer above has
/// sent a copy of it.
#[derive(Clone, Copy)]
pub(crate) enum Stage {
    Limit,
    Breaker,
    #[cfg(feature = "stats")]
    Stats,
    Classify,
    Auth,
}

impl Attempt {
    /// Returns the request's attempt, adding one if it has none.
    pub fn of<B>(request: &mut Request<B>) -> Self {
        match request.extensions().get::<Self>() {
            Some(attempt) => attempt.clone(),
            None => Self::new(Facts::default(), Links::default()).attach(request),
        }
    }

    /// Creates a separate attempt for a copy of the request, for a layer that sends it twice.
    ///
    /// The fork has its own phase and exit. It keeps the number, deadline and observers, and obeys
    /// the same host limits. This attempt counts as sent once either of them is.
    pub fn fork<B>(&self, copy: &mut Request<B>) -> Self {
        self.fork_with(self.0.facts.clone()).attach(copy)
    }

    /// Returns the attempt's number, starting at 1.
    pub fn number(&self) -> u32 {
        self.0.facts.retries.saturating_add(1)
    }

    /// When the request's [deadline](crate::Retries::deadline) passes, if it has one.
    pub fn deadline(&self) -> Option<Instant> {
        self.0.facts.time_allowed.as_ref().map(|span| span.end)
    }

    /// How far the attempt, or any fork of it, has got.
    pub fn phase(&self) -> Phase {
        if !self.has_forks() {
            return self.own_phase();
        }
        let links = self.0.links.lock();
        let forks = links.forks.iter().map(Self::phase);
        forks.fold(self.own_phase(), Phase::max)
    }

    /// Reports how far the attempt has got. Report [`Phase::Sent`] before you pass the request on.
    pub fn set_phase(&self, phase: Phase) {
        self.0.phase.store(phase as u8, Relaxed);
    }

    /// The exit that `GatewayAuthLayer` chose, once it has. With forks, this is the latest fork's
    /// exit.
    pub fn exit(&self) -> Option<Exit> {
        let links = self.0.links.lock();
        let latest = links.forks.iter().rev().find_map(Self::exit);
        latest.or_else(|| self.own_exit())
    }

    /// Waits until the host's set rate and pause allow the request to be sent.
    ///
    /// Call it after any wait of your own, just before you send the request or pass it on. With no
    /// `HostLimitLayer` above, it returns at once.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Overloaded`](crate::ErrorKind::Overloaded) if the wait would be too long.
    pub async fn ready_to_send(&self) -> Result<(), Error> {
        let phase = self.own_phase();
        let mut check = self.send_check(phase);
        while !check.try_pass()? {
            poll_fn(|cx| {
                self.set_phase(Phase::Queued);
                check.poll_wait(cx)
            })
            .await;
        }
        self.set_phase(phase);
        Ok(())
    }

    /// Returns the verdict on a result, and counts a failure against its [`Scope`](crate::Scope).
    ///
    /// The verdict is the one that a layer below assigned, or else the one that the status and
    /// headers imply. A result counts once, however many layers conclude it. The built-in layers
    /// conclude each result that passes through them, so call this for one that your layer
    /// discards.
    pub fn conclude<B>(&self, result: &mut Result<Response<B>, Error>) -> Verdict {
        let response = match result {
            Ok(response) => response,
            Err(error) => {
                self.conclude_error(error);
                return error.verdict().clone();
            }
        };
        let given = response.extensions().get::<Verdict>();
        let mut verdict = match given {
            Some(verdict) if verdict.concluded => return verdict.clone(),
            Some(verdict) => verdict.clone(),
            None => Verdict::of_head(response.status(), response.headers()),
        };
        let keep = given.is_some() || verdict.class != Class::Ok;
        self.conclude_response(&mut verdict, response.extensions());
        if keep {
            response.extensions_mut().insert(verdict.clone());
        }
        verdict
    }

    /// As [`conclude`](Self::conclude), but passes the verdict by reference, since most responses
    /// already have one.
    pub(crate) fn conclude_with<B, R>(
        &self,
        result: &mut Result<Response<B>, Error>,
        act: impl FnOnce(&Verdict, &Result<Response<B>, Error>) -> R,
    ) -> R {
        if let Ok(response) = &*result
            && let Some(verdict) = response.extensions().get::<Verdict>()
            && verdict.concluded
        {
            return act(verdict, result);
        }
        let verdict = self.conclude(result);
        act(&verdict, result)
    }

    pub(crate) fn conclude_error(&self, error: &mut Error) {
        let verdict = error.verdict_mut();
        if verdict.concluded {
            return;
        }
        let phase = self.phase();
        if verdict.unprocessed && self.0.facts.resends < MAX_RESENDS {
            verdict.scope = Scope::None;
            verdict.refused = self.0.facts.can_be_retried();
        } else if verdict.is_unexplained() && phase != Phase::Sent {
            *verdict = phase.verdict(&verdict.rule);
        }
        self.charge(verdict, self.exit().as_ref());
    }

    /// `extensions` are those of the response that the verdict is on.
    pub(crate) fn conclude_response(&self, verdict: &mut Verdict, extensions: &Extensions) {
        self.charge(verdict, self.exit_of(extensions));
    }

    /// The sticky exit that a response came through.
    pub(crate) fn exit_of<'a>(&'a self, extensions: &'a Extensions) -> Option<&'a Exit> {
        // A layer may have rebuilt the response. Without forks, there is only one exit.
        let only_exit = || self.0.session_exit.get().filter(|_| !self.has_forks());
        extensions.get().or_else(only_exit)
    }

    fn charge(&self, verdict: &mut Verdict, exit: Option<&Exit>) {
        verdict.concluded = true;
        self.mark_concluded(verdict);
        verdict.attempt = self.number();
        verdict.session = exit.and_then(Exit::session);
        if verdict.class != Class::Ok {
            let is_block = verdict.class == Class::Identity && verdict.scope == Scope::Exit;
            verdict.on_trial = is_block && exit.is_some_and(Exit::is_on_trial);
            if let Some(pacer) = self.pacer() {
                pacer.review(verdict);
            }
        }
        // A layer above may still reject a page, so only the retry layer reports a sticky exit's
        // success. A pool receives every verdict, with or without that layer.
        let is_strike = verdict.class != Class::Ok && self.0.facts.can_be_retried();
        if let Some(exit) = exit
            && (is_strike || exit.pooled_name().is_some())
        {
            exit.report(verdict);
        }
    }

    /// Starts a new attempt on the request. Any existing attempt becomes its parent.
    pub(crate) fn start<B>(request: &mut Request<B>, facts: Facts) -> Self {
        let attempt = match request.extensions().get::<Self>() {
            Some(parent) => {
                parent.release_ended_forks();
                parent.fork_with(facts)
            }
            None => Self::new(facts, Links::default()),
        };
        attempt.attach(request)
    }

    /// The request's attempt, or a fork of it if a copy of the request has been at `stage` already.
    pub(crate) fn at<B>(stage: Stage, request: &mut Request<B>) -> Self {
        let bit = 1 << stage as u8;
        let attempt = Self::of(request);
        if attempt.0.stages.fetch_or(bit, Relaxed) & bit == 0 {
            return attempt;
        }
        tracing::trace!(target: "tower_egress", "a copy of a request gets its own attempt");
        let fork = attempt.fork(request);
        fork.0.stages.store(bit, Relaxed);
        fork
    }

    /// The bill that a layer above has started for the request, or else a new one.
    pub(crate) fn bill_of<B>(request: &Request<B>) -> Bill {
        let extensions = request.extensions();
        let of_attempt = (extensions.get::<Self>()).and_then(|it| it.0.facts.bill.as_ref());
        let of_chain = || extensions.get().map(Chain::bill);
        let started = of_attempt.or_else(of_chain).or_else(|| extensions.get());
        started.cloned().unwrap_or_else(Bill::new)
    }

    pub(crate) fn facts(&self) -> &Facts {
        &self.0.facts
    }

    pub(crate) fn set_pacer(&self, pacer: Arc<dyn Pacer>) {
        self.0.links.lock().pacer = Some(pacer);
    }

    /// Reports that the request is waiting for the gateway, in the poll that is under way.
    pub(crate) fn stall(&self, stall: Stall) {
        self.0.links.lock().stall = Some(stall);
        self.0.is_stalled.store(true, Relaxed);
    }

    /// Takes what the latest poll has reported. It does not count if the request stopped waiting
    /// later in that poll, or has forks, which may be on the wire.
    pub(crate) fn take_stall(&self) -> Option<Stall> {
        if !self.0.is_stalled.load(Relaxed) || self.has_forks() {
            return None;
        }
        self.0.is_stalled.store(false, Relaxed);
        let stall = self.0.links.lock().stall.take();
        stall.filter(|_| self.own_phase() == Phase::Queued)
    }

    /// Starts the rate and pause check that is made at the end of `phase`.
    pub(crate) fn send_check(&self, phase: Phase) -> SendCheck {
        let checkpoint = Checkpoint::next(phase, self.0.unpassed.load(Relaxed));
        self.0.unpassed.store(checkpoint.index() + 1, Relaxed);
        SendCheck::new(self.pacer(), checkpoint)
    }

    pub(crate) fn set_scout(&self, scout: Scout) {
        self.0.scout.set(Box::new(scout)).ok();
    }

    /// Set while a limiter above is still discovering the layers below it.
    pub(crate) fn scout(&self) -> Option<&Scout> {
        self.0.scout.get().map(Box::as_ref)
    }

    /// Notes that the request is handed to a connection. The last call counts.
    #[cfg(feature = "hyper")]
    pub(crate) fn mark_sent(&self) {
        self.0.links.lock().sent_at = Some(Instant::now());
    }

    #[cfg_attr(not(any(feature = "hyper", feature = "stats")), expect(dead_code))]
    pub(crate) fn sent_at(&self) -> Option<Instant> {
        self.0.links.lock().sent_at
    }

    pub(crate) fn mark_timed_out(&self) {
        self.0.timed_out.store(true, Relaxed);
    }

    #[cfg(feature = "hyper")]
    pub(crate) fn has_timed_out(&self) -> bool {
        self.0.timed_out.load(Relaxed)
    }

    pub(crate) fn set_loan(&self, loan: Arc<Loan>) {
        let replaced = self.0.links.lock().loan.replace(loan);
        drop(replaced);
    }

    /// The pooled session that it has borrowed. A streamed body holds this until it ends.
    pub(crate) fn loan(&self) -> Option<Arc<Loan>> {
        self.0.links.lock().loan.clone()
    }

    /// Whether a layer above `GatewayAuthLayer` will conclude the result.
    pub(crate) fn has_layer_above_auth(&self) -> bool {
        self.0.facts.can_be_retried() || self.0.stages.load(Relaxed) != 1 << Stage::Auth as u8
    }

    pub(crate) fn set_exit(&self, exit: Exit) {
        if exit.session().is_none() {
            self.0.has_rotating_exit.store(true, Relaxed);
            return;
        }
        // `Stage::Auth` forks an attempt before it could be given a second exit.
        self.0.session_exit.set(exit).ok();
    }

    fn new(facts: Facts, links: Links) -> Self {
        Self(Arc::new(Record {
            facts,
            phase: AtomicU8::new(Phase::Sent as u8),
            stages: AtomicU8::new(0),
            unpassed: AtomicU8::new(0),
            conclusion: AtomicU8::new(0),
            metered: AtomicBool::new(false),
            timed_out: AtomicBool::new(false),
            is_stalled: AtomicBool::new(false),
            has_forks: AtomicBool::new(false),
            is_observed: AtomicBool::new(!links.observers.is_empty()),
            has_rotating_exit: AtomicBool::new(false),
            session_exit: OnceLock::new(),
            scout: OnceLock::new(),
            links: Mutex::new(links),
        }))
    }

    fn attach<B>(self, request: &mut Request<B>) -> Self {
        request.extensions_mut().insert(self.clone());
        self
    }

    fn fork_with(&self, facts: Facts) -> Self {
        let mut links = self.0.links.lock();
        let inherited = Links {
            pacer: links.pacer.clone(),
            observers: links.observers.clone(),
            ..Links::default()
        };
        let fork = Self::new(facts, inherited);
        if links.forks.len() == MAX_FORKS {
            links.forks.remove(0);
            // The fork that is dropped from the list may have been sent.
            self.set_phase(Phase::Sent);
        }
        links.forks.push(fork.clone());
        self.0.has_forks.store(true, Relaxed);
        fork
    }

    fn has_forks(&self) -> bool {
        self.0.has_forks.load(Relaxed)
    }

    fn own_exit(&self) -> Option<Exit> {
        let rotating = || self.0.has_rotating_exit.load(Relaxed).then(Exit::rotating);
        self.0.session_exit.get().cloned().or_else(rotating)
    }

    fn own_phase(&self) -> Phase {
        Phase::from_index(self.0.phase.load(Relaxed))
    }

    pub(crate) fn pacer(&self) -> Option<Arc<dyn Pacer>> {
        self.0.links.lock().pacer.clone()
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt")
            .field("number", &self.number())
            .field("phase", &self.phase())
            .field("exit", &self.exit())
            .finish_non_exhaustive()
    }
}
