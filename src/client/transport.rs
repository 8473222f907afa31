//! Sends one request: chooses its client, and follows it until its response's head has come.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use http::{Extensions, Request, Response, header::PROXY_AUTHORIZATION};
use http_body::{Body, Frame, SizeHint};
use hyper_util::client::legacy::connect::{CaptureConnection, capture_connection};
use parking_lot::Mutex;
use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower_service::Service;

use super::{
    cache::{Cache, Key, Standing},
    caller::Caller,
    dial::Dialer,
    heads, kept,
    racing::Racing,
    state::{ClientState, InUse, Lead},
    stream::Payer,
    tunnel::Tunnel,
};
use crate::{
    Attempt, BoxError, Credentials, Error, Verdict,
    adapters::encoding,
    attempt::Phase,
    gateway::{
        endpoints::Protocol,
        pass::Pass,
        recent::{self, Recent},
    },
    identity::chain::Chain,
    settings::TransportSettings,
    util::{self, host::is_plain, opaque_debug},
    verdict::failure,
};

/// Half of the usual limit on open files.
const DEFAULT_MAX_CACHED: usize = 512;
/// A quarter of it.
const DEFAULT_MAX_SPARE: usize = 256;
/// Gateways close a tunnel that has been idle for 30 s.
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(25);
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const DEFAULT_RACE_BUDGET: f64 = 0.2;
/// A request that is dropped this long after it was sent has hit some layer's timeout, and was not
/// just cancelled.
const UNANSWERED: Duration = Duration::from_secs(2);

const IGNORED: &str = "the closure of `GatewayClient::from_fn` ignored its tunnel, so its client \
    would not use the gateway: build the client inside it, as in `|tunnel| builder.build(tunnel)`";

/// How a transport makes its clients.
pub(super) struct Recipe<C> {
    pub(super) build: Box<dyn Fn(Tunnel) -> C + Send + Sync>,
    /// A client adds `Accept` and `User-Agent` itself, as its builder says.
    pub(super) adds_headers: bool,
}

/// What the clones of a `GatewayClient` share.
pub(super) struct Transport<C> {
    recipe: Arc<Recipe<C>>,
    pub(super) settings: TransportSettings,
    cache: Arc<Cache<C>>,
    racing: Arc<Racing>,
    /// The hosts that have required HTTP/1.1.
    http1_hosts: Mutex<Recent>,
    /// Its clients have been seen to be hyper-util's, and to dial through their tunnels. Such a client
    /// writes only after its tunnel has waited for the slot, and only while it is polled.
    uses_hyper_util: AtomicBool,
    /// Each request that is ahead, and has no connection yet, holds a clone.
    ahead: Arc<()>,
}

/// A client that has been chosen for a request.
struct Chosen<C> {
    client: C,
    in_use: InUse,
    lead: Option<Lead>,
}

/// What is known of a request that is being sent.
struct Sending {
    attempt: Attempt,
    credentials: Credentials,
    pass: Pass,
    is_plain: bool,
}

impl<C> Transport<C> {
    pub(super) fn new(recipe: Arc<Recipe<C>>, settings: TransportSettings) -> Self {
        let max_cached = settings.max_cached.unwrap_or(DEFAULT_MAX_CACHED);
        let idle_timeout = settings.idle_timeout.unwrap_or(DEFAULT_IDLE_TIMEOUT);
        Self {
            recipe,
            settings,
            cache: Cache::new(max_cached, idle_timeout),
            racing: Racing::new(settings.race_budget.unwrap_or(DEFAULT_RACE_BUDGET)),
            http1_hosts: Mutex::default(),
            uses_hyper_util: AtomicBool::new(false),
            ahead: Arc::default(),
        }
    }
}

impl<C: Clone + Send + 'static> Transport<C> {
    pub(super) async fn send<B, ResBody: Body>(
        &self,
        mut request: Request<B>,
    ) -> Result<Response<ResponseBody<ResBody>>, Error>
    where
        C: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>>,
    {
        let sending = self.prepare(&mut request)?;
        let Sending { attempt, pass, .. } = &sending;
        attempt.set_phase(Phase::Connecting);
        let count_if_ahead = || attempt.is_ahead().then(|| self.ahead.clone());
        let mut ahead = count_if_ahead();
        // The limiter released this request on an older answer. If there is no room now, it queues again.
        if !self.defer_slots(&sending) && ahead.take().is_some() {
            pass.return_permit();
            attempt.ready_to_dial().await?;
            ahead = count_if_ahead();
        }

        let key = Key::of(&request, &sending.credentials);
        let kept = kept::take(&self.cache, &mut request).transpose()?;
        let Chosen {
            mut client,
            in_use,
            lead,
        } = self.choose(&sending, key.as_ref(), kept).await?;
        let state = in_use.0.clone();
        attempt.set_phase(Phase::Connecting);
        poll_fn(|cx| util::poll_ready(&mut client, cx)).await?;
        // Otherwise the connector does this, once it has dialled.
        if state.is_connected() {
            attempt.ready_to_send().await?;
        }

        // A kept tunnel can close at any moment, and only the retry layer can recover from that.
        let may_keep = key.is_none() && !sending.is_plain && attempt.can_be_retried();
        let kept_for = (may_keep && Chain::of(&request).is_some()).then(|| request.uri().clone());
        let capture = capture_connection(&mut request);
        state.set_request(attempt.clone(), pass.clone());
        let response = pin!(client.call(request));
        let response = self.follow(response, attempt, &state, capture, ahead);
        let caller = Caller::new(attempt.clone(), pass.clone(), lead);
        let result = caller.run(response).await;

        state.on_head(result.as_ref().ok().map(Response::version));
        if state.uses_tunnel() {
            attempt.record_bytes(0);
        }
        self.defer_slots(&sending);
        let mut response = result.map_err(|error| self.fall_back(error, pass.host(), &state))?;
        response.extensions_mut().remove::<Payer>();
        if let Some(uri) = kept_for.filter(|_| kept::is_worth_keeping(&response, &state)) {
            pass.add_keeper(Arc::downgrade(&self.cache) as _);
            let tunnel = kept::keep(&self.cache, client, state, &sending.credentials, uri);
            response.extensions_mut().insert(tunnel);
        }
        let response = response.map(|body| ResponseBody::new(body, in_use));
        Ok(encoding::normalize_encoding(response))
    }

    /// Takes the request's credentials, and adds the headers that it needs.
    fn prepare<B>(&self, request: &mut Request<B>) -> Result<Sending, Error> {
        let (credentials, pass) = Credentials::take_with_pass(request)
            .ok_or_else(|| Error::config("GatewayClient needs GatewayAuthLayer above it"))?;
        let is_plain = is_plain(request);
        let headers = request.headers_mut();
        headers.remove(PROXY_AUTHORIZATION);
        let is_forwarded = is_plain && credentials.endpoint().protocol == Protocol::Http;
        if let Some(login) = credentials.login_header().filter(|_| is_forwarded).cloned() {
            let inserted = headers.try_insert(PROXY_AUTHORIZATION, login);
            inserted.map_err(|error| Error::new(error).unsent())?;
        }
        if !self.recipe.adds_headers {
            heads::add_defaults(headers);
        }
        Ok(Sending {
            attempt: Attempt::of(request),
            credentials,
            pass,
            is_plain,
        })
    }

    /// Tells the limiter whether requests may dial before they have their slots, and returns that.
    fn defer_slots(&self, sending: &Sending) -> bool {
        if sending.is_plain || !self.uses_hyper_util.load(Relaxed) {
            return false;
        }
        let max_spare = self.settings.max_spare.unwrap_or(DEFAULT_MAX_SPARE);
        let ahead = Arc::strong_count(&self.ahead) - 1;
        let has_room = max_spare > 0 && ahead <= max_spare && sending.pass.has_room_for_spare();
        sending.attempt.defer_slots(has_room);
        has_room
    }

    /// A rotating request gets a new client, and a session's request one of the session's if it can.
    async fn choose(
        &self,
        sending: &Sending,
        key: Option<&Key>,
        kept: Option<(C, InUse)>,
    ) -> Result<Chosen<C>, Error> {
        let credentials = &sending.credentials;
        let chosen = |(client, in_use), lead| Chosen {
            client,
            in_use,
            lead,
        };
        let Some(key) = key else {
            return Ok(chosen(kept.map_or_else(|| self.build(sending), Ok)?, None));
        };
        let is_first = self.wait_for_connection(sending, key).await?;
        let (client, in_use) = match self.cache.take(key, credentials) {
            Some(cached) => cached,
            None => {
                let (client, in_use) = self.build(sending)?;
                (self.cache).add(key.clone(), client.clone(), in_use.0.clone(), credentials);
                (client, in_use)
            }
        };
        // Only `https://` can be HTTP/2, and shared.
        let lead = (is_first && !sending.is_plain).then(|| in_use.0.lead());
        Ok(chosen((client, in_use), lead))
    }

    /// Waits until a session's request can take a connection, or should dial one. Returns whether
    /// that is the session's first, which is dialled at once. For any other, the request takes its
    /// slot first, so a session has no more connections than its host has slots.
    async fn wait_for_connection(&self, sending: &Sending, key: &Key) -> Result<bool, Error> {
        let Sending {
            attempt,
            credentials,
            pass,
            ..
        } = sending;
        // After a leader has failed, its followers would fail one after another if each took the lead.
        let mut may_lead = true;
        let mut has_slot = false;
        loop {
            match self.cache.standing(key, credentials) {
                Standing::Cold if may_lead => return Ok(true),
                Standing::Opening(mut opening) => {
                    // The leader may need this slot. It has a timeout of its own.
                    attempt.leave_slot();
                    attempt.set_phase(Phase::Queued);
                    opening.changed().await.ok();
                    may_lead = false;
                    has_slot = false;
                }
                _ if !has_slot => {
                    attempt.take_slot().await?;
                    has_slot = true;
                }
                // If the gateway is full, a connection may be free before there is room for another.
                Standing::Busy(freed) if self.uses_hyper_util.load(Relaxed) => {
                    attempt.set_phase(Phase::Queued);
                    tokio::select! {
                        biased;
                        seat = pass.seat(Some(attempt)) => return seat.map(|_| false),
                        () = freed.notified() => has_slot = false,
                    }
                }
                Standing::Cold | Standing::Free | Standing::Busy(_) => return Ok(false),
            }
        }
    }

    fn build(&self, sending: &Sending) -> Result<(C, InUse), Error> {
        let Sending {
            credentials, pass, ..
        } = sending;
        tracing::trace!(target: "tower_egress", session = ?credentials.session(), "new client");
        let requires_http1 = (self.http1_hosts.lock()).contains(recent::Key::of(pass.host()));
        let state = ClientState::new(requires_http1);
        let client = (self.recipe.build)(Tunnel::new(Dialer {
            credentials: credentials.clone(),
            timeout: (self.settings.connect_timeout).unwrap_or(DEFAULT_CONNECT_TIMEOUT),
            client: state.clone(),
            racing: self.racing.clone(),
        }));
        let has_read_credentials = state.has_read_credentials();
        let has_kept_tunnel = Arc::strong_count(&state) > 1;
        if !has_kept_tunnel && !has_read_credentials {
            return Err(Error::config(IGNORED));
        }
        let dials_by_tunnel = self.uses_hyper_util.load(Relaxed) || !has_read_credentials;
        if credentials.sticky().is_some() && dials_by_tunnel {
            pass.add_keeper(Arc::downgrade(&self.cache) as _);
        }
        Ok((client, state.begin_use()))
    }

    /// Runs a client's response future. The request counts as sent unless a dial is holding it up.
    async fn follow<T, E: Into<BoxError>>(
        &self,
        mut response: Pin<&mut impl Future<Output = Result<T, E>>>,
        attempt: &Attempt,
        state: &ClientState,
        capture: CaptureConnection,
        mut ahead: Option<Arc<()>>,
    ) -> Result<T, Error> {
        let mut watch = TimeoutWatch(Some((attempt, state)));
        let mut capture = Some(capture);
        let has_tunnel = || Caller::with(|caller| caller.has_tunnel.get()) == Some(true);
        attempt.timing(|timing| timing.sent_at = Some(Instant::now()));
        loop {
            attempt.set_phase(Phase::Sent);
            let once = poll_fn(|cx| {
                let polled = response.as_mut().poll(cx).map_err(Error::new);
                // hyper marks the connection as captured within this future, so no wake-up is missed.
                if let Some(capture) = capture.take_if(|it| it.connection_metadata().is_some()) {
                    take_over(&capture, attempt, state);
                    self.uses_hyper_util.fetch_or(has_tunnel(), Relaxed);
                    drop(ahead.take());
                }
                Poll::Ready(polled)
            });
            if let Poll::Ready(result) = once.await {
                watch.0 = None;
                return result;
            }
            // hyper dials again if the connection turns out to be closed.
            if capture.is_none() && attempt.phase() == Phase::Sent {
                Caller::with(|caller| caller.lead(None));
            }
            next_wake().await;
            // A pause can begin during a handshake that the client makes over its tunnel.
            if has_tunnel() && capture.is_some() && self.uses_hyper_util.load(Relaxed) {
                attempt.take_slot().await?;
            }
        }
    }

    /// If `error` is the site's demand for HTTP/1.1, marks the request to be resent with a new
    /// client. The error stays as it is if this client already knew of the demand, and ignored it.
    fn fall_back(&self, error: Error, host: &str, client: &ClientState) -> Error {
        if client.requires_http1 || !failure::chain(&error).any(failure::is_http1_required) {
            return error;
        }
        tracing::debug!(target: "tower_egress", host, "the site requires HTTP/1.1");
        self.http1_hosts.lock().insert(recent::Key::of(host));
        client.mark_stale();
        error.rejudged(Verdict::to_resend("the site requires HTTP/1.1"))
    }
}

/// Waits until something that this task has already polled wakes it.
async fn next_wake() {
    let mut is_woken = false;
    let wake = poll_fn(|_| match std::mem::replace(&mut is_woken, true) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    });
    wake.await;
}

/// Charges an attempt for the bytes of the connection that its request was assigned.
fn take_over(capture: &CaptureConnection, attempt: &Attempt, client: &ClientState) {
    let mut extras = Extensions::new();
    if let Some(connected) = &*capture.connection_metadata() {
        connected.get_extras(&mut extras);
        client.on_connected(connected.is_negotiated_h2());
    }
    if let Some(payer) = extras.get::<Payer>() {
        payer.set(attempt.observers());
    }
    attempt.timing(|timing| timing.sent_at = Some(Instant::now()));
}

/// Detects a timeout in a layer above, which drops the request's future.
struct TimeoutWatch<'a>(Option<(&'a Attempt, &'a ClientState)>);

impl Drop for TimeoutWatch<'_> {
    fn drop(&mut self) {
        let Some((attempt, client)) = self.0 else {
            return;
        };
        client.forget_request();
        let timing = attempt.timing(|timing| *timing);
        let is_overdue = |sent: Instant| sent.elapsed() >= UNANSWERED;
        let has_timed_out = timing.has_timed_out || timing.sent_at.is_some_and(is_overdue);
        if has_timed_out && attempt.phase() == Phase::Sent {
            client.on_timeout();
        }
    }
}

pin_project! {
    /// The body of a response from [`GatewayClient`](super::GatewayClient). An HTTP/1 connection gets
    /// its next request once this has ended, failed or been dropped.
    pub struct ResponseBody<B> {
        #[pin]
        inner: B,
        in_use: Option<InUse>,
    }
}

opaque_debug!(ResponseBody<B>);

impl<B: Body> ResponseBody<B> {
    pub(super) fn new(inner: B, in_use: InUse) -> Self {
        let in_use = (!inner.is_end_stream()).then_some(in_use);
        Self { inner, in_use }
    }
}

impl<B: Body> Body for ResponseBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let frame = this.inner.as_mut().poll_frame(cx);
        if matches!(frame, Poll::Ready(None | Some(Err(_)))) || this.inner.is_end_stream() {
            *this.in_use = None;
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
