//! Judges a stored response by today's rules, which may be stricter than those that it passed.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use tower_egress::{Attempt, Class, ClassifyLayer, Verdict};
use tower_layer::Layer;
use tower_service::Service;

use super::entry::Entry;

pub(super) struct Check {
    classify: ClassifyLayer,
    /// The request, with its own rules and without its attempt.
    request: Request<()>,
}

impl Check {
    pub(super) fn new<B>(classify: &ClassifyLayer, original: &Request<B>) -> Self {
        let mut request = Request::new(());
        request.uri_mut().clone_from(original.uri());
        request.headers_mut().clone_from(original.headers());
        request.extensions_mut().clone_from(original.extensions());
        request.extensions_mut().remove::<Attempt>();
        let classify = classify.clone();
        Self { classify, request }
    }

    pub(super) async fn passes(&self, entry: &Entry) -> bool {
        let mut service = self.classify.layer(Stored(entry.clone()));
        let judged = service.call(self.request.clone()).await;
        let is_page = |verdict: &Verdict| verdict.class() == Class::Ok;
        judged.is_ok_and(|response| response.extensions().get().is_some_and(is_page))
    }
}

/// Answers every request with one entry.
#[derive(Clone)]
struct Stored(Entry);

impl Service<Request<()>> for Stored {
    type Response = Response<Full<Bytes>>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<()>) -> Self::Future {
        let mut response = Response::new(Full::new(self.0.body.clone()));
        *response.status_mut() = self.0.status;
        response.headers_mut().clone_from(&self.0.headers);
        ready(Ok(response))
    }
}
