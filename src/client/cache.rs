//! The clients of sticky sessions.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use hashlink::LinkedHashMap;
use http::Request;
use parking_lot::Mutex;
use tokio::{task::JoinHandle, time::Instant};

use super::connections::Connections;
use crate::{
    Credentials, Error, Lease,
    gateway::{pass::Pass, pools::Reclaim},
    identity::credentials::Sticky,
    util::{
        host::{Host, is_plain},
        time::FOREVER,
    },
};

/// An idle client outlives its timeout by at most an eighth.
const SWEEPS_PER_TIMEOUT: u32 = 8;
/// Keeps a timeout of zero from making a busy loop.
const MIN_SWEEP_PERIOD: Duration = Duration::from_millis(10);

/// A lease and an origin. With a client for each origin, bounding clients bounds sockets.
type Key = (Lease, String);

pub(super) fn origin<B>(request: &Request<B>) -> String {
    let scheme = if is_plain(request) { "http://" } else { "" };
    [scheme, Host::of(request).as_str()].concat()
}

pub(super) struct Cache<C> {
    pub(super) capacity: usize,
    pub(super) idle_timeout: Duration,
    /// The connections that cached clients have open.
    open: Arc<AtomicUsize>,
    state: Mutex<State<C>>,
}

struct State<C> {
    /// The least recently used first.
    entries: LinkedHashMap<Key, Entry<C>>,
    sweeper: Option<JoinHandle<()>>,
}

struct Entry<C> {
    client: C,
    connections: Arc<Connections>,
    credentials: Credentials,
    expires: Instant,
    used: Instant,
}

impl<C> Entry<C> {
    fn serves(&self, credentials: &Credentials, now: Instant) -> bool {
        now < self.expires
            && self.credentials.proxy_authorization() == credentials.proxy_authorization()
            && self.credentials.gateway() == credentials.gateway()
            && !self.connections.is_stale()
    }
}

impl<C> Drop for Entry<C> {
    fn drop(&mut self) {
        self.connections.leave_cache();
    }
}

impl<C> Cache<C> {
    pub(super) fn new(capacity: usize, idle_timeout: Duration) -> Arc<Self> {
        let state = Mutex::new(State {
            entries: LinkedHashMap::new(),
            sweeper: None,
        });
        Arc::new(Self {
            capacity,
            idle_timeout,
            open: Arc::default(),
            state,
        })
    }

    /// Whether the identity has a connection to the origin, or a request that is opening one.
    pub(super) fn is_warm(
        &self,
        credentials: &Credentials,
        sticky: &Sticky,
        origin: String,
    ) -> bool {
        let state = self.state.lock();
        let entry = state.entries.get(&(sticky.lease.clone(), origin));
        entry.is_some_and(|entry| {
            let connections = &entry.connections;
            entry.serves(credentials, Instant::now())
                && (connections.is_warm() || !connections.is_idle())
        })
    }
}

impl<C: Clone + Send + 'static> Cache<C> {
    /// The client of an identity and origin. `build` is the user's code, so it runs unlocked.
    pub(super) fn get(
        self: &Arc<Self>,
        credentials: &Credentials,
        sticky: &Sticky,
        origin: String,
        pass: &Pass,
        build: impl FnOnce(&Arc<Connections>) -> Result<C, Error>,
    ) -> Result<(C, Arc<Connections>), Error> {
        let key = (sticky.lease.clone(), origin);
        let now = Instant::now();
        let find = |state: &mut State<C>| {
            let entry = state.entries.to_back(&key);
            let entry = entry.filter(|entry| entry.serves(credentials, now))?;
            entry.used = now;
            let found = (entry.client.clone(), entry.connections.clone());
            self.trim(state);
            Some(found)
        };
        if let Some(found) = find(&mut self.state.lock()) {
            return Ok(found);
        }
        let connections = Connections::new(pass, Some(self.open.clone()));
        let client = build(&connections)?;
        let mut state = self.state.lock();
        if let Some(found) = find(&mut state) {
            return Ok(found);
        }
        state.entries.insert(
            key,
            Entry {
                client: client.clone(),
                connections: connections.clone(),
                credentials: credentials.clone(),
                expires: sticky.expires,
                used: now,
            },
        );
        self.trim(&mut state);
        if state.sweeper.as_ref().is_none_or(JoinHandle::is_finished) {
            let period = (self.idle_timeout / SWEEPS_PER_TIMEOUT).clamp(MIN_SWEEP_PERIOD, FOREVER);
            state.sweeper = Some(tokio::spawn(Self::sweep(Arc::downgrade(self), period)));
        }
        Ok((client, connections))
    }

    fn trim(&self, state: &mut State<C>) {
        while state.entries.len() > self.capacity
            || (state.entries.len() > 1 && self.open.load(Relaxed) > self.capacity)
        {
            state.entries.pop_front();
        }
    }

    /// hyper closes idle connections only if it is given a timer, so the cache does it itself.
    async fn sweep(cache: Weak<Self>, period: Duration) {
        loop {
            tokio::time::sleep(period).await;
            let Some(cache) = cache.upgrade() else { return };
            let mut state = cache.state.lock();
            let now = Instant::now();
            state
                .entries
                .retain(|_, entry| now < entry.expires && now - entry.used < cache.idle_timeout);
            cache.trim(&mut state);
            if state.entries.is_empty() {
                state.sweeper = None;
                return;
            }
        }
    }
}

impl<C: Send> Reclaim for Cache<C> {
    fn reclaim(&self, count: usize, urgent: bool) {
        let mut state = self.state.lock();
        let mut closed = 0;
        state.entries.retain_with_order(|_, entry| {
            let open = entry.connections.open();
            let closes = closed < count && open > 0 && entry.connections.is_idle();
            if closes {
                closed += open;
            }
            !closes
        });
        if closed == 0 && urgent {
            state.entries.retain_with_order(|_, entry| {
                let keeps = closed > 0 || entry.connections.open() == 0;
                if !keeps {
                    closed += entry.connections.open();
                }
                keeps
            });
        }
        drop(state);
        if closed > 0 {
            tracing::debug!(target: "tower_egress", closed, "sessions gave up their connections");
        }
    }
}

impl<C> Drop for Cache<C> {
    fn drop(&mut self) {
        if let Some(sweeper) = &self.state.get_mut().sweeper {
            sweeper.abort();
        }
    }
}
