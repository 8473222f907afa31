//! Decides whether a request may use its route.

use std::time::Duration;

use http::Request;

use super::{
    entry::{Decision, probe_wait},
    evidence::Path,
    health::Status,
    permit::{Permit, Probe},
    routes::{Route, Routes},
    scripts,
};
use crate::{
    Error,
    attempt::marks::CanaryMark,
    store::{Fleet, replica},
    util::{BoxFuture, Handle, time::seconds},
};

/// Timers have millisecond resolution, so a shorter wait might return immediately.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);

pub(super) enum Admission {
    /// A canary is sent with no permit.
    Granted(Option<Permit>),
    Pending(BoxFuture<Result<Permit, Error>>),
}

pub(super) fn admit<B>(routes: &Handle<Routes>, request: &Request<B>) -> Result<Admission, Error> {
    let route = Route::of(routes, request)?;
    if CanaryMark::is_on(request) {
        return Ok(Admission::Granted(None));
    }
    let url = request.uri().path_and_query().cloned();
    if let Some(now) = route.enter_if_quiet() {
        return Ok(Admission::Granted(Some(permit(route, url, now, None))));
    }

    let is_up_to_date = match &routes.fleet {
        Some(fleet) if fleet.is_connected() => is_up_to_date(&route, fleet)?,
        Some(fleet) => fleet.allow_fallback().map(|()| true)?,
        None => true,
    };
    if is_up_to_date {
        match decide(&route)? {
            (Decision::Go { probe }, now) => {
                return Ok(Admission::Granted(Some(permit(route, url, now, probe))));
            }
            (Decision::Refuse { wait }, _) => return Err(route.refusal(wait)),
            (Decision::Wait { .. } | Decision::AskForProbe, _) => {}
        }
    }
    Ok(Admission::Pending(Box::pin(wait_for_decision(route, url))))
}

/// Whether this worker knows enough of a route to decide without asking Redis.
fn is_up_to_date(route: &Route, fleet: &Fleet) -> Result<bool, Error> {
    let heard_open = fleet.heard_open(&route.host, &route.country);
    route.with(None, |entry, moment| {
        let status = entry.health.state().status(moment.now);
        match heard_open {
            Some(open) => open == (status != Status::Closed),
            None => entry.health.is_fresh() || matches!(status, Status::CoolingDown { .. }),
        }
    })
}

/// The decision, and its time.
fn decide(route: &Route) -> Result<(Decision, f64), Error> {
    route.with(None, |entry, moment| (entry.decide(moment), moment.now))
}

fn permit(route: Route, url: Path, now: f64, probe: Option<String>) -> Permit {
    let probe = probe.map(|id| {
        tracing::debug!(target: "tower_egress", host = %route.host, "probing an open route");
        Probe { id, lease: None }
    });
    Permit::new(route, url, now, probe)
}

async fn wait_for_decision(route: Route, url: Path) -> Result<Permit, Error> {
    loop {
        if let Some(fleet) = &route.routes.fleet
            && !replica::refresh(&route).await
        {
            fleet.allow_fallback()?;
        }
        match decide(&route)? {
            (Decision::Go { probe }, now) => return Ok(permit(route, url, now, probe)),
            (Decision::Refuse { wait }, _) => return Err(route.refusal(wait)),
            (Decision::Wait { ended, at_most }, _) => {
                tracing::trace!(target: "tower_egress", host = %route.host, "waiting on a failing route");
                let at_most = seconds(at_most).max(SHORTEST_WAIT);
                tokio::time::timeout(at_most, ended.acquire()).await.ok();
            }
            (Decision::AskForProbe, _) => {
                if let Some(permit) = ask_for_probe(&route, url.clone()).await? {
                    return Ok(permit);
                }
            }
        }
    }
}

/// Returns `None` if the route is no longer as this worker knew it.
async fn ask_for_probe(route: &Route, url: Path) -> Result<Option<Permit>, Error> {
    let Some(fleet) = &route.routes.fleet else {
        return Ok(None);
    };
    let rules = route.rules()?;
    let call = scripts::probe(&route.host, &route.country);
    let lease = fleet.hold(&call);
    let call = call
        .arg("id", lease.id())
        .arg("timeout", rules.probe_timeout.as_secs_f64());
    let Some(reply) = fleet.run(call).await else {
        // If Redis has been lost, this worker decides alone.
        return match fleet.is_connected() {
            true => Err(route.refusal(probe_wait(rules))),
            false => Ok(None),
        };
    };
    if reply.text("status") != "granted" {
        lease.forget();
        return match reply.text("status") {
            "busy" => Err(route.refusal(probe_wait(rules))),
            "cooling_down" => Err(route.refusal(reply.number("wait"))),
            _ => Ok(None),
        };
    }

    tracing::debug!(target: "tower_egress", host = %route.host, "probing an open route");
    let now = route.with(None, |entry, moment| {
        entry.under_way += 1;
        moment.now
    })?;
    let probe = Probe {
        id: lease.id().to_owned(),
        lease: Some(lease),
    };
    // The script has changed the route's health, and the result must be applied to that.
    replica::share(route, replica::Urgency::Now);
    Ok(Some(Permit::new(route.clone(), url, now, Some(probe))))
}
