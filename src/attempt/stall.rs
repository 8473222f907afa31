//! How a request that waits for the gateway tells the limiter above that it cannot use its slot.

use std::{sync::Weak, task::Waker};

/// A request's wait for a permit to use the gateway.
pub(crate) trait Forfeit: Send + Sync {
    /// Gives the permit back, and returns whether there was one. The request queues again when it is
    /// next polled.
    fn forfeit(&self) -> bool;
}

/// Says that a request will do nothing until it is woken and polled again.
pub(crate) struct Stall {
    waker_address: usize,
    wait: Option<Weak<dyn Forfeit>>,
}

impl Stall {
    pub(crate) fn new(waker: &Waker, wait: Option<Weak<dyn Forfeit>>) -> Self {
        Self {
            waker_address: waker.data().addr(),
            wait,
        }
    }

    /// False if a layer in between has moved the request to a task of its own, where it would go
    /// on without being polled from above.
    pub(crate) fn will_wake(&self, waker: &Waker) -> bool {
        self.waker_address == waker.data().addr()
    }

    /// See [`Forfeit::forfeit`].
    pub(crate) fn forfeit(&self) -> bool {
        let wait = self.wait.as_ref().and_then(Weak::upgrade);
        wait.is_some_and(|wait| wait.forfeit())
    }
}
