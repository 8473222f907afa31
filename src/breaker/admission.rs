//! Decides whether a request may use its route.

use http::Request;

use super::{
    fleet,
    routes::{Permit, Route, Routes},
};
use crate::{
    Attempt, Error, Lease,
    attempt::marks::CanaryMark,
    util::{BoxFuture, Handle, host::Host},
};

pub(super) enum Admission {
    /// A canary is sent with no permit.
    Granted(Option<Permit>),
    Pending(BoxFuture<Result<Permit, Error>>),
}

pub(super) fn admit<B>(
    routes: &Handle<Routes>,
    request: &Request<B>,
    _: &Attempt,
) -> Result<Admission, Error> {
    let host = Host::of(request);
    let per_country = routes.rules.get(host.as_str())?.per_country;
    if CanaryMark::is_on(request) {
        return Ok(Admission::Granted(None));
    }
    let lease = request.extensions().get::<Lease>().filter(|_| per_country);
    let route = Route {
        routes: routes.clone(),
        host,
        lease: lease.cloned(),
    };
    let permit = match &routes.fleet {
        Some(fleet) if fleet.is_connected() => match fleet::admit_at_once(fleet, route) {
            Ok(decided) => decided,
            Err(route) => {
                return Ok(Admission::Pending(Box::pin(fleet::admit(
                    fleet.clone(),
                    route,
                ))));
            }
        },
        Some(fleet) => fleet.allow_fallback().and_then(|()| route.admit()),
        None => route.admit(),
    };
    Ok(Admission::Granted(Some(permit?)))
}
