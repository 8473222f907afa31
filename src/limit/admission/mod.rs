//! One request's way through the limiter: it is passed on, takes its slot, and reports its result.

mod observe;

use std::{cmp::Reverse, pin::pin, sync::Arc, time::Duration};

use http::{HeaderMap, Request};
use parking_lot::Mutex;
use smol_str::{SmolStr, format_smolstr};
use tokio::time::{Instant, timeout};

use self::observe::Sent;
use super::{
    ceiling::MinInterval,
    detour::Pick,
    gate::{Report, Ticket},
    host::HostState,
    hosts::{HostHandle, Hosts},
    lines::{Arrival, Connection, Line, Place},
    news::announce_pause,
    outcome,
    slot::{Pending, Slot},
    waiter::{Passage, Waiter},
    window::{Lane, LaneKind},
};
use crate::{
    Attempt, Class, Error, ErrorKind, Lease, Party, Priority, Scope, Verdict,
    attempt::{
        Observer, Phase,
        gate::{Checker, Checkpoint, MAX_IDLE, SendGate},
        marks::QueueWatch,
    },
    gateway::recent::Key,
    identity::chain::Chain,
    store::replica,
    util::{
        BoxFuture,
        host::{Host, is_plain},
        time::seconds,
    },
    verdict::{Defect, Disposition, quota::Quota},
};

/// What a request tells the limiter.
pub(super) struct Description {
    /// The host under which it is limited, and that host's group if it has one.
    host: Host,
    group: Option<Host>,
    /// The host as its URL names it, for statistics.
    named_host: Host,
    country: SmolStr,
    priority: Priority,
    min_interval: Option<MinInterval>,
    lane: Lane,
    connection: Connection,
    watch: Option<QueueWatch>,
}

impl Description {
    pub(super) fn of<B>(request: &Request<B>, hosts: &Hosts, service: u64) -> Self {
        let lease = request.extensions().get::<Lease>();
        let kind = match lease.and_then(Lease::get_pool) {
            _ if request.extensions().get() == Some(&Priority::FIRST) => LaneKind::First,
            _ if is_plain(request) => LaneKind::Plain,
            Some(_) => LaneKind::Pooled,
            None => LaneKind::Other,
        };
        let named_host = Host::of(request);
        let has_tunnel = |chain: &Chain| chain.has_tunnel_to(request.uri());
        let connection = match lease.and_then(Lease::get_session) {
            Some(name) => Connection::OfSession(Key::of((name, &named_host))),
            None if Chain::of(request).is_some_and(has_tunnel) => Connection::Kept,
            None => Connection::Unknown,
        };
        let (host, group) = hosts.host_and_group(request);
        Self {
            host,
            group,
            named_host,
            country: Lease::country_of(request).into(),
            priority: Priority::of(request),
            min_interval: request.extensions().get().copied(),
            lane: Lane { service, kind },
            connection,
            watch: request.extensions().get().cloned(),
        }
    }
}

/// Waits until a request may be passed on, and gives its attempt the gate for the rest of its way.
pub(super) async fn admit(
    hosts: Arc<Hosts>,
    request: Description,
    attempt: Attempt,
) -> Result<Admitted, Error> {
    attempt.set_phase(Phase::Queued);
    let host = hosts.get(request.group.as_ref().unwrap_or(&request.host))?;
    if let Some(interval) = request.min_interval {
        host.read(|state| state.hold_to(interval));
    }
    let facts = attempt.facts();
    let place = Place {
        priority: Reverse(request.priority),
        arrival: facts.arrival.unwrap_or_else(Instant::now),
        is_first_attempt: facts.retries == 0,
        is_new: !facts.resumed,
        number: host.read(HostState::count_arrival),
        retries: facts.retries,
    };
    let arrival = Arrival {
        place,
        lane: request.lane,
        connection: request.connection,
    };

    let mut counted = None;
    let mut count = || {
        let join = |QueueWatch(it): &_| it.join(request.named_host.as_str(), &request.country);
        counted = request.watch.as_ref().map(join);
    };
    let waited = Waiter::arrive(&host, arrival, &mut count).wait().await;
    let (passage, pick) = waited.map_err(|mut error| {
        host.advise(error.verdict_mut());
        error
    })?;
    let admission = Arc::new(Admission {
        host,
        arrival,
        route: format_smolstr!("{}/{}", request.host, request.country),
        pick,
        state: Mutex::default(),
        taking_slot: tokio::sync::Mutex::default(),
    });
    let admitted = Admitted(admission.clone());
    admission.begin(passage)?;
    drop(counted);
    attempt.set_gate(admission);
    Ok(admitted)
}

/// The limiter's own hold on an admission. Dropping it frees all that the request has, even if a
/// layer still has the attempt.
pub(super) struct Admitted(Arc<Admission>);

struct Admission {
    host: HostHandle,
    arrival: Arrival,
    /// Its host and country, since one host of a group can fail alone.
    route: SmolStr,
    /// Why it was next when it left the queue.
    pick: Pick,
    state: Mutex<State>,
    /// Copies of a request share one slot, so one of them asks for it at a time.
    taking_slot: tokio::sync::Mutex<()>,
}

/// No host is locked while this is, so nothing that it holds is dropped under its lock.
#[derive(Default)]
struct State {
    holds: Holds,
    /// When it was released, if the transport is to ask for the slot and has not yet.
    early_since: Option<Instant>,
    is_ahead: bool,
    has_requeued: bool,
    /// The ticket of its latest slot.
    ticket: Option<Ticket>,
}

#[derive(Default)]
enum Holds {
    #[default]
    Nothing,
    Pending(#[expect(dead_code, reason = "it is only held")] Pending),
    Slot(Slot),
    /// The limiter's future has ended, or has been dropped.
    Ended,
}

impl Admission {
    /// Takes what a wait has given.
    fn begin(&self, passage: Passage) -> Result<(), Error> {
        let mut state = self.state.lock();
        let holds = match passage {
            Passage::WithSlot(slot) => {
                state.ticket = Some(slot.ticket);
                Holds::Slot(slot)
            }
            Passage::Early { pending, is_ahead } => {
                state.early_since = Some(Instant::now());
                state.is_ahead = is_ahead;
                Holds::Pending(pending)
            }
        };
        drop(state);
        self.hold(holds).map(drop)
    }

    /// Returns what the request held before.
    fn hold(&self, holds: Holds) -> Result<Holds, Error> {
        let mut state = self.state.lock();
        if matches!(state.holds, Holds::Ended) {
            drop(state);
            return Err(cancelled());
        }
        Ok(std::mem::replace(&mut state.holds, holds))
    }

    fn with_slot<R>(&self, act: impl FnOnce(&mut Slot) -> R) -> Option<R> {
        match &mut self.state.lock().holds {
            Holds::Slot(slot) => Some(act(slot)),
            _ => None,
        }
    }

    async fn take_slot(&self) -> Result<(), Error> {
        let _one_at_a_time = self.taking_slot.lock().await;
        if self.with_slot(|_| ()).is_some() {
            return Ok(());
        }
        let early_since = self.state.lock().early_since.take();
        if let Some(since) = early_since {
            let setup = since.elapsed().as_secs_f64();
            (self.host).read(|state| state.window(self.arrival.lane).on_ready(setup));
        }
        let waiter = Waiter::join(&self.host, self.arrival, Line::Ready);
        let (passage, _) = waiter.wait().await?;
        self.begin(passage)
    }

    async fn pass(&self, checkpoint: Option<Checkpoint>) -> Result<(), Error> {
        let is_layer = checkpoint.is_some_and(|it| it.by == Checker::Layer);
        if is_layer && self.state.lock().early_since.is_some() {
            return Ok(());
        }
        self.take_slot().await?;
        let recheck = self.with_slot(|slot| slot.recheck());
        recheck.ok_or_else(cancelled)?.pass(checkpoint).await?;
        self.with_slot(|slot| slot.in_use_since = Some(Instant::now()));
        Ok(())
    }

    async fn wait_for_release(&self) -> Result<bool, Error> {
        let lane = self.arrival.lane;
        let has_slot = self.with_slot(|_| ()).is_some();
        // A request that could go back any number of times might never be sent.
        if has_slot || std::mem::replace(&mut self.state.lock().has_requeued, true) {
            return Ok(false);
        }
        self.host.read(|state| state.window(lane).on_stall());
        let waiter = Waiter::join(&self.host, self.arrival, Line::Release(lane));
        self.hold(Holds::Nothing)?;
        // The requests that fill the window may be waiting for this one, so its wait is bounded.
        let mut wait = pin!(waiter.wait());
        loop {
            match timeout(MAX_IDLE, &mut wait).await {
                Ok(ended) => return self.begin(ended?.0).map(|()| true),
                Err(_) if self.is_paused() => {}
                Err(_) => return Ok(false),
            }
        }
    }
}

impl SendGate for Admission {
    fn enter(self: Arc<Self>, checkpoint: Option<Checkpoint>) -> BoxFuture<Result<(), Error>> {
        Box::pin(async move { self.pass(checkpoint).await })
    }

    fn requeue(self: Arc<Self>) -> BoxFuture<Result<bool, Error>> {
        Box::pin(async move { self.wait_for_release().await })
    }

    fn leave_slot(&self) {
        if self.with_slot(|_| ()).is_none() {
            return;
        }
        let host = &self.host;
        tracing::debug!(target: "tower_egress", host = %host.name(), "a request leaves its slot");
        // The window counts the request throughout, so that no other is released in its place.
        let pending = Pending::new(host.clone(), self.arrival.lane);
        host.read(|state| state.forget_tunnel(self.arrival.connection));
        if let Ok(Holds::Slot(slot)) = self.hold(Holds::Pending(pending)) {
            slot.give_back();
        }
    }

    fn is_paused(&self) -> bool {
        let stop = |state: &mut HostState| state.gate.stop(state.clock.read(Instant::now()));
        self.host.read(stop).is_some()
    }

    fn is_ahead(&self) -> bool {
        self.state.lock().is_ahead
    }

    fn defer_slots(&self, has_room: bool) {
        (self.host).update(|state| state.window(self.arrival.lane).defer(has_room));
    }

    fn suspects_limit(self: Arc<Self>, verdict: &Verdict) -> BoxFuture<bool> {
        let refusal = outcome::refusal_of(verdict);
        let ticket = self.state.lock().ticket;
        let is_first = self.arrival.place.retries == 0;
        Box::pin(async move {
            let (Some(refusal), Some(ticket)) = (refusal, ticket) else {
                return false;
            };
            // If Redis is unavailable, this worker's own controller decides.
            replica::refresh(&self.host).await;
            self.host.read(|state| {
                let controller = state.active_controller();
                controller.suspects_limit(refusal, ticket)
                    || controller.needs_retry(refusal, is_first)
            })
        })
    }
}

impl Admitted {
    /// How long a body that nobody reads may keep the slot.
    pub(super) fn grace(&self) -> Duration {
        self.0.host.read(|state| state.limit.grace)
    }

    /// Reports the request's result to its host. If the host's pace may explain a failure, the
    /// verdict's scope becomes `Scope::Pace`. Redis frees the slot if the request is `finished`.
    pub(super) fn settle(
        &self,
        attempt: &Attempt,
        verdict: &mut Verdict,
        headers: Option<&HeaderMap>,
        finished: bool,
    ) {
        let Self(admission) = self;
        let host = &admission.host;
        let quota = headers.and_then(Quota::of);
        let observers = attempt.observers();
        let held = admission.with_slot(|slot| (slot.ticket, slot.grant.is_some()));
        let (ticket, is_shared) = held.unwrap_or_default();
        let instant = Instant::now();
        let sent = Sent::of(attempt, ticket, is_shared);
        let (effect, urgency, report, pause, news) = host.read(|state| {
            let now = state.clock.read(instant);
            let (effect, urgency) = match held {
                Some(_) => admission.observe(state, verdict, &sent),
                None => Default::default(),
            };
            verdict.wait = effect.shorter_wait.map(seconds).or(verdict.wait);
            let report = outcome::for_gate(verdict, quota, effect, &state.limit);
            if report == Report::Unsent {
                state.lines.detour.got_through(admission.pick);
            }
            if held.is_none() && verdict.party == Party::Site && verdict.status.is_some() {
                state.window(admission.arrival.lane).on_broken_promise(now);
            }
            let has_turn = held.is_some() || report != Report::Unsent;
            let pause = has_turn.then(|| state.settle(ticket, report, now));
            if is_shared {
                state.member().observers = observers.downgrade();
            }
            state.used = instant;
            (effect, urgency, report, pause.flatten(), state.news(effect))
        });

        // Redis receives the result before the next request here asks for the slot.
        if let Some(urgency) = urgency {
            replica::share(host, urgency);
        }
        admission.with_slot(|slot| {
            if let Some(grant) = &mut slot.grant {
                grant.settle(report, finished);
            }
            slot.in_use_since.take_if(|_| !verdict.sent);
        });
        host.wake();
        if let Some(wait) = pause.filter(|_| !is_shared) {
            announce_pause(host.name(), wait);
        }
        news.announce(host.name());
        observers.on_pace(&news.pace);

        if let Some(exit) = attempt.exit().filter(|_| effect.shorter_wait.is_some()) {
            exit.retire("its address had been told to wait before its first request");
        }
        if effect.is_excused {
            verdict.disposition = Disposition::Excused;
        }
        // A site's queue delays the head. A body that times out after it counts against its exit.
        let is_slow_body = verdict.defect == Some(Defect::TimedOut) && verdict.status.is_some();
        if verdict.disposition == Disposition::Refused {
            host.advise(verdict);
        } else if effect.blames_pace && verdict.class != Class::Rate && !is_slow_body {
            tracing::debug!(target: "tower_egress", host = %host.name(), %verdict, "put down to the pace");
            verdict.scope = Scope::Pace;
            verdict.noise = effect.noise;
        }
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        self.0.hold(Holds::Ended).ok();
    }
}

/// A layer has moved the request to a task of its own, which has outlived the limiter's future.
fn cancelled() -> Error {
    Error::local(ErrorKind::Transport, "the request was cancelled")
}
