use std::task::{Context, Poll};

use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::{ResponseBody, ResponseFuture, judge::Judge, layer::State};
use crate::{
    BoxError, Error,
    attempt::trail::Trail,
    util::host::is_plain,
    util::{self, Handle, inner_accessors},
};

/// Judges each response and error. See the [module docs](crate::classify).
#[derive(Clone, Debug)]
pub struct Classify<S> {
    pub(super) inner: S,
    pub(super) state: Handle<State>,
}

impl<S> Classify<S> {
    inner_accessors!();
}

impl<S, B, ResBody> Service<Request<B>> for Classify<S>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>>,
    ResBody: Body<Error: Into<BoxError>>,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = Error;
    type Future = ResponseFuture<S::Future, ResBody>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        util::poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let (trail, host) = Trail::of(&mut request);
        let chosen = match self.state.choose(&request, host) {
            Ok(chosen) => chosen,
            Err(error) => return ResponseFuture::failed(error),
        };
        let judge = Judge {
            state: self.state.clone(),
            chosen,
            trail,
            method: request.method().clone(),
            plain: is_plain(&request),
        };
        ResponseFuture::new(judge, self.inner.call(request))
    }
}
