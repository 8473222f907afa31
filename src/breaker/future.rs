use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::permit::Permit;
use crate::{
    Attempt, BoxError, Error,
    attempt::deferred::DeferredCall,
    util::{BoxFuture, opaque_debug, polled_after_completion, required},
};

pin_project! {
    /// The future of [`CircuitBreaker`](super::CircuitBreaker).
    pub struct ResponseFuture<S, B, F> {
        #[pin]
        pub(super) state: State<S, B, F>,
        // A canary is sent without one.
        pub(super) permit: Option<Permit>,
        pub(super) attempt: Attempt,
    }
}

opaque_debug!(ResponseFuture<S, B, F>);

pin_project! {
    #[project = StateProj]
    pub(super) enum State<S, B, F> {
        // Waiting to learn whether the route is open.
        Deciding {
            decision: BoxFuture<Result<Permit, Error>>,
            call: Option<Box<DeferredCall<S, B>>>,
        },
        // Waiting for the inner service.
        Admitted { call: Box<DeferredCall<S, B>> },
        Called { #[pin] future: F },
        Refused { error: Option<Error> },
    }
}

impl<S, B, F, ResBody> Future for ResponseFuture<S, B, F>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
{
    type Output = Result<Response<ResBody>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            let next = match this.state.as_mut().project() {
                StateProj::Deciding { decision, call } => {
                    match ready!(decision.as_mut().poll(cx)) {
                        Ok(permit) => {
                            *this.permit = Some(permit);
                            let call = required(call.take())?;
                            State::Admitted { call }
                        }
                        Err(error) => State::Refused { error: Some(error) },
                    }
                }
                StateProj::Admitted { call } => {
                    ready!(call.poll_ready(this.attempt, cx))?;
                    let future = call.call(this.attempt)?;
                    State::Called { future }
                }
                StateProj::Called { future } => {
                    let mut result = ready!(future.poll(cx)).map_err(Error::new);
                    this.attempt.conclude_with(&mut result, |verdict, _| {
                        if let Some(permit) = this.permit.take() {
                            permit.record(verdict, this.attempt);
                        }
                    });
                    return Poll::Ready(result);
                }
                StateProj::Refused { error } => {
                    return Poll::Ready(Err(error.take().unwrap_or_else(polled_after_completion)));
                }
            };
            this.state.set(next);
        }
    }
}
