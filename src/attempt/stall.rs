//! How a request that waits for the gateway tells the limiter above that it cannot use its slot.

use std::{sync::Weak, task::Waker};

/// A request's place in the gateway's queue, or the permit that it was given there.
pub(crate) trait Forfeit: Send + Sync {
    /// Gives it up. The request queues again when it is next polled.
    fn forfeit(&self);
}

/// Says that a request will do nothing until it is woken and polled again.
pub(crate) struct Stall {
    /// The address of the waker that it will wake.
    waker: usize,
    place: Option<Weak<dyn Forfeit>>,
}

impl Stall {
    pub(crate) fn new(waker: &Waker, place: Option<Weak<dyn Forfeit>>) -> Self {
        let waker = waker.data().addr();
        Self { waker, place }
    }

    /// False if a layer in between has moved the request to a task of its own, where it would go
    /// on without being polled from above.
    pub(crate) fn wakes(&self, waker: &Waker) -> bool {
        self.waker == waker.data().addr()
    }

    pub(crate) fn forfeit(&self) {
        if let Some(place) = self.place.as_ref().and_then(Weak::upgrade) {
            place.forfeit();
        }
    }
}
