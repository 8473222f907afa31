//! State that the connections of one client share.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use http::Version;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{attempt::Observers, gateway::pass::Pass, util::opaque_debug};

pub(super) struct Connections(Mutex<State>);

opaque_debug!(Connections);

struct State {
    open: usize,
    /// The requests that have no response yet.
    active: usize,
    /// The client did not drop its tunnel when it was built.
    tunnel_kept: bool,
    /// The client has connected through its tunnel.
    tunnel_used: bool,
    /// Its tunnel was asked for the credentials.
    credentials_read: bool,
    /// The client has connected, though the tunnel was never used.
    tunnel_bypassed: bool,
    /// Its latest connection speaks HTTP/2.
    is_http2: bool,
    /// Its site had required HTTP/1.1 when it was built.
    requires_http1: bool,
    /// A shared connection has become unusable, so the client must be replaced.
    is_stale: bool,
    /// The client is kept for a redirect, which must use the exit of its one tunnel.
    is_kept: bool,
    /// The cache's count of open connections, while this client is in the cache.
    open_in_cache: Option<Arc<AtomicUsize>>,
    /// The latest request. A dial that belongs to no request is charged to it.
    latest: (Pass, Observers),
    /// The latest request that set out to open a connection for the others.
    opening: Option<Opening>,
}

/// A request's part in opening a cold client's first connection.
///
/// hyper cannot know that a connection will be HTTP/2 until it is open, so requests that come
/// together would each open their own. One dials first, and the others then share it if they can.
pub(super) enum Role {
    Leader(Lead),
    Follower(Opening),
    /// The request neither leads nor waits.
    Alone,
}

/// Tells followers whether their leader has had to wait for the gateway. It is closed when they may
/// go on.
pub(super) type Opening = watch::Receiver<bool>;

/// Dropping it releases the waiting requests.
pub(super) struct Lead(watch::Sender<bool>);

impl Lead {
    pub(super) fn mark_stalled(&self) {
        if !*self.0.borrow() {
            self.0.send_replace(true);
        }
    }
}

/// Counts a request as active, until it is dropped.
pub(super) struct Active<'a>(&'a Connections);

impl Drop for Active<'_> {
    fn drop(&mut self) {
        self.0.0.lock().active -= 1;
    }
}

impl Connections {
    pub(super) fn new(pass: &Pass, open_in_cache: Option<Arc<AtomicUsize>>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State {
            open: 0,
            active: 0,
            tunnel_kept: false,
            tunnel_used: false,
            credentials_read: false,
            tunnel_bypassed: false,
            is_http2: false,
            requires_http1: false,
            is_stale: false,
            is_kept: false,
            open_in_cache,
            latest: (pass.clone(), Observers::default()),
            opening: None,
        })))
    }

    pub(super) fn open(&self) -> usize {
        self.0.lock().open
    }

    pub(super) fn is_idle(&self) -> bool {
        self.0.lock().active == 0
    }

    pub(super) fn forbid_dialling(&self) {
        self.0.lock().is_kept = true;
    }

    pub(super) fn may_dial(&self) -> bool {
        !self.0.lock().is_kept
    }

    pub(super) fn enter_cache(&self, count: Arc<AtomicUsize>) {
        let mut state = self.0.lock();
        count.fetch_add(state.open, Relaxed);
        state.open_in_cache = Some(count);
    }

    pub(super) fn leave_cache(&self) {
        let mut state = self.0.lock();
        if let Some(count) = state.open_in_cache.take() {
            count.fetch_sub(state.open, Relaxed);
        }
    }

    pub(super) fn mark_credentials_read(&self) {
        self.0.lock().credentials_read = true;
    }

    /// Whether the client that was just built has kept its tunnel, or read its credentials.
    pub(super) fn will_use_gateway(self: &Arc<Self>) -> bool {
        let mut state = self.0.lock();
        state.tunnel_kept = Arc::strong_count(self) > 1;
        state.tunnel_kept || state.credentials_read
    }

    /// Whether the client has kept its tunnel, to connect through it.
    pub(super) fn has_tunnel(&self) -> bool {
        let state = self.0.lock();
        state.tunnel_kept && !state.tunnel_bypassed
    }

    pub(super) fn mark_tunnel_used(&self) {
        self.0.lock().tunnel_used = true;
    }

    /// Notes that the client has made a connection by itself.
    #[cfg(feature = "reqwest")]
    pub(super) fn mark_tunnel_bypassed(&self) {
        self.0.lock().tunnel_bypassed = true;
    }

    pub(super) fn is_http2(&self) -> bool {
        self.0.lock().is_http2
    }

    pub(super) fn set_http2(&self, is_http2: bool) {
        self.0.lock().is_http2 = is_http2;
    }

    pub(super) fn requires_http1(&self) -> bool {
        self.0.lock().requires_http1
    }

    pub(super) fn require_http1(&self) {
        self.0.lock().requires_http1 = true;
    }

    pub(super) fn mark_stale(&self) {
        self.0.lock().is_stale = true;
    }

    pub(super) fn is_stale(&self) -> bool {
        self.0.lock().is_stale
    }

    /// Notes that a request got no answer. hyper closes an HTTP/1 connection then, but would go on
    /// using an HTTP/2 one.
    pub(super) fn on_timeout(&self) {
        let mut state = self.0.lock();
        let is_news = state.is_http2 && !std::mem::replace(&mut state.is_stale, true);
        drop(state);
        if is_news {
            tracing::debug!(target: "tower_egress", "a request timed out, so its connection is replaced");
        }
    }

    pub(super) fn opened(&self) {
        let mut state = self.0.lock();
        state.open += 1;
        if let Some(count) = &state.open_in_cache {
            count.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn closed(&self) {
        let mut state = self.0.lock();
        state.open -= 1;
        if let Some(count) = &state.open_in_cache {
            count.fetch_sub(1, Relaxed);
        }
    }

    /// Whether a request may be sent with no dial through the tunnel.
    pub(super) fn is_warm(&self) -> bool {
        self.0.lock().is_warm()
    }

    /// Notes that a request has ended. Returns whether the client connects through its tunnel,
    /// which one such as reqwest does not.
    pub(super) fn request_ended(&self, answer: Option<Version>) -> bool {
        let mut state = self.0.lock();
        if let Some(version) = answer {
            state.tunnel_bypassed |= !state.tunnel_used;
            state.is_http2 = version == Version::HTTP_2;
        }
        state.tunnel_used
    }

    pub(super) fn begin_request(&self, pass: Pass, observers: Observers) -> Active<'_> {
        let mut state = self.0.lock();
        state.active += 1;
        state.latest = (pass, observers);
        Active(self)
    }

    pub(super) fn latest_request(&self) -> (Pass, Observers) {
        self.0.lock().latest.clone()
    }

    pub(super) fn role(&self) -> Role {
        let mut state = self.0.lock();
        let must_dial = !state.is_warm();
        state.role(must_dial)
    }

    /// The role of a request that none of the open connections could take.
    pub(super) fn role_in_dial(&self) -> Role {
        self.0.lock().role(true)
    }
}

impl State {
    fn role(&mut self, must_dial: bool) -> Role {
        if let Some(opening) = &self.opening
            && opening.has_changed().is_ok()
        {
            return Role::Follower(opening.clone());
        }
        if !must_dial {
            return Role::Alone;
        }
        let (lead, opening) = watch::channel(false);
        self.opening = Some(opening);
        Role::Leader(Lead(lead))
    }

    fn is_warm(&self) -> bool {
        self.open > 0 || self.tunnel_bypassed
    }
}
