use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{health::Sign, routes::Permit};
use crate::{
    BoxError, Error, Verdict,
    util::{BoxFuture, DeferredCall, opaque_debug, polled_after_completion},
};

pin_project! {
    /// The future of [`CircuitBreaker`](super::CircuitBreaker).
    pub struct ResponseFuture<S, B, F> {
        #[pin]
        pub(super) stage: Stage<S, B, F>,
        pub(super) permit: Option<Permit>,
        pub(super) plain: bool,
    }
}

opaque_debug!(ResponseFuture<S, B, F>);

pin_project! {
    #[project = Projected]
    pub(super) enum Stage<S, B, F> {
        // Waiting for the fleet's answer, and then for the inner service.
        Asking { asking: Option<BoxFuture<Result<Permit, Error>>>, deferred: Box<DeferredCall<S, B>> },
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
            match this.stage.as_mut().project() {
                Projected::Asking { asking, deferred } => {
                    if let Some(answer) = asking {
                        let answer = ready!(answer.as_mut().poll(cx));
                        *asking = None;
                        *this.permit = Some(answer?);
                    }
                    let future = ready!(deferred.poll_call(cx))?;
                    this.stage.set(Stage::Called { future });
                }
                Projected::Called { future } => {
                    let result = ready!(future.poll(cx)).map_err(Error::new);
                    if let Some(permit) = this.permit {
                        let verdict = Verdict::of(&result, *this.plain);
                        permit.record(Sign::of(&verdict, permit.trail.session()));
                    }
                    return Poll::Ready(result);
                }
                Projected::Refused { error } => {
                    return Poll::Ready(Err(error.take().unwrap_or_else(polled_after_completion)));
                }
            }
        }
    }
}
