use std::{
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    absence::Absence,
    body::ResponseBody,
    hosts::Limiter,
    slot::Slot,
    waiter::{Arrival, Waiter, arrive},
};
use crate::{
    Attempt, BoxError, Error, Party,
    attempt::{Phase, deferred::DeferredCall},
    util::{Handle, opaque_debug, polled_after_completion, required, wakeup::Signal},
};

pin_project! {
    /// The future of [`HostLimit`](super::HostLimit).
    pub struct ResponseFuture<S, B, F> {
        #[pin]
        pub(super) state: State<S, B, F>,
        // Declared after the state, so that a request is dropped before its slot is freed.
        pub(super) slot: Option<Slot>,
        // Takes the slot's place while the request waits for the gateway.
        pub(super) absence: Option<Box<Absence>>,
        // How often the request has returned the gateway's permit for want of a slot.
        pub(super) forfeits: u32,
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
        limiter: Option<Handle<Limiter>>,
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
        *this.absence = None;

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
                StateProj::Called { mut future } => {
                    if let Some(absence) = this.absence {
                        let slot = ready!(absence.poll(attempt, this.forfeits, cx))?;
                        attempt.set_pacer(this.slot.insert(slot).pacer());
                        *this.absence = None;
                    }
                    let mut polled = future.as_mut().poll(cx);
                    if polled.is_pending() && attempt.take_stall().is_some() {
                        polled = poll_stalled(future, this.slot, this.absence, attempt, cx);
                    }
                    return polled.map_err(Error::new);
                }
                StateProj::Done => return Poll::Ready(Err(polled_after_completion())),
            }
        }
    }
}

/// Polls a future that waits for the gateway again, with a waker of its own, and leaves its slot.
#[cold]
fn poll_stalled<F: Future>(
    future: Pin<&mut F>,
    slot: &mut Option<Slot>,
    absence: &mut Option<Box<Absence>>,
    attempt: &Attempt,
    cx: &Context<'_>,
) -> Poll<F::Output> {
    let signal = Signal::new(cx.waker());
    let waker = Waker::from(signal.clone());
    let polled = future.poll(&mut Context::from_waker(&waker));
    if polled.is_pending()
        && let Some(stall) = attempt.take_stall().filter(|stall| stall.will_wake(&waker))
    {
        *absence = slot.take().map(|slot| Absence::new(slot, stall, signal));
    }
    polled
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
                Self::New { limiter } => {
                    attempt.set_phase(Phase::Queued);
                    match arrive(required(limiter.take())?, call.request()?, attempt)? {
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
