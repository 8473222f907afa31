use std::{
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use http_body::Body;
use tokio::time::Instant;
use tower_layer::Layer;
use tower_service::Service;

use super::{
    ResponseBody, ResponseFuture, Rules, Signature,
    judge::Judge,
    rulebook::{Options, Rulebook},
    slow_body::SlowBody,
};
use crate::{
    Attempt, BoxError, Error,
    attempt::Stage,
    identity::chain::Chain,
    lookalike::Asked,
    settings::LazyState,
    util::{self, framing, host::is_plain, inner_accessors},
};

/// Applies [`Classify`]. See the [module docs](crate::classify).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClassifyLayer {
    pub(crate) setup: LazyState<Options, Rulebook>,
}

impl ClassifyLayer {
    /// Creates a layer that judges by status, headers and the built-in signatures, with no rules.
    pub fn new() -> Self {
        Self::default()
    }

    crate::settings::per_host_methods!(Rules);

    /// Adds a signature, for all hosts.
    pub fn signature(mut self, signature: Signature) -> Self {
        self.setup.edit().settings.added.push(signature);
        self
    }

    /// Turns off the built-in signature with this name. [`Rules::signatures`] turns off all.
    pub fn without_signature(mut self, name: &str) -> Self {
        self.setup.edit().settings.removed.push(name.to_owned());
        self
    }
}

impl<S> Layer<S> for ClassifyLayer {
    type Service = Classify<S>;

    fn layer(&self, inner: S) -> Self::Service {
        Classify {
            inner,
            rulebook: self.setup.state().clone(),
        }
    }
}

/// Judges each response and error. See the [module docs](crate::classify).
#[derive(Clone, Debug)]
pub struct Classify<S> {
    pub(super) inner: S,
    pub(super) rulebook: Arc<Rulebook>,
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
        let chosen = match self.rulebook.choose(&request) {
            Ok(chosen) => chosen,
            Err(error) => return ResponseFuture::failed(error),
        };
        let has_range = framing::ask_for_plain_range(request.headers_mut());
        let judge = Judge {
            rulebook: self.rulebook.clone(),
            chosen,
            has_range,
            asked: Asked::of(&request),
            can_change_exit: Chain::of(&request).is_none_or(Chain::can_change_exit),
            is_plain: is_plain(&request),
            called_at: Instant::now(),
            attempt: Attempt::at(Stage::Classify, &mut request),
            method: request.method().clone(),
        };
        let slow_body = SlowBody::new(&judge.attempt);
        ResponseFuture::new(judge, slow_body, self.inner.call(request))
    }
}
