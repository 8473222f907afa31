//! A host's slots and schedule, kept on Redis.
//!
//! Only the first in a worker's queue asks. If it must wait, it stands in a line of workers on
//! Redis, and is woken when its turn may have come.

use super::{
    gate::{Change, Outcome},
    hosts::{Hosts, MEMORY},
    settings::LimitValues,
    slot::announce,
};
use crate::{
    attempt::Observers,
    store::{Call, Fleet, Held, Script},
    util::Handle,
    util::host::Host,
};

static LIMIT: Script = Script::new(
    &["slots", "gate", "line", "line-expiry", "open-routes"],
    concat!(
        include_str!("pace.lua"),
        include_str!("gate.lua"),
        include_str!("fleet.lua")
    ),
);

pub(super) enum Answer {
    Granted(Grant),
    Paused(f64),
    Refused { lasts: f64, come_back: f64 },
    Unavailable,
}

/// A slot on Redis, or a place in the line for one. Dropping it gives either up.
pub(super) struct Grant(Box<Terms>);

struct Terms {
    fleet: Fleet,
    host: Host,
    limit: LimitValues,
    held: Option<Held>,
    /// The send's number and time, as Redis gave them.
    ticket: (f64, f64),
}

pub(super) async fn ask(hosts: Handle<Hosts>, host: Host, limit: LimitValues) -> Answer {
    let Some(fleet) = hosts.fleet.clone() else {
        return Answer::Unavailable;
    };
    let held = Some(fleet.hold(&LIMIT.call(host.as_str())));
    let mut grant = Grant(Box::new(Terms {
        fleet,
        host,
        limit,
        held,
        ticket: (0.0, 0.0),
    }));
    loop {
        let Some(reply) = grant.0.fleet.run(grant.call("admit")).await else {
            return Answer::Unavailable;
        };
        let answer = match (reply.text(0), &grant.0.held) {
            ("go", _) => {
                grant.0.ticket = (reply.number(1), reply.number(2));
                let countries = reply.0.get(3..).unwrap_or_default().to_vec();
                grant
                    .0
                    .fleet
                    .note_open_routes(&grant.0.host, grant.0.ticket.1, countries);
                return Answer::Granted(grant);
            }
            ("wait", Some(held)) => {
                held.woken(reply.span(1)).await;
                let Terms { host, limit, .. } = &mut *grant.0;
                hosts
                    .table
                    .get(host.key(), |state| limit.clone_from(&state.limit));
                continue;
            }
            ("paused", _) => Answer::Paused(reply.number(1)),
            _ => Answer::Refused {
                lasts: reply.number(1),
                come_back: reply.number(2),
            },
        };
        grant.0.held.take().into_iter().for_each(Held::forget);
        return answer;
    }
}

impl Grant {
    fn call(&self, operation: &str) -> Call {
        let Terms {
            host, limit, held, ..
        } = &*self.0;
        LIMIT
            .call(host.as_str())
            .arg(operation)
            .arg(held.as_ref().map_or("", Held::id))
            .arg(limit.concurrency)
            .maybe(Some(limit.rate))
            .arg(limit.burst)
            .arg(limit.adaptive)
            .arg(limit.max_pause.as_secs_f64())
            .arg(MEMORY)
    }

    pub(super) fn settle(&mut self, outcome: Outcome, over: bool, observers: Observers) {
        let (name, seconds, left) = match outcome {
            Outcome::Answered {
                quota: Some((left, reset)),
            } if self.0.limit.follow_quota => ("answered", reset, Some(f64::from(left))),
            Outcome::Answered { .. } => ("answered", 0.0, None),
            Outcome::Rate { wait } => ("rate", wait, None),
            Outcome::Unsent => ("unsent", 0.0, None),
            Outcome::Unknown => ("unknown", 0.0, None),
        };
        let call = self.call(if over { "end" } else { "report" });
        let call = call
            .arg(name)
            .arg(self.0.ticket.0)
            .arg(self.0.ticket.1)
            .arg(seconds)
            .maybe(left);
        let host = self.0.host.clone();
        self.0
            .fleet
            .post(call, self.0.held.take_if(|_| over), move |reply| {
                let positive = |at| Some(reply.number(at)).filter(|number| *number > 0.0);
                let change = Change {
                    pause: positive(0),
                    slowed: positive(1).is_some(),
                };
                announce(&host, &change, positive(2), &observers);
            });
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if self.0.held.is_some() {
            self.0
                .fleet
                .post(self.call("end").arg("unknown"), self.0.held.take(), drop);
        }
    }
}
