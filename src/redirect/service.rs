use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    RedirectPolicy,
    hops::{Hops, Next},
};
use crate::{
    BoxError, CloneBody, CopyBody, Error,
    util::{self, inner_accessors, opaque_debug, polled_after_completion, required},
};

/// Follows redirects. See the [module docs](crate::redirect).
#[derive(Clone, Debug)]
pub struct Redirect<S, C = CloneBody> {
    pub(super) inner: S,
    pub(super) policy: RedirectPolicy<C>,
}

impl<S, C> Redirect<S, C> {
    inner_accessors!();
}

impl<S, C, B, ResBody> Service<Request<B>> for Redirect<S, C>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>> + Clone,
    C: CopyBody<B>,
    B: Body + Default,
{
    type Response = Response<ResBody>;
    type Error = Error;
    type Future = ResponseFuture<S, C, B, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        util::poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (hops, first) = Hops::start(self.policy.clone(), request);
        ResponseFuture {
            state: State::Called {
                future: self.inner.call(first),
            },
            inner: self.inner.clone(),
            hops: Some(Box::new(hops)),
        }
    }
}

pin_project! {
    /// The future of [`Redirect`].
    pub struct ResponseFuture<S, C, B, F> {
        #[pin]
        state: State<B, F>,
        inner: S,
        // `None` once the request has ended.
        hops: Option<Box<Hops<C, B>>>,
    }
}

opaque_debug!(ResponseFuture<S, C, B, F>);

pin_project! {
    #[project = StateProj]
    enum State<B, F> {
        Readying { request: Option<Request<B>> },
        Called { #[pin] future: F },
        Done,
    }
}

impl<S, C, B, F, ResBody> Future for ResponseFuture<S, C, B, F>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
    C: CopyBody<B>,
    B: Body + Default,
{
    type Output = Result<Response<ResBody>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            let next = match this.state.as_mut().project() {
                StateProj::Readying { request } => {
                    ready!(util::poll_ready(this.inner, cx))?;
                    let future = this.inner.call(required(request.take())?);
                    State::Called { future }
                }
                StateProj::Called { future } => {
                    let result = ready!(future.poll(cx)).map_err(Error::new);
                    match required(this.hops.as_mut())?.after(result) {
                        Next::Send(request) => State::Readying {
                            request: Some(request),
                        },
                        Next::End(result) => {
                            this.state.set(State::Done);
                            // This frees a session or a tunnel that was kept for the next hop.
                            *this.hops = None;
                            return Poll::Ready(result);
                        }
                    }
                }
                StateProj::Done => return Poll::Ready(Err(polled_after_completion())),
            };
            this.state.set(next);
        }
    }
}
