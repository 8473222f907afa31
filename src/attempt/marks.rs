//! Extensions that the layers read on requests and responses, besides the attempt and the verdict.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use http::{HeaderMap, HeaderName, Request};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Error;

/// Marks a canary's request: it is tried once, bypasses an open circuit breaker, and is never
/// parked.
#[derive(Clone, Copy)]
pub(crate) struct CanaryMark;

impl CanaryMark {
    pub(crate) fn is_on<B>(request: &Request<B>) -> bool {
        request.extensions().get::<Self>().is_some()
    }
}

/// Marks a request of a set-up step. The request that waits for it has passed the limiter's window and
/// the breaker, so it needs neither. It is never parked or cached.
#[derive(Clone, Copy)]
pub(crate) struct SetUpMark;

impl SetUpMark {
    pub(crate) fn is_on<B>(request: &Request<B>) -> bool {
        request.extensions().get::<Self>().is_some()
    }
}

/// Set once a redirect shows that the site acted on the original request. Clones share the flag.
#[derive(Clone, Default)]
pub(crate) struct Applied(Arc<AtomicBool>);

impl Applied {
    #[cfg(feature = "tower-http")]
    pub(crate) fn set(&self) {
        self.0.store(true, Relaxed);
    }

    pub(crate) fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// The headers that a dead letter was stored without. Its replay must not be sent without them: the
/// site's answer to a stranger would pass for the result. Clones share what has been found.
#[derive(Clone)]
pub(crate) struct Omitted {
    pub(crate) names: Arc<[HeaderName]>,
    pub(crate) were_supplied: Arc<AtomicBool>,
}

impl Omitted {
    /// Fails unless `headers` has them all, or an earlier check has found them.
    pub(crate) fn check(&self, headers: &HeaderMap) -> Result<(), Error> {
        let missing = self.names.iter().find(|name| !headers.contains_key(*name));
        if let Some(name) = missing.filter(|_| !self.were_supplied.load(Relaxed)) {
            return Err(Error::config(format!(
                "the letter was stored without its `{name}` header: add it to the request, or to \
                 the host's `headers`"
            )));
        }
        self.were_supplied.store(true, Relaxed);
        Ok(())
    }
}

/// The time by which a request must end, over all of its hops. Clones share it.
#[derive(Clone)]
pub(crate) struct Deadline {
    at: Instant,
    is_enforced: Arc<AtomicBool>,
}

impl Deadline {
    /// Returns the deadline, for a layer that will enforce it.
    pub(crate) fn enforce(&self) -> Instant {
        self.is_enforced.store(true, Relaxed);
        self.at
    }
}

#[cfg(feature = "reqwest-middleware")]
impl Deadline {
    pub(crate) fn new(at: Instant) -> Self {
        Self {
            at,
            is_enforced: Arc::default(),
        }
    }

    pub(crate) fn at(&self) -> Instant {
        self.at
    }

    pub(crate) fn is_enforced(&self) -> bool {
        self.is_enforced.load(Relaxed)
    }
}

/// Tells a layer above the limiter that a request is in its host's queue.
#[derive(Clone)]
#[cfg_attr(not(feature = "stats"), allow(dead_code))]
pub(crate) struct QueueWatch(pub(crate) Arc<dyn QueueCounter>);

pub(crate) trait QueueCounter: Send + Sync {
    /// Counts a request as queued, until the guard is dropped.
    fn join(&self, host: &str, country: &str) -> QueueGuard;
}

pub(crate) type QueueGuard = Box<dyn Send + Sync>;

/// Marks a response whose rules have yet to see the rest of its body.
#[derive(Clone, Copy)]
pub(crate) struct HasStreamedRules;

/// Tells the layers that have already passed a response on how its streamed body ends.
/// `ClassifyLayer` adds it.
#[derive(Clone, Default)]
pub(crate) struct BodyEnd(Arc<Mutex<Vec<Listener>>>);

type Listener = Box<dyn FnOnce(Option<&Error>) + Send>;

impl BodyEnd {
    /// Calls `listener` once: with the body's error, or with none if it ends or is dropped.
    pub(crate) fn listen(&self, listener: impl FnOnce(Option<&Error>) + Send + 'static) {
        self.0.lock().push(Box::new(listener));
    }

    /// Only the first report reaches the listeners.
    pub(crate) fn report(&self, error: Option<&Error>) {
        let listeners = std::mem::take(&mut *self.0.lock());
        for listener in listeners {
            listener(error);
        }
    }
}
