//! Runs a request's attempts, one after another.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower_service::Service;

use super::{budgets::Budgets, policy::Failure, progress::Progress};
use crate::{
    Attempt, BoxError, CopyBody, Error,
    attempt::repeat::copy_request,
    util::{BoxFuture, opaque_debug, poll_ready, polled_after_completion, required, time::Timer},
};

pin_project! {
    /// The future of [`IdentityRetry`](super::IdentityRetry).
    pub struct ResponseFuture<S, C, B, F, ResBody> {
        #[pin]
        state: State<F, ResBody>,
        inner: S,
        copy: C,
        // The request for the next attempt. `None` if its body could not be copied.
        request: Option<Request<B>>,
        // `None` before the first poll, or while `State::Recovering` has it.
        progress: Option<Progress>,
        deadline: Timer,
    }
}

opaque_debug!(ResponseFuture<S, C, B, F, ResBody>);

pin_project! {
    #[project = StateProj]
    enum State<F, ResBody> {
        // The request's time starts at the first poll.
        New { budgets: Option<Arc<Budgets>> },
        // Waiting for the inner service to be ready.
        Readying,
        Called { #[pin] future: F, attempt: Attempt },
        // Reading the start of a refused response's body.
        Reading { excerpt: Excerpt<ResBody>, failure: Option<Failure> },
        // Deciding on a retry, and waiting for it.
        Recovering { future: BoxFuture<Result<Progress, Error>> },
        Done,
    }
}

impl<S, C, B, F, ResBody> ResponseFuture<S, C, B, F, ResBody> {
    pub(super) fn new(budgets: Arc<Budgets>, copy: C, inner: S, request: Request<B>) -> Self {
        Self {
            state: State::New {
                budgets: Some(budgets),
            },
            inner,
            copy,
            request: Some(request),
            progress: None,
            deadline: Timer::default(),
        }
    }
}

impl<S, C, B, F, ResBody> Future for ResponseFuture<S, C, B, F, ResBody>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    C: CopyBody<B>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
    ResBody: Body,
{
    type Output = Result<Response<ResBody>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(self.as_mut().poll_attempts(cx));
        // This drops an attempt that was cut short, and frees its slot.
        self.project().state.set(State::Done);
        Poll::Ready(result)
    }
}

impl<S, C, B, F, ResBody> ResponseFuture<S, C, B, F, ResBody>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    C: CopyBody<B>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
    ResBody: Body,
{
    fn poll_attempts(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response<ResBody>, Error>> {
        let mut this = self.project();
        loop {
            let next = match this.state.as_mut().project() {
                StateProj::New { budgets } => {
                    *this.progress = Some(Progress::new(
                        required(budgets.take())?,
                        required(this.request.as_mut())?,
                    )?);
                    this.state.set(State::Readying);
                    continue;
                }
                StateProj::Readying => {
                    if poll_ready(this.inner, cx)?.is_pending() {
                        return poll_deadline(this.progress, None, this.deadline, cx).map(Err);
                    }
                    let Some(mut request) = this.request.take() else {
                        return Poll::Ready(Err(polled_after_completion()));
                    };
                    *this.request = copy_request(&request, this.copy);
                    let progress = required(this.progress.as_mut())?;
                    let attempt = progress.start(&mut request, this.request.is_some());
                    let future = this.inner.call(request);
                    this.state.set(State::Called { future, attempt });
                    continue;
                }
                StateProj::Called { future, attempt } => {
                    let Poll::Ready(result) = future.poll(cx) else {
                        let attempt = Some(&*attempt);
                        return poll_deadline(this.progress, attempt, this.deadline, cx).map(Err);
                    };
                    let mut result = result.map_err(Error::new);
                    let progress = required(this.progress.as_mut())?;
                    let verdict = progress.record(attempt, &mut result);
                    if result.is_ok() && progress.accepts(&verdict) {
                        return Poll::Ready(result);
                    }
                    let failure = |error| Failure {
                        error,
                        attempt: attempt.clone(),
                        has_copy: this.request.is_some(),
                    };
                    match result {
                        Ok(response) => {
                            let (head, body) = response.into_parts();
                            let error = Error::judged(verdict).with_headers(head.headers);
                            State::Reading {
                                excerpt: Excerpt::new(body),
                                failure: Some(failure(error)),
                            }
                        }
                        Err(error) => State::Recovering {
                            future: Box::pin(
                                required(this.progress.take())?.recover(failure(error)),
                            ),
                        },
                    }
                }
                StateProj::Reading { excerpt, failure } => {
                    let body = ready!(excerpt.poll(cx));
                    let mut failure = required(failure.take())?;
                    failure.error.set_body(body);
                    // The response is dropped here, so no slot is held during the wait.
                    State::Recovering {
                        future: Box::pin(required(this.progress.take())?.recover(failure)),
                    }
                }
                StateProj::Recovering { future } => {
                    *this.progress = Some(ready!(future.as_mut().poll(cx))?);
                    State::Readying
                }
                StateProj::Done => return Poll::Ready(Err(polled_after_completion())),
            };
            this.state.set(next);
        }
    }
}

/// Returns the request's error once its deadline has passed.
fn poll_deadline(
    progress: &mut Option<Progress>,
    attempt: Option<&Attempt>,
    timer: &mut Timer,
    cx: &mut Context<'_>,
) -> Poll<Error> {
    let Some(deadline) = progress.as_ref().and_then(|progress| progress.deadline) else {
        return Poll::Pending;
    };
    ready!(timer.poll_until(deadline, cx));
    Poll::Ready(match required(progress.take()) {
        Ok(progress) => progress.out_of_time(attempt),
        Err(error) => error,
    })
}

/// Enough to see what kind of page it was.
const MAX_LENGTH: usize = 2048;
/// The excerpt is only an aid, so it must not hold up the retry for long.
const MAX_WAIT: Duration = Duration::from_millis(250);

struct Excerpt<B> {
    body: Pin<Box<B>>,
    until: Instant,
    timer: Timer,
}

impl<B: Body> Excerpt<B> {
    pub(super) fn new(body: B) -> Self {
        Self {
            body: Box::pin(body),
            until: Instant::now() + MAX_WAIT,
            timer: Timer::default(),
        }
    }

    /// Returns the start of the body's first chunk, or nothing if that is late.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Bytes> {
        let Poll::Ready(frame) = self.body.as_mut().poll_frame(cx) else {
            ready!(self.timer.poll_until(self.until, cx));
            return Poll::Ready(Bytes::new());
        };
        let data = frame.and_then(|frame| frame.ok()?.into_data().ok());
        let chunk = data.as_ref().map_or(&[][..], Buf::chunk);
        let length = chunk.len().min(MAX_LENGTH);
        Poll::Ready(Bytes::copy_from_slice(&chunk[..length]))
    }
}
