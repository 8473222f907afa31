//! The clients of sticky sessions, and of rotating requests between two hops.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::fast::RandomState;
use hashlink::LinkedHashMap;
use http::Request;
use parking_lot::Mutex;
use tokio::{task::JoinHandle, time::Instant};

use super::{connections::Connections, http1::Http1Hosts};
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

#[derive(PartialEq, Eq, Hash)]
enum Key {
    /// A lease and an origin. With a client for each origin, bounding clients bounds sockets.
    Session(Lease, Origin),
    Kept(u64),
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Origin {
    is_plain: bool,
    host: Host,
}

impl Origin {
    pub(super) fn of<B>(request: &Request<B>) -> Self {
        Self {
            is_plain: is_plain(request),
            host: Host::of(request),
        }
    }
}

pub(super) struct Cache<C> {
    pub(super) capacity: usize,
    pub(super) idle_timeout: Duration,
    /// The hosts whose clients must not negotiate HTTP/2.
    pub(super) http1: Http1Hosts,
    /// The connections that cached clients have open.
    open: Arc<AtomicUsize>,
    state: Mutex<State<C>>,
}

struct State<C> {
    /// The least recently used first.
    entries: LinkedHashMap<Key, Entry<C>, RandomState>,
    kept: u64,
    sweeper: Option<JoinHandle<()>>,
}

struct Entry<C> {
    client: C,
    connections: Counted,
    credentials: Credentials,
    expires: Instant,
    used: Instant,
}

impl<C> Entry<C> {
    fn serves(&self, credentials: &Credentials, now: Instant) -> bool {
        now < self.expires
            && self.credentials.is_same_login(credentials)
            && !self.connections.0.is_stale()
    }

    fn is_of_use(&self, idle_timeout: Duration, now: Instant) -> bool {
        let has_ended = self
            .credentials
            .sticky()
            .is_some_and(|it| it.exit.upgrade().is_none_or(|exit| exit.has_ended()));
        now < self.expires && now - self.used < idle_timeout && !has_ended
    }
}

/// Connections that count towards the cache's bound, until this is dropped.
struct Counted(Arc<Connections>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.leave_cache();
    }
}

impl<C> Cache<C> {
    pub(super) fn new(capacity: usize, idle_timeout: Duration) -> Arc<Self> {
        let state = Mutex::new(State {
            entries: LinkedHashMap::default(),
            kept: 0,
            sweeper: None,
        });
        Arc::new(Self {
            capacity,
            idle_timeout,
            http1: Http1Hosts::default(),
            open: Arc::default(),
            state,
        })
    }

    /// Removes and returns a client that was passed to [`keep`](Self::keep), unless it has been
    /// closed.
    pub(super) fn take_kept(&self, id: u64) -> Option<(C, Arc<Connections>)> {
        let entry = self.state.lock().entries.remove(&Key::Kept(id))?;
        let Entry {
            client,
            connections,
            ..
        } = entry;
        Some((client, connections.0.clone()))
    }

    /// Whether the identity has a connection to the origin, or a request that is opening one.
    pub(super) fn is_warm(
        &self,
        credentials: &Credentials,
        sticky: &Sticky,
        origin: Origin,
    ) -> bool {
        let state = self.state.lock();
        let entry = state
            .entries
            .get(&Key::Session(sticky.lease.clone(), origin));
        entry.is_some_and(|entry| {
            let connections = &entry.connections.0;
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
        origin: Origin,
        pass: &Pass,
        build: impl FnOnce(&Arc<Connections>) -> Result<C, Error>,
    ) -> Result<(C, Arc<Connections>), Error> {
        let key = Key::Session(sticky.lease.clone(), origin);
        let now = Instant::now();
        let find = |state: &mut State<C>| {
            let entry = state.entries.to_back(&key);
            let entry = entry.filter(|entry| entry.serves(credentials, now))?;
            entry.used = now;
            let found = (entry.client.clone(), entry.connections.0.clone());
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
        let entry = Entry {
            client: client.clone(),
            connections: Counted(connections.clone()),
            credentials: credentials.clone(),
            expires: sticky.expires,
            used: now,
        };
        self.insert(&mut state, key, entry);
        Ok((client, connections))
    }

    /// Keeps a rotating request's client for its next hop. Returns the key for retrieving it.
    pub(super) fn keep(
        self: &Arc<Self>,
        client: C,
        connections: Arc<Connections>,
        credentials: Credentials,
    ) -> u64 {
        let now = Instant::now();
        connections.enter_cache(self.open.clone());
        let entry = Entry {
            client,
            connections: Counted(connections),
            credentials,
            expires: now + FOREVER,
            used: now,
        };
        let mut state = self.state.lock();
        state.kept += 1;
        let id = state.kept;
        self.insert(&mut state, Key::Kept(id), entry);
        id
    }

    fn insert(self: &Arc<Self>, state: &mut State<C>, key: Key, entry: Entry<C>) {
        state.entries.insert(key, entry);
        self.trim(state);
        if state.sweeper.as_ref().is_none_or(JoinHandle::is_finished) {
            let period = (self.idle_timeout / SWEEPS_PER_TIMEOUT).clamp(MIN_SWEEP_PERIOD, FOREVER);
            state.sweeper = Some(tokio::spawn(Self::sweep(Arc::downgrade(self), period)));
        }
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
                .retain(|_, entry| entry.is_of_use(cache.idle_timeout, now));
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
            let open = entry.connections.0.open();
            let closes = closed < count && open > 0 && entry.connections.0.is_idle();
            if closes {
                closed += open;
            }
            !closes
        });
        if closed == 0 && urgent {
            state.entries.retain_with_order(|_, entry| {
                let keeps = closed > 0 || entry.connections.0.open() == 0;
                if !keeps {
                    closed += entry.connections.0.open();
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
