//! A request's wait in one of its host's queues.

use std::{future::pending, sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use super::{
    detour::Pick,
    fleet::{self, Answer},
    gate::{Decision, Ticket},
    host::HostState,
    hosts::HostHandle,
    lines::{Arrival, Line},
    slot::{Pending, Slot},
    window::Lane,
};
use crate::{
    Error, ErrorKind,
    util::{
        BoxFuture,
        time::{later, seconds},
    },
};

/// A request in a queue. Dropping it leaves the queue.
pub(super) struct Waiter<'a> {
    host: &'a HostHandle,
    request: Arrival,
    line: Line,
    wake: Arc<Notify>,
    /// When it arrived, if it has never been passed on. `max_wait` and `max_queue` then apply.
    arrived: Option<Instant>,
    /// Whether it has had to wait.
    has_waited: bool,
    on_wait: Option<&'a mut (dyn FnMut() + Send)>,
}

/// How a wait ends.
pub(super) enum Passage {
    WithSlot(Slot),
    /// The transport will ask for the slot.
    Early {
        pending: Pending,
        is_ahead: bool,
    },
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
    TakeSlot(Ticket, Pick, Option<Lane>),
    Release {
        pick: Pick,
        is_early: bool,
        is_ahead: bool,
    },
    /// Until it is woken, or until this time.
    Wait(Option<Instant>),
    AskFleet,
    /// Its lane's window has come into use.
    ChangeLine,
    Refused(Duration),
}

impl<'a> Waiter<'a> {
    pub(super) fn join(host: &'a HostHandle, request: Arrival, line: Line) -> Self {
        let wake = Arc::new(Notify::new());
        host.update(|state| state.lines.join(line, request.place, wake.clone()));
        Self {
            host,
            request,
            line,
            wake,
            arrived: None,
            has_waited: false,
            on_wait: None,
        }
    }

    /// Queues a request that has just arrived. `on_wait` is called if it cannot go at once.
    pub(super) fn arrive(
        host: &'a HostHandle,
        request: Arrival,
        on_wait: &'a mut (dyn FnMut() + Send),
    ) -> Self {
        let line = match host.read(|state| state.needs_release(request, Instant::now())) {
            true => Line::Release(request.lane),
            false => Line::Slot,
        };
        let mut waiter = Self::join(host, request, line);
        waiter.arrived = Some(Instant::now());
        waiter.on_wait = Some(on_wait);
        waiter
    }

    /// Waits for the request's turn. Returns it with the reason why the request was next.
    pub(super) async fn wait(mut self) -> Result<(Passage, Pick), Error> {
        let host = self.host;
        let mut asking: Option<BoxFuture<Answer>> = None;
        let mut answer = None;
        // A request that is released, but not early, keeps these while it waits for its slot.
        let mut released = None;
        loop {
            let authority = self.authority(asking.is_some(), answer.as_ref())?;
            let step = host.read(|state| self.step(state, authority, answer.as_ref()));
            // A grant that the step has not used goes back to Redis.
            let grant = answer.take().and_then(Answer::into_grant);
            let until = match step {
                Step::TakeSlot(ticket, pick, lane) => {
                    let slot = Slot::new(host.clone(), ticket, lane, grant);
                    let pick = released.map_or(pick, |(_, pick)| pick);
                    return Ok((Passage::WithSlot(slot), pick));
                }
                Step::Release {
                    pick,
                    is_early,
                    is_ahead,
                } => {
                    let pending = Pending::counted(host.clone(), self.request.lane);
                    if is_early {
                        return Ok((Passage::Early { pending, is_ahead }, pick));
                    }
                    released = Some((pending, pick));
                    self.change_line(Line::Ready);
                    continue;
                }
                Step::Refused(wait) => return Err(host.refusal(wait)),
                Step::ChangeLine => {
                    self.change_line(Line::Release(self.request.lane));
                    continue;
                }
                Step::AskFleet => {
                    asking.get_or_insert_with(|| Box::pin(fleet::ask(host.clone())));
                    None
                }
                Step::Wait(until) => {
                    self.check_room()?;
                    until
                }
            };
            drop(grant);
            let gives_up = self.begin_wait()?;
            tokio::select! {
                biased;
                answered = or_never(asking.as_mut()) => {
                    asking = None;
                    answer = Some(answered);
                }
                () = self.wake.notified() => {}
                () = or_never(until.into_iter().chain(gives_up).min().map(sleep_until)) => {}
            }
        }
    }

    fn authority(&self, is_asking: bool, answer: Option<&Answer>) -> Result<Authority, Error> {
        match (self.host.fleet(), answer) {
            (None, _) => Ok(Authority::Alone),
            (Some(fleet), None) if is_asking || fleet.is_connected() => Ok(Authority::Fleet),
            (Some(fleet), None | Some(Answer::Unavailable)) => {
                fleet.allow_fallback().map(|()| Authority::Fallback)
            }
            (Some(_), Some(_)) => Ok(Authority::Fleet),
        }
    }

    /// Decides what the request does now. If it may go, it is counted, and leaves the queue.
    fn step(&self, state: &mut HostState, authority: Authority, answer: Option<&Answer>) -> Step {
        let instant = Instant::now();
        let now = state.clock.read(instant);
        match answer {
            Some(Answer::Paused { wait }) => {
                state.gate.pause(&state.limit, *wait, now);
            }
            Some(Answer::Refused { lasts, wait }) => state.gate.refuse(*lasts, *wait, now),
            _ => {}
        }
        if authority == Authority::Fallback {
            state.fall_back(self.host.usual_workers(), now);
        }
        let mut step = match (state.gate.stop(now), self.line) {
            (Some(Decision::Refuse { come_back }), _) => Step::Refused(seconds(come_back - now)),
            (_, Line::Release(lane)) => self.step_to_release(state, lane, now),
            (_, Line::Slot) if state.needs_release(self.request, instant) => Step::ChangeLine,
            (_, Line::Slot | Line::Ready) => self.step_to_slot(state, authority, answer, now),
        };
        if let Step::TakeSlot(_, pick, _) | Step::Release { pick, .. } = &mut step {
            state.used = instant;
            state.lines.leave(self.line, self.request.place);
            if self.arrived.is_some() && !self.has_waited && state.lines.queued() == 0 {
                *pick = state.lines.detour.pick_of_only_request();
            } else if self.line != Line::Ready {
                state.lines.detour.taken(*pick);
            }
        }
        step
    }

    fn step_to_release(&self, state: &mut HostState, lane: Lane, now: f64) -> Step {
        let next = state.lines.next_for_release(lane);
        let Some((_, pick)) = next.filter(|(place, _)| *place == self.request.place) else {
            return Step::Wait(None);
        };
        if let Some(Decision::PausedUntil(at)) = state.gate.stop(now) {
            return Step::Wait(Some(state.clock.instant(at)));
        }
        let supply = state.supply();
        let window = state.window(lane);
        if !window.has_room(supply, now) {
            return Step::Wait(None);
        }
        let step = Step::Release {
            pick,
            is_early: window.is_early(supply, now),
            is_ahead: window.fills(supply.slots),
        };
        window.pending += 1;
        step
    }

    fn step_to_slot(
        &self,
        state: &mut HostState,
        authority: Authority,
        answer: Option<&Answer>,
        now: f64,
    ) -> Step {
        let next = state.lines.next_for_slot();
        let Some((place, pick)) = next.filter(|(place, _)| *place == self.request.place) else {
            return Step::Wait(None);
        };
        let decision = match authority {
            Authority::Fleet => state.decide_in_fleet(now),
            Authority::Alone | Authority::Fallback => state.decide_alone(now),
        };
        let ticket = match (decision, answer) {
            (Decision::WaitUntil(at) | Decision::PausedUntil(at), _) => {
                return Step::Wait(Some(state.clock.instant(at)));
            }
            (Decision::WaitForSlot | Decision::Refuse { .. }, _) => return Step::Wait(None),
            (Decision::Go, Some(Answer::Granted(grant))) => {
                state.admit_in_fleet();
                grant.ticket()
            }
            (Decision::Go, _) if authority == Authority::Fleet => {
                state.lines.keep_turn(place, pick);
                return Step::AskFleet;
            }
            (Decision::Go, _) => state.admit_alone(now),
        };
        // Requests that need no dial must not fill the window of those that do.
        let is_in_window = self.line == Line::Ready || !state.has_tunnel(self.request.connection);
        let lane = is_in_window.then_some(self.request.lane);
        if let Some(lane) = lane {
            state.window(lane).open += 1;
        }
        Step::TakeSlot(ticket, pick, lane)
    }

    fn change_line(&mut self, line: Line) {
        let place = self.request.place;
        let old = std::mem::replace(&mut self.line, line);
        self.host.update(|state| {
            state.lines.leave(old, place);
            state.lines.join(self.line, place, self.wake.clone());
        });
    }

    /// Fails if the request is new, and its host's queue was full without it.
    fn check_room(&self) -> Result<(), Error> {
        if self.has_waited || self.arrived.is_none() || !self.request.place.is_new {
            return Ok(());
        }
        let (queued, max_queue) = (self.host).read(|it| (it.lines.queued(), it.limit.max_queue));
        if queued > max_queue {
            let host = self.host.name();
            return Err(overloaded(format!(
                "the queue for {host} is full, at {max_queue} requests"
            )));
        }
        Ok(())
    }

    /// Returns when the request must give up, or fails if that time has come.
    fn begin_wait(&mut self) -> Result<Option<Instant>, Error> {
        self.has_waited = true;
        if let Some(on_wait) = self.on_wait.take() {
            on_wait();
        }
        let max_wait = self.host.read(|state| state.limit.max_wait);
        let arrived = self.arrived.filter(|_| max_wait != Duration::MAX);
        let gives_up = arrived.map(|arrived| later(arrived, max_wait));
        if gives_up.is_some_and(|at| at <= Instant::now()) {
            let host = self.host.name();
            let why = format!("the request waited too long for its turn at {host}");
            return Err(overloaded(why));
        }
        Ok(gives_up)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        // This wakes the next request, whether or not `step` has taken this one out of its queue.
        (self.host).update(|state| state.lines.leave(self.line, self.request.place));
    }
}

async fn or_never<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

fn overloaded(why: String) -> Error {
    tracing::debug!(target: "tower_egress", "{why}");
    Error::local(ErrorKind::Overloaded, why)
}
