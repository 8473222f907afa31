//! Continues a download that breaks after its response has been returned.
//!
//! `ClassifyLayer` streams a body past [`body_limit`](crate::Rules::body_limit), and no retry can
//! reach it then. This layer fetches the rest, and the caller reads on as if nothing had happened.
//! `EgressLayer` has it. In a stack of your own, it goes above redirects and retries:
//!
//! ```
//! use tower::ServiceBuilder;
//! use tower_egress::{ClassifyLayer, IdentityRetryLayer, resume::ResumeLayer};
//!
//! let layers = ServiceBuilder::new()
//!     .layer(ResumeLayer::new())
//!     .layer(IdentityRetryLayer::new())
//!     .layer(ClassifyLayer::new());
//! ```
//!
//! It asks for a range if the body has a strong `ETag` and a length, no compression and no rule left to
//! pass. Otherwise it fetches all again, and checks that the start is what it has delivered. If the
//! file has changed, the body fails: two versions are never joined.
//!
//! It applies to a GET with no body or `Range`, and gives up after ten tries, or two in a row that
//! bring nothing new.

mod body;

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, header::RANGE, request::Parts};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use self::body::Fetch;
pub use self::body::ResponseBody;
use crate::{
    Attempt, BoxError, Error,
    util::{self, inner_accessors, opaque_debug},
};

/// Applies [`Resume`]. See the [module docs](self).
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
#[non_exhaustive]
pub struct ResumeLayer;

impl ResumeLayer {
    /// Creates the layer.
    pub fn new() -> Self {
        Self
    }
}

impl<S> Layer<S> for ResumeLayer {
    type Service = Resume<S>;

    fn layer(&self, inner: S) -> Resume<S> {
        Resume { inner }
    }
}

/// Continues broken downloads. See the [module docs](self).
#[derive(Clone, Debug)]
pub struct Resume<S> {
    inner: S,
}

impl<S> Resume<S> {
    inner_accessors!();
}

impl<S, B, ResBody> Service<Request<B>> for Resume<S>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: Body + Default + Send + 'static,
    ResBody: Body<Data = Bytes, Error = Error> + 'static,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = Error;
    type Future = ResponseFuture<S::Future, ResBody>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        util::poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let is_download = request.method() == Method::GET
            && request.body().size_hint().exact() == Some(0)
            && !request.headers().contains_key(RANGE);
        // The requests that continue it add to the same bill.
        let bill = Attempt::bill_of(&request);
        request.extensions_mut().insert(bill);
        let (head, body) = request.into_parts();
        let fetch = is_download.then(|| fetcher(self.inner.clone(), head.clone()));
        ResponseFuture {
            future: self.inner.call(Request::from_parts(head, body)),
            fetch,
        }
    }
}

fn fetcher<S, B, ResBody>(inner: S, head: Parts) -> Fetch<ResBody>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: Default + Send + 'static,
{
    Box::new(move |headers: HeaderMap| {
        let mut inner = inner.clone();
        let mut request = Request::from_parts(head.clone(), B::default());
        request.headers_mut().extend(headers);
        Box::pin(async move {
            poll_fn(|cx| util::poll_ready(&mut inner, cx)).await?;
            inner.call(request).await.map_err(Error::new)
        })
    })
}

pin_project! {
    /// The future of [`Resume`].
    pub struct ResponseFuture<F, B> {
        #[pin]
        future: F,
        fetch: Option<Fetch<B>>,
    }
}

opaque_debug!(ResponseFuture<F, B>);

impl<F, B, E> Future for ResponseFuture<F, B>
where
    F: Future<Output = Result<Response<B>, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<ResponseBody<B>>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (mut head, body) = ready!(this.future.poll(cx))
            .map_err(Error::new)?
            .into_parts();
        let body = ResponseBody::new(&mut head, body, this.fetch.take());
        Poll::Ready(Ok(Response::from_parts(head, body)))
    }
}
