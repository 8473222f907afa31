//! Runs a request's attempts, one after another.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;

use tower_service::Service;

use super::{
    budgets::Budgets,
    doubt::{Doubt, Next},
    policy::Failure,
    progress::Progress,
    refused::{Hook, RefusedBody},
};
use crate::{
    Attempt, BoxError, Class, CopyBody, Error,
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
        doubt: Doubt<ResBody>,
        hook: Option<Hook>,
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
        // Deciding what becomes of a doubted page.
        Doubting,
        // Reading a refused response's body.
        Reading { body: RefusedBody<ResBody>, failure: Option<Failure> },
        // Deciding on a retry, and waiting for it.
        Recovering { future: BoxFuture<Result<Progress, Error>> },
        Done,
    }
}

impl<S, C, B, F, ResBody> ResponseFuture<S, C, B, F, ResBody> {
    pub(super) fn new(
        budgets: Arc<Budgets>,
        hook: Option<Hook>,
        copy: C,
        inner: S,
        request: Request<B>,
    ) -> Self {
        Self {
            state: State::New {
                budgets: Some(budgets),
            },
            inner,
            copy,
            request: Some(request),
            progress: None,
            deadline: Timer::default(),
            doubt: Doubt::default(),
            hook,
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
        let mut this = self.project();
        // This drops an attempt that was cut short, and frees its slot.
        this.state.set(State::Done);
        Poll::Ready(result.or_else(|error| this.doubt.abandon().ok_or(error)))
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
                    let is_answer = progress.accepts(&verdict)
                        || (progress.question.is_some() && verdict.class == Class::Terminal);
                    let result = match result {
                        Ok(response) if is_answer => {
                            match this.doubt.take_answer(response, attempt, progress) {
                                Some(response) => return Poll::Ready(Ok(response)),
                                None => {
                                    this.state.set(State::Doubting);
                                    continue;
                                }
                            }
                        }
                        refused => refused,
                    };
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
                                body: RefusedBody::new(body),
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
                StateProj::Doubting => {
                    let progress = required(this.progress.as_mut())?;
                    let Poll::Ready(next) = this.doubt.poll(progress, this.hook.as_ref(), cx)
                    else {
                        return poll_deadline(this.progress, None, this.deadline, cx).map(Err);
                    };
                    match next {
                        Next::Return(response) => return Poll::Ready(Ok(response)),
                        Next::Send => State::Readying,
                    }
                }
                StateProj::Reading { body, failure } => {
                    let body = ready!(body.poll(cx));
                    let mut failure = required(failure.take())?;
                    failure.error.set_body(body);
                    if let Some(hook) = this.hook {
                        hook.call(required(this.progress.as_ref())?, &failure);
                    }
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
