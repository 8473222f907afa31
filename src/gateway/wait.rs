//! One request's wait for a permit.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use parking_lot::Mutex;

use super::{
    account::{Account, Permit, Waiting},
    targets::{Needs, Target},
};
use crate::{
    Attempt, Error,
    attempt::stall::{Forfeit, Stall},
};

/// While it is pending, the request's attempt is stalled. Dropping it leaves the queue.
#[derive(Default)]
pub(crate) struct PermitWait(Option<Arc<SharedWaiting>>);

/// The limiter can reach it too, while the request is not being polled.
struct SharedWaiting(Mutex<Option<Waiting>>);

impl Forfeit for SharedWaiting {
    fn forfeit(&self) -> bool {
        let answered = self.0.lock().take_if(|waiting| waiting.is_answered());
        answered.is_some()
    }
}

impl PermitWait {
    pub(crate) fn poll(
        &mut self,
        account: &Arc<Account>,
        target: &Target,
        needs: Needs,
        attempt: Option<&Attempt>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Permit, Error>> {
        let waiting = self.0.as_ref().and_then(|shared| shared.0.lock().take());
        let mut waiting = match waiting {
            Some(waiting) => waiting,
            None => match account.try_admit(target, needs)? {
                Some(permit) => return Poll::Ready(Ok(permit)),
                None => account.wait(target),
            },
        };
        if let Poll::Ready(answer) = Pin::new(&mut waiting).poll(cx) {
            return Poll::Ready(answer);
        }
        let shared = self
            .0
            .insert(Arc::new(SharedWaiting(Mutex::new(Some(waiting)))));
        if let Some(attempt) = attempt {
            attempt.stall(Stall::new(cx.waker(), Some(Arc::downgrade(shared) as _)));
        }
        Poll::Pending
    }
}
