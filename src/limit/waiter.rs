//! A request's progress through its host's queue.

use std::{
    sync::atomic::Ordering::Relaxed,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use http::Request;
use smol_str::SmolStr;
use tokio::time::Instant;

use super::{
    detour::Pick,
    fleet::{self, Answer},
    gate::Decision,
    host::HostState,
    hosts::Limiter,
    lanes::Lane,
    permit::{Applicant, Permit, refusal},
    queue::{Entrant, Place, Room},
    slot::{Slot, Vacancy},
    ticket::Ticket,
};
use crate::{
    Attempt, Error, ErrorKind, Lease,
    attempt::{
        ahead::Survey,
        queue_watch::{QueueGuard, QueueWatch},
    },
    identity::chain::Chain,
    util::{
        BoxFuture, Handle,
        host::Host,
        required,
        time::{Timer, later, seconds},
    },
};

pub(super) enum Arrival {
    /// With no set rate, there is nothing more to check unless the request has to wait.
    Admitted {
        slot: Slot,
        has_rate: bool,
    },
    Queued(Box<Waiter>),
}

/// What a host does with a request that arrives.
enum Reception {
    Admit(Ticket, Pick),
    Queue(Place),
    Full { max_queue: usize },
}

/// Admits a request at once, or else puts it in the queue.
pub(super) fn arrive<B>(
    limiter: Handle<Limiter>,
    request: &Request<B>,
    attempt: &Attempt,
) -> Result<Arrival, Error> {
    let now = Instant::now();
    let host = limiter.hosts.host_of(request);
    let in_fleet = limiter.hosts.fleet.is_some();
    let lease = request.extensions().get::<Lease>();
    let lane = Lane::of(request, lease, &limiter.survey);
    let lead_time = lead_time(&limiter.survey, now);
    let (reception, has_rate) = limiter.hosts.with(&host, now, |state| {
        let reception = receive(state, attempt, lane, in_fleet, now);
        if let (Reception::Admit(..), Some(lead_time)) = (&reception, lead_time) {
            state.count_departure(Duration::ZERO, lead_time, state.clock.read(now));
        }
        (reception, state.limit.rate.is_finite())
    })?;
    let country = lease.and_then(Lease::get_country);
    let applicant = Applicant {
        limiter,
        host,
        country: country.map(SmolStr::new).unwrap_or_default(),
        lane,
        retries: attempt.facts().retries,
    };
    match reception {
        Reception::Admit(ticket, pick) => {
            let permit = Permit::new(applicant, ticket, pick, None);
            let slot = Slot::new(permit, None);
            Ok(Arrival::Admitted { slot, has_rate })
        }
        Reception::Queue(place) => {
            let count = |QueueWatch(counter): &_| {
                counter.join(Host::of(request).as_str(), &applicant.country)
            };
            let counted = request.extensions().get().map(count);
            let mut waiter = Box::new(Waiter::new(applicant, place, now));
            waiter._counted = counted;
            Ok(Arrival::Queued(waiter))
        }
        Reception::Full { max_queue } => Err(overloaded(format!(
            "the queue for {} is full, at {max_queue} requests",
            applicant.host
        ))),
    }
}

fn lead_time(survey: &Survey, now: Instant) -> Option<Duration> {
    Some(survey.pipeline()?.lead_time(now))
}

fn receive(
    state: &mut HostState,
    attempt: &Attempt,
    lane: Lane,
    in_fleet: bool,
    now: Instant,
) -> Reception {
    state.forget_if_idle(now);
    state.used = now;
    let clock = state.clock.read(now);
    let decision = if in_fleet {
        state.decide_in_fleet(clock)
    } else {
        state.decide_alone(clock)
    };
    let must_wait = match decision {
        Decision::Go => !state.queue.is_empty() || state.room() != Room::Any,
        Decision::Refuse { .. } => false,
        _ => true,
    };
    // In a fleet, even a request that need not wait asks Redis from the queue.
    if decision == Decision::Go && !must_wait && !in_fleet {
        let pick = state.queue.detour.pick_of_only_request();
        return Reception::Admit(state.admit_alone(clock), pick);
    }
    let facts = attempt.facts();
    let max_queue = state.limit.max_queue;
    let may_borrow = match state.room() {
        Room::ToLend { slots } => state.queue.lanes.has_way_for(lane, slots),
        Room::Any => false,
    };
    if must_wait && !may_borrow && !facts.resumed && state.queue.len() >= max_queue {
        return Reception::Full { max_queue };
    }
    let arrival = facts.arrival.unwrap_or(now);
    Reception::Queue(state.queue.join(
        arrival,
        !facts.resumed,
        facts.retries,
        Entrant::Arriving(lane),
    ))
}

/// A request in a queue. Dropping it leaves the queue.
pub(super) struct Waiter {
    /// `None` once it has left the queue.
    applicant: Option<Applicant>,
    place: Place,
    arrived: Instant,
    gives_up: Option<Instant>,
    timer: Timer,
    asking: Option<BoxFuture<Answer>>,
    /// Its turn is near, and no tunnel has been ordered for it.
    is_cued: bool,
    /// The host was paused at the latest poll.
    is_paused: bool,
    /// Set if the request has had a slot before, and left it.
    earlier: Option<Earlier>,
    /// Keeps the request in the statistics of queue depth.
    _counted: Option<QueueGuard>,
}

/// What a returning request keeps of its first admission.
#[derive(Clone, Copy)]
struct Earlier {
    ticket: Ticket,
    pick: Pick,
    /// How many slots the host had lent when the request left its own.
    loans: u64,
}

impl Earlier {
    /// Whether its turn at the host's pace and quota still stands, so that it needs only a slot. A
    /// borrower may have used that turn, and a fleet's has gone back to Redis.
    fn has_turn(&self, state: &HostState, authority: Authority, now: f64) -> bool {
        authority == Authority::Alone
            && state.queue.lanes.loans == self.loans
            && state.gate.stop(now).is_none()
    }
}

/// Which gate decides.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Authority {
    Alone,
    Fleet,
    /// This process's own, since Redis is unavailable.
    Fallback,
}

enum Step {
    Leave(Ticket, Pick),
    /// Until it is woken, or this time has come.
    Wait(Option<Instant>),
    AskFleet,
    Refused(Duration),
}

impl Waiter {
    fn new(applicant: Applicant, place: Place, now: Instant) -> Self {
        Self {
            applicant: Some(applicant),
            place,
            arrived: now,
            gives_up: None,
            timer: Timer::default(),
            asking: None,
            is_cued: false,
            is_paused: false,
            earlier: None,
            _counted: None,
        }
    }

    /// Queues a request for the slot that it left.
    pub(super) fn returning(vacancy: &Vacancy, attempt: &Attempt) -> Result<Self, Error> {
        let permit = &vacancy.permit;
        let applicant = permit.applicant.clone();
        let now = Instant::now();
        let arrival = attempt.facts().arrival.unwrap_or(now);
        let place = applicant.hosts().with(&applicant.host, now, |state| {
            (state.queue).join(arrival, false, applicant.retries, Entrant::Returning)
        })?;
        let mut waiter = Self::new(applicant, place, now);
        waiter.earlier = Some(Earlier {
            ticket: permit.ticket,
            pick: permit.pick,
            loans: vacancy.loans,
        });
        Ok(waiter)
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Slot, Error>> {
        loop {
            let answer = match self.asking.as_mut().map(|asking| asking.as_mut().poll(cx)) {
                Some(Poll::Ready(answer)) => Some(answer),
                _ => None,
            };
            if answer.is_some() {
                self.asking = None;
            }
            let turn = match self.step(answer.as_ref(), cx.waker())? {
                Step::Leave(ticket, pick) => return Poll::Ready(self.leave(ticket, pick, answer)),
                Step::Wait(turn) => turn,
                Step::AskFleet => {
                    let Applicant { limiter, host, .. } = required(self.applicant.as_ref())?;
                    self.asking = Some(Box::pin(fleet::ask(limiter.hosts.clone(), host.clone())));
                    continue;
                }
                Step::Refused(wait) => return Poll::Ready(Err(refusal(self.host()?, wait))),
            };
            if self.gives_up.is_some_and(|at| at <= Instant::now()) {
                let host = self.host()?;
                let why = format!("the request waited too long for its turn at {host}");
                return Poll::Ready(Err(overloaded(why)));
            }
            let Some(wake_at) = turn.into_iter().chain(self.gives_up).min() else {
                return Poll::Pending;
            };
            ready!(self.timer.poll_until(wake_at, cx));
        }
    }

    /// Whether the latest poll found the host paused.
    pub(super) fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Orders a tunnel for the request, if its turn is near.
    pub(super) fn dial_ahead<B>(&mut self, request: &mut Request<B>) {
        let is_cued = std::mem::take(&mut self.is_cued);
        let applicant = self.applicant.as_ref().filter(|_| is_cued);
        let Some(pipeline) = applicant.and_then(|it| it.limiter.survey.pipeline()) else {
            return;
        };
        let mut stand_in = Request::new(());
        *stand_in.uri_mut() = request.uri().clone();
        if let Some(lease) = request.extensions().get::<Lease>() {
            stand_in.extensions_mut().insert(lease.clone());
        }
        if let Some(chain) = Chain::of(request) {
            stand_in.extensions_mut().insert(chain.clone());
        }
        if let Some(reservation) = pipeline.reserve(stand_in) {
            request.extensions_mut().insert(reservation);
        }
    }

    fn step(&mut self, answer: Option<&Answer>, waker: &Waker) -> Result<Step, Error> {
        let Applicant { limiter, host, .. } = required(self.applicant.as_ref())?;
        let is_asking = self.asking.is_some();
        let authority = match (&limiter.hosts.fleet, answer) {
            (None, _) => Authority::Alone,
            (Some(fleet), None) if is_asking || fleet.is_connected() => Authority::Fleet,
            (Some(fleet), None | Some(Answer::Unavailable)) => {
                fleet.allow_fallback()?;
                Authority::Fallback
            }
            (Some(_), Some(_)) => Authority::Fleet,
        };
        let now = Instant::now();
        // A returning request was counted when it first left the queue.
        let lead_time = lead_time(&limiter.survey, now).filter(|_| self.earlier.is_none());
        let (step, cued) = limiter.hosts.with(host, now, |state| {
            let max_wait = state.limit.max_wait;
            self.gives_up = (max_wait != Duration::MAX && self.earlier.is_none())
                .then(|| later(self.arrived, max_wait));
            state.queue.set_waker(self.place, waker);
            let clock = state.clock.read(now);
            if authority == Authority::Fallback {
                state.fall_back(limiter.hosts.workers.load(Relaxed), clock);
            }
            let borrows = state.room() != Room::Any && self.earlier.is_none();
            let step = match self.earlier {
                Some(earlier) if earlier.has_turn(state, authority, clock) => {
                    return_step(state, self.place, earlier.ticket)
                }
                _ => next_step(state, self.place, authority, answer, clock),
            };
            let step = match step {
                Step::AskFleet if is_asking => Step::Wait(None),
                step => step,
            };
            self.is_paused = state.gate.stop(clock).is_some();
            if let Step::Leave(_, pick) = step {
                if borrows {
                    state.queue.lanes.loans += 1;
                }
                state.used = now;
                state.queue.leave(self.place);
                state.queue.detour.taken(pick);
                if let Some(lead_time) = lead_time {
                    state.count_departure(now - self.arrived, lead_time, clock);
                }
            }
            let mut cued = Vec::new();
            if lead_time.is_some() {
                cued = state.queue.cue(state.window(clock), self.place, now);
                self.is_cued |= state.queue.take_cue(self.place);
            }
            (step, cued)
        })?;
        for waker in cued {
            waker.wake();
        }
        Ok(step)
    }

    fn leave(&mut self, ticket: Ticket, pick: Pick, answer: Option<Answer>) -> Result<Slot, Error> {
        let applicant = required(self.applicant.take())?;
        let grant = match answer {
            Some(Answer::Granted(grant)) => Some(grant),
            _ => None,
        };
        let mailbox = grant.as_ref().and_then(|grant| grant.mailbox());
        let pick = self.earlier.map_or(pick, |earlier| earlier.pick);
        let permit = Permit::new(applicant, ticket, pick, mailbox);
        Ok(Slot::new(permit, grant))
    }

    fn host(&self) -> Result<&Host, Error> {
        Ok(&required(self.applicant.as_ref())?.host)
    }
}

/// What the request at `place` does now. `answer` is what Redis has just told it.
fn next_step(
    state: &mut HostState,
    place: Place,
    authority: Authority,
    answer: Option<&Answer>,
    now: f64,
) -> Step {
    match answer {
        Some(Answer::Paused { wait }) => {
            state.gate.pause(&state.limit, *wait, now);
        }
        Some(Answer::Refused { lasts, wait }) => state.gate.refuse(*lasts, *wait, now),
        _ => {}
    }
    let decision = match authority {
        Authority::Fleet => state.decide_in_fleet(now),
        Authority::Alone | Authority::Fallback => state.decide_alone(now),
    };
    match (decision, state.turn_of(place), answer) {
        (Decision::Refuse { come_back }, ..) => Step::Refused(seconds(come_back - now)),
        (_, None, _) | (Decision::WaitForSlot, ..) => Step::Wait(None),
        (Decision::WaitUntil(at) | Decision::PausedUntil(at), ..) => {
            Step::Wait(Some(state.clock.instant(at)))
        }
        (Decision::Go, Some(pick), Some(Answer::Granted(grant))) => {
            state.admit_in_fleet();
            Step::Leave(grant.ticket(), pick)
        }
        (Decision::Go, Some(pick), _) if authority == Authority::Fleet => {
            state.queue.keep_turn(place, pick);
            Step::AskFleet
        }
        (Decision::Go, Some(pick), _) => Step::Leave(state.admit_alone(now), pick),
    }
}

/// What a returning request that still has its turn does now.
fn return_step(state: &mut HostState, place: Place, ticket: Ticket) -> Step {
    match state.turn_of(place) {
        Some(pick) if state.open < state.slots() => {
            state.open += 1;
            Step::Leave(ticket, pick)
        }
        _ => Step::Wait(None),
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let Some(Applicant { limiter, host, .. }) = &self.applicant else {
            return;
        };
        let leave = |state: &mut HostState| state.queue.leave(self.place);
        drop(limiter.hosts.with(host, Instant::now(), leave));
    }
}

fn overloaded(why: String) -> Error {
    tracing::debug!(target: "tower_egress", "{why}");
    Error::local(ErrorKind::Overloaded, why)
}
