use std::task::{Context, Poll, Waker};

use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::{
    ResponseBody, ResponseFuture,
    future::Stage,
    hosts::Hosts,
    waiter::{Arrival, arrive},
};
use crate::{
    BoxError, Error,
    attempt::trail::Trail,
    util::host::is_plain,
    util::{DeferredCall, Handle, inner_accessors, poll_ready},
};

/// Limits requests host by host. See the [module docs](crate::limit).
#[derive(Clone, Debug)]
pub struct HostLimit<S> {
    pub(super) inner: S,
    pub(super) hosts: Handle<Hosts>,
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
        let ((trail, host), plain) = (Trail::of(&mut request), is_plain(&request));
        // The retry layer polls a future as soon as it has made it, so its request can arrive now.
        let stage = match trail.attempt {
            Some(_) => arrive(self.hosts.clone(), host, &trail).into(),
            None => Stage::New(self.hosts.clone(), host),
        };
        let readiness = match stage {
            Stage::Arrived(Arrival::Admitted(_)) => {
                poll_ready(&mut self.inner, &mut Context::from_waker(Waker::noop()))
            }
            _ => Poll::Pending,
        };
        let (mut deferred, mut unready) = (None, None);
        let future = match readiness {
            Poll::Ready(Ok(())) => Some(self.inner.call(request)),
            Poll::Ready(Err(error)) => {
                (self.inner, unready) = (self.inner.clone(), Some(error));
                None
            }
            Poll::Pending => {
                deferred = Some(DeferredCall::unready(&mut self.inner, request));
                None
            }
        };
        ResponseFuture {
            future,
            deferred,
            unready,
            stage,
            trail,
            plain,
        }
    }
}
