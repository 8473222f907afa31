//! The record of one attempt.
//!
//! hyper drops a request's extensions when it sends, and a timeout drops the inner future, so each
//! layer keeps a handle to the record.

use std::{fmt, ops::Range, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue, Request};
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::{
    bill::Bill,
    gate::{SendCheck, SendGate},
    observer::{Observer, Observers},
    phase::Phase,
};
use crate::{
    Class, Verdict,
    identity::{chain::Chain, exit::Exit, session::Retirement},
    util::secret::is_credential,
    verdict::Unfinished,
};

/// How many forks an attempt remembers. Only a request that is kept as a template has more.
const MAX_FORKS: usize = 16;

/// One try at sending a request. It is in the request's extensions, and clones share it.
///
/// `IdentityRetryLayer` starts a new one for each try. Without it, the first layer that needs one
/// adds it. See the [module docs](crate::attempt).
#[derive(Clone)]
pub struct Attempt(Arc<Record>);

struct Record {
    facts: Facts,
    state: Mutex<State>,
}

type OnConclusion = Box<dyn FnOnce(&Verdict) + Send>;

/// A parent's lock may be held while a fork's is taken, and never the reverse.
pub(super) struct State {
    phase: Phase,
    /// The stages that have seen the request, the outermost first. That one concludes it.
    pub(super) stages: Vec<Stage>,
    pub(super) exit: Option<Exit>,
    pub(super) gate: Option<Arc<dyn SendGate>>,
    /// The gate was set for a parent, so its slot is not this attempt's alone.
    pub(super) has_parents_gate: bool,
    pub(super) checks: Vec<SendCheck>,
    pub(super) on_conclusion: Vec<OnConclusion>,
    observers: Observers,
    is_metered: bool,
    /// The credentials that were sent, which a response could quote.
    secrets: Vec<HeaderValue>,
    pub(super) timing: Timing,
    /// The first verdict that a layer gave it.
    pub(super) verdict: Option<Verdict>,
    /// The oldest first.
    pub(super) forks: Vec<Attempt>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Timing {
    /// How long it has waited for its host's slot, rate and pause, below the limiter.
    pub(crate) held_back: Duration,
    /// When the request was handed to a connection, if the transport says so.
    pub(crate) sent_at: Option<Instant>,
    /// How long it may take, once it has had to wait.
    pub(crate) timeout: Option<Duration>,
    pub(crate) has_timed_out: bool,
}

/// What `IdentityRetryLayer` knows of an attempt when it starts it.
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
    /// The verdict on the attempt before this one.
    pub(crate) previous: Option<Verdict>,
    /// When the request first failed, and when it last did.
    pub(crate) failed_at: Option<(Instant, Instant)>,
    /// The class of the failure that this attempt retries, or for which its flow has restarted.
    #[cfg_attr(not(feature = "stats"), allow(dead_code))]
    pub(crate) cause: Option<Class>,
    /// From the request's start to its deadline, if it has one.
    pub(crate) time_allowed: Option<Range<Instant>>,
    /// Whether another attempt can follow this one.
    pub(crate) can_be_retried: bool,
    /// Whether it can do so even if the site has answered this one.
    pub(crate) can_be_repeated: bool,
    /// The index of the cheapest tier that has not failed the request.
    pub(crate) lowest_tier: usize,
    /// It starts at random, and grows by one with each attempt, so that they get different addresses.
    pub(crate) turn: Option<u64>,
    /// It is sent to compare its answer with a doubted page, and so needs a new exit.
    pub(crate) is_question: bool,
    pub(crate) retirement: Retirement,
    /// The bill that the request's attempts share.
    pub(crate) bill: Option<Bill>,
}

/// A layer's step that runs once per attempt. If a request reaches the same stage twice, a layer
/// above has sent a copy of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Retry,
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
            None => Self::new(Facts::default()).attach(request),
        }
    }

    /// Creates a separate attempt for a copy of the request, for a layer that sends it twice.
    ///
    /// The fork has its own phase and exit. It keeps the number, deadline and observers, shares the
    /// slot, and obeys the same rate and pause. This attempt counts as sent once either of them is.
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

    /// Whether `IdentityRetryLayer` made the attempt, and so can make another.
    ///
    /// Only then is a bad certificate tried on another exit, a request that the site did not process
    /// sent again, or a rotating request's tunnel kept for a redirect.
    pub fn can_be_retried(&self) -> bool {
        self.0.facts.can_be_retried
    }

    /// How far the attempt, or any fork of it, has got.
    pub fn phase(&self) -> Phase {
        let state = self.state();
        let forks = state.forks.iter().map(Self::phase);
        forks.fold(state.phase, Phase::max)
    }

    /// Reports how far the attempt has got. Report [`Phase::Sent`] before you pass the request on.
    pub fn set_phase(&self, phase: Phase) {
        self.state().phase = phase;
    }

    /// The exit that `GatewayAuthLayer` chose, once it has. With forks, this is the latest fork's
    /// exit.
    pub fn exit(&self) -> Option<Exit> {
        let state = self.state();
        let latest = state.forks.iter().rev().find_map(Self::exit);
        latest.or_else(|| state.exit.clone())
    }

    /// Adds an observer, in place of any other of its type.
    pub fn observe<O: Observer + 'static>(&self, observer: Arc<O>) {
        self.state().observers.insert(observer);
    }

    /// Reports bytes on the connection to the gateway, in either direction.
    ///
    /// Once a transport has called this, even with 0, the attempt's bytes are no longer estimated.
    pub fn record_bytes(&self, count: u64) {
        self.state().is_metered = true;
        if count > 0 {
            self.observers().on_bytes(count);
        }
    }

    /// Starts a new attempt on the request. Any existing attempt becomes its parent.
    pub(crate) fn start<B>(request: &mut Request<B>, facts: Facts) -> Self {
        let attempt = match request.extensions().get::<Self>() {
            Some(parent) => parent.fork_with(facts),
            None => Self::new(facts),
        };
        attempt.state().stages.push(Stage::Retry);
        attempt.attach(request)
    }

    /// The request's attempt, or a fork of it if a copy of the request has been at `stage` already.
    pub(crate) fn at<B>(stage: Stage, request: &mut Request<B>) -> Self {
        let attempt = Self::of(request);
        let mut state = attempt.state();
        let is_copy = state.stages.contains(&stage);
        if !is_copy {
            state.stages.push(stage);
        }
        drop(state);
        if !is_copy {
            return attempt;
        }
        tracing::trace!(target: "tower_egress", "a copy of a request gets its own attempt");
        let fork = attempt.fork(request);
        fork.state().stages.push(stage);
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

    pub(crate) fn set_exit(&self, exit: Exit) {
        self.state().exit = Some(exit);
    }

    /// Notes the credentials among a request's headers.
    pub(crate) fn note_secrets(&self, headers: &HeaderMap) {
        let secrets = headers
            .iter()
            .filter(|(name, value)| is_credential(name, value));
        self.state()
            .secrets
            .extend(secrets.map(|(_, value)| value.clone()));
    }

    pub(crate) fn note_secret(&self, secret: Option<HeaderValue>) {
        self.state().secrets.extend(secret);
    }

    pub(crate) fn secrets(&self) -> Vec<HeaderValue> {
        let state = self.state();
        let of_forks = state.forks.iter().flat_map(Self::secrets);
        of_forks.chain(state.secrets.iter().cloned()).collect()
    }

    /// Whether a transport counts the bytes of this attempt, or of a fork of it.
    pub(crate) fn is_metered(&self) -> bool {
        let state = self.state();
        state.is_metered || state.forks.iter().any(Self::is_metered)
    }

    /// The observers of this attempt and its forks.
    pub(crate) fn observers(&self) -> Observers {
        let state = self.state();
        let mut observers = state.observers.clone();
        for fork in &state.forks {
            observers.extend(&fork.observers());
        }
        observers
    }

    /// Reads or changes the attempt's times.
    pub(crate) fn timing<R>(&self, act: impl FnOnce(&mut Timing) -> R) -> R {
        act(&mut self.state().timing)
    }

    /// Tells this attempt from its forks, for as long as both exist.
    pub(super) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(super) fn own_phase(&self) -> Phase {
        self.state().phase
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    fn new(facts: Facts) -> Self {
        let state = Mutex::new(State {
            phase: Phase::Sent,
            stages: Vec::new(),
            exit: None,
            gate: None,
            has_parents_gate: false,
            checks: Vec::new(),
            on_conclusion: Vec::new(),
            observers: Observers::default(),
            is_metered: false,
            secrets: Vec::new(),
            timing: Timing::default(),
            verdict: None,
            forks: Vec::new(),
        });
        Self(Arc::new(Record { facts, state }))
    }

    fn attach<B>(self, request: &mut Request<B>) -> Self {
        request.extensions_mut().insert(self.clone());
        self
    }

    fn fork_with(&self, facts: Facts) -> Self {
        let fork = Self::new(facts);
        let mut parent = self.state();
        let mut child = fork.state();
        child.gate = parent.gate.clone();
        child.has_parents_gate = true;
        child.checks = parent.checks.clone();
        child.observers = parent.observers.clone();
        drop(child);

        let forgotten = (parent.forks.len() == MAX_FORKS).then(|| parent.forks.remove(0));
        if forgotten.is_some() {
            // That fork may have been sent.
            parent.phase = Phase::Sent;
        }
        parent.forks.push(fork.clone());
        drop(parent);
        fork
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
