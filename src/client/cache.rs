//! The clients of sticky sessions.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use tokio::{task::JoinHandle, time::Instant};

use super::line::Line;
use crate::{Credentials, Error, Lease, identity::credentials::Sticky, util::time::FOREVER};

/// A lease and an origin. With a client for each origin, bounding clients bounds sockets.
type Key = (Lease, String);

pub(super) struct Cache<C> {
    pub(super) capacity: usize,
    pub(super) idle_timeout: Duration,
    /// The connections that cached clients have open.
    census: Arc<AtomicUsize>,
    state: Mutex<State<C>>,
}

struct State<C> {
    /// The least recently used first.
    entries: LinkedHashMap<Key, Entry<C>>,
    sweeper: Option<JoinHandle<()>>,
}

struct Entry<C> {
    client: C,
    line: Arc<Line>,
    credentials: Credentials,
    expires: Instant,
    used: Instant,
}

impl<C> Drop for Entry<C> {
    fn drop(&mut self) {
        self.line.leave_census();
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
            census: Arc::default(),
            state,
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
        build: impl FnOnce(&Arc<Line>) -> Result<C, Error>,
    ) -> Result<(C, Arc<Line>), Error> {
        let (key, now) = ((sticky.lease.clone(), origin), Instant::now());
        let find = |state: &mut State<C>| {
            let entry = state.entries.to_back(&key).filter(|entry| {
                now < entry.expires
                    && entry.credentials.proxy_authorization() == credentials.proxy_authorization()
                    && entry.credentials.gateway() == credentials.gateway()
            })?;
            entry.used = now;
            let found = (entry.client.clone(), entry.line.clone());
            self.trim(state);
            Some(found)
        };
        if let Some(found) = find(&mut self.state.lock()) {
            return Ok(found);
        }
        let line = Arc::new(Line::counted_in(self.census.clone()));
        let client = build(&line)?;
        let mut state = self.state.lock();
        if let Some(found) = find(&mut state) {
            return Ok(found);
        }
        let (credentials, expires) = (credentials.clone(), sticky.expires);
        state.entries.insert(
            key,
            Entry {
                client: client.clone(),
                line: line.clone(),
                credentials,
                expires,
                used: now,
            },
        );
        self.trim(&mut state);
        if state.sweeper.as_ref().is_none_or(JoinHandle::is_finished) {
            let period = (self.idle_timeout / 4).clamp(Duration::from_millis(10), FOREVER);
            state.sweeper = Some(tokio::spawn(Self::sweep(Arc::downgrade(self), period)));
        }
        Ok((client, line))
    }

    fn trim(&self, state: &mut State<C>) {
        while state.entries.len() > self.capacity
            || (state.entries.len() > 1 && self.census.load(Relaxed) > self.capacity)
        {
            state.entries.pop_front();
        }
    }

    /// hyper closes idle connections only if it is given a timer, so the cache does it itself.
    async fn sweep(cache: Weak<Self>, period: Duration) {
        loop {
            tokio::time::sleep(period).await;
            let Some(cache) = cache.upgrade() else { return };
            let (mut state, now) = (cache.state.lock(), Instant::now());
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

impl<C> Drop for Cache<C> {
    fn drop(&mut self) {
        self.state
            .get_mut()
            .sweeper
            .iter()
            .for_each(JoinHandle::abort);
    }
}
