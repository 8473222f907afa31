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

use super::{budget::Budgets, policy::RetryState};
use crate::{
    BoxError, Class, CopyBody, Error, ErrorKind, Party, Verdict,
    attempt::repeat::copy_request,
    attempt::trail::Trail,
    util::time::Timer,
    util::{BoxFuture, Handle, opaque_debug, poll_ready, polled_after_completion},
};

/// How much of a refused body an error keeps, and how long it waits for that.
const EXCERPT: usize = 2048;
const EXCERPT_WAIT: Duration = Duration::from_millis(250);

pin_project! {
    /// The future of [`IdentityRetry`](super::IdentityRetry).
    pub struct ResponseFuture<S, C, B, F, ResBody> {
        #[pin]
        future: Option<F>,
        inner: S,
        copy: C,
        // The request for the next attempt. There is none if its body could not be copied.
        request: Option<Request<B>>,
        // There is one while an attempt is under way.
        journey: Option<RetryState>,
        stage: Stage<ResBody>,
        timer: Timer,
    }
}

opaque_debug!(ResponseFuture<S, C, B, F, ResBody>);

enum Stage<B> {
    New(Handle<Budgets>),
    /// The attempt has a trail once the inner service has been called.
    Attempting(Option<Arc<Trail>>),
    Reading(Box<Refused<B>>),
    Recovering(BoxFuture<Result<RetryState, Error>>),
    Done,
}

/// A failed attempt, with the body that it still has to read from.
struct Refused<B> {
    journey: RetryState,
    error: Error,
    rotates: bool,
    body: Option<Excerpt<B>>,
}

/// A body, and until when to wait for its start.
type Excerpt<B> = (Pin<Box<B>>, Instant);

impl<S, C, B, F, ResBody> ResponseFuture<S, C, B, F, ResBody> {
    #[inline]
    pub(super) fn new(budgets: Handle<Budgets>, copy: C, inner: S, request: Request<B>) -> Self {
        Self {
            future: None,
            inner,
            copy,
            request: Some(request),
            journey: None,
            stage: Stage::New(budgets),
            timer: Timer::default(),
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

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            let (Stage::Attempting(trail), Some(journey)) = (&mut *this.stage, &mut *this.journey)
            else {
                ready!(this.stage.poll_journey(
                    this.journey,
                    this.request.as_ref(),
                    this.timer,
                    cx
                ))?;
                continue;
            };
            // A service whose `poll_ready` has failed must not be used again.
            if trail.is_none() && poll_ready(this.inner, cx)?.is_ready() {
                let mut request = this.request.take().ok_or_else(polled_after_completion)?;
                *this.request = copy_request(&request, this.copy);
                *trail = Some(journey.start(&mut request)?);
                this.future.set(Some(this.inner.call(request)));
            }
            let (Some(sent), Some(Poll::Ready(result))) = (
                &*trail,
                this.future
                    .as_mut()
                    .as_pin_mut()
                    .map(|future| future.poll(cx)),
            ) else {
                let Some(deadline) = journey.deadline else {
                    return Poll::Pending;
                };
                ready!(this.timer.poll_until(deadline, cx));
                this.future.set(None);
                let journey = this.journey.take().ok_or_else(polled_after_completion)?;
                return Poll::Ready(Err(journey.out_of_time(trail.as_deref())));
            };
            this.future.set(None);
            let (error, body) = match result {
                Ok(mut response) => match judge(journey, sent, &mut response)? {
                    Some(error) => refusal(error, response),
                    None => {
                        *this.journey = None;
                        return Poll::Ready(Ok(response));
                    }
                },
                Err(error) => {
                    let mut error = Error::new(error);
                    journey.note(sent, &mut error.0.verdict)?;
                    (error, None)
                }
            };
            *this.stage = Stage::Reading(Box::new(Refused {
                journey: this.journey.take().ok_or_else(polled_after_completion)?,
                error,
                rotates: sent.rotates.get(),
                body,
            }));
        }
    }
}

impl<B: Body> Stage<B> {
    /// Does what comes before an attempt, and puts its journey in `next`.
    fn poll_journey<ReqBody>(
        &mut self,
        next: &mut Option<RetryState>,
        request: Option<&Request<ReqBody>>,
        timer: &mut Timer,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        while next.is_none() {
            if let Self::Reading(refused) = self {
                ready!(refused.poll_excerpt(timer, cx));
            }
            match std::mem::replace(self, Self::Done) {
                Self::New(budgets) => {
                    *next = Some(RetryState::new(
                        budgets,
                        request.ok_or_else(polled_after_completion)?,
                    )?);
                }
                // The body is dropped here, so no slot is held during the wait.
                Self::Reading(refused) => {
                    let Refused {
                        journey,
                        error,
                        rotates,
                        ..
                    } = *refused;
                    let recover = journey.recover(error, rotates, request.is_some());
                    *self = Self::Recovering(Box::pin(recover));
                }
                Self::Recovering(mut recover) => match recover.as_mut().poll(cx)? {
                    Poll::Ready(journey) => *next = Some(journey),
                    Poll::Pending => {
                        *self = Self::Recovering(recover);
                        return Poll::Pending;
                    }
                },
                Self::Attempting(_) | Self::Done => {
                    return Poll::Ready(Err(polled_after_completion()));
                }
            }
        }
        *self = Self::Attempting(None);
        Poll::Ready(Ok(()))
    }
}

/// Gives the error that a response stands for, unless the caller is to have the response.
fn judge<B>(
    journey: &mut RetryState,
    trail: &Trail,
    response: &mut Response<B>,
) -> Result<Option<Error>, Error> {
    let status = response.status();
    let verdict = match response.extensions_mut().get_mut::<Verdict>() {
        Some(verdict) => verdict,
        None => {
            let verdict = Verdict::of_head(status, response.headers(), journey.plain);
            response.extensions_mut().get_or_insert(verdict)
        }
    };
    journey.note(trail, verdict)?;
    if verdict.class == Class::Ok {
        return Ok(None);
    }
    let error = Error::judged(verdict.clone());
    // A 2xx that a validator refused is never handed over.
    let plain_refusal = error.kind() == ErrorKind::Terminal
        && verdict.party == Party::Site
        && status.as_u16() >= 400;
    Ok((!(plain_refusal && journey.settings()?.terminal_as_response)).then_some(error))
}

/// Moves a refused response's headers into its error, and gives its body if that is the site's.
#[cold]
fn refusal<B>(error: Error, response: Response<B>) -> (Error, Option<Excerpt<B>>) {
    let (head, body) = response.into_parts();
    let from_site = error.verdict().party == Party::Site;
    let body = from_site.then(|| (Box::pin(body), Instant::now() + EXCERPT_WAIT));
    (error.with_headers(head.headers), body)
}

impl<B: Body> Refused<B> {
    /// Keeps the start of the body's first chunk, if it comes soon.
    fn poll_excerpt(&mut self, timer: &mut Timer, cx: &mut Context<'_>) -> Poll<()> {
        let Some((body, until)) = &mut self.body else {
            return Poll::Ready(());
        };
        let Poll::Ready(frame) = body.as_mut().poll_frame(cx) else {
            return timer.poll_until(*until, cx);
        };
        if let Some(data) = frame.and_then(|frame| frame.ok()?.into_data().ok()) {
            let chunk = data.chunk();
            self.error.0.body = Bytes::copy_from_slice(&chunk[..chunk.len().min(EXCERPT)]);
        }
        Poll::Ready(())
    }
}
