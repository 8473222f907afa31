//! An admitted request, as the layers below the limiter see it.

use std::time::Duration;

use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::time::Instant;

use super::{
    detour::Pick,
    fleet::SharedPace,
    gate::Decision,
    host::HostState,
    hosts::{Hosts, Limiter},
    lanes::Lane,
    outcome,
    pace::{Effect, Observation, Outcome},
    ticket::Ticket,
};
use crate::{
    Error, ErrorKind, Scope, Verdict,
    attempt::pacer::{Checkpoint, Pacer, Turn},
    store::{
        Mailbox,
        replica::{self, Urgency},
    },
    util::{BoxFuture, Handle, host::Host, time::seconds},
};

/// What the limiter knows of a request from its arrival.
#[derive(Clone)]
pub(super) struct Applicant {
    pub(super) limiter: Handle<Limiter>,
    pub(super) host: Host,
    pub(super) country: SmolStr,
    pub(super) lane: Lane,
    /// How many attempts at the same request have failed.
    pub(super) retries: u32,
}

impl Applicant {
    pub(super) fn hosts(&self) -> &Handle<Hosts> {
        &self.limiter.hosts
    }
}

pub(super) struct Permit {
    pub(super) applicant: Applicant,
    pub(super) ticket: Ticket,
    pub(super) pick: Pick,
    /// Set if Redis admitted the request. Other workers' pauses arrive in it.
    mailbox: Option<Mailbox>,
    /// What the result did. Only the first result counts, if a layer below sends twice.
    effect: Mutex<Option<Effect>>,
}

impl Permit {
    pub(super) fn new(
        applicant: Applicant,
        ticket: Ticket,
        pick: Pick,
        mailbox: Option<Mailbox>,
    ) -> Self {
        Self {
            applicant,
            ticket,
            pick,
            mailbox,
            effect: Mutex::new(None),
        }
    }

    /// Counts the request's result, once. Call [`share`](Self::share) after the lock is released.
    pub(super) fn observe(
        &self,
        state: &mut HostState,
        verdict: &Verdict,
        now: Instant,
    ) -> (Effect, Option<Urgency>) {
        let mut counted = self.effect.lock();
        if let Some(effect) = *counted {
            let told = Effect {
                slowed_for: None,
                ..effect
            };
            return (told, None);
        }
        let Some(outcome) = outcome::for_controller(verdict) else {
            return (Effect::default(), None);
        };
        let others_fail = state.failing_routes.are_others(&self.applicant.country);
        if !self.concerns_host(state, outcome) {
            return (*counted.insert(Effect::default()), None);
        }
        let fleet = self.applicant.hosts().fleet.as_ref();
        let fleet = fleet.filter(|_| self.mailbox.is_some());
        let seen = Observation {
            ticket: self.ticket,
            now: fleet.map_or_else(|| state.clock.read(now), |fleet| fleet.now()),
            outcome,
            under_way: state.open.saturating_sub(1),
            retries: self.applicant.retries,
            others_fail,
            session: verdict.session.map(|session| session.to_u64()),
        };
        let urgency = fleet.map(|_| urgency(state, &seen));
        let effect = match fleet {
            Some(fleet) => state.observe_in_fleet(seen, fleet),
            None => state.observe_alone(seen),
        };
        (*counted.insert(effect), urgency)
    }

    /// Shares a result with the fleet.
    pub(super) fn share(&self, urgency: Option<Urgency>) {
        if let Some(urgency) = urgency {
            let Applicant { limiter, host, .. } = &self.applicant;
            replica::share(&SharedPace::new(&limiter.hosts, host), urgency);
        }
    }

    /// Keeps the detour and the failing routes up to date. Returns false for a failure of one
    /// route, or of one section of the site.
    fn concerns_host(&self, state: &mut HostState, outcome: Outcome) -> bool {
        let country = &self.applicant.country;
        if outcome == Outcome::Answered {
            state.queue.detour.answer(self.pick);
            state.failing_routes.answer(country);
            state.queue.lanes.on_answer(self.applicant.lane);
            return true;
        }
        // A Rate verdict on a first attempt does not suggest that its part of the queue is broken.
        let is_refusal = matches!(outcome, Outcome::Refused(_));
        let is_counted = state.limit.adaptive && (is_refusal || self.applicant.retries > 0);
        let is_sections = is_counted && state.queue.detour.failure(self.pick);
        let is_own = is_refusal && (state.failing_routes.failure(country) || is_sections);
        !is_own
    }

    fn turn(&self, checkpoint: Option<Checkpoint>) -> Result<Turn, Error> {
        let Applicant { limiter, host, .. } = &self.applicant;
        let announced = self.mailbox.as_ref().and_then(Mailbox::take_pause);
        let is_free =
            |state: &mut HostState| state.limit.rate.is_infinite() && !state.gate.has_stopped();
        if announced.is_none() && limiter.hosts.table.get(host.key(), is_free) == Some(true) {
            return Ok(Turn::Now);
        }
        let now = Instant::now();
        limiter.hosts.with(host, now, |state| {
            let clock = state.clock;
            let now = clock.read(now);
            if let Some(until) = announced {
                state.gate.pause(&state.limit, clock.read(until) - now, now);
            }
            match state.gate.stop(now) {
                Some(Decision::Refuse { come_back }) => {
                    return Err(refusal(host, seconds(come_back - now)));
                }
                Some(Decision::PausedUntil(until)) => {
                    return Ok(Turn::PausedUntil(clock.instant(until)));
                }
                _ => {}
            }
            let number = self.ticket.number;
            let book = |checkpoint| {
                state
                    .checkpoints
                    .book(checkpoint, number, &state.limit, now)
            };
            let booked = checkpoint.and_then(book);
            Ok(booked.map_or(Turn::Now, |at| Turn::Booked(clock.instant(at))))
        })?
    }
}

impl Pacer for Permit {
    fn book(&self, checkpoint: Checkpoint) -> Result<Turn, Error> {
        self.turn(Some(checkpoint))
    }

    fn confirm(&self) -> Result<Turn, Error> {
        self.turn(None)
    }

    fn review(&self, verdict: &mut Verdict) {
        if !matches!(outcome::for_controller(verdict), Some(Outcome::Refused(_))) {
            return;
        }
        let Applicant { limiter, host, .. } = &self.applicant;
        let observed = limiter.hosts.change(host, |state| {
            let (effect, urgency) = self.observe(state, verdict, Instant::now());
            (effect, urgency, state.news(effect))
        });
        let Some((effect, urgency, news)) = observed else {
            return;
        };
        self.share(urgency);
        news.announce(host);
        if effect.blames_pace {
            tracing::debug!(target: "tower_egress", %host, %verdict, "put down to the pace");
            verdict.scope = Scope::Pace;
            verdict.noise = effect.noise;
        }
    }

    fn suspects_limit(&self, verdict: &Verdict) -> BoxFuture<bool> {
        let outcome = outcome::for_controller(verdict);
        let hosts = self.applicant.hosts().clone();
        let host = self.applicant.host.clone();
        let ticket = self.ticket;
        Box::pin(async move {
            let Some(Outcome::Refused(refusal)) = outcome else {
                return false;
            };
            // If Redis is unavailable, this worker's own controller decides.
            replica::refresh(&SharedPace::new(&hosts, &host)).await;
            let suspects = hosts.table.get(host.key(), |state| {
                state.active_controller().suspects_limit(refusal, ticket)
            });
            suspects == Some(true)
        })
    }
}

/// How soon the fleet needs a result. An answer from a host that is not slowed changes little.
fn urgency(state: &HostState, seen: &Observation) -> Urgency {
    if seen.outcome != Outcome::Answered {
        return Urgency::Now;
    }
    let controller = state.controller.state();
    if controller.has_answered() && seen.ticket.allowance.is_unlimited() {
        return Urgency::Later;
    }
    Urgency::Soon
}

/// The error for a host that has asked for a longer pause than `max_pause`.
pub(super) fn refusal(host: &Host, wait: Duration) -> Error {
    let why = format!("{host} wants no requests for {} s", wait.as_secs());
    Error::local(ErrorKind::Overloaded, why).come_back_in(wait)
}
