//! The calls of the gate's scripts, and their replies.

use crate::{
    limit::{
        gate::{Allowance, Report, Ticket},
        settings::{LimitValues, MEMORY},
    },
    store::{
        Call,
        KeyType::{Opaque, SortedSet, State},
        Reply, Script,
    },
    util::host::Host,
};

/// A send time can be reserved this many seconds ahead. Otherwise each send would wait for a round
/// trip.
pub(super) const HORIZON: f64 = 0.1;

macro_rules! script {
    ($file:literal $(, $key:expr)*) => {
        Script::new(
            &[
                ("slots", SortedSet),
                ("gate", State),
                ("line", SortedSet),
                ("line-expiry", SortedSet),
                $($key),*
            ],
            concat!(include_str!("gate.lua"), include_str!("line.lua"), include_str!($file)),
        )
    };
}

pub(super) static ADMIT: Script = script!("admit.lua", ("workers", SortedSet));
static SETTLE: Script = script!("settle.lua");
static PUBLISH: Script = script!("publish.lua", ("pace", Opaque));

/// Asks for a slot and a turn, for the lease `id`.
pub(super) fn admit(host: &Host, id: &str, limit: &LimitValues) -> Call {
    ADMIT
        .call(host.as_str())
        .arg("id", id)
        .arg("concurrency", limit.concurrency)
        .optional("rate", limit.rate.is_finite().then_some(limit.rate))
        .arg("burst", limit.burst)
        .flag("adaptive", limit.adaptive)
        .flag("follow_quota", limit.follow_quota)
        .arg("horizon", HORIZON)
        .arg("lifetime", MEMORY.as_secs())
}

/// The ticket in a reply that grants a slot.
pub(super) fn ticket(reply: &Reply) -> Ticket {
    Ticket {
        number: reply.number("number") as u64,
        at: reply.number("at"),
        beside: reply.number("beside") as usize,
        allowance: Allowance {
            rate: reply.optional_number("pace"),
            slots: reply.optional_number("slots").map(|slots| slots as usize),
        },
    }
}

/// Reports on the request with this ticket. With a lease in `ends`, also releases its slot or its
/// place in the line.
pub(super) fn settle(
    host: &Host,
    ticket: Ticket,
    report: Report,
    ends: Option<&str>,
    limit: &LimitValues,
) -> Call {
    let slots = ticket.allowance.slots.unwrap_or(usize::MAX);
    let call = SETTLE
        .call(host.as_str())
        .optional("ends", ends)
        .arg("concurrency", limit.concurrency.min(slots));
    let call = match report {
        Report::Nothing => return call,
        Report::Answered(None) => call.arg("report", "answered"),
        Report::Answered(Some(quota)) => call
            .arg("report", "quota")
            .arg("left", quota.left)
            .arg("reset", quota.reset),
        Report::Pause { wait, refuse_for } => call
            .arg("report", "pause")
            .arg("wait", wait)
            .arg("refuse_for", refuse_for),
        Report::Unsent => call.arg("report", "unsent"),
    };
    call.arg("number", ticket.number)
        .arg("max_pause", limit.max_pause.as_secs_f64())
        .arg("lifetime", MEMORY.as_secs())
}

/// Gives the gate a new stamp, which tells every worker with a witness of an eviction.
pub(super) fn restamp(host: &Host) -> Call {
    SETTLE
        .call(host.as_str())
        .arg("report", "eviction")
        .arg("lifetime", MEMORY.as_secs())
}

/// Sets the gate's allowance, if the controller's state is written with it.
pub(super) fn publish(host: &Host, allowance: Allowance) -> Call {
    PUBLISH
        .call(host.as_str())
        .optional("pace", allowance.rate)
        .optional("slots", allowance.slots)
        .arg("lifetime", MEMORY.as_secs())
}
