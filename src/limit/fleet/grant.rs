//! A slot on Redis.
//!
//! Only the next request in a worker's queue asks for one. If it must wait, it joins a queue of
//! workers on Redis (the line), and is woken when its turn may have come.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    scripts,
    witness::{Witness, report_eviction},
};
use crate::{
    limit::{
        gate::{Report, Ticket},
        hosts::HostHandle,
        news::announce_pause,
        settings::LimitValues,
    },
    store::{Epoch, Fleet, Held, Mailbox, Reply, replica},
    util::host::Host,
};

/// How often a worker that uses a host is counted, and told how many others there are.
const CENSUS_INTERVAL: Duration = Duration::from_millis(500);
/// How long a worker counts as using a host.
const PRESENCE: Duration = Duration::from_secs(10);
/// A worker that keeps losing to other writers sends its next request after this long.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

pub(in crate::limit) enum Answer {
    Granted(Box<Grant>),
    Paused {
        wait: f64,
    },
    /// Requests are refused for `lasts` seconds, and should retry in `wait`.
    Refused {
        lasts: f64,
        wait: f64,
    },
    Unavailable,
}

impl Answer {
    pub(in crate::limit) fn into_grant(self) -> Option<Box<Grant>> {
        match self {
            Self::Granted(grant) => Some(grant),
            _ => None,
        }
    }
}

/// A slot, or a place in the line for one. Dropping it releases either.
pub(in crate::limit) struct Grant {
    fleet: Fleet,
    host: Host,
    limit: LimitValues,
    /// `None` once it has been released.
    held: Option<Held>,
    ticket: Ticket,
    /// The gate was counting down a quota, so it must be told about ordinary responses too.
    counts_answers: bool,
}

/// Waits until Redis admits a request, or says why it will not.
pub(in crate::limit) async fn ask(host: HostHandle) -> Answer {
    share_warnings(&host).await;
    try_ask(&host).await.unwrap_or(Answer::Unavailable)
}

/// Waits until the fleet has this worker's refusals.
///
/// The controller takes a request that it has not heard of for a success. If workers kept sending
/// while they competed to write, their refusals would outrun it.
async fn share_warnings(host: &HostHandle) {
    let began = Instant::now();
    while host.read(|state| state.has_unshared_warning()) {
        let is_connected = replica::refresh(host).await;
        if !is_connected || began.elapsed() >= LONGEST_HOLD {
            return;
        }
    }
}

async fn try_ask(handle: &HostHandle) -> Option<Answer> {
    let fleet = handle.fleet()?;
    let host = handle.name();
    let mut grant = Box::new(Grant {
        fleet: fleet.clone(),
        host: host.clone(),
        limit: handle.read(|state| state.limit.clone()),
        held: Some(fleet.hold(&scripts::ADMIT.call(host.as_str()))),
        ticket: Ticket::default(),
        counts_answers: false,
    });
    loop {
        let held = grant.held.as_ref()?;
        let (census_is_due, witness) = handle.read(|state| {
            grant.limit.clone_from(&state.limit);
            let member = state.member();
            let is_due = (member.counted_at).is_none_or(|at| at.elapsed() >= CENSUS_INTERVAL);
            (is_due, member.witness.clone())
        });
        let mut call = scripts::admit(host, held.id(), &grant.limit)
            .optional("census", census_is_due.then_some(PRESENCE.as_secs()));
        if let Some(witness) = &witness {
            call = witness.add_to(call);
        }
        let epoch = fleet.epoch();
        let reply = fleet.run(call).await?;
        if witness.is_some_and(|witness| witness.shows_eviction(&reply, fleet)) {
            report_eviction(fleet, host, &reply);
            return None;
        }
        note_census(handle, &reply, epoch);
        let wait = reply.number("wait");
        let answer = match reply.text("status") {
            "go" => {
                let witness = Some(Witness::new(held.id(), &reply, epoch));
                handle.read(|state| state.member().witness = witness);
                return Some(Answer::Granted(grant.wait_for_turn(&reply).await));
            }
            "wait" => {
                tracing::trace!(target: "tower_egress", %host, wait, "waiting in the fleet's line");
                held.woken(reply.span("wait")).await;
                continue;
            }
            "paused" => Answer::Paused { wait },
            _ => Answer::Refused {
                lasts: reply.number("lasts"),
                wait,
            },
        };
        grant.held.take()?.forget();
        return Some(answer);
    }
}

fn note_census(host: &HostHandle, reply: &Reply, epoch: Epoch) {
    let Some(count) = reply.optional_number("workers") else {
        return;
    };
    host.read(|state| {
        let member = state.member();
        member.counted_at = Some(Instant::now());
        let workers = member.census.note(count as usize, PRESENCE, epoch);
        host.set_usual_workers(workers);
    });
}

impl Grant {
    pub(in crate::limit) fn ticket(&self) -> Ticket {
        self.ticket
    }

    pub(in crate::limit) fn mailbox(&self) -> Option<Mailbox> {
        self.held.as_ref().map(Held::mailbox)
    }

    /// Reports the result to Redis, and releases the slot if the request is `finished`.
    pub(in crate::limit) fn settle(&mut self, mut report: Report, finished: bool) {
        if report == Report::Answered(None) && !self.counts_answers {
            report = Report::Nothing;
        }
        let ended = self.held.take_if(|_| finished);
        if ended.is_none() && report == Report::Nothing {
            return;
        }
        let ends = ended.as_ref().map(Held::id);
        let call = scripts::settle(&self.host, self.ticket, report, ends, &self.limit);
        let host = self.host.clone();
        self.fleet.post(call, ended, move |reply| {
            if let Some(wait) = reply.optional_number("pause") {
                announce_pause(&host, wait);
            }
        });
    }

    async fn wait_for_turn(mut self: Box<Self>, reply: &Reply) -> Box<Self> {
        self.ticket = scripts::ticket(reply);
        self.counts_answers = reply.bytes("has_quota").is_some();

        let wait = reply.span("wait");
        if !wait.is_zero() {
            let rate = self.ticket.allowance.rate_within(self.limit.rate);
            self.ticket.discount_bookings(wait, rate);
            tokio::time::sleep(wait).await;
        }
        self
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.settle(Report::Nothing, true);
    }
}
