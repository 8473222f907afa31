//! The state of a shutdown, and a request's subscription to that.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use parking_lot::RwLock;
use tokio::{
    sync::{Notify, futures::OwnedNotified},
    time::Instant,
};

use crate::util::time::Timer;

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
