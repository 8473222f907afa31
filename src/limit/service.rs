use std::task::{Context, Poll};

use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::{
    body::ResponseBody,
    future::{ResponseFuture, State, Wait},
    hosts::Limiter,
};
use crate::{
    Attempt, BoxError, Error,
    attempt::{Stage, ahead::Scout, deferred::DeferredCall, pacer::SendCheck},
    util::{Handle, inner_accessors},
};

/// Limits requests host by host. See the [module docs](crate::limit).
#[derive(Clone, Debug)]
pub struct HostLimit<S> {
    pub(super) inner: S,
    pub(super) limiter: Handle<Limiter>,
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
        if !self.limiter.survey.is_done() {
            attempt.set_scout(Scout::new(self.limiter.survey.clone()));
        }
        ResponseFuture {
            attempt,
            state: State::Unsent {
                wait: Wait::New {
                    limiter: Some(self.limiter.clone()),
                },
                call: DeferredCall::new(&self.inner, request, SendCheck::none()),
            },
            slot: None,
            absence: None,
            forfeits: 0,
        }
    }
}
