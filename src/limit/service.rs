use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::{
    admission::{Admitted, Description, admit},
    body::ResponseBody,
    hosts::Hosts,
    settings::Limit,
};
use crate::{
    Attempt, BoxError, Error,
    attempt::{Stage, deferred::Deferred},
    settings::{HostSettings, LazyState},
    util::{inner_accessors, opaque_debug},
};

/// Applies [`HostLimit`]. See the [module docs](crate::limit).
///
/// All services made by a layer, or by its clones, share one set of limits. So clones must agree: if
/// one is given other settings, its requests fail with [`ErrorKind::Config`](crate::ErrorKind::Config).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct HostLimitLayer {
    pub(crate) setup: LazyState<HostSettings<Limit>, Hosts>,
}

impl HostLimitLayer {
    /// Creates a layer that allows 8 concurrent requests per host, at an adaptive pace.
    pub fn new() -> Self {
        Self::default()
    }

    crate::settings::per_host_methods!(Limit);

    /// Shares slots, the rate, the adaptive pace, pauses and quotas with the fleet.
    #[cfg(feature = "redis")]
    pub fn share(mut self, redis: &crate::Redis) -> Self {
        self.setup.edit().fleet = Some(redis.clone());
        self
    }

    /// Changes the defaults of this layer's running services, queued requests included.
    /// What `limit` does not set stays as it is.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the result would be invalid. The settings
    /// are then unchanged.
    pub fn update_defaults(&self, limit: Limit) -> Result<(), Error> {
        self.setup
            .running()
            .update(|settings| settings.defaults(limit))
    }

    /// As [`update_defaults`](Self::update_defaults), for the hosts that match `pattern`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the result would be invalid. The settings
    /// are then unchanged.
    pub fn update_host(&self, pattern: &str, limit: Limit) -> Result<(), Error> {
        self.setup
            .running()
            .update(|settings| settings.host(pattern, limit))
    }
}

impl<S> Layer<S> for HostLimitLayer {
    type Service = HostLimit<S>;

    fn layer(&self, inner: S) -> Self::Service {
        static SERVICES: AtomicU64 = AtomicU64::new(0);
        HostLimit {
            inner,
            hosts: self.setup.state().clone(),
            id: SERVICES.fetch_add(1, Relaxed),
        }
    }
}

/// Limits requests host by host. See the [module docs](crate::limit).
#[derive(Clone, Debug)]
pub struct HostLimit<S> {
    pub(super) inner: S,
    pub(super) hosts: Arc<Hosts>,
    /// Tells this service and its clones from others that share the limits.
    pub(super) id: u64,
}

impl<S> HostLimit<S> {
    inner_accessors!();
}

impl<S, B, ResBody> Service<Request<B>> for HostLimit<S>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>> + Clone,
    ResBody: Body,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = Error;
    type Future = ResponseFuture<S, B, S::Future>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let attempt = Attempt::at(Stage::Limit, &mut request);
        let description = Description::of(&request, &self.hosts, self.id);
        let wait = admit(self.hosts.clone(), description, attempt.clone());
        let call = Deferred::new(&mut self.inner, request, wait);
        ResponseFuture { call, attempt }
    }
}

pin_project! {
    /// The future of [`HostLimit`]. Until its first poll, it has no slot and no place in the queue.
    pub struct ResponseFuture<S, B, F> {
        #[pin]
        call: Deferred<S, B, F, Admitted>,
        attempt: Attempt,
    }
}

opaque_debug!(ResponseFuture<S, B, F>);

impl<S, B, F, ResBody> Future for ResponseFuture<S, B, F>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
    ResBody: Body,
{
    type Output = Result<Response<ResponseBody<ResBody>>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let attempt = &*this.attempt;
        let (mut result, mut admitted) = ready!(this.call.poll(attempt, cx, |it, _| Ok(it)));
        let mut verdict = attempt.label(&mut result);
        let (headers, finished) = match &result {
            Ok(response) => {
                let finished = verdict.is_buffered() || response.body().is_end_stream();
                (Some(response.headers()), finished)
            }
            Err(error) => (error.headers(), true),
        };
        if let Some(admitted) = &admitted {
            admitted.settle(attempt, &mut verdict, headers, finished);
        }
        admitted.take_if(|_| finished);
        let mut result = match result {
            Ok(mut response) => {
                if let Some(given) = response.extensions_mut().get_mut() {
                    *given = verdict;
                }
                Ok(ResponseBody::wrap(response, admitted))
            }
            Err(mut error) => {
                *error.verdict_mut() = verdict;
                Err(error)
            }
        };
        attempt.pass_up(Stage::Limit, &mut result);
        Poll::Ready(result)
    }
}
