//! The future that the limiter, the breaker and `GatewayAuthLayer` share: wait, then call.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{phase::Phase, record::Attempt};
use crate::{
    BoxError, Error,
    util::{BoxFuture, poll_ready, polled_after_completion},
};

pin_project! {
    /// Waits for a `T`, then for the inner service, and calls that. `U` is what the layer keeps while
    /// the call runs.
    ///
    /// No capacity that `poll_ready` has reserved is held while the request waits for anything else.
    #[project = DeferredProj]
    pub(crate) enum Deferred<S, B, F, T, U = T> {
        Waiting { unsent: Option<Box<Unsent<S, B, T>>> },
        // The request is dropped before what is kept for it, such as its slot.
        Called { #[pin] future: F, kept: Option<U> },
        Done,
    }
}

pub(crate) struct Unsent<S, B, T> {
    inner: S,
    /// `S::clone`, since the futures that hold this do not require `S: Clone`.
    clone: fn(&S) -> S,
    request: Request<B>,
    wait: BoxFuture<Result<T, Error>>,
    /// What `wait` has returned.
    granted: Option<T>,
    /// Set once the inner service has made the request wait. It checks the host's rate and pause.
    recheck: Option<BoxFuture<Result<(), Error>>>,
    /// `recheck` is waiting, so the inner service must not be made ready.
    is_held_back: bool,
}

/// The inner service's result, and what the layer has kept if the service was called.
pub(crate) type Ended<R, U> = (Result<Response<R>, Error>, Option<U>);

impl<S, B, F, T, U> Deferred<S, B, F, T, U> {
    /// Takes the instance of the service that has been made ready. `wait` must do nothing until it is
    /// polled.
    pub(crate) fn new(
        ready: &mut S,
        request: Request<B>,
        wait: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Self
    where
        S: Clone,
    {
        let fresh = ready.clone();
        let unsent = Unsent {
            inner: std::mem::replace(ready, fresh),
            clone: S::clone,
            request,
            wait: Box::pin(wait),
            granted: None,
            recheck: None,
            is_held_back: false,
        };
        Self::Waiting {
            unsent: Some(Box::new(unsent)),
        }
    }

    /// `prepare` runs once, just before the inner service is called.
    pub(crate) fn poll<R>(
        mut self: Pin<&mut Self>,
        attempt: &Attempt,
        cx: &mut Context<'_>,
        prepare: impl FnOnce(T, &mut Request<B>) -> Result<U, Error>,
    ) -> Poll<Ended<R, U>>
    where
        S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
        F: Future<Output = Result<Response<R>, S::Error>>,
    {
        if let DeferredProj::Waiting { unsent } = self.as_mut().project()
            && let Some(mut waiting) = unsent.take()
        {
            let Poll::Ready(granted) = waiting.poll_ready(attempt, cx) else {
                *unsent = Some(waiting);
                return Poll::Pending;
            };
            let Unsent {
                mut inner,
                mut request,
                ..
            } = *waiting;
            match granted.and_then(|granted| prepare(granted, &mut request)) {
                Ok(kept) => {
                    attempt.set_phase(Phase::Sent);
                    let future = inner.call(request);
                    let kept = Some(kept);
                    self.set(Self::Called { future, kept });
                }
                Err(error) => return Poll::Ready((Err(error), None)),
            }
        }
        let DeferredProj::Called { future, kept } = self.as_mut().project() else {
            return Poll::Ready((Err(polled_after_completion()), None));
        };
        let result = ready!(future.poll(cx)).map_err(Error::new);
        let kept = kept.take();
        self.set(Self::Done);
        Poll::Ready((result, kept))
    }
}

impl<S: Service<Request<B>, Error: Into<BoxError>>, B, T> Unsent<S, B, T> {
    fn poll_ready(&mut self, attempt: &Attempt, cx: &mut Context<'_>) -> Poll<Result<T, Error>> {
        let granted = match self.granted.take() {
            Some(granted) => granted,
            None => {
                let polled = self.wait.as_mut().poll(cx);
                if polled.is_pending() {
                    self.release_readiness();
                }
                ready!(polled)?
            }
        };
        if self.poll_inner(attempt, cx)?.is_pending() {
            self.granted = Some(granted);
            return Poll::Pending;
        }
        Poll::Ready(Ok(granted))
    }

    /// Waits for a moment at which the service is ready, and the host's rate and pause allow a send.
    fn poll_inner(&mut self, attempt: &Attempt, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        attempt.set_phase(Phase::Queued);
        if self.is_held_back {
            ready!(self.poll_recheck(cx))?;
        }
        if poll_ready(&mut self.inner, cx)?.is_pending() {
            let attempt = attempt.clone();
            self.recheck = Some(Box::pin(async move { attempt.ready_to_send().await }));
            return Poll::Pending;
        }
        self.poll_recheck(cx)
    }

    fn poll_recheck(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let Some(recheck) = &mut self.recheck else {
            return Poll::Ready(Ok(()));
        };
        let polled = recheck.as_mut().poll(cx);
        self.is_held_back = polled.is_pending();
        match polled {
            Poll::Ready(_) => self.recheck = None,
            Poll::Pending => self.release_readiness(),
        }
        polled
    }

    fn release_readiness(&mut self) {
        self.inner = (self.clone)(&self.inner);
    }
}
