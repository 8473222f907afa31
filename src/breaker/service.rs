use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::{
    admission::{Permit, admit},
    routes::{Route, Routes},
    settings::Breaker,
};
use crate::{
    Attempt, BoxError, Error,
    attempt::{
        Stage,
        deferred::Deferred,
        marks::{CanaryMark, SetUpMark},
    },
    settings::{HostSettings, LazyState},
    util::{self, inner_accessors, opaque_debug},
};

/// Applies [`CircuitBreaker`]. See the [module docs](crate::breaker).
///
/// All services made by a layer, or by its clones, share one view of each route.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CircuitBreakerLayer {
    pub(crate) setup: LazyState<HostSettings<Breaker>, Routes>,
}

impl CircuitBreakerLayer {
    /// Creates a layer with the default [`Breaker`] settings.
    pub fn new() -> Self {
        Self::default()
    }

    crate::settings::per_host_methods!(Breaker);

    /// Shares route health, and each route's one probe, with the fleet.
    #[cfg(feature = "redis")]
    pub fn share(mut self, redis: &crate::Redis) -> Self {
        self.setup.edit().fleet = Some(redis.clone());
        self
    }
}

impl<S> Layer<S> for CircuitBreakerLayer {
    type Service = CircuitBreaker<S>;

    fn layer(&self, inner: S) -> Self::Service {
        CircuitBreaker {
            inner,
            routes: self.setup.state().clone(),
        }
    }
}

/// Refuses requests on routes that are open. See the [module docs](crate::breaker).
#[derive(Clone, Debug)]
pub struct CircuitBreaker<S> {
    pub(super) inner: S,
    pub(super) routes: Arc<Routes>,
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
        let route = Route::of(&self.routes, &request);
        let url = request.uri().path_and_query().cloned();
        let is_exempt = CanaryMark::is_on(&request) || SetUpMark::is_on(&request);
        let wait = {
            let attempt = attempt.clone();
            async move {
                match route? {
                    _ if is_exempt => Ok(None),
                    route => admit(route, url, &attempt).await.map(Some),
                }
            }
        };
        let call = Deferred::new(&mut self.inner, request, wait);
        ResponseFuture { call, attempt }
    }
}

pin_project! {
    /// The future of [`CircuitBreaker`].
    pub struct ResponseFuture<S, B, F> {
        // A canary is sent with no permit.
        #[pin]
        call: Deferred<S, B, F, Option<Permit>>,
        attempt: Attempt,
    }
}

opaque_debug!(ResponseFuture<S, B, F>);

impl<S, B, F, ResBody> Future for ResponseFuture<S, B, F>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
{
    type Output = Result<Response<ResBody>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let attempt = &*this.attempt;
        let (mut result, permit) = ready!(this.call.poll(attempt, cx, |it, _| Ok(it)));
        let verdict = attempt.label(&mut result);
        if let Some(permit) = permit.flatten() {
            permit.record(verdict, attempt);
        }
        attempt.pass_up(Stage::Breaker, &mut result);
        Poll::Ready(result)
    }
}
