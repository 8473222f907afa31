use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    authorizer::{Authorized, Authorizer},
    refusal,
};
use crate::{
    Attempt, BoxError, Error,
    attempt::{Phase, deferred::DeferredCall},
    gateway::password::Secret,
    util::{BoxFuture, Handle, opaque_debug, polled_after_completion, required},
};

pin_project! {
    /// The future of [`GatewayAuth`](super::GatewayAuth).
    pub struct ResponseFuture<S, B, F> {
        #[pin]
        pub(super) state: State<S, B, F>,
        pub(super) attempt: Attempt,
        pub(super) authorizer: Handle<Authorizer>,
    }
}

opaque_debug!(ResponseFuture<S, B, F>);

pin_project! {
    #[project = StateProj]
    pub(super) enum State<S, B, F> {
        // Reading the password, or the fleet's generation of the session.
        Preparing {
            password: BoxFuture<Result<Secret, Error>>,
            call: Option<Box<DeferredCall<S, B>>>,
        },
        // Waiting for the inner service, and for the host's rate and pause.
        Waiting { call: Box<DeferredCall<S, B>>, password: Secret },
        Called { #[pin] future: F, authorized: Authorized },
        // Finding out whether a refused password has changed.
        Rechecking { error: BoxFuture<Error> },
        Failed { error: Option<Error> },
    }
}

impl<S, B, F, ResBody> Future for ResponseFuture<S, B, F>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
{
    type Output = Result<Response<ResBody>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let attempt = &*this.attempt;
        let authorizer = &**this.authorizer;
        let gateway = &authorizer.options.gateway;
        loop {
            let next = match this.state.as_mut().project() {
                StateProj::Preparing { password, call } => match ready!(password.as_mut().poll(cx))
                {
                    Ok(password) => {
                        let call = required(call.take())?;
                        State::Waiting { call, password }
                    }
                    Err(error) => State::Failed { error: Some(error) },
                },
                StateProj::Waiting { call, password } => {
                    ready!(call.poll_ready(attempt, cx))?;
                    // The exit is chosen last, since it may have been retired during the wait.
                    let request = call.request()?;
                    let identity = authorizer.identify(request, attempt, password)?;
                    let authorized = authorizer.authorize(request, attempt, identity)?;
                    let future = call.call(attempt)?;
                    State::Called { future, authorized }
                }
                StateProj::Called { future, authorized } => {
                    let result = ready!(future.poll(cx)).map_err(Error::new);
                    let error = match refusal::screen(result, gateway, attempt, authorized) {
                        Ok(mut response) => {
                            if authorized.exit.session().is_some() {
                                response.extensions_mut().insert(authorized.exit.clone());
                            }
                            return Poll::Ready(Ok(response));
                        }
                        Err(error) => error,
                    };
                    match authorized.password.take() {
                        Some(used) if refusal::is_refused_login(&error) => {
                            // The gateway passed nothing on, so a timeout is now the source's fault.
                            attempt.set_phase(Phase::Authorizing);
                            let source = gateway.password.clone();
                            let error = Box::pin(refusal::recheck_password(source, used, error));
                            State::Rechecking { error }
                        }
                        _ => State::Failed { error: Some(error) },
                    }
                }
                StateProj::Rechecking { error } => State::Failed {
                    error: Some(ready!(error.as_mut().poll(cx))),
                },
                StateProj::Failed { error } => {
                    let mut error = error.take().unwrap_or_else(polled_after_completion);
                    attempt.conclude_error(&mut error);
                    return Poll::Ready(Err(error));
                }
            };
            this.state.set(next);
        }
    }
}
