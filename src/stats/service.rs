use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower_service::Service;

use super::{
    figures::Sample,
    registry::{Registry, Tally},
};
use crate::{
    BoxError, Class, Error, Lease, Verdict,
    attempt::trail::{Trail, Watch},
    util::host::is_plain,
    util::{self, Handle, inner_accessors, opaque_debug},
};

/// Counts each attempt. See the [module docs](crate::stats).
#[derive(Clone, Debug)]
pub struct Stats<S> {
    pub(super) inner: S,
    pub(super) registry: Handle<Registry>,
}

impl<S> Stats<S> {
    inner_accessors!();
}

impl<S, B, ResBody> Service<Request<B>> for Stats<S>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>>,
    ResBody: Body,
{
    type Response = Response<ResBody>;
    type Error = Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        util::poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let (started, plain) = (Instant::now(), is_plain(&request));
        let (trail, host) = Trail::of(&mut request);
        let tally = self
            .registry
            .tally(host.as_str(), Lease::country_of(&request), started);
        trail.watch.set(tally.clone()).ok();
        ResponseFuture {
            future: self.inner.call(request),
            tally,
            trail,
            started,
            plain,
        }
    }
}

pin_project! {
    /// The future of [`Stats`].
    pub struct ResponseFuture<F> {
        #[pin]
        future: F,
        tally: Arc<Tally>,
        trail: Arc<Trail>,
        started: Instant,
        plain: bool,
    }
}

opaque_debug!(ResponseFuture<F>);

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: Body,
    E: Into<BoxError>,
{
    type Output = Result<Response<B>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let result = ready!(this.future.poll(cx)).map_err(Error::new);
        let (verdict, now) = (Verdict::of(&result, *this.plain), Instant::now());
        if !verdict.refused {
            let sample = Sample {
                class: verdict.class,
                page: verdict.class == Class::Ok && verdict.status.is_some_and(|s| s.is_success()),
                retried: this
                    .trail
                    .attempt
                    .as_ref()
                    .and_then(|attempt| attempt.cause),
                latency: now - *this.started,
            };
            this.tally.count(&sample, now);
        }
        if let Some(response) = result.as_ref().ok().filter(|_| !this.trail.metered.get()) {
            let head = response
                .headers()
                .iter()
                .map(|(name, value)| name.as_str().len() + value.len() + 4);
            this.tally.bytes(
                response
                    .body()
                    .size_hint()
                    .lower()
                    .saturating_add(head.sum::<usize>() as u64),
            );
        }
        Poll::Ready(result)
    }
}
