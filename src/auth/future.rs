use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    admission::Admission,
    authorizer::Authorizer,
    exchange::{self, Exchange},
};
use crate::{
    Attempt, BoxError, Error,
    attempt::{Observer, Phase, deferred::DeferredCall},
    gateway::password::{Secret, same},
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
        // Reading the password, or the fleet's state.
        Preparing {
            password: BoxFuture<Result<Secret, Error>>,
            held: Option<Box<Held<S, B>>>,
        },
        // Waiting for the gateway, for the inner service, and for the host's rate and pause.
        Waiting { held: Option<Box<Held<S, B>>>, password: Secret },
        Called { #[pin] future: F, exchange: Option<Exchange> },
        // Finding out whether a refused password has changed.
        Rechecking {
            password: BoxFuture<Result<Secret, Error>>,
            refused: Option<(Exchange, Error)>,
        },
        Failed { error: Option<Error> },
    }
}

/// A request that cannot be sent yet.
pub(super) struct Held<S, B> {
    pub(super) call: DeferredCall<S, B>,
    pub(super) admission: Admission,
}

impl<S, B> Held<S, B>
where
    S: Service<Request<B>, Error: Into<BoxError>>,
{
    fn poll_ready(&mut self, attempt: &Attempt, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        attempt.set_phase(Phase::Queued);
        ready!(self.call.poll_pause(cx));
        ready!(self.admission.poll_enter(attempt, cx))?;
        let polled = self.call.poll_ready(attempt, cx);
        if polled.is_pending() && self.call.is_paused() {
            // A pause can be long, and other hosts can use the connection meanwhile.
            self.admission.leave();
        }
        polled
    }
}

impl<S, B, F, ResBody> Future for ResponseFuture<S, B, F>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
{
    type Output = Result<Response<ResBody>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut result = ready!(self.as_mut().poll_exchange(cx));
        let mut this = self.project();
        // This frees the request's permit.
        this.state.set(State::Failed { error: None });
        if let Err(error) = &mut result {
            this.attempt.conclude_error(error);
        }
        let status = this.authorizer.account.status();
        if let Some(listeners) = this.attempt.listeners() {
            listeners.on_gateway(&status);
        }
        Poll::Ready(result)
    }
}

impl<S, B, F, ResBody> ResponseFuture<S, B, F>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
{
    fn poll_exchange(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response<ResBody>, Error>> {
        let mut this = self.project();
        let attempt = &*this.attempt;
        let authorizer = &**this.authorizer;
        let gateway = &authorizer.options.gateway;
        let fail = |exchange: &Exchange, error| {
            let mut error = exchange.failed(error, gateway, &authorizer.certificates);
            error.set_bill(exchange.pass.meter().bill.clone());
            Poll::Ready(Err(error))
        };
        loop {
            let next = match this.state.as_mut().project() {
                StateProj::Preparing { password, held } => {
                    let password = ready!(password.as_mut().poll(cx))?;
                    authorizer.account.use_password(&password);
                    let held = held.take();
                    State::Waiting { held, password }
                }
                StateProj::Waiting { held, password } => {
                    ready!(required(held.as_mut())?.poll_ready(attempt, cx))?;
                    let Held {
                        mut call,
                        admission,
                    } = *required(held.take())?;
                    // The password and the exit are chosen last: either may have changed meanwhile.
                    let latest = gateway.password.known();
                    let password = latest.as_deref().unwrap_or(password);
                    let request = call.request()?;
                    let identity = authorizer.identify(request, attempt, password)?;
                    let pass = admission.into_pass(request, attempt);
                    let exchange = Some(authorizer.authorize(request, attempt, identity, pass)?);
                    let future = call.call(attempt)?;
                    State::Called { future, exchange }
                }
                StateProj::Called { future, exchange } => {
                    let result = ready!(future.poll(cx)).map_err(Error::new);
                    let mut exchange = required(exchange.take())?;
                    let error = match exchange.screen(result, gateway) {
                        Ok(mut response) => {
                            authorizer.touch(&exchange.exit);
                            exchange.served(&mut response, &authorizer.certificates);
                            return Poll::Ready(Ok(response));
                        }
                        Err(error) => error,
                    };
                    if gateway.password.fixed().is_some() || !exchange::is_refused_login(&error) {
                        return fail(&exchange, error);
                    }
                    // The gateway forwarded nothing, so a timeout from here on is the password
                    // source's fault.
                    attempt.set_phase(Phase::Authorizing);
                    let source = gateway.password.clone();
                    let used = exchange.password().clone();
                    State::Rechecking {
                        password: Box::pin(async move { source.load(Some(&used)).await }),
                        refused: Some((exchange, error)),
                    }
                }
                StateProj::Rechecking { password, refused } => {
                    let password = ready!(password.as_mut().poll(cx));
                    let (exchange, error) = required(refused.take())?;
                    return match password {
                        Ok(password) if same(&password, exchange.password()) => {
                            fail(&exchange, error)
                        }
                        Ok(password) => {
                            tracing::debug!(target: "tower_egress", "the refused password has changed");
                            authorizer.account.use_password(&password);
                            Poll::Ready(Err(exchange::cured(error)))
                        }
                        Err(unreadable) => fail(&exchange, error.caused_by(unreadable)),
                    };
                }
                StateProj::Failed { error } => {
                    return Poll::Ready(Err(error.take().unwrap_or_else(polled_after_completion)));
                }
            };
            this.state.set(next);
        }
    }
}
