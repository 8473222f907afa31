use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Extensions, Request, Response, header::PROXY_AUTHORIZATION};
use hyper_util::client::legacy::connect::{CaptureConnection, capture_connection};
use tower_service::Service;

use super::{
    Tunnel,
    cache::Cache,
    connections::{Connections, Role},
    dial,
    stream::Payer,
};
use crate::{
    Attempt, BoxError, Credentials, Error,
    adapters::encoding,
    attempt::Phase,
    gateway::pass::Pass,
    util::{
        self, BoxFuture,
        host::{Host, is_plain},
        opaque_debug,
    },
};

/// Half of the usual limit on open files.
const DEFAULT_MAX_CACHED: usize = 512;
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

const IGNORED: &str = "the closure of `GatewayClient::from_fn` ignored its tunnel, so its client \
    would not use the gateway: build the client inside it, as in `|tunnel| builder.build(tunnel)`";

/// Sends each request through the gateway, with a client of type `C` for each identity.
///
/// It goes directly below `GatewayAuthLayer`. See the [module docs](crate::client).
#[must_use]
pub struct GatewayClient<C> {
    build: Arc<dyn Fn(Tunnel) -> C + Send + Sync>,
    cache: Arc<Cache<C>>,
    connect_timeout: Duration,
}

opaque_debug!(GatewayClient<C>);

impl<C> Clone for GatewayClient<C> {
    fn clone(&self) -> Self {
        Self {
            build: self.build.clone(),
            cache: self.cache.clone(),
            ..*self
        }
    }
}

impl<C> GatewayClient<C> {
    /// Builds each identity's client with `build`.
    ///
    /// The client must connect through the [`Tunnel`], or else use its
    /// [`credentials`](Tunnel::credentials) to reach the gateway by itself. If `build` does
    /// neither, nothing is sent. It runs for every rotating request, so prepare anything costly,
    /// such as TLS roots, outside it.
    pub fn from_fn(build: impl Fn(Tunnel) -> C + Send + Sync + 'static) -> Self {
        Self {
            build: Arc::new(build),
            cache: Cache::new(DEFAULT_MAX_CACHED, DEFAULT_IDLE_TIMEOUT),
            connect_timeout: DEFAULT_CONNECT_TIMEOUT,
        }
    }

    /// How long reaching the gateway and its reply to CONNECT may take together.
    /// The default is 20 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// How many clients, and how many of their connections, sticky sessions keep. Past either,
    /// the least recently used client goes; its session keeps its exit, on a new tunnel.
    /// The default, 512, suits `ulimit -n 1024`.
    pub fn max_cached(mut self, count: usize) -> Self {
        self.cache = Cache::new(count, self.cache.idle_timeout);
        self
    }

    /// How long a sticky session's client is kept unused. The default is 60 s.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.cache = Cache::new(self.cache.capacity, timeout);
        self
    }
}

impl<C, B, ResBody> Service<Request<B>> for GatewayClient<C>
where
    C: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>, Future: Send>,
    C: Clone + Send + 'static,
    B: Send + 'static,
    ResBody: 'static,
{
    type Response = Response<ResBody>;
    type Error = Error;
    type Future = ResponseFuture<ResBody>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        ResponseFuture(Box::pin(self.clone().send(request)))
    }
}

impl<C: Clone + Send + 'static> GatewayClient<C> {
    async fn send<B, ResBody>(self, mut request: Request<B>) -> Result<Response<ResBody>, Error>
    where
        C: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>>,
    {
        let (credentials, pass) = Credentials::take_with_pass(&mut request)
            .ok_or_else(|| Error::config("GatewayClient needs GatewayAuthLayer above it"))?;
        let plain = is_plain(&request);
        if plain {
            let header = credentials.proxy_authorization().clone();
            request
                .headers_mut()
                .try_insert(PROXY_AUTHORIZATION, header)
                .map_err(|e| Error::new(e).unsent())?;
        } else {
            request.headers_mut().remove(PROXY_AUTHORIZATION);
        }

        let (mut client, connections) = self.client_for(&request, &credentials, &pass)?;
        let attempt = Attempt::of(&mut request);
        let _active = connections.begin_request(pass.clone(), attempt.observers());
        let is_sticky = credentials.sticky().is_some();
        if is_sticky && connections.has_tunnel() {
            pass.account().add_pool(Arc::downgrade(&self.cache) as _);
        }

        // Only a sticky identity's https connections can be HTTP/2 and shared.
        let role = if plain || !is_sticky {
            Role::Alone
        } else {
            connections.role()
        };
        let mut lead = None;
        match role {
            Role::Leader(ours) => lead = Some(ours),
            Role::Follower(opening) => {
                // The leader may be waiting for a slot, and has a timeout of its own.
                attempt.set_phase(Phase::Queued);
                drop(opening.acquire().await);
            }
            Role::Alone => {}
        }
        attempt.set_phase(Phase::Connecting);
        poll_fn(|cx| util::poll_ready(&mut client, cx)).await?;
        // On a cold client, the connector does this once it has dialled.
        if connections.is_warm() {
            attempt.ready_to_send().await?;
        }

        let mut capture = is_sticky.then(|| capture_connection(&mut request));
        let response = dial::on_behalf_of(&attempt, pass.clone(), client.call(request));
        let mut response = pin!(response);
        let result = poll_fn(|cx| {
            let polled = response.as_mut().poll(cx).map_err(Error::new);
            // hyper marks the connection as captured within this future, so no wake-up is missed.
            if let Some(capture) = capture.take_if(|it| it.connection_metadata().is_some()) {
                lead = None;
                take_over_payment(&capture, &attempt);
            }
            polled
        });
        let mut result = result.await;
        if connections.request_ended(result.is_ok()) {
            attempt.record_bytes(0);
        }
        if let Ok(response) = &mut result {
            response.extensions_mut().remove::<Payer>();
        }
        result.map(encoding::normalize_encoding)
    }

    /// A sticky identity's cached client, or a new one for a rotating request.
    fn client_for<B>(
        &self,
        request: &Request<B>,
        credentials: &Credentials,
        pass: &Pass,
    ) -> Result<(C, Arc<Connections>), Error> {
        let build = |connections: &Arc<Connections>| {
            tracing::trace!(target: "tower_egress", session = ?credentials.session(), "new client");
            let tunnel = Tunnel::new(
                credentials.clone(),
                self.connect_timeout,
                connections.clone(),
            );
            let client = (self.build)(tunnel);
            if connections.will_use_gateway() {
                Ok(client)
            } else {
                Err(Error::config(IGNORED))
            }
        };
        let Some(sticky) = credentials.sticky() else {
            let connections = Connections::new(pass, None);
            return Ok((build(&connections)?, connections));
        };
        let scheme = if is_plain(request) { "http://" } else { "" };
        let origin = [scheme, Host::of(request).as_str()].concat();
        self.cache.get(credentials, sticky, origin, pass, build)
    }
}

/// Has an attempt pay for the bytes of the connection that its request was given.
fn take_over_payment(capture: &CaptureConnection, attempt: &Attempt) {
    let mut extras = Extensions::new();
    if let Some(connected) = &*capture.connection_metadata() {
        connected.get_extras(&mut extras);
    }
    if let Some(payer) = extras.get::<Payer>() {
        payer.set(attempt.observers());
    }
}

/// The future of [`GatewayClient`].
pub struct ResponseFuture<B>(BoxFuture<Result<Response<B>, Error>>);

opaque_debug!(ResponseFuture<B>);

impl<B> Future for ResponseFuture<B> {
    type Output = Result<Response<B>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(cx)
    }
}
