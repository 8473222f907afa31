//! A permit for one request to use its route.

use super::{
    evidence::{Evidence, Origin, Path, url_number},
    health::{Event, Outcome},
    routes::Route,
};
use crate::{
    Attempt, Verdict,
    attempt::Observers,
    store::{
        Held,
        replica::{self, Urgency},
    },
};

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
