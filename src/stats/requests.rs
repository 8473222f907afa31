//! Counts whole requests, from above the layers that queue, retry and refuse them.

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
    figures::Outcome,
    registry::{Registry, Tally},
};
use crate::{
    BoxError, Error, Lease,
    attempt::{
        marks::BodyEnd,
        marks::{QueueCounter, QueueGuard, QueueWatch},
    },
    util::{self, host::Host, inner_accessors, opaque_debug},
};

/// Applies [`RequestStats`]. [`StatsLayer::requests`](super::StatsLayer::requests) returns it.
#[derive(Clone, Debug)]
#[must_use]
pub struct RequestStatsLayer {
    pub(super) registry: Arc<Registry>,
}

impl<S> Layer<S> for RequestStatsLayer {
    type Service = RequestStats<S>;

    fn layer(&self, inner: S) -> Self::Service {
        RequestStats {
            inner,
            registry: self.registry.clone(),
        }
    }
}

/// Counts how each request ends, and how many are queued. See the [module docs](crate::stats).
#[derive(Clone, Debug)]
pub struct RequestStats<S> {
    inner: S,
    registry: Arc<Registry>,
}

impl<S> RequestStats<S> {
    inner_accessors!();
}

impl<S, B, ResBody> Service<Request<B>> for RequestStats<S>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>>,
{
    type Response = Response<ResBody>;
    type Error = Error;
    type Future = RequestFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        util::poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let host = Host::of(&request);
        let country = Lease::country_of(&request);
        let tally = self.registry.tally(host.as_str(), country);
        let watch = QueueWatch(self.registry.clone());
        request.extensions_mut().insert(watch);
        RequestFuture {
            future: self.inner.call(request),
            open: Some(OpenRequest {
                tally,
                outcome: Outcome::Cancelled,
            }),
        }
    }
}

/// Counts its request when it is dropped.
struct OpenRequest {
    tally: Arc<Tally>,
    outcome: Outcome,
}

impl OpenRequest {
    fn end(mut self, error: Option<&Error>) {
        self.outcome = error.map_or(Outcome::Ok, |error| Outcome::Failed(error.kind()));
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.tally.count_request(self.outcome);
    }
}

pin_project! {
    /// The future of [`RequestStats`].
    pub struct RequestFuture<F> {
        #[pin]
        future: F,
        open: Option<OpenRequest>,
    }
}

opaque_debug!(RequestFuture<F>);

impl<F, B, E> Future for RequestFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<B>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let result = ready!(this.future.poll(cx)).map_err(Error::new);
        if let Some(open) = this.open.take() {
            if let Some(saving) = result.as_ref().ok().and_then(|it| it.extensions().get()) {
                open.tally.count_saving(saving);
            }
            match result.as_ref().map(|it| it.extensions().get::<BodyEnd>()) {
                Ok(Some(streamed)) => streamed.listen(|error| open.end(error)),
                Ok(None) => open.end(None),
                Err(error) => open.end(Some(error)),
            }
        }
        Poll::Ready(result)
    }
}

impl QueueCounter for Registry {
    fn join(&self, host: &str, country: &str) -> QueueGuard {
        let tally = self.tally(host, country);
        tally.add_queued(1);
        Box::new(Queued(tally))
    }
}

struct Queued(Arc<Tally>);

impl Drop for Queued {
    fn drop(&mut self) {
        self.0.add_queued(-1);
    }
}
