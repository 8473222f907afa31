//! A request's hold on one of its host's slots.

use std::{sync::Arc, time::Duration};

use http::HeaderMap;
use tokio::time::Instant;

use super::permit::Permit;
use super::{
    fleet::Grant,
    gate::{Change, Outcome},
    hosts::Hosts,
    pace::Ticket,
};
use crate::{
    Attempt, Party, Verdict,
    attempt::{Observer, Observers, Pace, pacer::Pacer},
    util::Handle,
    util::host::Host,
    verdict::quota::Quota,
};

/// Dropping it frees the slot.
pub(super) struct Slot {
    hosts: Handle<Hosts>,
    host: Host,
    ticket: Ticket,
    grant: Option<Grant>,
    held: bool,
    grace: Duration,
}

impl Slot {
    pub(super) fn new(
        hosts: Handle<Hosts>,
        host: Host,
        ticket: Ticket,
        grant: Option<Grant>,
    ) -> Self {
        Self {
            hosts,
            host,
            ticket,
            grant,
            held: true,
            grace: Duration::ZERO,
        }
    }

    pub(super) fn pacer(&self) -> Arc<dyn Pacer> {
        Arc::new(Permit {
            hosts: self.hosts.clone(),
            host: self.host.clone(),
            ticket: self.ticket.number,
        })
    }

    pub(super) fn grace(&self) -> Duration {
        self.grace
    }

    /// Tells the host what came of the request, and frees the slot if the request is `over`.
    ///
    /// Gives the grace for the body, if the slot is still held.
    pub(super) fn settle(
        mut self,
        attempt: &Attempt,
        verdict: &Verdict,
        headers: Option<&HeaderMap>,
        over: bool,
    ) -> Option<Self> {
        let observers = attempt.observers();
        let mut outcome = outcome(verdict, headers);
        let shared = self.grant.is_some();
        // The fleet hears of the slot before the next request here can ask for it.
        if let Some(grant) = &mut self.grant {
            grant.settle(outcome, over, observers.clone());
        }
        let (change, pace, grace) = self.hosts.change(&self.host, |state| {
            if let Outcome::Answered { quota } = &mut outcome {
                quota.take_if(|_| !state.limit.follow_quota);
            }
            state.used = Instant::now();
            if matches!(outcome, Outcome::Unsent) {
                state.checkpoints.refund(self.ticket.number);
            }
            let change =
                state
                    .gate
                    .settle(&state.limit, self.ticket, outcome, state.clock(state.used));
            state.open = state.open.saturating_sub(usize::from(over));
            (change, state.pace(state.gate.pace.pace), state.limit.grace)
        })?;
        self.held = !over;
        if !shared {
            announce(&self.host, &change, pace, &observers);
        }
        self.grace = grace;
        self.held.then_some(self)
    }
}

fn outcome(verdict: &Verdict, headers: Option<&HeaderMap>) -> Outcome {
    if verdict.is_site_rate() {
        Outcome::Rate {
            wait: verdict.wait.map_or(0.0, |wait| wait.as_secs_f64()),
        }
    } else if verdict.party == Party::Site && verdict.status.is_some() {
        // A quota with no reset time, or one that is rounded down to zero, gets a second.
        let stated = |quota: Quota| {
            (
                quota.remaining,
                quota.reset.map_or(1.0, |t| t.as_secs_f64()),
            )
        };
        Outcome::Answered {
            quota: headers.and_then(Quota::of).map(stated),
        }
    } else if verdict.is_local_refusal() {
        Outcome::Unsent
    } else {
        Outcome::Unknown
    }
}

pub(super) fn announce(host: &Host, change: &Change, pace: Option<f64>, observers: &Observers) {
    observers.on_pace(&Pace {
        rate: pace,
        learned: None,
    });
    if let Some(wait) = change.pause {
        let wait_ms = (wait * 1000.0) as u64;
        tracing::info!(target: "tower_egress", event = "host_paused", %host, wait_ms, "host paused");
    }
    if change.slowed {
        tracing::info!(target: "tower_egress", event = "host_slowed", %host, pace, "host slowed");
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.grant = None;
        if self.held {
            self.hosts.change(&self.host, |state| {
                state.open = state.open.saturating_sub(1)
            });
        }
    }
}
