use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response, header::PROXY_AUTHORIZATION};
use hyper_util::client::legacy::connect::capture_connection;
use tower_service::Service;

use super::{
    Tunnel,
    cache::Cache,
    line::{Line, Role},
};
use crate::{
    BoxError, Credentials, Error,
    adapters::encoding,
    attempt::trail::Trail,
    util::host::is_plain,
    util::{self, BoxFuture, opaque_debug},
};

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
            cache: Cache::new(512, Duration::from_secs(60)),
            connect_timeout: Duration::from_secs(20),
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
        let credentials = Credentials::take(&mut request)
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

        let (trail, host) = Trail::of(&mut request);
        let build = |line: &Arc<Line>| {
            let client = (self.build)(Tunnel::new(
                credentials.clone(),
                self.connect_timeout,
                line.clone(),
            ));
            line.is_heeded()
                .then_some(client)
                .ok_or_else(|| Error::config(IGNORED))
        };
        let (mut client, line) = match credentials.sticky() {
            Some(sticky) => {
                let origin = [if plain { "http://" } else { "" }, host.as_str()].concat();
                self.cache.get(&credentials, sticky, origin, build)?
            }
            None => {
                let line = Arc::<Line>::default();
                (build(&line)?, line)
            }
        };
        trail
            .watch
            .get()
            .into_iter()
            .for_each(|watch| line.bill_to(watch));

        let mut lead = None;
        match if plain || credentials.sticky().is_none() {
            Role::Warm
        } else {
            line.role()
        } {
            Role::Leader(mine) => lead = Some((mine, capture_connection(&mut request))),
            Role::Follower(opening) => {
                trail.held_up.set(true);
                drop(opening.acquire().await);
            }
            Role::Warm => {}
        }
        poll_fn(|cx| util::poll_ready(&mut client, cx)).await?;
        let mut future = pin!(client.call(request));
        let result = poll_fn(|cx| {
            let polled = future.as_mut().poll(cx).map_err(Error::new);
            // hyper marks the connection as captured within this future, so no wake-up is missed.
            lead.take_if(|(_, capture)| capture.connection_metadata().is_some());
            trail.held_up.set(polled.is_pending() && line.is_held_up());
            polled
        });
        let result = result.await;
        trail.metered.set(line.ended(result.is_ok()));
        result.map(encoding::normalize_encoding)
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
