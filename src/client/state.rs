//! What is known of one client, and of its connection.
//!
//! A client has one request at a time, unless it speaks HTTP/2. So it has one connection, and its
//! pool can never hand a request another's at a moment when that request must not be sent.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use http::Version;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use crate::{Attempt, Error, gateway::pass::Pass, util::opaque_debug};

pub(super) struct ClientState {
    /// Its site had required HTTP/1.1 when it was built.
    pub(super) requires_http1: bool,
    /// How many connections it has. An HTTP/2 one that is closing can outlast its successor's start.
    open: watch::Sender<usize>,
    state: Mutex<State>,
}

opaque_debug!(ClientState);

struct State {
    /// The requests whose responses have not ended.
    requests: usize,
    used: Instant,
    reach: Reach,
    /// Its connection speaks HTTP/2.
    is_http2: bool,
    /// It must be given no more requests.
    is_stale: bool,
    /// It is kept for a redirect, which must use the exit of its one tunnel.
    is_kept: bool,
    in_cache: Option<InCache>,
    /// The request that is waiting for its response's head, or the latest of them.
    latest: Option<(Attempt, Pass)>,
    /// Open while a request is dialling a connection that others may be able to share.
    opening: Option<Opening>,
}

/// What a client keeps up to date while it is in the cache.
pub(super) struct InCache {
    /// The open connections of all cached clients.
    pub(super) open: Arc<AtomicUsize>,
    /// Wakes a request of the same session that waits for a connection.
    pub(super) freed: Arc<Notify>,
}

/// How the client reaches the gateway, as far as is known.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    Unknown,
    /// It has read its tunnel's credentials.
    Credentials,
    /// It has connected, and not through its tunnel. Its connection is assumed to stay open.
    OwnConnection,
    Tunnel,
}

/// hyper cannot know that a connection will be HTTP/2 until it is open. So one request dials first,
/// and the others wait until this is dropped.
pub(super) struct Lead(#[expect(dead_code, reason = "it is only held")] watch::Sender<()>);

/// It is closed when the [`Lead`] is dropped.
pub(super) type Opening = watch::Receiver<()>;

/// Counts a request, until it is dropped.
pub(super) struct InUse(pub(super) Arc<ClientState>);

impl Drop for InUse {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.requests -= 1;
        state.used = Instant::now();
        let freed = state.in_cache.as_ref().map(|it| it.freed.clone());
        drop(state);
        if let Some(freed) = freed {
            freed.notify_one();
        }
    }
}

/// How good a client is for one more request, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fitness {
    MustDial,
    Connected,
    Shared,
}

impl ClientState {
    pub(super) fn new(requires_http1: bool) -> Arc<Self> {
        let state = Mutex::new(State {
            requests: 0,
            used: Instant::now(),
            reach: Reach::Unknown,
            is_http2: false,
            is_stale: false,
            is_kept: false,
            in_cache: None,
            latest: None,
            opening: None,
        });
        Arc::new(Self {
            requires_http1,
            open: watch::Sender::new(0),
            state,
        })
    }

    pub(super) fn open(&self) -> usize {
        *self.open.borrow()
    }

    /// Waits until it has no connection.
    pub(super) async fn closed(&self) {
        self.open.subscribe().wait_for(|open| *open == 0).await.ok();
    }

    pub(super) fn is_connected(&self) -> bool {
        self.open() > 0 || self.state.lock().reach == Reach::OwnConnection
    }

    /// Returns `None` if it cannot take another request now.
    pub(super) fn fitness(&self) -> Option<Fitness> {
        let is_connected = self.is_connected();
        let state = self.state.lock();
        match (is_connected, state.is_http2) {
            _ if state.is_stale => None,
            (true, true) => Some(Fitness::Shared),
            _ if state.requests > 0 => None,
            (true, false) => Some(Fitness::Connected),
            (false, _) => Some(Fitness::MustDial),
        }
    }

    pub(super) fn is_shared(&self) -> bool {
        self.state.lock().requests > 1
    }

    /// When its last request ended, if it has none now.
    pub(super) fn idle_since(&self) -> Option<Instant> {
        let state = self.state.lock();
        (state.requests == 0).then_some(state.used)
    }

    pub(super) fn begin_use(self: &Arc<Self>) -> InUse {
        self.state.lock().requests += 1;
        InUse(self.clone())
    }

    pub(super) fn lead(&self) -> Lead {
        let (lead, opening) = watch::channel(());
        self.state.lock().opening = Some(opening);
        Lead(lead)
    }

    pub(super) fn opening(&self) -> Option<Opening> {
        let opening = self.state.lock().opening.clone();
        opening.filter(|opening| opening.has_changed().is_ok())
    }

    /// Notes that the client has asked its tunnel for a connection. If it had an HTTP/2 one, that has
    /// ended, and the request takes the lead in opening the next.
    pub(super) fn on_connect(&self) -> Option<Lead> {
        let mut state = self.state.lock();
        state.reach = Reach::Tunnel;
        let was_http2 = std::mem::take(&mut state.is_http2);
        drop(state);
        was_http2.then(|| self.lead())
    }

    pub(super) fn on_credentials_read(&self) {
        let mut state = self.state.lock();
        if state.reach == Reach::Unknown {
            state.reach = Reach::Credentials;
        }
    }

    /// Notes that the client has a connection, whose protocol is known.
    pub(super) fn on_connected(&self, is_http2: bool) {
        let mut state = self.state.lock();
        state.is_http2 = is_http2;
        if state.reach != Reach::Tunnel {
            state.reach = Reach::OwnConnection;
        }
    }

    /// Whether the client that was just built has read its tunnel's credentials.
    pub(super) fn has_read_credentials(&self) -> bool {
        self.state.lock().reach == Reach::Credentials
    }

    pub(super) fn uses_tunnel(&self) -> bool {
        self.state.lock().reach == Reach::Tunnel
    }

    pub(super) fn set_request(&self, attempt: Attempt, pass: Pass) {
        let replaced = self.state.lock().latest.replace((attempt, pass));
        drop(replaced);
    }

    pub(super) fn latest_request(&self) -> Result<(Attempt, Pass), Error> {
        let latest = self.state.lock().latest.clone();
        latest.ok_or_else(|| Error::config("a `Tunnel` can connect only for a request"))
    }

    /// Notes that a request has its response's head, or has failed.
    pub(super) fn on_head(&self, version: Option<Version>) {
        if let Some(version) = version {
            self.on_connected(version == Version::HTTP_2);
        }
        self.forget_request();
    }

    /// An attempt can hold a pooled session, which an idle client must not keep from its pool.
    pub(super) fn forget_request(&self) {
        let mut state = self.state.lock();
        let is_last = state.requests == 1;
        let latest = state.latest.take_if(|_| is_last);
        drop(state);
        drop(latest);
    }

    /// Notes that a request got no answer. hyper closes an HTTP/1 connection then, but would go on
    /// using an HTTP/2 one.
    pub(super) fn on_timeout(&self) {
        let mut state = self.state.lock();
        let is_news = state.is_http2 && !std::mem::replace(&mut state.is_stale, true);
        drop(state);
        if is_news {
            tracing::debug!(target: "tower_egress", "a request timed out, so its connection is replaced");
        }
    }

    pub(super) fn mark_stale(&self) {
        self.state.lock().is_stale = true;
    }

    pub(super) fn is_stale(&self) -> bool {
        self.state.lock().is_stale
    }

    pub(super) fn mark_kept(&self) {
        self.state.lock().is_kept = true;
    }

    pub(super) fn is_kept(&self) -> bool {
        self.state.lock().is_kept
    }

    pub(super) fn set_in_cache(&self, in_cache: Option<InCache>) {
        let mut state = self.state.lock();
        if let Some(old) = &state.in_cache {
            old.open.fetch_sub(self.open(), Relaxed);
        }
        if let Some(new) = &in_cache {
            new.open.fetch_add(self.open(), Relaxed);
        }
        state.in_cache = in_cache;
    }

    pub(super) fn on_open(&self) {
        let state = self.state.lock();
        self.open.send_modify(|open| *open += 1);
        if let Some(cache) = &state.in_cache {
            cache.open.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn on_close(&self) {
        let state = self.state.lock();
        self.open.send_modify(|open| *open -= 1);
        if let Some(cache) = &state.in_cache {
            cache.open.fetch_sub(1, Relaxed);
        }
    }
}
