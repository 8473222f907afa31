//! A request's hold on one of its host's slots.

use std::{sync::Arc, time::Duration};

use http::HeaderMap;
use tokio::time::Instant;

use super::{
    fleet::Grant,
    gate::Report,
    news::announce_pause,
    outcome,
    permit::{Applicant, Permit},
};
use crate::{
    Attempt, Verdict,
    attempt::{Observer, Observers, pacer::Pacer},
    identity::pool::Loan,
};

/// Dropping it frees the slot.
pub(super) struct Slot {
    permit: Arc<Permit>,
    /// The same slot on Redis.
    grant: Option<Box<Grant>>,
    is_held: bool,
    grace: Duration,
    /// A pooled session is busy for as long as the slot.
    loan: Option<Arc<Loan>>,
}

impl Slot {
    pub(super) fn new(permit: Permit, grant: Option<Box<Grant>>) -> Self {
        Self {
            permit: Arc::new(permit),
            grant,
            is_held: true,
            grace: Duration::ZERO,
            loan: None,
        }
    }

    pub(super) fn pacer(&self) -> Arc<dyn Pacer> {
        self.permit.clone()
    }

    /// How long a body that nobody reads may keep the slot. It is known once the slot is settled.
    pub(super) fn grace(&self) -> Duration {
        self.grace
    }

    /// Reports the request's result to the host. Returns the slot, unless the request is
    /// `finished`.
    pub(super) fn settle(
        mut self,
        attempt: &Attempt,
        verdict: &Verdict,
        headers: Option<&HeaderMap>,
        finished: bool,
    ) -> Option<Self> {
        let permit = &*self.permit;
        let Applicant { limiter, host, .. } = &permit.applicant;
        let observers = attempt.listeners();
        let quota = outcome::quota_of(headers);
        let now = Instant::now();
        let is_shared = self.grant.is_some();
        let settled = limiter.hosts.table.get(host.key(), |state| {
            let (effect, urgency) = permit.observe(state, verdict, now);
            let report = outcome::for_gate(verdict, quota, effect, &state.limit);
            let number = permit.ticket.number;
            if report == Report::Unsent {
                state.checkpoints.refund(number);
                state.queue.detour.got_through(permit.pick);
            }
            let pause = (state.gate).settle(&state.limit, number, report, state.clock.read(now));
            if is_shared {
                let weak = observers.as_ref().map(Observers::downgrade);
                state.member().observers = weak.unwrap_or_default();
            }
            state.used = now;
            state.open = state.open.saturating_sub(usize::from(finished));
            self.grace = state.limit.grace;
            let news = state.news(effect);
            (
                report,
                pause,
                urgency,
                news,
                state.queue.next_waker(state.room()),
            )
        });
        let (report, pause, urgency, news, next) = settled?;
        self.is_held = !finished;
        if self.is_held {
            self.loan = attempt.loan();
        }

        // Redis receives the result before the next request here asks for the slot.
        permit.share(urgency);
        if let Some(grant) = &mut self.grant {
            grant.settle(report, finished);
        } else if let Some(wait) = pause {
            announce_pause(host, wait);
        }
        if let Some(next) = next {
            next.wake();
        }
        news.announce(host);
        if let Some(observers) = observers {
            observers.on_pace(&news.pace);
        }
        self.is_held.then_some(self)
    }

    /// Frees the slot of a request that has not been sent, and will come back for one.
    pub(super) fn vacate(mut self) -> Vacancy {
        let Applicant {
            limiter,
            host,
            lane,
            ..
        } = &self.permit.applicant;
        tracing::debug!(target: "tower_egress", %host, "a request leaves its slot to wait for the gateway");
        if let Some(grant) = &mut self.grant {
            grant.settle(Report::Unsent, true);
        }
        self.is_held = false;
        let loans = limiter.hosts.change(host, |state| {
            state.open = state.open.saturating_sub(1);
            state.queue.begin_absence(*lane);
            state.queue.lanes.loans
        });
        Vacancy {
            permit: self.permit.clone(),
            loans: loans.unwrap_or_default(),
        }
    }
}

/// A slot that a request has left. Until this is dropped, the host's other requests here can only
/// borrow it.
pub(super) struct Vacancy {
    pub(super) permit: Arc<Permit>,
    /// How many slots the host had lent by then.
    pub(super) loans: u64,
}

impl Drop for Vacancy {
    fn drop(&mut self) {
        let Applicant {
            limiter,
            host,
            lane,
            ..
        } = &self.permit.applicant;
        limiter
            .hosts
            .change(host, |state| state.queue.lanes.end_absence(*lane));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.loan = None;
        self.grant = None;
        if self.is_held {
            let Applicant { limiter, host, .. } = &self.permit.applicant;
            limiter
                .hosts
                .change(host, |state| state.open = state.open.saturating_sub(1));
        }
    }
}
