//! A route's health, kept on Redis. The local table mirrors its state, and takes over in an outage.

use super::{
    health::{ONLY_RATE, PROBE_WAIT, Sign},
    routes::{MEMORY, Permit, Route, Ticket},
    settings::BreakerValues,
};
use crate::{
    Error,
    attempt::Observers,
    store::{Call, Fleet, Held, Reply, Script},
    util::time::later,
};

static HEALTH: Script = Script::new(
    &["probe:", "health:", "failures:", "open-routes"],
    include_str!("health.lua"),
);

/// The fleet's leave to send.
pub(super) struct Pass {
    /// When it was given, on Redis's clock.
    at: f64,
    probe: Option<Held>,
}

fn call(route: &Route, rules: &BreakerValues, operation: &str) -> Call {
    HEALTH
        .call(route.host.as_str())
        .qualified(route.country())
        .arg(operation)
        .arg(route.country())
        .arg(MEMORY.as_secs_f64())
        .arg(rules.cooldown.as_secs_f64())
}

/// Decides without a round trip, if the limiter has just heard that the route is closed, or the
/// route is known to be in its cooldown. Otherwise gives the route back.
pub(super) fn admit_at_once(fleet: &Fleet, route: Route) -> Result<Result<Permit, Error>, Route> {
    let closed = fleet.heard_closed(&route.host, route.country());
    let shut_until = route.with(None, |health, now| {
        if closed.is_some() && health.open.is_some() {
            health.close();
        }
        health
            .open
            .as_ref()
            .map(|open| open.until)
            .filter(|until| now < *until)
    });
    match (closed, shut_until) {
        (Some(closed), _) => Ok(Ok(permit(
            route,
            Pass {
                at: closed,
                probe: None,
            },
        ))),
        (None, Some(until)) => Ok(Err(route.refusal(until))),
        (None, None) => Err(route),
    }
}

pub(super) async fn admit(fleet: Fleet, route: Route) -> Result<Permit, Error> {
    let rules = route.rules()?;
    let call = call(&route, rules, "admit");
    let held = fleet.hold(&call);
    let call = call.arg(held.id()).arg(rules.probe_timeout.as_secs_f64());
    let Some(reply) = fleet.run(call).await else {
        fleet.allow_fallback()?;
        return route.admit();
    };
    mirror(&route, None, &reply);
    let at = reply.number(4);
    if reply.text(3) == "probe" {
        return Ok(permit(
            route,
            Pass {
                at,
                probe: Some(held),
            },
        ));
    }
    held.forget();
    let wait = match reply.text(3) {
        "go" => return Ok(permit(route, Pass { at, probe: None })),
        "busy" => rules.cooldown.min(PROBE_WAIT),
        _ => reply.span(1),
    };
    Err(route.refusal(later(tokio::time::Instant::now(), wait)))
}

fn permit(route: Route, pass: Pass) -> Permit {
    Permit {
        route,
        ticket: Some(Ticket::Fleet(Box::new(pass))),
    }
}

pub(super) fn record(
    route: &Route,
    rules: &BreakerValues,
    observers: Option<Observers>,
    pass: Pass,
    sign: Sign,
) {
    let Some(fleet) = &route.routes.fleet else {
        return;
    };
    let (name, cause, blocked) = match &sign {
        Sign::Success => ("success", "", None),
        Sign::Failure(failure) => ("failure", &*failure.cause, failure.blocked),
        Sign::Rate => ("rate", ONLY_RATE, None),
        Sign::Answer => ("answer", "", None),
        // Dropping a probe's lease is all there is to say.
        Sign::Nothing => return,
    };
    let call = call(route, rules, name)
        .arg(pass.probe.as_ref().map_or("", Held::id))
        .arg(pass.at)
        .arg(cause)
        .arg(blocked.map(|id| id.to_string()).unwrap_or_default())
        .arg(rules.health_window)
        .arg(rules.degraded_below)
        .arg(rules.degraded_min_results)
        .arg(rules.open_below)
        .arg(rules.open_min_results)
        .arg(rules.failures_in_a_row)
        .arg(rules.open_when_degraded)
        .arg(rules.rate_patience.as_secs_f64())
        .arg(rules.probes);
    let route = route.clone();
    fleet.post(call, pass.probe, move |reply| {
        mirror(&route, observers, &reply)
    });
}

/// Every reply starts with the state, the seconds of cooldown left, and the cause.
fn mirror(route: &Route, observers: Option<Observers>, reply: &Reply) {
    route.with(observers, |health, now| {
        if reply.text(0) == "open" {
            return health.trip(later(now, reply.span(1)), reply.text(2).to_owned().into());
        }
        if health.open.is_some() {
            health.close();
        }
        health.degraded = reply.text(0) == "degraded";
    });
}
