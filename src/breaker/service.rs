use std::task::{Context, Poll};

use http::{Request, Response};
use tower_service::Service;

use super::{
    admission::{Admission, admit},
    future::{ResponseFuture, State},
    planner::RouteCheck,
    routes::Routes,
};
use crate::{
    Attempt, BoxError, Error,
    attempt::{Phase, Stage, deferred::DeferredCall},
    util::{self, Handle, inner_accessors, release_readiness},
};

/// Refuses requests on routes that are open. See the [module docs](crate::breaker).
#[derive(Clone, Debug)]
pub struct CircuitBreaker<S> {
    pub(super) inner: S,
    pub(super) routes: Handle<Routes>,
}

impl<S> CircuitBreaker<S> {
    inner_accessors!();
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
        let attempt = Attempt::at(Stage::Breaker, &mut request);
        if let Some(scout) = attempt.scout() {
            scout.add(RouteCheck(self.routes.clone()));
        }
        let mut permit = None;
        let state = match admit(&self.routes, &request) {
            Ok(Admission::Granted(granted)) => {
                permit = granted;
                State::Called {
                    future: self.inner.call(request),
                }
            }
            Ok(Admission::Pending(decision)) => {
                attempt.set_phase(Phase::Queued);
                let check = attempt.send_check(Phase::Queued);
                let call = DeferredCall::releasing(&mut self.inner, request, check);
                State::Deciding {
                    decision,
                    call: Some(Box::new(call)),
                }
            }
            Err(error) => {
                release_readiness(&mut self.inner);
                State::Refused { error: Some(error) }
            }
        };
        ResponseFuture {
            state,
            permit,
            attempt,
        }
    }
}
