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
    ResponseBody,
    body::Hold,
    hosts::Hosts,
    waiter::{Arrival, arrive},
};
use crate::{
    BoxError, Class, Error, Verdict,
    attempt::trail::Trail,
    util::host::Host,
    util::{DeferredCall, Handle, opaque_debug, polled_after_completion},
};

pin_project! {
    /// The future of [`HostLimit`](super::HostLimit).
    pub struct ResponseFuture<S, B, F> {
        // Declared first, so that the request is dropped before its slot is freed.
        #[pin]
        pub(super) future: Option<F>,
        pub(super) deferred: Option<Box<DeferredCall<S, B>>>,
        // Why the inner service could not be made ready.
        pub(super) unready: Option<Error>,
        pub(super) stage: Stage,
        pub(super) trail: Arc<Trail>,
        pub(super) plain: bool,
    }
}

opaque_debug!(ResponseFuture<S, B, F>);

pub(super) enum Stage {
    /// Until its first poll, the future holds no slot and no place in the queue.
    New(Handle<Hosts>, Host),
    Arrived(Arrival),
    Failed(Option<Error>),
}

impl Stage {
    /// Leaves the stage at `Admitted`, or at `Failed`.
    fn poll_admitted(
        &mut self,
        trail: &Arc<Trail>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        loop {
            let arrival = match self {
                Self::New(hosts, host) => arrive(hosts.clone(), host.clone(), trail),
                Self::Arrived(Arrival::Queued(waiter)) => {
                    ready!(waiter.poll(cx)).map(Arrival::Admitted)
                }
                Self::Arrived(Arrival::Admitted(_)) => return Poll::Ready(Ok(())),
                Self::Failed(error) => {
                    return Poll::Ready(Err(error.take().unwrap_or_else(polled_after_completion)));
                }
            };
            *self = arrival.into();
        }
    }
}

impl From<Result<Arrival, Error>> for Stage {
    #[inline]
    fn from(arrival: Result<Arrival, Error>) -> Self {
        arrival.map_or_else(|error| Self::Failed(Some(error)), Self::Arrived)
    }
}

impl<S, B, F, ResBody> Future for ResponseFuture<S, B, F>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
    ResBody: Body,
{
    type Output = Result<Response<ResponseBody<ResBody>>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Some(deferred) = this.deferred {
            ready!(this.stage.poll_admitted(this.trail, cx))?;
            match ready!(deferred.poll_call(cx)) {
                Ok(future) => this.future.set(Some(future)),
                Err(error) => *this.unready = Some(error),
            }
            *this.deferred = None;
        }
        let result = match this.future.as_mut().as_pin_mut() {
            Some(future) => ready!(future.poll(cx)).map_err(Error::new),
            None => Err(this.unready.take().unwrap_or_else(polled_after_completion)),
        };
        this.future.set(None);

        let Stage::Arrived(Arrival::Admitted(mut slot)) =
            std::mem::replace(this.stage, Stage::Failed(None))
        else {
            return Poll::Ready(Err(polled_after_completion()));
        };
        let verdict = Verdict::of(&result, *this.plain);
        if verdict.class != Class::Ok {
            this.trail.charge_session(&verdict);
        }
        let (headers, over) = match &result {
            Ok(response) => (
                Some(response.headers()),
                verdict.buffered || response.body().is_end_stream(),
            ),
            Err(error) => (error.headers(), true),
        };
        let hold = slot
            .settle(&verdict, headers, this.trail, over)
            .map(|grace| Hold::new(slot, grace));
        Poll::Ready(result.map(|response| response.map(|body| ResponseBody::new(body, hold))))
    }
}
