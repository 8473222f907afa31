//! The clients of sticky sessions, and of rotating requests between two hops.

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
use tokio::{sync::Notify, task::JoinHandle, time::Instant};

use super::state::{ClientState, Fitness, InCache, InUse, Opening};
use crate::{
    Credentials, Lease,
    gateway::account::Reclaim,
    util::{
        host::{Host, is_plain},
        time::FOREVER,
    },
};

/// An idle client outlives its timeout by at most an eighth.
const SWEEPS_PER_TIMEOUT: u32 = 8;
/// Keeps a timeout of zero from making a busy loop.
const MIN_SWEEP_PERIOD: Duration = Duration::from_millis(10);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Session {
        lease: Lease,
        host: Host,
        is_plain: bool,
    },
    Kept(u64),
}

impl Key {
    /// Returns `None` for a rotating request.
    pub(super) fn of<B>(request: &Request<B>, credentials: &Credentials) -> Option<Self> {
        Some(Self::Session {
            lease: credentials.sticky()?.lease.clone(),
            host: Host::of(request),
            is_plain: is_plain(request),
        })
    }
}

/// What a session has for an origin.
pub(super) enum Standing {
    Cold,
    /// A request is dialling a connection that others may be able to share.
    Opening(Opening),
    /// It has a connection that can take a request.
    Free,
    /// All of its connections are in use. This is notified when one no longer is.
    Busy(Arc<Notify>),
}

/// Clients are dropped under its lock. That only closes their connections, which takes no lock that
/// is held while this one is asked for.
pub(super) struct Cache<C> {
    capacity: usize,
    idle_timeout: Duration,
    /// The connections that cached clients have open.
    open: Arc<AtomicUsize>,
    state: Mutex<State<C>>,
}

struct State<C> {
    /// The least recently used first.
    entries: LinkedHashMap<Key, Entry<C>>,
    kept: u64,
    sweeper: Option<JoinHandle<()>>,
}

struct Entry<C> {
    clients: Vec<Cached<C>>,
    credentials: Credentials,
    freed: Arc<Notify>,
}

struct Cached<C> {
    client: C,
    state: Arc<ClientState>,
}

impl<C> Drop for Cached<C> {
    fn drop(&mut self) {
        self.state.set_in_cache(None);
    }
}

impl<C> Entry<C> {
    fn has_ended(&self) -> bool {
        self.credentials.sticky().is_some_and(|sticky| {
            let has_ended = sticky.exit.upgrade().is_none_or(|exit| exit.has_ended());
            has_ended || Instant::now() >= sticky.expires
        })
    }

    fn open(&self) -> usize {
        self.clients.iter().map(|it| it.state.open()).sum()
    }
}

impl<C> State<C> {
    /// The entry of `key`, if it is for the same exit and password.
    fn find(&mut self, key: &Key, credentials: &Credentials) -> Option<&mut Entry<C>> {
        let entry = self.entries.to_back(key)?;
        entry.clients.retain(|it| !it.state.is_stale());
        (entry.credentials.is_same_login(credentials)).then_some(entry)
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
            open: Arc::default(),
            state,
        })
    }

    pub(super) fn standing(&self, key: &Key, credentials: &Credentials) -> Standing {
        let mut state = self.state.lock();
        let Some(Entry { clients, freed, .. }) = state.find(key, credentials) else {
            return Standing::Cold;
        };
        let is_free = |it: &Cached<C>| it.state.fitness() >= Some(Fitness::Connected);
        match clients.iter().find_map(|it| it.state.opening()) {
            Some(opening) => Standing::Opening(opening),
            None if clients.iter().any(is_free) => Standing::Free,
            None if clients.iter().any(|it| it.state.is_connected()) => {
                Standing::Busy(freed.clone())
            }
            None => Standing::Cold,
        }
    }

    pub(super) fn remove(&self, key: &Key) {
        self.state.lock().entries.remove(key);
    }
}

impl<C: Clone + Send + 'static> Cache<C> {
    /// Takes the best client that can have one more request. Among equals it is the one that was used
    /// last, so that the others can time out.
    pub(super) fn take(&self, key: &Key, credentials: &Credentials) -> Option<(C, InUse)> {
        let mut state = self.state.lock();
        let clients = state.find(key, credentials)?.clients.iter();
        let ranked =
            clients.filter_map(|it| Some(((it.state.fitness()?, it.state.idle_since()), it)));
        let (_, best) = ranked.max_by_key(|(rank, _)| *rank)?;
        let taken = (best.client.clone(), best.state.begin_use());
        self.trim(&mut state);
        Some(taken)
    }

    /// Removes and returns the client that was passed to [`keep`](Self::keep), unless it has been
    /// closed.
    pub(super) fn take_kept(&self, key: &Key) -> Option<(C, InUse)> {
        let kept = self.state.lock().entries.remove(key)?.clients.pop()?;
        Some((kept.client.clone(), kept.state.begin_use()))
    }

    /// Keeps a rotating request's client for its next hop, and returns its key.
    pub(super) fn keep(
        self: &Arc<Self>,
        client: C,
        state: Arc<ClientState>,
        credentials: &Credentials,
    ) -> Key {
        let mut locked = self.state.lock();
        locked.kept += 1;
        let key = Key::Kept(locked.kept);
        drop(locked);
        self.add(key.clone(), client, state, credentials);
        key
    }

    /// Adds a client. Those of the session's earlier exit are dropped.
    pub(super) fn add(
        self: &Arc<Self>,
        key: Key,
        client: C,
        state: Arc<ClientState>,
        credentials: &Credentials,
    ) {
        let cached = Cached { client, state };
        let mut state = self.state.lock();
        let found = state.find(&key, credentials);
        let freed = found
            .as_ref()
            .map(|it| it.freed.clone())
            .unwrap_or_default();
        cached.state.set_in_cache(Some(InCache {
            open: self.open.clone(),
            freed: freed.clone(),
        }));
        match found {
            Some(entry) => entry.clients.push(cached),
            None => {
                let entry = Entry {
                    clients: vec![cached],
                    credentials: credentials.clone(),
                    freed,
                };
                state.entries.insert(key, entry);
            }
        }
        self.trim(&mut state);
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
            let is_fresh = |since: Instant| since.elapsed() < cache.idle_timeout;
            let mut state = cache.state.lock();
            state.entries.retain(|_, entry| {
                (entry.clients).retain(|it| it.state.idle_since().is_none_or(is_fresh));
                !entry.clients.is_empty() && !entry.has_ended()
            });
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
        for entry in state.entries.values_mut() {
            entry.clients.retain(|it| {
                let open = it.state.open();
                let closes = closed < count && open > 0 && it.state.idle_since().is_some();
                closed += if closes { open } else { 0 };
                !closes
            });
        }
        let in_use = state.entries.values_mut().find(|entry| entry.open() > 0);
        if let Some(entry) = in_use.filter(|_| closed == 0 && urgent) {
            closed = entry.open();
            entry.clients.clear();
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
