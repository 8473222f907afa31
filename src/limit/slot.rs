//! A request's hold on one of its host's slots.

use std::{sync::Arc, time::Duration};

use http::HeaderMap;
use tokio::time::Instant;

use super::{
    fleet::Grant,
    gate::{Change, Outcome},
    hosts::Hosts,
    pace::Ticket,
};
use crate::{
    Party, Verdict, attempt::trail::Trail, util::Handle, util::host::Host, verdict::quota::Quota,
};

/// Dropping it frees the slot.
pub(super) struct Slot {
    hosts: Handle<Hosts>,
    host: Host,
    ticket: Ticket,
    grant: Option<Grant>,
    held: bool,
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
        }
    }

    /// Tells the host what came of the request, and frees the slot if the request is `over`.
    ///
    /// Gives the grace for the body, if the slot is still held.
    pub(super) fn settle(
        &mut self,
        verdict: &Verdict,
        headers: Option<&HeaderMap>,
        trail: &Arc<Trail>,
        over: bool,
    ) -> Option<Duration> {
        let mut outcome = outcome(verdict, headers);
        let shared = self.grant.is_some();
        // The fleet hears of the slot before the next request here can ask for it.
        if let Some(grant) = &mut self.grant {
            grant.settle(outcome, over, trail);
        }
        let (change, pace, grace) = self.hosts.change(&self.host, |state| {
            if let Outcome::Answered { quota } = &mut outcome {
                quota.take_if(|_| !state.limit.follow_quota);
            }
            let ordinary = matches!(outcome, Outcome::Answered { quota: None });
            if !(ordinary && state.gate.is_unpaced(&state.limit)) {
                state.used = Instant::now();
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
            announce(&self.host, &change, pace, trail);
        }
        self.held.then_some(grace)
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

pub(super) fn announce(host: &Host, change: &Change, pace: Option<f64>, trail: &Trail) {
    if let Some(watch) = trail.watch.get() {
        watch.pace(pace);
    }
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
