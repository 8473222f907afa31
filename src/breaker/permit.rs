//! A permit for one request to use its route.

use super::{
    evidence::{Evidence, Path, url_number},
    health::{Event, Outcome},
    routes::Route,
};
use crate::{
    Attempt, Class, Verdict,
    store::{
        Held,
        replica::{self, Urgency},
    },
};

/// Dropping it without a result allows another probe.
pub(super) struct Permit {
    route: Route,
    url: Path,
    admitted: f64,
    probe: Option<Box<Probe>>,
    is_recorded: bool,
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
            probe: probe.map(Box::new),
            is_recorded: false,
        }
    }

    pub(super) fn record(mut self, verdict: &Verdict, attempt: &Attempt) {
        let is_routine = verdict.class == Class::Ok && self.probe.is_none();
        self.is_recorded = is_routine
            && self
                .route
                .succeed_if_quiet(self.admitted, attempt.listeners());
        self.end(Some((verdict, attempt)));
    }

    fn end(&mut self, result: Option<(&Verdict, &Attempt)>) {
        if std::mem::replace(&mut self.is_recorded, true) {
            return;
        }
        let probe = self.probe.take();
        let observers = result.map(|(_, attempt)| attempt.listeners().unwrap_or_default());
        let urgency = self.route.with(observers, |entry, moment| {
            entry.under_way = entry.under_way.saturating_sub(1);
            let mut evidence = result.map_or(Evidence::Nothing, |(verdict, attempt)| {
                Evidence::of(verdict, attempt, url_number(&self.url), moment.now)
            });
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
        self.end(None);
    }
}
