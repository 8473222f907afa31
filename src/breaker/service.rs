use std::task::{Context, Poll};

use http::{Request, Response};
use tower_service::Service;

use super::{
    ResponseFuture, fleet,
    future::Stage,
    routes::{Permit, Route, Routes},
};
use crate::{
    BoxError, Error, Lease,
    attempt::trail::{CanaryMark, Trail},
    util::host::is_plain,
    util::{self, BoxFuture, DeferredCall, Handle, inner_accessors},
};

/// Refuses requests on routes that are open. See the [module docs](crate::breaker).
#[derive(Clone, Debug)]
pub struct CircuitBreaker<S> {
    pub(super) inner: S,
    pub(super) routes: Handle<Routes>,
}

enum Admission {
    /// A canary goes with no permit.
    Go(Option<Permit>),
    Ask(BoxFuture<Result<Permit, Error>>),
}

impl<S> CircuitBreaker<S> {
    inner_accessors!();

    fn admit<B>(&self, request: &mut Request<B>) -> Result<Admission, Error> {
        let (trail, host) = Trail::of(request);
        let per_country = self.routes.rules.get(host.as_str())?.per_country;
        if CanaryMark::is_on(request) {
            return Ok(Admission::Go(None));
        }
        let lease = request.extensions().get::<Lease>().filter(|_| per_country);
        let route = Route {
            routes: self.routes.clone(),
            host,
            lease: lease.cloned(),
        };
        let permit = match &self.routes.fleet {
            Some(fleet) if fleet.is_connected() => match fleet::admit_at_once(route, &trail) {
                Ok(decided) => decided,
                Err(route) => {
                    let asking = fleet::admit(fleet.clone(), route, trail);
                    return Ok(Admission::Ask(Box::pin(asking)));
                }
            },
            Some(fleet) => fleet.allow_fallback().and_then(|()| route.admit(trail)),
            None => route.admit(trail),
        };
        Ok(Admission::Go(Some(permit?)))
    }
}

impl<S, B, ResBody> Service<Request<B>> for CircuitBreaker<S>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>> + Clone,
{
    type Response = Response<ResBody>;
    type Error = Error;
    type Future = ResponseFuture<S, B, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        util::poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let plain = is_plain(&request);
        let (stage, permit) = match self.admit(&mut request) {
            Ok(Admission::Go(permit)) => {
                let future = self.inner.call(request);
                (Stage::Called { future }, permit)
            }
            Ok(Admission::Ask(asking)) => {
                let (asking, deferred) = (
                    Some(asking),
                    DeferredCall::unready(&mut self.inner, request),
                );
                (Stage::Asking { asking, deferred }, None)
            }
            Err(error) => {
                // A refusal must not leave the inner service's capacity reserved.
                self.inner = self.inner.clone();
                (Stage::Refused { error: Some(error) }, None)
            }
        };
        ResponseFuture {
            stage,
            permit,
            plain,
        }
    }
}
