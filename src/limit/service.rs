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
    admission::{Admitted, Description, admit},
    body::ResponseBody,
    hosts::Hosts,
};
use crate::{
    Attempt, BoxError, Error,
    attempt::{Stage, deferred::Deferred},
    util::{inner_accessors, opaque_debug},
};

/// Limits requests host by host. See the [module docs](crate::limit).
#[derive(Clone, Debug)]
pub struct HostLimit<S> {
    pub(super) inner: S,
    pub(super) hosts: Arc<Hosts>,
    /// Tells this service and its clones from others that share the limits.
    pub(super) id: u64,
}

impl<S> HostLimit<S> {
    inner_accessors!();
}

impl<S, B, ResBody> Service<Request<B>> for HostLimit<S>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>> + Clone,
    ResBody: Body,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = Error;
    type Future = ResponseFuture<S, B, S::Future>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let attempt = Attempt::at(Stage::Limit, &mut request);
        let description = Description::of(&request, &self.hosts, self.id);
        let wait = admit(self.hosts.clone(), description, attempt.clone());
        let call = Deferred::new(&mut self.inner, request, wait);
        ResponseFuture { call, attempt }
    }
}

pin_project! {
    /// The future of [`HostLimit`]. Until its first poll, it has no slot and no place in the queue.
    pub struct ResponseFuture<S, B, F> {
        #[pin]
        call: Deferred<S, B, F, Admitted>,
        attempt: Attempt,
    }
}

opaque_debug!(ResponseFuture<S, B, F>);

impl<S, B, F, ResBody> Future for ResponseFuture<S, B, F>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
    ResBody: Body,
{
    type Output = Result<Response<ResponseBody<ResBody>>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let attempt = &*this.attempt;
        let (mut result, mut admitted) = ready!(this.call.poll(attempt, cx, |it, _| Ok(it)));
        let mut verdict = attempt.label(&mut result);
        let (headers, finished) = match &result {
            Ok(response) => {
                let finished = verdict.is_buffered() || response.body().is_end_stream();
                (Some(response.headers()), finished)
            }
            Err(error) => (error.headers(), true),
        };
        if let Some(admitted) = &admitted {
            admitted.settle(attempt, &mut verdict, headers, finished);
        }
        admitted.take_if(|_| finished);
        let mut result = match result {
            Ok(mut response) => {
                if let Some(given) = response.extensions_mut().get_mut() {
                    *given = verdict;
                }
                Ok(ResponseBody::wrap(response, admitted))
            }
            Err(mut error) => {
                *error.verdict_mut() = verdict;
                Err(error)
            }
        };
        attempt.pass_up(Stage::Limit, &mut result);
        Poll::Ready(result)
    }
}
