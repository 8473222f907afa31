//! A request that has left its slot while it waits for the gateway.
//!
//! 1. A layer below reports a [`Stall`]. The request vacates its slot, and is then *absent*.
//! 2. Its inner future is woken, usually because the gateway has given it a permit.
//! 3. The request *returns*: it queues for a slot, ahead of all others.
//! 4. Only then is the inner future polled again, so it cannot be sent without a slot.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    slot::{Slot, Vacancy},
    waiter::Waiter,
};
use crate::{
    Attempt, Error,
    attempt::stall::Stall,
    util::{
        time::{Timer, later},
        wakeup::Signal,
    },
};

/// How long a request may keep the gateway's permit while it waits for a slot. Other hosts could
/// use that permit. This doubles with each forfeit, so that in the end the request has a permit
/// and a slot at the same time.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Absence {
    /// The waker of the stalled inner future.
    signal: Arc<Signal>,
    stall: Stall,
    returning: Option<Returning>,
    vacancy: Vacancy,
}

/// The wait for a slot, once the inner future has been woken.
struct Returning {
    waiter: Waiter,
    forfeits_at: Instant,
    timer: Timer,
}

impl Absence {
    pub(super) fn new(slot: Slot, stall: Stall, signal: Arc<Signal>) -> Box<Self> {
        Box::new(Self {
            signal,
            stall,
            returning: None,
            vacancy: slot.vacate(),
        })
    }

    /// Waits until the inner future has been woken, and then for a slot.
    pub(super) fn poll(
        &mut self,
        attempt: &Attempt,
        forfeits: &mut u32,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Slot, Error>> {
        ready!(self.signal.poll(cx));
        let patience = PATIENCE.saturating_mul(2_u32.saturating_pow(*forfeits));
        let returning = match &mut self.returning {
            Some(returning) => returning,
            None => self.returning.insert(Returning {
                waiter: Waiter::returning(&self.vacancy, attempt)?,
                forfeits_at: later(Instant::now(), patience),
                timer: Timer::default(),
            }),
        };
        if let Poll::Ready(slot) = returning.waiter.poll(cx) {
            return Poll::Ready(slot);
        }
        // A pause can be long, and other hosts can use the permit meanwhile.
        if returning.waiter.is_paused() && self.stall.forfeit() {
            tracing::debug!(target: "tower_egress", "a paused host's request returns its permit");
        }
        loop {
            ready!(returning.timer.poll_until(returning.forfeits_at, cx));
            returning.forfeits_at = later(Instant::now(), patience);
            if self.stall.forfeit() {
                tracing::debug!(target: "tower_egress", "with no slot, a request returns its permit");
                *forfeits = forfeits.saturating_add(1);
            }
        }
    }
}
