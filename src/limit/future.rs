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
    body::ResponseBody,
    hosts::Hosts,
    slot::Slot,
    waiter::{Arrival, Waiter, arrive},
};
use crate::{
    Attempt, BoxError, Error, Party,
    attempt::{Phase, ahead::Survey, deferred::DeferredCall},
    util::{Handle, opaque_debug, polled_after_completion, required},
};

pin_project! {
    /// The future of [`HostLimit`](super::HostLimit).
    pub struct ResponseFuture<S, B, F> {
        #[pin]
        pub(super) state: State<S, B, F>,
        // Declared after the state, so that a request is dropped before its slot is freed.
        pub(super) slot: Option<Slot>,
        pub(super) attempt: Attempt,
    }
}

opaque_debug!(ResponseFuture<S, B, F>);

pin_project! {
    #[project = StateProj]
    pub(super) enum State<S, B, F> {
        Unsent { wait: Wait, call: DeferredCall<S, B> },
        Called { #[pin] future: F },
        Done,
    }
}

/// What a request that has not been sent is waiting for.
pub(super) enum Wait {
    /// Until its first poll, the future holds no slot and no place in the queue.
    New {
        hosts: Option<Handle<Hosts>>,
        survey: Option<Arc<Survey>>,
    },
    Queued(Box<Waiter>),
    /// It has a slot, and waits for the inner service.
    Admitted,
}

impl<S, B, F, ResBody> Future for ResponseFuture<S, B, F>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
    ResBody: Body,
{
    type Output = Result<Response<ResponseBody<ResBody>>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut result = ready!(self.as_mut().poll_send(cx));
        let mut this = self.project();
        this.state.set(State::Done);

        // This comes before the slot is freed, so that the next request in the queue cannot be
        // sent through an exit that is about to be retired.
        let slot = this.attempt.conclude_with(&mut result, |verdict, result| {
            if let Some(scout) = this.attempt.scout()
                && verdict.party == Party::Site
            {
                scout.give_up();
            }
            let (headers, finished) = match result {
                Ok(response) => {
                    let finished = verdict.buffered || response.body().is_end_stream();
                    (Some(response.headers()), finished)
                }
                Err(error) => (error.headers(), true),
            };
            this.slot
                .take()?
                .settle(this.attempt, verdict, headers, finished)
        });
        Poll::Ready(result.map(|response| response.map(|body| ResponseBody::new(body, slot))))
    }
}

impl<S, B, F, ResBody> ResponseFuture<S, B, F>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
{
    fn poll_send(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response<ResBody>, Error>> {
        let mut this = self.project();
        let attempt = &*this.attempt;
        loop {
            match this.state.as_mut().project() {
                StateProj::Unsent { wait, call } => {
                    ready!(wait.poll(call, this.slot, attempt, cx))?;
                    let future = call.call(attempt)?;
                    this.state.set(State::Called { future });
                }
                StateProj::Called { future } => return future.poll(cx).map_err(Error::new),
                StateProj::Done => return Poll::Ready(Err(polled_after_completion())),
            }
        }
    }
}

impl Wait {
    /// Waits until the request has a slot, which is put in `held`, and may be sent.
    fn poll<S, B>(
        &mut self,
        call: &mut DeferredCall<S, B>,
        held: &mut Option<Slot>,
        attempt: &Attempt,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>>
    where
        S: Service<Request<B>, Error: Into<BoxError>>,
    {
        loop {
            match self {
                Self::New { hosts, survey } => {
                    attempt.set_phase(Phase::Queued);
                    let hosts = required(hosts.take())?;
                    match arrive(hosts, survey.take(), call.request()?, attempt)? {
                        Arrival::Admitted { slot, has_rate } => {
                            attempt.set_pacer(held.insert(slot).pacer());
                            // The gate has just checked for a pause.
                            if !has_rate && call.poll_ready(attempt, cx)?.is_ready() {
                                return Poll::Ready(Ok(()));
                            }
                            call.set_check(attempt.send_check(Phase::Queued));
                            *self = Self::Admitted;
                        }
                        Arrival::Queued(waiter) => *self = Self::Queued(waiter),
                    }
                }
                Self::Queued(waiter) => {
                    let Poll::Ready(slot) = waiter.poll(cx)? else {
                        waiter.dial_ahead(call.request()?);
                        return Poll::Pending;
                    };
                    attempt.set_pacer(held.insert(slot).pacer());
                    call.set_check(attempt.send_check(Phase::Queued));
                    *self = Self::Admitted;
                }
                Self::Admitted => return call.poll_ready(attempt, cx),
            }
        }
    }
}
