//! Decides whether a request may use its route, and gives it a permit.

use std::time::Duration;

use super::{
    entry::{Decision, probe_wait},
    evidence::{Evidence, Origin, Path, url_number},
    health::{Event, Outcome, Status},
    routes::{self, Route},
};
use crate::{
    Attempt, Error, Verdict,
    attempt::{Observers, Phase},
    store::{
        Held,
        replica::{self, Urgency},
    },
    util::time::seconds,
};

/// Timers have millisecond resolution, so a shorter wait might return immediately.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);

/// Waits until a request may use its route.
pub(super) async fn admit(route: Route, url: Path, attempt: &Attempt) -> Result<Permit, Error> {
    let is_up_to_date = match &route.routes.fleet {
        Some(fleet) if fleet.is_connected() => is_up_to_date(&route)?,
        Some(fleet) => fleet.allow_fallback().map(|()| true)?,
        None => true,
    };
    let is_retry = attempt.number() > 1;
    let permit = match is_up_to_date
        .then(|| decide(&route, is_retry))
        .transpose()?
    {
        Some((Decision::Go { probe }, now)) => permit(route.clone(), url, now, probe),
        Some((Decision::Refuse { wait }, _)) => return Err(route.refusal(wait, is_retry)),
        Some((Decision::Wait { .. } | Decision::AskForProbe, _)) | None => {
            attempt.set_phase(Phase::Queued);
            let permit = wait_for_decision(route.clone(), url, is_retry).await?;
            attempt.ready_to_send().await?;
            permit
        }
    };
    if !permit.is_probe() {
        attempt.before_send(move || check_not_open(&route, is_retry));
    }
    Ok(permit)
}

/// Fails if the route has opened since the request was admitted.
fn check_not_open(route: &Route, is_retry: bool) -> Result<(), Error> {
    let wait = route.with(None, |entry, moment| {
        match entry.health.state().status(moment.now) {
            Status::Closed | Status::Failing { .. } => None,
            Status::CoolingDown { until } => Some(until - moment.now),
            Status::Probing | Status::AwaitingProbe => Some(probe_wait(moment.rules)),
        }
    })?;
    wait.map_or(Ok(()), |wait| Err(route.refusal(wait, is_retry)))
}

/// Whether this worker knows enough of a route to decide without asking Redis.
fn is_up_to_date(route: &Route) -> Result<bool, Error> {
    route.with(None, |entry, moment| {
        let status = entry.health.state().status(moment.now);
        entry.health.is_fresh() || matches!(status, Status::CoolingDown { .. })
    })
}

/// The decision, and its time.
fn decide(route: &Route, is_retry: bool) -> Result<(Decision, f64), Error> {
    route.with(None, |entry, moment| {
        (entry.decide(moment, is_retry), moment.now)
    })
}

fn permit(route: Route, url: Path, now: f64, probe: Option<String>) -> Permit {
    let probe = probe.map(|id| {
        tracing::debug!(target: "tower_egress", host = %route.host, "probing an open route");
        Probe { id, lease: None }
    });
    Permit::new(route, url, now, probe)
}

async fn wait_for_decision(route: Route, url: Path, is_retry: bool) -> Result<Permit, Error> {
    loop {
        if let Some(fleet) = &route.routes.fleet
            && !replica::refresh(&route).await
        {
            fleet.allow_fallback()?;
        }
        match decide(&route, is_retry)? {
            (Decision::Go { probe }, now) => return Ok(permit(route, url, now, probe)),
            (Decision::Refuse { wait }, _) => return Err(route.refusal(wait, is_retry)),
            (Decision::Wait { ended, at_most }, _) => {
                tracing::trace!(target: "tower_egress", host = %route.host, "waiting on a failing route");
                let at_most = seconds(at_most).max(SHORTEST_WAIT);
                tokio::time::timeout(at_most, ended.acquire()).await.ok();
            }
            (Decision::AskForProbe, _) => {
                if let Some(permit) = ask_for_probe(&route, url.clone(), is_retry).await? {
                    return Ok(permit);
                }
            }
        }
    }
}

/// Returns `None` if the route is no longer as this worker knew it.
async fn ask_for_probe(route: &Route, url: Path, is_retry: bool) -> Result<Option<Permit>, Error> {
    let Some(fleet) = &route.routes.fleet else {
        return Ok(None);
    };
    let rules = route.rules()?;
    let call = routes::probe_call(&route.host, &route.country);
    let lease = fleet.hold(&call);
    let call = call
        .arg("id", lease.id())
        .arg("timeout", rules.probe_timeout.as_secs_f64());
    let Some(reply) = fleet.run(call).await else {
        // If Redis has been lost, this worker decides alone.
        return match fleet.is_connected() {
            true => Err(route.refusal(probe_wait(rules), is_retry)),
            false => Ok(None),
        };
    };
    if reply.text("status") != "granted" {
        lease.forget();
        return match reply.text("status") {
            "busy" => Err(route.refusal(probe_wait(rules), is_retry)),
            "cooling_down" => Err(route.refusal(reply.number("wait"), is_retry)),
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

/// Dropping it counts its result. With none, that allows another probe.
pub(super) struct Permit {
    route: Route,
    url: Path,
    admitted: f64,
    probe: Option<Probe>,
    result: Option<(Verdict, Origin, Observers)>,
}

pub(super) struct Probe {
    pub(super) id: String,
    /// Keeps the fleet's other workers from probing.
    pub(super) lease: Option<Held>,
}

impl Permit {
    /// The route must already count the request as under way.
    pub(super) fn new(route: Route, url: Path, admitted: f64, probe: Option<Probe>) -> Self {
        Self {
            route,
            url,
            admitted,
            probe,
            result: None,
        }
    }

    pub(super) fn is_probe(&self) -> bool {
        self.probe.is_some()
    }

    /// Counts the result once it is concluded, since a limiter above may put it down to the pace.
    pub(super) fn record(mut self, verdict: Verdict, attempt: &Attempt) {
        let origin = Origin::of(attempt, url_number(&self.url));
        self.result = Some((verdict, origin, attempt.observers()));
        attempt.on_conclusion(move |last| {
            if let Some((verdict, ..)) = &mut self.result {
                verdict.clone_from(last);
            }
            drop(self);
        });
    }

    fn end(&mut self) {
        let probe = self.probe.take();
        let observers = self
            .result
            .as_ref()
            .map(|(.., observers)| observers.clone());
        let urgency = self.route.with(observers, |entry, moment| {
            entry.under_way = entry.under_way.saturating_sub(1);
            let mut evidence = match &self.result {
                Some((verdict, origin, _)) => Evidence::of(verdict, *origin, moment.now),
                None => Evidence::Nothing,
            };
            if let Evidence::Failure(failure) = &mut evidence {
                failure.in_crowd = entry.under_way > 0;
            }
            let urgency = match evidence {
                Evidence::Nothing if probe.is_none() => return None,
                Evidence::Failure(_) => Urgency::Now,
                _ => Urgency::Soon,
            };
            let outcome = Outcome {
                evidence,
                admitted: self.admitted,
                at: moment.now,
                probe: probe.as_ref().map(|probe| probe.id.clone()),
            };
            entry.apply(Event::Result(outcome), moment);
            moment.fleet.map(|_| urgency)
        });
        if let Ok(Some(urgency)) = urgency {
            replica::share(&self.route, urgency);
        }
        if let Some(lease) = probe.and_then(|probe| probe.lease) {
            self.end_lease(lease);
        }
    }

    /// Releases the lease once the fleet has the result. Before then, a new probe would invalidate
    /// the result.
    fn end_lease(&self, lease: Held) {
        let Some(fleet) = &self.route.routes.fleet else {
            return;
        };
        let route = self.route.clone();
        fleet.background(async move {
            let _lease = lease;
            replica::flush(&route).await;
        });
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.end();
    }
}
