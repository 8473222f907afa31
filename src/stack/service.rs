//! Builds the stack's service, and gives it a future and a body with short types.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tower_layer::{Identity, Layer};
use tower_service::Service;

use super::{EgressLayer, optional::Optional};
use crate::{
    BoxError, CloneBody, CopyBody, Error, ShutdownLayer,
    auth::GatewayAuth,
    breaker::CircuitBreaker,
    classify::Classify,
    decode::{Decode, DecodeLayer},
    limit::HostLimit,
    redirect::Redirect,
    resume::{Resume, ResumeLayer},
    retry::IdentityRetry,
    settings::TransportSettings,
    shutdown::Shutdown,
    stats::{RequestStats, Stats},
    trace::Traced,
    util::{BoxFuture, framing, opaque_debug},
};

/// The three parts of the stack, from the bottom. A user's layers go between them.
type Attempts<S> = Classify<Decode<GatewayAuth<S>>>;
type Hops<S, C> = Optional<IdentityRetry<HostLimit<CircuitBreaker<Stats<S>>>, C>>;
type Requests<S, C> = Boxed<Traced<RequestStats<Parked<S, C>>>>;
type Redirected<S, C> = Shutdown<Resume<Redirect<S, C>>>;
#[cfg(feature = "dead-letter")]
type Parked<S, C> = crate::dead_letter::DeadLetter<Redirected<S, C>, C>;
#[cfg(not(feature = "dead-letter"))]
type Parked<S, C> = Redirected<S, C>;

impl<C: Clone> EgressLayer<C> {
    fn attempts<S>(&self, transport: S) -> Attempts<S> {
        let inner = self.parts.auth.layer(transport);
        self.parts.classify.layer(DecodeLayer::new().layer(inner))
    }

    fn hops<S>(&self, inner: S) -> Hops<S, C> {
        let parts = &self.parts;
        let inner = parts
            .limit
            .layer(parts.breaker.layer(parts.stats.layer(inner)));
        let inner = parts
            .retry
            .clone()
            .copy_body_with(self.copy.clone())
            .layer(inner);
        parts.optional.layer(inner, &parts.auth, &parts.classify)
    }

    fn requests<S>(&self, inner: S) -> Requests<S, C> {
        let parts = &self.parts;
        let inner = parts
            .redirect
            .clone()
            .copy_body_with(self.copy.clone())
            .layer(inner);
        let inner = ResumeLayer::new().layer(inner);
        let inner = ShutdownLayer::optional(parts.shutdown.as_ref(), inner);
        #[cfg(feature = "dead-letter")]
        let inner = parts
            .dead_letter
            .clone()
            .copy_body_with(self.copy.clone())
            .layer(inner);
        let inner = parts.stats.requests().layer(inner);
        Boxed {
            inner: parts.spans.clone().into_layer().layer(inner),
            transport: parts.transport,
        }
    }

    /// Returns this stack with a layer of your own around each hop: below redirects, and above the cache
    /// and retries. The two stacks share their state.
    ///
    /// Your layer's responses must keep their body type, or have one of `Bytes` that fails with [`Error`].
    pub fn around_hops<L>(&self, layer: L) -> Extended<C, L> {
        self.extended().around_hops(layer)
    }

    /// Returns this stack with a layer of your own around each attempt, directly above `ClassifyLayer`.
    /// There it sees each verdict, and can overrule it. The two stacks share their state.
    pub fn around_attempts<L>(&self, layer: L) -> Extended<C, Identity, L> {
        self.extended().around_attempts(layer)
    }

    fn extended(&self) -> Extended<C> {
        Extended {
            stack: self.clone(),
            hops: Identity::new(),
            attempts: Identity::new(),
        }
    }
}

impl<S: Clone, C: Clone> Layer<S> for EgressLayer<C> {
    type Service = Egress<S, C>;

    fn layer(&self, transport: S) -> Self::Service {
        Egress(self.requests(self.hops(self.attempts(transport))))
    }
}

/// An [`EgressLayer`] with layers of your own inside it. See [`EgressLayer::around_hops`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Extended<C, H = Identity, A = Identity> {
    stack: EgressLayer<C>,
    hops: H,
    attempts: A,
}

impl<C, H, A> Extended<C, H, A> {
    /// Sets the layer around each hop.
    pub fn around_hops<L>(self, hops: L) -> Extended<C, L, A> {
        Extended {
            stack: self.stack,
            hops,
            attempts: self.attempts,
        }
    }

    /// Sets the layer around each attempt.
    pub fn around_attempts<L>(self, attempts: L) -> Extended<C, H, L> {
        Extended {
            stack: self.stack,
            hops: self.hops,
            attempts,
        }
    }
}

impl<S, C, H, A> Layer<S> for Extended<C, H, A>
where
    C: Clone,
    A: Layer<Attempts<S>>,
    H: Layer<Hops<A::Service, C>>,
{
    type Service = Requests<H::Service, C>;

    fn layer(&self, transport: S) -> Self::Service {
        let attempts = self.attempts.layer(self.stack.attempts(transport));
        self.stack
            .requests(self.hops.layer(self.stack.hops(attempts)))
    }
}

/// The whole stack around a transport `S`. See the [module docs](crate::stack).
#[derive(Clone)]
pub struct Egress<S, C = CloneBody>(Requests<Hops<Attempts<S>, C>, C>);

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

    fn call(&mut self, request: Request<B>) -> ResponseFuture {
        self.0.call(request)
    }
}

/// The top of the stack, which has the future and the body of [`Egress`].
#[derive(Clone)]
pub struct Boxed<S> {
    inner: S,
    transport: TransportSettings,
}

opaque_debug!(Boxed<S>);

impl<S, B, ResBody> Service<Request<B>> for Boxed<S>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error = Error, Future: Send + 'static>,
    B: Body,
    ResBody: Body<Data = Bytes, Error = Error> + Send + 'static,
{
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> ResponseFuture {
        framing::declare_empty_body(&mut request);
        request.extensions_mut().insert(self.transport);
        ResponseFuture::new(box_body(self.inner.call(request)))
    }
}

async fn box_body<B>(
    future: impl Future<Output = Result<Response<B>, Error>>,
) -> Result<Response<ResponseBody>, Error>
where
    B: Body<Data = Bytes, Error = Error> + Send + 'static,
{
    let boxed = |body| ResponseBody(Mutex::new(Box::pin(body)));
    Ok(future.await?.map(boxed))
}

/// The future of [`Egress`].
pub struct ResponseFuture {
    future: BoxFuture<Result<Response<ResponseBody>, Error>>,
}

opaque_debug!(ResponseFuture);

impl ResponseFuture {
    pub(super) fn new(
        future: impl Future<Output = <Self as Future>::Output> + Send + 'static,
    ) -> Self {
        Self {
            future: Box::pin(future),
        }
    }
}

impl Future for ResponseFuture {
    type Output = Result<Response<ResponseBody>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.future.as_mut().poll(cx)
    }
}

/// The decoded body of a response from [`Egress`].
// The lock is there only to make it `Sync`.
pub struct ResponseBody(Mutex<Pin<Box<dyn Body<Data = Bytes, Error = Error> + Send>>>);

opaque_debug!(ResponseBody);

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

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
