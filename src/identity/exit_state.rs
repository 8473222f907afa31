//! State that belongs to one exit address, and is dropped with it.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{HeaderMap, HeaderValue};
use parking_lot::Mutex;
#[cfg(feature = "rustls")]
use rustls::client::ClientSessionMemoryCache;
use tokio::time::Instant;

use super::{jar::Jar, readiness::Readiness};
use crate::util::host::Host;

/// A dial can take this long after its exit was chosen. So an exit that must not change during a
/// request is retired this long before its ttl expires...
const CLOSING_TIME: Duration = Duration::from_secs(20);
/// ...or this fraction of the ttl, if that is less.
const CLOSING_FRACTION: u32 = 10;

#[derive(Default)]
pub(crate) struct ExitState {
    /// Created on first use.
    jar: OnceLock<Arc<Jar>>,
    headers: OnceLock<HeaderMap>,
    #[cfg(feature = "rustls")]
    tls_sessions: Mutex<std::sync::Weak<ClientSessionMemoryCache>>,
    /// The first value that the gateway sent in `exit_header`.
    address: OnceLock<HeaderValue>,
    /// Which of the gateway's addresses it is behind.
    turn: OnceLock<u64>,
    /// For each host with a set-up step that it has been used for.
    set_ups: Mutex<Vec<(Host, Arc<Readiness>)>>,
    last_used: Mutex<Option<Instant>>,
    /// From this time, the gateway may swap the exit before a request reaches it.
    closes: Option<Instant>,
    is_swapped: AtomicBool,
    has_ended: AtomicBool,
}

impl ExitState {
    pub(crate) fn readiness(&self, host: &Host) -> Arc<Readiness> {
        let mut set_ups = self.set_ups.lock();
        if let Some((_, known)) = set_ups.iter().find(|(it, _)| it == host) {
            return known.clone();
        }
        let new = Arc::<Readiness>::default();
        set_ups.push((host.clone(), new.clone()));
        new
    }

    /// The first `turn` that it was asked with.
    pub(crate) fn keep_turn(&self, turn: u64) -> u64 {
        *self.turn.get_or_init(|| turn)
    }

    /// The state of a sticky exit that the gateway keeps until `expires`.
    pub(super) fn until(expires: Instant, ttl: Duration) -> Arc<Self> {
        let closing_time = CLOSING_TIME.min(ttl / CLOSING_FRACTION);
        Arc::new(Self {
            closes: Some(expires.checked_sub(closing_time).unwrap_or(expires)),
            ..Self::default()
        })
    }

    pub(crate) fn jar(&self) -> Arc<Jar> {
        self.jar.get_or_init(Arc::default).clone()
    }

    pub(super) fn has_jar(&self) -> bool {
        self.jar.get().is_some()
    }

    /// The headers of this identity, which are made once.
    pub(crate) fn headers(&self, make: impl FnOnce() -> HeaderMap) -> &HeaderMap {
        self.headers.get_or_init(make)
    }

    /// The TLS sessions that this exit's clients share, and no other's. They go with the last of those
    /// clients, since far more exits are remembered than clients are.
    #[cfg(feature = "rustls")]
    pub(crate) fn tls_sessions(&self, capacity: usize) -> Arc<ClientSessionMemoryCache> {
        let mut kept = self.tls_sessions.lock();
        let new = || Arc::new(ClientSessionMemoryCache::new(capacity));
        let sessions = kept.upgrade().unwrap_or_else(new);
        *kept = Arc::downgrade(&sessions);
        sessions
    }

    /// Starts the idle time at the first request. Later ones do not restart it until they are answered,
    /// since a dial that fails, or whose tunnel goes unused, may not count at the gateway.
    pub(crate) fn begin_idling(&self) {
        self.last_used.lock().get_or_insert_with(Instant::now);
    }

    pub(crate) fn note_answer(&self) {
        *self.last_used.lock() = Some(Instant::now());
    }

    /// Returns whether the gateway still reports the same exit.
    pub(super) fn is_at(&self, address: &HeaderValue) -> bool {
        let is_same = self.address.get_or_init(|| address.clone()) == address;
        self.is_swapped.fetch_or(!is_same, Relaxed);
        is_same
    }

    pub(super) fn closes_by(&self, time: Instant) -> bool {
        self.closes.is_some_and(|closes| time >= closes)
    }

    /// Why the gateway has swapped the session's exit, if it has. It does so once a session has
    /// been idle for `idle_expiry`.
    pub(super) fn swap(&self, idle_expiry: Duration, now: Instant) -> Option<&'static str> {
        if self.is_swapped.load(Relaxed) {
            return Some("the gateway has swapped its exit");
        }
        let idle = now.saturating_duration_since((*self.last_used.lock())?);
        (idle >= idle_expiry).then_some("it has been idle for longer than the gateway allows")
    }

    /// Marks the exit as ended, so that its connections can be closed. Returns false if it already
    /// was.
    pub(super) fn end(&self) -> bool {
        !self.has_ended.swap(true, Relaxed)
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }
}
