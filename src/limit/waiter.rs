//! A request in a host's queue.

use std::{
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    fleet::{self, Answer, Grant},
    gate::{Decision, Gate},
    hosts::{HostState, Hosts, Place},
    pace::Ticket,
    settings::LimitValues,
    slot::Slot,
};
use crate::{
    Attempt, Error, ErrorKind,
    util::host::Host,
    util::time::{Timer, later, seconds},
    util::{BoxFuture, Handle},
};

/// The first thing that a request tries: to leave at once, or else to join the queue.
pub(super) fn arrive<B>(
    hosts: Handle<Hosts>,
    request: &http::Request<B>,
    attempt: &Attempt,
) -> Result<Arrival, Error> {
    let now = Instant::now();
    let host = Host::of(request);
    let alone = hosts.fleet.is_none();
    let joined = hosts.with(&host, now, |state| {
        if state.is_stale(now) {
            state.gate = Gate::default();
        }
        state.used = now;
        let clock = state.clock(now);
        let decision = state.gate.decide(&state.limit, state.open, true, clock);
        if alone && state.queue.is_empty() && decision == Decision::Go {
            state.open += 1;
            return Ok(Ok(state.gate.send(&state.limit, clock)));
        }
        let new = !attempt.facts().resumed;
        // With a fleet, even a request that need not wait passes through the queue.
        let waits = match decision {
            Decision::Go => !state.queue.is_empty(),
            Decision::Refuse { .. } => false,
            _ => true,
        };
        if new && waits && state.queue.len() >= state.limit.max_queue {
            return Err(state.limit.max_queue);
        }
        state.arrivals += 1;
        let arrival = Some(attempt.facts().arrival.unwrap_or(now));
        let place = Place {
            arrival,
            new,
            number: state.arrivals,
        };
        state.queue.insert(place, Waker::noop().clone());
        Ok(Err((place, state.limit.max_wait)))
    })?;
    match joined {
        Ok(Ok(ticket)) => Ok(Arrival::Admitted(Slot::new(hosts, host, ticket, None))),
        Ok(Err((place, max_wait))) => Ok(Arrival::Queued(Box::new(Waiter {
            hosts,
            host,
            arrived: now,
            place: Some(place),
            gives_up: (max_wait != Duration::MAX).then(|| later(now, max_wait)),
            timer: Timer::default(),
            asking: None,
            answer: None,
        }))),
        Err(bound) => Err(overloaded(format!(
            "the queue for {host} is full, at {bound} requests"
        ))),
    }
}

pub(super) enum Arrival {
    Admitted(Slot),
    Queued(Box<Waiter>),
}

pub(super) struct Waiter {
    hosts: Handle<Hosts>,
    host: Host,
    arrived: Instant,
    /// `None` once it has left the queue.
    place: Option<Place>,
    gives_up: Option<Instant>,
    timer: Timer,
    asking: Option<BoxFuture<Answer>>,
    answer: Option<Answer>,
}

enum Step {
    Leave(Ticket, Option<Grant>, Option<Waker>),
    Wait(Option<Instant>),
    Ask(LimitValues),
    Refused(Duration),
}

impl Waiter {
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Slot, Error>> {
        loop {
            let turn = match self.asking.as_mut().map(|asking| asking.as_mut().poll(cx)) {
                Some(Poll::Pending) => None,
                Some(Poll::Ready(answer)) => {
                    (self.asking, self.answer) = (None, Some(answer));
                    continue;
                }
                None => match self.step(cx.waker())? {
                    Step::Leave(ticket, grant, next) => {
                        next.into_iter().for_each(Waker::wake);
                        let slot = Slot::new(self.hosts.clone(), self.host.clone(), ticket, grant);
                        return Poll::Ready(Ok(slot));
                    }
                    Step::Wait(turn) => turn,
                    Step::Ask(limit) => {
                        let (hosts, host) = (self.hosts.clone(), self.host.clone());
                        self.asking = Some(Box::pin(fleet::ask(hosts, host, limit)));
                        continue;
                    }
                    Step::Refused(wait) => {
                        return Poll::Ready(Err(refusal(&self.host, wait)));
                    }
                },
            };
            if self.gives_up.is_some_and(|at| at <= Instant::now()) {
                let why = format!("the request waited too long for its turn at {}", self.host);
                return Poll::Ready(Err(overloaded(why)));
            }
            let Some(wake_at) = turn.into_iter().chain(self.gives_up).min() else {
                return Poll::Pending;
            };
            ready!(self.timer.poll_until(wake_at, cx));
        }
    }

    fn step(&mut self, waker: &Waker) -> Result<Step, Error> {
        let now = Instant::now();
        // An answer that goes unused is dropped with this frame, outside the table's lock.
        let mut answer = self.answer.take();
        let mut shared = false;
        if let Some(fleet) = &self.hosts.fleet {
            shared = match answer {
                Some(Answer::Unavailable) => false,
                Some(_) => true,
                None => fleet.is_connected(),
            };
            if !shared {
                fleet.allow_fallback()?;
            }
        }
        let place = &mut self.place;
        self.hosts.with(&self.host, now, |state| {
            let max_wait = state.limit.max_wait;
            self.gives_up = (max_wait != Duration::MAX).then(|| later(self.arrived, max_wait));
            step(state, place, waker, shared, &mut answer, now)
        })
    }
}

fn step(
    state: &mut HostState,
    place: &mut Option<Place>,
    waker: &Waker,
    shared: bool,
    answer: &mut Option<Answer>,
    now: Instant,
) -> Step {
    let clock = state.clock(now);
    match *answer {
        Some(Answer::Paused(wait)) => {
            state.gate.paused_until = state.gate.paused_until.max(clock + wait)
        }
        Some(Answer::Refused { lasts, come_back }) => {
            state.gate.refuse(clock + lasts, clock + come_back)
        }
        _ => {}
    }
    let Some(mine) = *place else {
        return Step::Wait(None);
    };
    let first = state
        .queue
        .first_key_value()
        .is_some_and(|(first, _)| *first == mine);
    let turn = match state.gate.decide(&state.limit, state.open, !shared, clock) {
        Decision::Refuse { come_back } => return Step::Refused(seconds(come_back - clock)),
        Decision::WaitUntil(due) if first => Some(state.instant(due)),
        Decision::Go if first => {
            let grant = match answer.take() {
                Some(Answer::Granted(grant)) => Some(grant),
                _ if shared => {
                    state.queue.remove(&mine);
                    state.queue.insert(
                        *place.insert(Place {
                            arrival: None,
                            ..mine
                        }),
                        waker.clone(),
                    );
                    return Step::Ask(state.limit.clone());
                }
                _ => None,
            };
            state.queue.remove(&mine);
            (*place, state.used) = (None, now);
            state.open += 1;
            let ticket = match grant {
                Some(_) => state.gate.send_unpaced(&state.limit, clock),
                None => state.gate.send(&state.limit, clock),
            };
            let next = (state.open < state.limit.concurrency).then(|| state.first());
            return Step::Leave(ticket, grant, next.flatten());
        }
        _ => None,
    };
    if let Some(stored) = state.queue.get_mut(&mine) {
        stored.clone_from(waker);
    }
    Step::Wait(turn)
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let Some(place) = self.place else { return };
        let left = self.hosts.table.get(self.host.key(), |state| {
            let was_first = state
                .queue
                .first_key_value()
                .is_some_and(|(first, _)| *first == place);
            (state.queue.remove(&place), was_first.then(|| state.first()))
        });
        if let Some((_, Some(Some(next)))) = left {
            next.wake();
        }
    }
}

pub(super) fn refusal(host: &Host, wait: Duration) -> Error {
    let why = format!("{host} wants no requests for {} s", wait.as_secs());
    overloaded(why).come_back_in(wait)
}

fn overloaded(why: String) -> Error {
    Error::local(ErrorKind::Overloaded, why)
}
