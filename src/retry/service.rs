use std::{
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::{ResponseFuture, budgets::Budgets};
use crate::{
    BoxError, CloneBody, CopyBody, Error,
    util::{self, inner_accessors},
};

/// Retries failed requests. See the [module docs](crate::retry).
#[derive(Clone, Debug)]
pub struct IdentityRetry<S, C = CloneBody> {
    pub(super) inner: S,
    pub(super) budgets: Arc<Budgets>,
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
        ResponseFuture::new(self.budgets.clone(), self.copy.clone(), ready, request)
    }
}
