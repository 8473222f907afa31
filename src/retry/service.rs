use std::{
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use http_body::Body;
use tower_layer::Layer;
use tower_service::Service;

use super::{
    ResponseFuture, Retries,
    budgets::Budgets,
    refused::{Hook, Refused},
};
use crate::{
    BoxError, CloneBody, CopyBody, Error,
    settings::{HostSettings, LazyState},
    util::{self, inner_accessors},
};

/// Applies [`IdentityRetry`]. See the [module docs](crate::retry).
///
/// All services made by a layer, or by its clones, share one set of budgets.
#[derive(Clone, Debug)]
#[must_use]
pub struct IdentityRetryLayer<C = CloneBody> {
    pub(crate) setup: LazyState<HostSettings<Retries>, Budgets>,
    hook: Option<Hook>,
    copy: C,
}

impl IdentityRetryLayer {
    /// Creates a layer that allows each request 4 attempts, within the default budgets.
    pub fn new() -> Self {
        Self {
            setup: LazyState::default(),
            hook: None,
            copy: CloneBody,
        }
    }
}

impl Default for IdentityRetryLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<C> IdentityRetryLayer<C> {
    crate::settings::per_host_methods!(Retries);

    /// Calls `hook` with each response that the layer refuses, whether or not it is retried. The hook
    /// must not block.
    ///
    /// ```
    /// let layer = tower_egress::IdentityRetryLayer::new().on_refused(|page| {
    ///     println!("{}: {} bytes", page.verdict(), page.body().len());
    /// });
    /// ```
    pub fn on_refused(mut self, hook: impl Fn(&Refused<'_>) + Send + Sync + 'static) -> Self {
        self.hook = Some(Hook(Arc::new(hook)));
        self
    }

    /// Copies request bodies with a function, for those that are not `Clone`.
    ///
    /// If the function returns `None`, the request gets one attempt, which is still judged.
    ///
    /// ```
    /// use bytes::Bytes;
    /// use http_body::Body as _;
    /// use http_body_util::combinators::BoxBody;
    /// use tower_egress::IdentityRetryLayer;
    ///
    /// type Body = BoxBody<Bytes, std::io::Error>;
    ///
    /// // A `BoxBody` can be read only once, so only an empty one can be made again.
    /// let layer = IdentityRetryLayer::new().copy_body(|body: &Body| body.is_end_stream().then(Body::default));
    /// ```
    ///
    /// The result is a function pointer, so the layer's type can be named:
    /// `IdentityRetryLayer<CopyFn<Body>>`.
    pub fn copy_body<B>(self, copy: crate::CopyFn<B>) -> IdentityRetryLayer<crate::CopyFn<B>> {
        self.copy_body_with(copy)
    }

    /// As [`copy_body`](Self::copy_body), with a closure that has state, or any other
    /// [`CopyBody`](crate::CopyBody).
    pub fn copy_body_with<D>(self, copy: D) -> IdentityRetryLayer<D> {
        IdentityRetryLayer {
            setup: self.setup,
            hook: self.hook,
            copy,
        }
    }

    /// Shares retry budgets with the fleet.
    #[cfg(feature = "redis")]
    pub fn share(mut self, redis: &crate::Redis) -> Self {
        self.setup.edit().fleet = Some(redis.clone());
        self
    }
}

impl<S, C: Clone> Layer<S> for IdentityRetryLayer<C> {
    type Service = IdentityRetry<S, C>;

    fn layer(&self, inner: S) -> Self::Service {
        IdentityRetry {
            inner,
            budgets: self.setup.state().clone(),
            hook: self.hook.clone(),
            copy: self.copy.clone(),
        }
    }
}

/// Retries failed requests. See the [module docs](crate::retry).
#[derive(Clone, Debug)]
pub struct IdentityRetry<S, C = CloneBody> {
    pub(super) inner: S,
    pub(super) budgets: Arc<Budgets>,
    hook: Option<Hook>,
    pub(super) copy: C,
}

impl<S, C> IdentityRetry<S, C> {
    inner_accessors!();
}

impl<S, C, B, ResBody> Service<Request<B>> for IdentityRetry<S, C>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>> + Clone,
    C: CopyBody<B>,
    ResBody: Body,
{
    type Response = Response<ResBody>;
    type Error = Error;
    type Future = ResponseFuture<S, C, B, S::Future, ResBody>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        util::poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        // The future takes the instance that was made ready.
        let fresh = self.inner.clone();
        let ready = std::mem::replace(&mut self.inner, fresh);
        ResponseFuture::new(
            self.budgets.clone(),
            self.hook.clone(),
            self.copy.clone(),
            ready,
            request,
        )
    }
}
