//! What the connections of one client have in common.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{attempt::trail::Watch, util::opaque_debug};

#[derive(Default)]
pub(super) struct Line(Mutex<State>);

opaque_debug!(Line);

#[derive(Default)]
struct State {
    open: usize,
    used: bool,
    /// Its tunnel was asked for the credentials.
    consulted: bool,
    /// A response came though the tunnel was never used.
    bypassed: bool,
    /// Each dial that is under way holds a clone.
    dials: Arc<()>,
    /// The cache's count of open connections, while this client is in the cache.
    census: Option<Arc<AtomicUsize>>,
    watch: Option<Arc<dyn Watch>>,
    /// Held by the request that is opening the first connection.
    opening: Option<Arc<Semaphore>>,
}

/// A request's part in opening a cold client's first connection.
///
/// hyper cannot know that a connection will be HTTP/2 until it is open, so requests that come
/// together would each open their own. One goes ahead, and the others then share it if they can.
pub(super) enum Role {
    Leader(Lead),
    Follower(Arc<Semaphore>),
    Warm,
}

/// Dropping it lets the followers go.
pub(super) struct Lead(OwnedSemaphorePermit);

impl Drop for Lead {
    fn drop(&mut self) {
        self.0.semaphore().close();
    }
}

impl Line {
    pub(super) fn counted_in(census: Arc<AtomicUsize>) -> Self {
        Self(Mutex::new(State {
            census: Some(census),
            ..State::default()
        }))
    }

    pub(super) fn leave_census(&self) {
        let mut state = self.0.lock();
        if let Some(census) = state.census.take() {
            census.fetch_sub(state.open, Relaxed);
        }
    }

    pub(super) fn consulted(&self) {
        self.0.lock().consulted = true;
    }

    /// Whether the client that was just built has kept its tunnel, or read its credentials.
    pub(super) fn is_heeded(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) > 1 || self.0.lock().consulted
    }

    pub(super) fn opened(&self) {
        let mut state = self.0.lock();
        (state.open, state.used) = (state.open + 1, true);
        state
            .census
            .iter()
            .for_each(|census| _ = census.fetch_add(1, Relaxed));
    }

    pub(super) fn closed(&self) {
        let mut state = self.0.lock();
        state.open -= 1;
        state
            .census
            .iter()
            .for_each(|census| _ = census.fetch_sub(1, Relaxed));
    }

    /// Is to be held while the gateway is being dialed.
    pub(super) fn dialing(&self) -> Arc<()> {
        self.0.lock().dials.clone()
    }

    /// Whether its requests can only be waiting for the gateway to pick up.
    pub(super) fn is_held_up(&self) -> bool {
        let state = self.0.lock();
        state.open == 0 && Arc::strong_count(&state.dials) > 1
    }

    /// Notes that a request has ended. Says whether the client connects through its tunnel, which
    /// one such as reqwest does not.
    pub(super) fn ended(&self, answered: bool) -> bool {
        let mut state = self.0.lock();
        state.bypassed |= answered && !state.used;
        state.used
    }

    /// Says whose figures the bytes go to.
    pub(super) fn bill_to(&self, watch: &Arc<dyn Watch>) {
        self.0.lock().watch = Some(watch.clone());
    }

    pub(super) fn carried(&self, count: usize) -> usize {
        let watch = self.0.lock().watch.clone();
        watch.iter().for_each(|watch| watch.bytes(count as u64));
        count
    }

    pub(super) fn role(&self) -> Role {
        let mut state = self.0.lock();
        match &state.opening {
            Some(opening) if !opening.is_closed() => Role::Follower(opening.clone()),
            _ if state.open > 0 || state.bypassed => Role::Warm,
            _ => {
                let opening = state.opening.insert(Arc::new(Semaphore::new(1))).clone();
                opening
                    .try_acquire_owned()
                    .map_or(Role::Warm, |permit| Role::Leader(Lead(permit)))
            }
        }
    }
}
