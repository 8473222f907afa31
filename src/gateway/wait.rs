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
pub(crate) struct Wait(Option<Arc<Place>>);

struct Place(Mutex<Option<Waiting>>);

impl Forfeit for Place {
    fn forfeit(&self) {
        let waiting = self.0.lock().take();
        drop(waiting);
    }
}

impl Wait {
    pub(crate) fn poll(
        &mut self,
        account: &Arc<Account>,
        target: &Target,
        needs: Needs,
        attempt: Option<&Attempt>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Permit, Error>> {
        let waiting = self.0.as_ref().and_then(|place| place.0.lock().take());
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
        let place = self.0.insert(Arc::new(Place(Mutex::new(Some(waiting)))));
        if let Some(attempt) = attempt {
            attempt.stall(Stall::new(cx.waker(), Some(Arc::downgrade(place) as _)));
        }
        Poll::Pending
    }
}
