//! All of the layers as one.
//!
//! ```no_run
//! use bytes::Bytes;
//! use http_body_util::Full;
//! use tower::{Layer, ServiceExt};
//! use tower_egress::{
//!     Egress, EgressLayer, Gateway, GatewayClient, HostLimitLayer, Limit, client::RustlsClient,
//! };
//!
//! type Client = Egress<GatewayClient<RustlsClient<Full<Bytes>>>>;
//!
//! # async fn run() -> Result<(), tower::BoxError> {
//! let egress = EgressLayer::new(Gateway::from_env()?)
//!     .limit(HostLimitLayer::new().host("tough.example", Limit::new().concurrency(4)));
//! let client: Client = egress.layer(GatewayClient::rustls()?);
//!
//! let response = client.oneshot(http::Request::get("https://tough.example/").body(Full::default())?).await?;
//! println!("{}", egress.snapshot());
//! # Ok(()) }
//! ```
//!
//! From the top: tracing, request stats, dead letters, shutdown, redirects, retries, host limits,
//! the circuit breaker, stats, classification, decoding and gateway credentials.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_layer::{Layer, Stack};
use tower_service::Service;

#[cfg(feature = "serde")]
use crate::config::configured;
use crate::{
    BoxError, CircuitBreakerLayer, ClassifyLayer, CloneBody, CopyBody, CopyFn, Error, Gateway,
    GatewayAuthLayer, HostLimitLayer, IdentityRetryLayer, ShutdownLayer, StatsLayer,
    auth::GatewayAuth,
    breaker::CircuitBreaker,
    classify::Classify,
    decode::{Decode, DecodeLayer},
    limit::HostLimit,
    redirect::{Redirect, RedirectPolicy},
    retry::IdentityRetry,
    shutdown::Shutdown,
    stats::{RequestStats, Snapshot, Stats},
    trace::{Spans, Traced},
    util::{BoxFuture, framing, opaque_debug, wakeup::PollFilter},
};

/// Applies [`Egress`]: every layer, in the right order. See the [module docs](self).
///
/// Each part starts with its defaults, and can be replaced by one that you have set up.
#[derive(Clone, Debug)]
#[must_use]
pub struct EgressLayer<C = CloneBody> {
    parts: Parts,
    copy: C,
}

#[derive(Clone, Debug)]
struct Parts {
    #[cfg(feature = "dead-letter")]
    dead_letter: crate::DeadLetterLayer,
    #[cfg(all(feature = "dead-letter", feature = "serde"))]
    config: Option<crate::Config>,
    spans: Spans,
    shutdown: Option<ShutdownLayer>,
    redirect: RedirectPolicy,
    retry: IdentityRetryLayer,
    limit: HostLimitLayer,
    breaker: CircuitBreakerLayer,
    stats: StatsLayer,
    classify: ClassifyLayer,
    auth: GatewayAuthLayer,
    #[cfg(feature = "redis")]
    redis: Option<crate::Redis>,
}

impl Parts {
    /// Passes the fleet's handle to the parts that do not have one yet.
    #[cfg(feature = "redis")]
    fn share(&mut self) {
        let Some(redis) = &self.redis else { return };
        self.retry.setup.share_if_alone(redis);
        self.limit.setup.share_if_alone(redis);
        self.breaker.setup.share_if_alone(redis);
        self.auth.setup.share_if_alone(redis);
    }
}

impl EgressLayer {
    /// The whole stack for `gateway`, with default settings and no dead-letter queue.
    pub fn new(gateway: Gateway) -> Self {
        Self::with_auth(GatewayAuthLayer::new(gateway))
    }

    /// As [`new`](Self::new), with an auth layer that you have set up.
    pub fn with_auth(auth: GatewayAuthLayer) -> Self {
        let parts = Parts {
            #[cfg(feature = "dead-letter")]
            dead_letter: crate::DeadLetterLayer::off(),
            #[cfg(all(feature = "dead-letter", feature = "serde"))]
            config: None,
            spans: Spans::new(),
            shutdown: None,
            redirect: RedirectPolicy::new(),
            retry: IdentityRetryLayer::new(),
            limit: HostLimitLayer::new(),
            breaker: CircuitBreakerLayer::new(),
            stats: StatsLayer::new(),
            classify: ClassifyLayer::new(),
            auth,
            #[cfg(feature = "redis")]
            redis: None,
        };
        Self {
            parts,
            copy: CloneBody,
        }
    }
}

macro_rules! part_setters {
    ($($(#[$meta:meta])* $part:ident: $type:ty,)*) => {$(
        $(#[$meta])*
        pub fn $part(mut self, $part: $type) -> Self {
            self.parts.$part = $part;
            #[cfg(feature = "redis")]
            self.parts.share();
            self
        }
    )*};
}

impl<C> EgressLayer<C> {
    part_setters! {
        /// Replaces the settings of the trace layer.
        spans: Spans,
        /// Replaces the redirect policy.
        redirect: RedirectPolicy,
        /// Replaces the retry layer.
        retry: IdentityRetryLayer,
        /// Replaces the limit layer.
        limit: HostLimitLayer,
        /// Replaces the breaker layer.
        breaker: CircuitBreakerLayer,
        /// Replaces the stats layer.
        stats: StatsLayer,
        /// Replaces the classify layer.
        classify: ClassifyLayer,
    }

    /// Drops the trace layer: a request gets no span, and no event for its start and end.
    pub fn without_trace(mut self) -> Self {
        self.parts.spans = self.parts.spans.enabled(false);
        self
    }

    /// Returns this stack with a layer of your own in place of its trace layer.
    ///
    /// The two stacks share their state, so this one still returns the
    /// [`snapshot`](Self::snapshot).
    ///
    /// ```
    /// # use tower_egress::{EgressLayer, Gateway};
    /// # let gateway = Gateway::new("http://gateway.example:8000", "acme", "secret")?;
    /// let egress = EgressLayer::new(gateway);
    /// let layer = egress.traced_by(tower_http::trace::TraceLayer::new_for_http());
    /// # Ok::<(), tower_egress::Error>(())
    /// ```
    pub fn traced_by<L>(&self, trace: L) -> Stack<Self, L>
    where
        C: Clone,
    {
        Stack::new(self.clone().without_trace(), trace)
    }

    /// Lets `shutdown` stop this stack gracefully. The requests that it stops are parked, if there
    /// is a dead-letter queue.
    pub fn shutdown(mut self, shutdown: &ShutdownLayer) -> Self {
        self.parts.shutdown = Some(shutdown.clone());
        self
    }

    /// Adds a layer that parks failed requests. The dead-letter keys of a [`config`](Self::config)
    /// apply to this layer whether it is set before or after.
    #[cfg(feature = "dead-letter")]
    pub fn dead_letter(mut self, dead_letter: crate::DeadLetterLayer) -> Self {
        self.parts.dead_letter = dead_letter;
        #[cfg(feature = "serde")]
        if let Some(config) = &self.parts.config {
            self.parts.dead_letter = configured!(config, self.parts.dead_letter, parking);
        }
        self
    }

    /// Applies `config` to the current parts, key by key. What it does not set, such as a
    /// validator, stays. So call it after the setters that replace a part.
    ///
    /// A retry, limit or breaker layer that you share with another stack stays shared, unless the
    /// config changes one of its values. Then, as after any setter, this stack gets a state of its
    /// own. To share a configured layer, make it once, as with
    /// [`Config::limit_layer`](crate::Config::limit_layer), and pass it to both stacks. A shared
    /// auth layer is separated by any `[gateway]` or `[lease]` table, `headers` or `cookies`.
    ///
    /// The transport is not a part: see `Config::transport`.
    #[cfg(feature = "serde")]
    pub fn config(mut self, config: &crate::Config) -> Self {
        let retry = config.apply_to_retry(self.parts.retry.clone());
        self.parts.retry.setup.replace_if_changed(retry.setup);
        let limit = config.apply_to_limit(self.parts.limit.clone());
        self.parts.limit.setup.replace_if_changed(limit.setup);
        let breaker = configured!(config, self.parts.breaker.clone(), breaker);
        self.parts.breaker.setup.replace_if_changed(breaker.setup);
        self.parts.classify = config.apply_to_classify(self.parts.classify);
        self.parts.auth = config.apply_to_auth(self.parts.auth);
        self.parts.spans = config.apply_to_spans(self.parts.spans);
        self.parts.redirect = config.apply_to_redirects(self.parts.redirect);
        #[cfg(feature = "dead-letter")]
        {
            self.parts.dead_letter = configured!(config, self.parts.dead_letter, parking);
            self.parts.config = Some(config.clone());
        }
        self
    }

    /// Applies the rules, retries and limits of `config` to the running services, replacing those
    /// of any earlier config. A key that it omits reverts to its value in code, or to its default.
    ///
    /// Queues, learned limits, budgets and sessions are kept. New limits apply to queued requests
    /// too, new rules from the next attempt, and new retries from the next request. The config's
    /// other keys, such as those of the breaker and the gateway, apply only to a new stack.
    ///
    /// ```no_run
    /// # use tower_egress::{Config, EgressLayer};
    /// # fn on_sighup(egress: &EgressLayer) {
    /// let reloaded = Config::from_file("egress.toml").and_then(|config| egress.reload(&config));
    /// if let Err(error) = reloaded {
    ///     eprintln!("keeping the old settings: {error}");
    /// }
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the result would be invalid. The settings
    /// are then unchanged.
    #[cfg(feature = "serde")]
    pub fn reload(&self, config: &crate::Config) -> Result<(), Error> {
        config.reload_all(&self.parts.classify, &self.parts.retry, &self.parts.limit)
    }

    /// Shares the state of every part with the fleet, whether the part is set before or after.
    ///
    /// Like any setter, this separates a layer from the clones that you made of it before. To change
    /// limits while running, use [`get_limit`](Self::get_limit).
    #[cfg(feature = "redis")]
    pub fn share(mut self, redis: &crate::Redis) -> Self {
        self.parts.redis = Some(redis.clone());
        self.parts.share();
        self
    }

    /// Copies request bodies with a function, in every part that needs a copy.
    /// See [`IdentityRetryLayer::copy_body`].
    pub fn copy_body<B>(self, copy: CopyFn<B>) -> EgressLayer<CopyFn<B>> {
        self.copy_body_with(copy)
    }

    /// As [`copy_body`](Self::copy_body), with any [`CopyBody`].
    pub fn copy_body_with<D>(self, copy: D) -> EgressLayer<D> {
        EgressLayer {
            parts: self.parts,
            copy,
        }
    }

    /// The limit layer in use, for [`HostLimitLayer::update_host`] and
    /// [`update_defaults`](HostLimitLayer::update_defaults).
    pub fn get_limit(&self) -> &HostLimitLayer {
        &self.parts.limit
    }

    /// The statistics of all services that this layer has made.
    pub fn snapshot(&self) -> Snapshot {
        self.parts.stats.snapshot()
    }
}

type PerAttempt<S> = HostLimit<CircuitBreaker<Stats<Classify<Decode<GatewayAuth<S>>>>>>;
type Redirected<S, C> = Shutdown<Redirect<IdentityRetry<PerAttempt<S>, C>, C>>;
#[cfg(feature = "dead-letter")]
type Parked<S, C> = crate::dead_letter::DeadLetter<Redirected<S, C>, C>;
#[cfg(not(feature = "dead-letter"))]
type Parked<S, C> = Redirected<S, C>;

impl<S: Clone, C: Clone> Layer<S> for EgressLayer<C> {
    type Service = Egress<S, C>;

    fn layer(&self, transport: S) -> Self::Service {
        let parts = &self.parts;
        let copy = || self.copy.clone();
        let inner = parts.auth.layer(transport);
        let inner = parts.classify.layer(DecodeLayer::new().layer(inner));
        let inner = parts
            .limit
            .layer(parts.breaker.layer(parts.stats.layer(inner)));
        let inner = parts.retry.clone().copy_body_with(copy()).layer(inner);
        let inner = FollowRedirectLayer::with_policy(parts.redirect.clone().copy_body_with(copy()))
            .layer(inner);
        let inner = ShutdownLayer::optional(parts.shutdown.as_ref(), inner);
        #[cfg(feature = "dead-letter")]
        let inner = parts
            .dead_letter
            .clone()
            .copy_body_with(copy())
            .layer(inner);
        let inner = parts.stats.requests().layer(inner);
        Egress(parts.spans.clone().into_layer().layer(inner))
    }
}

/// The whole stack around a transport `S`. See the [module docs](self).
#[derive(Clone)]
pub struct Egress<S, C = CloneBody>(Traced<RequestStats<Parked<S, C>>>);

opaque_debug!(Egress<S, C>);

impl<S, C, B, ResBody> Service<Request<B>> for Egress<S, C>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    C: CopyBody<B> + Send + 'static,
    B: Body<Data: Send, Error: Into<BoxError>> + Default + Send + 'static,
    ResBody: Body<Data: Send, Error: Into<BoxError> + Send> + Send + 'static,
{
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.0.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, mut request: Request<B>) -> ResponseFuture {
        framing::declare_empty_body(&mut request);
        let future = self.0.call(request);
        ResponseFuture {
            future: Box::pin(MapBody { future }),
            filter: PollFilter::default(),
        }
    }
}

pin_project_lite::pin_project! {
    struct MapBody<F> {
        #[pin]
        future: F,
    }
}

impl<F, B> Future for MapBody<F>
where
    F: Future<Output = Result<Response<B>, Error>>,
    B: Body<Data = Bytes, Error = Error> + Send + 'static,
{
    type Output = Result<Response<ResponseBody>, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project()
            .future
            .poll(cx)
            .map_ok(|response| response.map(|body| ResponseBody(Mutex::new(Box::pin(body)))))
    }
}

/// The future of [`Egress`].
pub struct ResponseFuture {
    future: BoxFuture<Result<Response<ResponseBody>, Error>>,
    filter: PollFilter,
}

opaque_debug!(ResponseFuture);

impl Future for ResponseFuture {
    type Output = Result<Response<ResponseBody>, Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { future, filter } = &mut *self;
        filter.poll(cx, |cx| future.as_mut().poll(cx))
    }
}

/// The decoded body of a response from [`Egress`].
// The lock is there only to make it `Sync`.
pub struct ResponseBody(Mutex<Pin<Box<dyn Body<Data = Bytes, Error = Error> + Send>>>);

opaque_debug!(ResponseBody);

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    #[inline]
    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        self.0.get_mut().as_mut().poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.0.lock().is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.lock().size_hint()
    }
}
