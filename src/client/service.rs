use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    pin::{Pin, pin},
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Duration,
};

use http::{Extensions, Request, Response, header::PROXY_AUTHORIZATION};
use hyper_util::client::legacy::connect::{CaptureConnection, capture_connection};
use tokio::time::Instant;
use tower_service::Service;

use super::{
    Tunnel,
    cache::{Cache, Origin},
    connections::{Connections, Role},
    dial::{self, Errand},
    heads, kept,
    obtain::Owner,
    spares::{Options, Orders, Spares},
    stream::Payer,
    supplier::Ahead,
};
use crate::{
    Attempt, BoxError, Credentials, Error,
    adapters::encoding,
    attempt::{Phase, ahead::Reservation},
    gateway::pass::Pass,
    identity::chain::Chain,
    settings::TransportSettings,
    util::{self, BoxFuture, host::is_plain, opaque_debug},
};

/// Half of the usual limit on open files.
const DEFAULT_MAX_CACHED: usize = 512;
/// Gateways close a tunnel that has been idle for 30 s.
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(25);
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const DEFAULT_SPARES: Options = Options {
    // A quarter of the usual limit on open files.
    max_spare: 256,
    race_budget: 0.2,
};
/// A request that is dropped this long after it was sent has hit some layer's timeout, and was not
/// just cancelled.
const UNANSWERED: Duration = Duration::from_secs(2);

const IGNORED: &str = "the closure of `GatewayClient::from_fn` ignored its tunnel, so its client \
    would not use the gateway: build the client inside it, as in `|tunnel| builder.build(tunnel)`";

/// Sends each request through the gateway, with a client of type `C` for each identity.
///
/// It goes directly below `GatewayAuthLayer`. See the [module docs](crate::client).
#[must_use]
pub struct GatewayClient<C> {
    build: Arc<dyn Fn(Tunnel) -> C + Send + Sync>,
    settings: TransportSettings,
    kind: ClientKind,
    /// Made by the first request, which can bring a config's settings.
    setup: Arc<OnceLock<Arc<Setup<C>>>>,
}

opaque_debug!(GatewayClient<C>);

impl<C> Clone for GatewayClient<C> {
    fn clone(&self) -> Self {
        Self {
            build: self.build.clone(),
            setup: self.setup.clone(),
            ..*self
        }
    }
}

/// What a client does for itself.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "each ready-made client has its feature")]
pub(super) enum ClientKind {
    Custom,
    /// It calls `Errand::take_over`, so its connections need not be captured.
    Rustls,
    /// It adds default headers, which its builder can change.
    Reqwest,
}

struct Setup<C> {
    build: Arc<dyn Fn(Tunnel) -> C + Send + Sync>,
    settings: TransportSettings,
    kind: ClientKind,
    cache: Arc<Cache<C>>,
    spares: Arc<Spares>,
    connect_timeout: Duration,
}

impl<C> GatewayClient<C> {
    /// Builds each identity's client with `build`.
    ///
    /// The client must connect through the [`Tunnel`], or else use its
    /// [`credentials`](Tunnel::credentials) to reach the gateway by itself. If `build` does
    /// neither, nothing is sent. It runs for every rotating request, so prepare anything costly,
    /// such as TLS roots, outside it.
    pub fn from_fn(build: impl Fn(Tunnel) -> C + Send + Sync + 'static) -> Self {
        Self::of_kind(ClientKind::Custom, build)
    }

    pub(super) fn of_kind(
        kind: ClientKind,
        build: impl Fn(Tunnel) -> C + Send + Sync + 'static,
    ) -> Self {
        Self {
            build: Arc::new(build),
            settings: TransportSettings::default(),
            kind,
            setup: Arc::default(),
        }
    }

    /// How long reaching the gateway and its reply to CONNECT may take together.
    /// The default is 20 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.edit().connect_timeout = Some(timeout);
        self
    }

    /// How many clients, and how many of their connections, sticky sessions keep. Past either, the
    /// least recently used client is dropped; its session keeps its exit, on a new tunnel. The
    /// default, 512, suits `ulimit -n 1024`.
    pub fn max_cached(mut self, count: usize) -> Self {
        self.edit().max_cached = Some(count);
        self
    }

    /// How long a sticky session's client is kept unused. The default is 25 s, since gateways
    /// close idle tunnels at 30.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.edit().idle_timeout = Some(timeout);
        self
    }

    /// How many tunnels may be [dialled ahead](crate::client#dialling-ahead) at once, over all
    /// hosts. The default, 256, suits `ulimit -n 1024`. With 0, none is.
    pub fn max_spare(mut self, count: usize) -> Self {
        self.edit().max_spare = Some(count);
        self
    }

    /// How many extra dials [racing](crate::client#racing) may add, as a fraction from 0 to 1.
    /// The default is 0.2, which races about the slowest eighth of dials. 0 turns racing off.
    pub fn race_budget(mut self, share: f64) -> Self {
        // NaN turns racing off too, and would not equal itself.
        self.edit().race_budget = Some(share.max(0.0));
        self
    }

    #[cfg(feature = "serde")]
    pub(crate) fn with_settings(mut self, settings: TransportSettings) -> Self {
        *self.edit() = settings.or(self.settings);
        self
    }

    fn edit(&mut self) -> &mut TransportSettings {
        self.setup = Arc::default();
        &mut self.settings
    }

    /// Returns the state, under the settings of a config that the request brings.
    fn setup<B>(&self, request: &Request<B>) -> Result<Arc<Setup<C>>, Error> {
        let configured = request.extensions().get::<TransportSettings>();
        let settings = configured.copied().unwrap_or_default().or(self.settings);
        let setup = self.setup.get_or_init(|| {
            let max_cached = settings.max_cached.unwrap_or(DEFAULT_MAX_CACHED);
            let idle_timeout = settings.idle_timeout.unwrap_or(DEFAULT_IDLE_TIMEOUT);
            let spares = Options {
                max_spare: settings.max_spare.unwrap_or(DEFAULT_SPARES.max_spare),
                race_budget: settings.race_budget.unwrap_or(DEFAULT_SPARES.race_budget),
            };
            Arc::new(Setup {
                build: self.build.clone(),
                settings,
                kind: self.kind,
                cache: Cache::new(max_cached, idle_timeout),
                spares: Spares::new(spares),
                connect_timeout: settings.connect_timeout.unwrap_or(DEFAULT_CONNECT_TIMEOUT),
            })
        });
        if setup.settings != settings {
            return Err(Error::config(
                "a clone of this GatewayClient is in use with another `[transport]` table: give \
                 both stacks the same, or make a transport for each",
            ));
        }
        Ok(setup.clone())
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
        let setup = self.setup(&request);
        ResponseFuture(Box::pin(async move { setup?.send(request).await }))
    }
}

impl<C: Clone + Send + 'static> Setup<C> {
    async fn send<B, ResBody>(
        self: Arc<Self>,
        mut request: Request<B>,
    ) -> Result<Response<ResBody>, Error>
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

        if self.kind != ClientKind::Reqwest {
            heads::add_defaults(request.headers_mut());
        }

        let (mut client, connections) = match kept::take(&self.cache, &mut request) {
            Some(kept) => kept?,
            None => self.client_for(&request, &credentials, &pass)?,
        };
        let attempt = Attempt::of(&mut request);
        if let Some(scout) = attempt.scout() {
            scout.finish(Ahead {
                orders: Orders::new(self.spares.clone()),
                cache: self.cache.clone(),
                connect_timeout: self.connect_timeout,
            });
        }
        let reservation = request.extensions_mut().remove::<Reservation>();
        let order = reservation.and_then(|Reservation(mut held)| held.remove());
        let _active = connections.begin_request(pass.clone(), attempt.observers());
        let is_sticky = credentials.sticky().is_some();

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
                dial::await_leader(opening, &attempt).await;
            }
            Role::Alone => {}
        }
        attempt.set_phase(Phase::Connecting);
        poll_fn(|cx| util::poll_ready(&mut client, cx)).await?;
        // On a cold client, the connector does this once it has dialled.
        if connections.is_warm() {
            attempt.ready_to_send().await?;
        }

        // A kept tunnel can close at any moment, and only the retry layer can recover from that.
        let may_keep = !is_sticky
            && !plain
            && attempt.facts().can_be_retried()
            && request.extensions().get::<Chain>().is_some();
        let kept_for = may_keep.then(|| request.uri().clone());
        let is_later_hop = !connections.may_dial();
        let errand = Errand {
            attempt: attempt.clone(),
            pass: pass.clone(),
            order: Cell::new(order),
            lead: RefCell::new(lead),
        };
        let mut capture = None;
        if self.kind != ClientKind::Rustls {
            attempt.mark_sent();
            capture = (is_sticky || is_later_hop).then(|| capture_connection(&mut request));
        }
        let response = pin!(client.call(request));
        let response = follow(response, &attempt, &connections, capture);
        let fall_back = |error| (self.cache.http1).fall_back(error, pass.host(), &connections);
        let result = errand.run(response).await.map_err(Error::new);
        let mut result = result.map_err(fall_back);
        if connections.request_ended(result.as_ref().ok().map(Response::version)) {
            attempt.record_bytes(0);
        }
        if let Ok(response) = &mut result {
            if self.kind != ClientKind::Rustls {
                response.extensions_mut().remove::<Payer>();
            }
            if let Some(uri) = kept_for
                && kept::is_worth_keeping(response)
                && connections.open() == 1
            {
                pass.account().add_pool(Arc::downgrade(&self.cache) as _);
                let client = (client, connections.clone());
                kept::keep(
                    &self.cache,
                    client,
                    credentials,
                    uri,
                    response.extensions_mut(),
                );
            }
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
            if self.cache.http1.contains(request) {
                connections.require_http1();
            }
            let tunnel = Tunnel::new(Owner {
                credentials: credentials.clone(),
                timeout: self.connect_timeout,
                idle_timeout: self.cache.idle_timeout,
                connections: connections.clone(),
                spares: self.spares.clone(),
            });
            let client = (self.build)(tunnel);
            if !connections.will_use_gateway() {
                return Err(Error::config(IGNORED));
            }
            if credentials.sticky().is_some() && connections.has_tunnel() {
                pass.account().add_pool(Arc::downgrade(&self.cache) as _);
            }
            Ok(client)
        };
        let Some(sticky) = credentials.sticky() else {
            let connections = Connections::new(pass, None);
            return Ok((build(&connections)?, connections));
        };
        let origin = Origin::of(request);
        self.cache.get(credentials, sticky, origin, pass, build)
    }
}

/// Runs a client's response future. The request counts as sent unless a dial is holding it up.
async fn follow<F: Future>(
    mut response: Pin<&mut F>,
    attempt: &Attempt,
    connections: &Connections,
    mut capture: Option<CaptureConnection>,
) -> F::Output {
    let mut watch = Watch(Some((attempt, connections)));
    let mut has_connection = false;
    let output = poll_fn(|cx| {
        attempt.set_phase(Phase::Sent);
        let polled = response.as_mut().poll(cx);
        // hyper marks the connection as captured within this future, so no wake-up is missed.
        if let Some(capture) = capture.take_if(|it| it.connection_metadata().is_some()) {
            has_connection = true;
            take_over(&capture, attempt, connections);
        }
        // hyper dials again if the connection turns out to be closed.
        if has_connection && attempt.phase() == Phase::Sent {
            Errand::with(|errand| errand.lead(None));
        }
        polled
    });
    let output = output.await;
    watch.0 = None;
    output
}

/// Charges an attempt for the bytes of the connection that its request was assigned.
fn take_over(capture: &CaptureConnection, attempt: &Attempt, connections: &Connections) {
    let mut extras = Extensions::new();
    if let Some(connected) = &*capture.connection_metadata() {
        connected.get_extras(&mut extras);
        connections.set_http2(connected.is_negotiated_h2());
    }
    if let Some(payer) = extras.get::<Payer>() {
        payer.set(attempt.observers());
    }
    attempt.mark_sent();
}

/// Detects a timeout in a layer above, which drops the request's future.
struct Watch<'a>(Option<(&'a Attempt, &'a Connections)>);

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let Some((attempt, connections)) = self.0 else {
            return;
        };
        let is_overdue = |sent: Instant| sent.elapsed() >= UNANSWERED;
        let has_timed_out = attempt.has_timed_out() || attempt.sent_at().is_some_and(is_overdue);
        if has_timed_out && attempt.phase() == Phase::Sent {
            connections.on_timeout();
        }
    }
}

/// The future of [`GatewayClient`].
pub struct ResponseFuture<B>(pub(super) BoxFuture<Result<Response<B>, Error>>);

opaque_debug!(ResponseFuture<B>);

impl<B> Future for ResponseFuture<B> {
    type Output = Result<Response<B>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(cx)
    }
}
