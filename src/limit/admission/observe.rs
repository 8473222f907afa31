//! Turns a request's result into what its host's controller needs.

use tokio::time::Instant;

use super::Admission;
use crate::{
    Attempt, Verdict,
    attempt::{Exit, Refusal, Timing},
    limit::{
        gate::Ticket,
        host::HostState,
        outcome,
        pace::{Effect, Observation, Outcome},
    },
    store::replica::Urgency,
};

/// How a request that had a slot was sent.
pub(super) struct Sent {
    ticket: Ticket,
    /// Redis granted the slot.
    is_shared: bool,
    is_new_exit: bool,
    can_be_retried: bool,
    retried: Option<Refusal>,
    /// Seconds since the request first failed, and since the attempt before this one did.
    since_first_failure: f64,
    since_failure: f64,
    timing: Timing,
}

impl Sent {
    pub(super) fn of(attempt: &Attempt, ticket: Ticket, is_shared: bool) -> Self {
        let facts = attempt.facts();
        let now = Instant::now();
        let (first_failure, last_failure) = facts.failed_at.unwrap_or((now, now));
        Self {
            ticket,
            is_shared,
            is_new_exit: attempt.exit().as_ref().is_some_and(Exit::is_new),
            can_be_retried: facts.can_be_repeated,
            retried: facts.previous.as_ref().and_then(outcome::retried_refusal),
            since_first_failure: (now - first_failure).as_secs_f64(),
            since_failure: (now - last_failure).as_secs_f64(),
            timing: attempt.timing(|timing| *timing),
        }
    }

    /// The share of its timeout that it has waited for the site. That leaves out the dial, if the
    /// transport says when it wrote.
    fn delay(&self, now: f64) -> f64 {
        let Timing {
            sent_at, timeout, ..
        } = self.timing;
        let waited = sent_at.map_or(now - self.ticket.at, |at| at.elapsed().as_secs_f64());
        timeout.map_or(0.0, |timeout| {
            (waited / timeout.as_secs_f64()).clamp(0.0, 1.0)
        })
    }
}

impl Admission {
    /// Gives a result to the host's controller. Returns how soon the fleet needs it, if it is shared.
    pub(super) fn observe(
        &self,
        state: &mut HostState,
        verdict: &Verdict,
        sent: &Sent,
    ) -> (Effect, Option<Urgency>) {
        let Some(outcome) = outcome::for_controller(verdict) else {
            return Default::default();
        };
        let others_fail = state.failing_routes.are_others(&self.route);
        if !self.concerns_host(state, outcome) {
            return Default::default();
        }
        let fleet = self.host.fleet().filter(|_| sent.is_shared);
        let now = fleet.map_or_else(|| state.clock.read(Instant::now()), |fleet| fleet.now());
        let seen = Observation {
            ticket: sent.ticket,
            now,
            outcome,
            under_way: state.open - 1,
            retries: self.arrival.place.retries,
            others_fail,
            session: verdict.session.map(|session| session.to_u64()),
            is_new_exit: sent.is_new_exit,
            can_be_retried: sent.can_be_retried,
            retried: sent.retried,
            retried_at: now - sent.since_failure,
            failing_since: now - sent.since_first_failure,
            delay: sent.delay(now),
        };
        match fleet {
            Some(fleet) => {
                let urgency = urgency(state, &seen);
                (state.observe_in_fleet(seen, fleet), Some(urgency))
            }
            None => (state.observe_alone(seen), None),
        }
    }

    /// Keeps the detour and the failing routes up to date. Returns false for a failure of one
    /// route, or of one section of the site.
    fn concerns_host(&self, state: &mut HostState, outcome: Outcome) -> bool {
        if outcome == Outcome::Answered {
            state.lines.detour.answer(self.pick);
            state.failing_routes.answer(&self.route);
            state.remember_tunnel(self.arrival.connection);
            return true;
        }
        if outcome == Outcome::FailedTrial {
            return true;
        }
        // Neither a Rate verdict on a first attempt nor a retry among broken URLs suggests that its part
        // of the queue is broken.
        let is_refusal = matches!(outcome, Outcome::Refused(_));
        let is_retry = self.arrival.place.retries > 0;
        let may_be_sections = match is_retry {
            true => outcome != Outcome::TimedOut && !state.active_controller().has_broken_urls(),
            false => is_refusal,
        };
        let is_counted = state.limit.adaptive && may_be_sections;
        let is_sections = is_counted && state.lines.detour.failure(self.pick);
        let is_own = is_refusal && (state.failing_routes.failure(&self.route) || is_sections);
        !is_own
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
