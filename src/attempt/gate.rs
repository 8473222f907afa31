//! What a limiter leaves on an attempt, for the layers and the transport below it.

use std::{sync::Arc, time::Duration};

use crate::{Error, Verdict, util::BoxFuture};

/// A tunnel, or a permit for one, is held unused for this long at most. Gateways and sites close
/// idle connections.
pub(crate) const MAX_IDLE: Duration = Duration::from_secs(10);

/// One request's way to its host's slot. `Attempt` has a method for each of these.
pub(crate) trait SendGate: Send + Sync {
    /// Waits until the request has a slot, and its host is not paused. If there is a `checkpoint`,
    /// it also waits for the set rate.
    fn enter(self: Arc<Self>, checkpoint: Option<Checkpoint>) -> BoxFuture<Result<(), Error>>;

    /// Puts a request that has no slot back in its queue, once, and waits until it is released again.
    /// Returns false if it must now take its slot before it dials.
    fn requeue(self: Arc<Self>) -> BoxFuture<Result<bool, Error>>;

    fn leave_slot(&self);

    fn is_paused(&self) -> bool;

    #[cfg_attr(not(feature = "hyper"), allow(dead_code))]
    fn is_ahead(&self) -> bool;

    fn defer_slots(&self, has_room: bool);

    /// Whether a failure that the limiter has counted may come from a limit that is just being
    /// found, or that broken URLs mask. In a fleet, this waits for the other workers' evidence.
    fn suspects_limit(self: Arc<Self>, verdict: &Verdict) -> BoxFuture<bool>;
}

/// A point at which requests that may have bunched up are spaced again.
#[derive(Clone, Copy)]
pub(crate) struct Checkpoint {
    pub(crate) by: Checker,
    /// The attempt. One that passes twice in a row takes one turn.
    pub(crate) sender: usize,
}

/// Each has a schedule of its own. With one for both, a request would take two turns, and halve the
/// rate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Checker {
    Layer,
    Transport,
}

pub(super) type SendCheck = Arc<dyn Fn() -> Result<(), Error> + Send + Sync>;
