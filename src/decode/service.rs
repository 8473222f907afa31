use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{
    HeaderValue, Request, Response, StatusCode,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH},
};
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::{body::ResponseBody, coding};
use crate::{
    adapters::encoding::normalize_encoding,
    gateway::meter::{EncodedBytes, EncodedLength, content_length},
    util::{framing, inner_accessors, opaque_debug},
};

/// Applies [`Decode`]. See the [module docs](crate::decode).
#[derive(Clone, Debug, Default)]
#[must_use]
#[non_exhaustive]
pub struct DecodeLayer;

impl DecodeLayer {
    /// Decodes gzip, deflate, brotli and zstd.
    pub fn new() -> Self {
        Self
    }
}

impl<S> Layer<S> for DecodeLayer {
    type Service = Decode<S>;

    fn layer(&self, inner: S) -> Self::Service {
        Decode { inner }
    }
}

/// Asks for compressed responses, and decodes them. See the [module docs](crate::decode).
#[derive(Clone, Debug)]
pub struct Decode<S> {
    inner: S,
}

impl<S> Decode<S> {
    inner_accessors!();
}

impl<S, B, ResBody> Service<Request<B>> for Decode<S>
where
    S: Service<Request<B>, Response = Response<ResBody>>,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let headers = request.headers_mut();
        let has_range = framing::ask_for_plain_range(headers);
        let accepted = headers.get(ACCEPT_ENCODING).cloned();
        if accepted.is_none() {
            // If the map is full, the site is asked for no coding.
            headers
                .try_insert(ACCEPT_ENCODING, framing::ALL_CODINGS)
                .ok();
        }
        ResponseFuture {
            future: self.inner.call(request),
            accepted,
            has_range,
        }
    }
}

pin_project! {
    /// The future of [`Decode`].
    pub struct ResponseFuture<F> {
        #[pin]
        future: F,
        // The request's own `Accept-Encoding`.
        accepted: Option<HeaderValue>,
        has_range: bool,
    }
}

opaque_debug!(ResponseFuture<F>);

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
{
    type Output = Result<Response<ResponseBody<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let response = normalize_encoding(ready!(this.future.poll(cx))?);
        let is_part = *this.has_range && response.status() == StatusCode::PARTIAL_CONTENT;
        if is_part || !framing::names_codings(response.headers()) {
            return Poll::Ready(Ok(response.map(ResponseBody::plain)));
        }
        Poll::Ready(Ok(decode(response, this.accepted.as_ref())))
    }
}

fn decode<B>(response: Response<B>, accepted: Option<&HeaderValue>) -> Response<ResponseBody<B>> {
    if accepted.is_some_and(|it| coding::is_left_to_caller(response.headers(), it)) {
        return response.map(ResponseBody::plain);
    }
    let (mut head, body) = response.into_parts();
    let body = match coding::to_undo(&head.headers) {
        Ok(codings) if codings.is_empty() => ResponseBody::plain(body),
        Ok(codings) => {
            let ends_with_connection = framing::ends_with_connection(&head);
            if let Some(length) = content_length(&head.headers) {
                head.extensions.insert(EncodedLength(length));
            }
            head.headers.remove(CONTENT_LENGTH);
            let read = EncodedBytes::default();
            head.extensions.insert(read.clone());
            ResponseBody::decoding(body, codings, ends_with_connection, read)
        }
        Err(why) => ResponseBody::undecodable(body, &why),
    };
    head.headers.remove(CONTENT_ENCODING);
    Response::from_parts(head, body)
}
