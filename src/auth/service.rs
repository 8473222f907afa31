use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    admission::{Admission, Admitted},
    authorizer::Authorizer,
    exchange::Exchange,
};
use crate::{
    Attempt, BoxError, Error,
    attempt::{Observer, Stage, deferred::Deferred},
    util::{self, BoxFuture, inner_accessors, opaque_debug},
};

/// Puts gateway credentials on each request. See the [module docs](crate::auth).
#[derive(Clone, Debug)]
pub struct GatewayAuth<S> {
    pub(super) inner: S,
    pub(super) authorizer: Arc<Authorizer>,
    /// Set once the inner service has shown that it keeps tunnels, and asks for a permit when it
    /// dials. Another service of the same layer may not.
    pub(super) keeps_connections: Arc<AtomicBool>,
}

impl<S> GatewayAuth<S> {
    inner_accessors!();
}

impl<S, B, ResBody> Service<Request<B>> for GatewayAuth<S>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>> + Clone,
{
    type Response = Response<ResBody>;
    type Error = Error;
    type Future = ResponseFuture<S, B, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        util::poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let attempt = Attempt::at(Stage::Auth, &mut request);
        let keeps_connections = self.keeps_connections.load(Relaxed);
        let admission = Admission::new(&self.authorizer, &mut request, &attempt, keeps_connections);
        let wait = {
            let authorizer = self.authorizer.clone();
            let attempt = attempt.clone();
            async move { admission?.wait(&authorizer, &attempt).await }
        };
        ResponseFuture {
            call: Deferred::new(&mut self.inner, request, wait),
            failure: None,
            attempt,
            authorizer: self.authorizer.clone(),
            keeps_connections: self.keeps_connections.clone(),
        }
    }
}

pin_project! {
    /// The future of [`GatewayAuth`].
    pub struct ResponseFuture<S, B, F> {
        #[pin]
        call: Deferred<S, B, F, Admitted, Exchange>,
        // Finds out what a failed call says about the gateway.
        failure: Option<BoxFuture<Error>>,
        attempt: Attempt,
        authorizer: Arc<Authorizer>,
        keeps_connections: Arc<AtomicBool>,
    }
}

opaque_debug!(ResponseFuture<S, B, F>);

impl<S, B, F, ResBody> Future for ResponseFuture<S, B, F>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
{
    type Output = Result<Response<ResBody>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let attempt = &*this.attempt;
        let authorizer = &*this.authorizer;
        let mut result = loop {
            if let Some(failure) = this.failure {
                let error = ready!(failure.as_mut().poll(cx));
                *this.failure = None;
                break Err(error);
            }
            // The exit is chosen last, since its session may have been retired during the wait.
            let authorize = |admitted, request: &mut _| {
                authorizer.authorize(request, attempt, admitted, this.keeps_connections.clone())
            };
            let (result, exchange) = ready!(this.call.as_mut().poll(attempt, cx, authorize));
            let Some(mut exchange) = exchange else {
                break result;
            };
            match exchange.screen(result, &authorizer.options.gateway) {
                Ok(mut response) => {
                    exchange.served(&mut response, authorizer);
                    break Ok(response);
                }
                Err(error) => {
                    *this.failure = Some(Box::pin(exchange.fail(error, authorizer.clone())))
                }
            }
        };
        if let Err(error) = &mut result {
            attempt.label_error(error);
        }
        attempt.observers().on_gateway(&authorizer.account.status());
        attempt.pass_up(Stage::Auth, &mut result);
        Poll::Ready(result)
    }
}
