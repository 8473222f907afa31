//! The layer, the state of its shutdown, and a request's subscription to that.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use parking_lot::RwLock;
use tokio::{
    sync::{Notify, futures::OwnedNotified},
    time::Instant,
};
use tower_layer::Layer;

use super::service::{Readying, Shutdown};
use crate::util::time::{Timer, later};

/// Applies [`Shutdown`], and begins the shutdown. See the [module docs](crate::shutdown).
///
/// All services made by a layer, or by its clones, shut down together.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ShutdownLayer {
    signal: Signal,
}

impl ShutdownLayer {
    /// Creates a layer that forwards every request until [`begin`](Self::begin) is called.
    pub fn new() -> Self {
        Self::default()
    }

    /// Begins the shutdown. Requests on the wire have `grace` to finish.
    ///
    /// A later call can shorten the grace period, but cannot lengthen it.
    pub fn begin(&self, grace: Duration) {
        let grace_ms = u64::try_from(grace.as_millis()).unwrap_or(u64::MAX);
        tracing::info!(target: "tower_egress", event = "shutdown", grace_ms, "shutting down");
        self.signal.begin(later(Instant::now(), grace));
    }

    /// Returns whether the shutdown has begun.
    pub fn has_begun(&self) -> bool {
        self.signal.deadline().is_some()
    }

    /// Waits until the shutdown has begun.
    pub async fn begun(&self) {
        self.signal.clone().begun().await;
    }

    /// Applies `layer`, or else makes a service that never shuts down, and has no cost.
    pub(crate) fn optional<S>(layer: Option<&Self>, inner: S) -> Shutdown<S> {
        let signal = layer.map(|layer| layer.signal.clone());
        Shutdown {
            inner,
            signal,
            readying: Readying::default(),
        }
    }
}

impl<S> Layer<S> for ShutdownLayer {
    type Service = Shutdown<S>;

    fn layer(&self, inner: S) -> Self::Service {
        Self::optional(Some(self), inner)
    }
}

/// Clones share it.
#[derive(Clone, Debug, Default)]
pub(super) struct Signal {
    /// The end of the grace period, once the shutdown has begun.
    deadline: Arc<RwLock<Option<Instant>>>,
    changed: Arc<Notify>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Running,
    /// The grace period has begun.
    Draining,
    /// The grace period has ended.
    Stopped,
}

impl Signal {
    /// Sets the end of the grace period, unless an earlier one is set.
    pub(super) fn begin(&self, end: Instant) {
        let mut deadline = self.deadline.write();
        *deadline = Some(deadline.map_or(end, |set| set.min(end)));
        drop(deadline);
        self.changed.notify_waiters();
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        *self.deadline.read()
    }

    /// Waits until the shutdown has begun.
    pub(super) async fn begun(self) {
        let mut subscription = self.subscribe();
        poll_fn(|cx| match subscription.stage(cx) {
            Stage::Running => Poll::Pending,
            Stage::Draining | Stage::Stopped => Poll::Ready(()),
        })
        .await;
    }

    pub(super) fn subscribe(&self) -> Subscription {
        Subscription {
            changed: Box::pin(self.changed.clone().notified_owned()),
            signal: self.clone(),
            timer: Timer::default(),
        }
    }
}

pub(super) struct Subscription {
    signal: Signal,
    changed: Pin<Box<OwnedNotified>>,
    timer: Timer,
}

impl Subscription {
    /// Returns the present stage, and wakes the task at the next.
    pub(super) fn stage(&mut self, cx: &mut Context<'_>) -> Stage {
        while self.changed.as_mut().poll(cx).is_ready() {
            let next = self.signal.changed.clone().notified_owned();
            self.changed.set(next);
        }
        let Some(deadline) = self.signal.deadline() else {
            return Stage::Running;
        };
        // A timer may not fire while the task is busy, so check the clock too.
        if Instant::now() >= deadline {
            return Stage::Stopped;
        }
        match self.timer.poll_until(deadline, cx) {
            Poll::Ready(()) => Stage::Stopped,
            Poll::Pending => Stage::Draining,
        }
    }
}
