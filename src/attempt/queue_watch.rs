//! How a layer above the limiter learns that a request is in its host's queue.

use std::sync::Arc;

/// A request extension.
#[derive(Clone)]
#[cfg_attr(not(feature = "stats"), allow(dead_code))]
pub(crate) struct QueueWatch(pub(crate) Arc<dyn QueueCounter>);

pub(crate) trait QueueCounter: Send + Sync {
    /// Counts a request as queued, until the guard is dropped.
    fn join(&self, host: &str, country: &str) -> QueueGuard;
}

pub(crate) type QueueGuard = Box<dyn Send + Sync>;
