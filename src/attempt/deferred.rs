//! A deferred call to an inner service.

use std::task::{Context, Poll, ready};

use http::Request;
use tower_service::Service;

use super::{pacer::SendCheck, phase::Phase, record::Attempt};
use crate::{
    BoxError, Error,
    util::{poll_ready, polled_after_completion, release_readiness, required},
};

/// A request, and the service that it is for. No `poll_ready` capacity stays reserved while the
/// request waits for anything else.
pub(crate) struct DeferredCall<S, B> {
    inner: S,
    /// `S::clone`, since the futures that hold this do not require `S: Clone`.
    clone: fn(&S) -> S,
    request: Option<Request<B>>,
    check: SendCheck,
}

impl<S, B> DeferredCall<S, B> {
    pub(crate) fn new(inner: &S, request: Request<B>, check: SendCheck) -> Self
    where
        S: Clone,
    {
        Self {
            inner: inner.clone(),
            clone: S::clone,
            request: Some(request),
            check,
        }
    }

    /// As [`new`](Self::new), but first releases any capacity that `poll_ready` reserved.
    pub(crate) fn releasing(ready: &mut S, request: Request<B>, check: SendCheck) -> Self
    where
        S: Clone,
    {
        release_readiness(ready);
        Self::new(ready, request, check)
    }

    pub(crate) fn request(&mut self) -> Result<&mut Request<B>, Error> {
        required(self.request.as_mut())
    }

    pub(crate) fn set_check(&mut self, check: SendCheck) {
        self.check = check;
    }

    /// Whether [`poll_ready`](Self::poll_ready) is waiting for the end of the host's pause.
    pub(crate) fn is_paused(&self) -> bool {
        self.check.is_paused()
    }

    /// Waits for the end of a pause that [`poll_ready`](Self::poll_ready) ran into.
    pub(crate) fn poll_pause(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.is_paused() {
            ready!(self.check.poll_wait(cx));
            self.check.forfeit();
        }
        Poll::Ready(())
    }
}

impl<S, B> DeferredCall<S, B>
where
    S: Service<Request<B>, Error: Into<BoxError>>,
{
    /// Waits for a moment at which the service is ready and the host's rate and pause allow a send.
    pub(crate) fn poll_ready(
        &mut self,
        attempt: &Attempt,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        attempt.set_phase(Phase::Queued);
        loop {
            ready!(self.check.poll_wait(cx));
            if poll_ready(&mut self.inner, cx)?.is_pending() {
                self.check.forfeit();
                return Poll::Pending;
            }
            self.check.renew(|| attempt.pacer());
            if self.check.try_pass()? {
                return Poll::Ready(Ok(()));
            }
            self.inner = (self.clone)(&self.inner);
        }
    }

    /// Calls the service, once [`poll_ready`](Self::poll_ready) has succeeded.
    pub(crate) fn call(&mut self, attempt: &Attempt) -> Result<S::Future, Error> {
        let Some(request) = self.request.take() else {
            return Err(polled_after_completion());
        };
        attempt.set_phase(Phase::Sent);
        Ok(self.inner.call(request))
    }
}
