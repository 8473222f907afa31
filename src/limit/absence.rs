//! A request that has left its slot while it waits for the gateway.
//!
//! Its inner future is not polled until it has a slot again, so it cannot be sent without one.

use std::{
    sync::Arc,
    task::{Context, Poll, Wake, Waker, ready},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    slot::{Slot, Vacancy},
    waiter::Waiter,
};
use crate::{
    Attempt, Error,
    attempt::stall::Stall,
    util::time::{Timer, later},
};

/// How long a request may keep the gateway's permit while it waits for a slot. Other hosts could
/// use that permit. This doubles with each forfeit, so that the request gets both in the end.
const PATIENCE: Duration = Duration::from_secs(1);

/// The waker of a stalled inner future. It tells that future's wake-ups from the task's others.
pub(super) struct Signal(Mutex<Wakeup>);

struct Wakeup {
    task: Waker,
    has_come: bool,
}

impl Signal {
    pub(super) fn new(task: &Waker) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Wakeup {
            task: task.clone(),
            has_come: false,
        })))
    }

    fn poll(&self, cx: &Context<'_>) -> Poll<()> {
        let mut wakeup = self.0.lock();
        if wakeup.has_come {
            return Poll::Ready(());
        }
        wakeup.task.clone_from(cx.waker());
        Poll::Pending
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let mut wakeup = self.0.lock();
        wakeup.has_come = true;
        let task = wakeup.task.clone();
        drop(wakeup);
        task.wake();
    }
}

pub(super) struct Absence {
    signal: Arc<Signal>,
    /// `None` once its place at the gateway has been forfeited.
    stall: Option<Stall>,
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
            stall: Some(stall),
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
        let returning = match &mut self.returning {
            Some(returning) => returning,
            None => {
                let patience = PATIENCE.saturating_mul(2_u32.saturating_pow(*forfeits));
                self.returning.insert(Returning {
                    waiter: Waiter::returning(&self.vacancy, attempt)?,
                    forfeits_at: later(Instant::now(), patience),
                    timer: Timer::default(),
                })
            }
        };
        let polled = returning.waiter.poll(cx);
        if polled.is_pending()
            && let Some(stall) = &self.stall
        {
            ready!(returning.timer.poll_until(returning.forfeits_at, cx));
            tracing::debug!(target: "tower_egress", "with no slot, a request returns its permit");
            stall.forfeit();
            self.stall = None;
            *forfeits = forfeits.saturating_add(1);
        }
        polled
    }
}
