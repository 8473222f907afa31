use std::{
    convert::identity,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::{Request, Response, response::Parts};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::layer::State;
use crate::{
    BoxError, Class, Error, ErrorKind, Verdict,
    attempt::trail::Trail,
    gateway::password::{Password, Secret, same},
    util::{BoxFuture, DeferredCall, Handle, opaque_debug, polled_after_completion},
    verdict::{Blame, is_gateways},
};

pin_project! {
    /// The future of [`GatewayAuth`](super::GatewayAuth).
    pub struct ResponseFuture<S, B, F> {
        #[pin]
        pub(super) stage: Stage<S, B, F>,
        pub(super) state: Handle<State>,
    }
}

opaque_debug!(ResponseFuture<S, B, F>);

pin_project! {
    #[project = Projected]
    pub(super) enum Stage<S, B, F> {
        // Reading the password, or the fleet's generation of the session.
        Preparing { secret: BoxFuture<Result<Secret, Error>>, deferred: Option<Box<DeferredCall<S, B>>> },
        Calling { deferred: Box<DeferredCall<S, B>>, sent: Sent },
        Called { #[pin] future: F, sent: Sent },
        // Finding out whether a refused password has changed.
        Rereading { error: BoxFuture<Error> },
        Failed { error: Option<Error> },
    }
}

#[derive(Clone)]
pub(super) struct Sent {
    pub(super) trail: Arc<Trail>,
    pub(super) plain: bool,
    /// The password that was used, if its source can change.
    pub(super) secret: Option<Secret>,
}

impl<S, B, F, ResBody> Future for ResponseFuture<S, B, F>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
{
    type Output = Result<Response<ResBody>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            let next = match this.stage.as_mut().project() {
                Projected::Preparing { secret, deferred } => {
                    let secret = ready!(secret.as_mut().poll(cx))?;
                    let mut deferred = deferred.take().ok_or_else(polled_after_completion)?;
                    let sent = this.state.authorize(deferred.request()?, &secret)?;
                    Stage::Calling { deferred, sent }
                }
                Projected::Calling { deferred, sent } => Stage::Called {
                    future: ready!(deferred.poll_call(cx))?,
                    sent: sent.clone(),
                },
                Projected::Called { future, sent } => {
                    let error = match ready!(future.poll(cx)) {
                        Ok(response) if this.state.is_sites(&response, sent) => {
                            return Poll::Ready(Ok(response));
                        }
                        Ok(response) => failure(Ok(response.into_parts().0), sent),
                        Err(error) => failure(Err(Error::new(error)), sent),
                    };
                    let Some(used) = sent.secret.take().filter(|_| is_refused_login(&error)) else {
                        return Poll::Ready(Err(error));
                    };
                    // The gateway passed nothing on, so a timeout from here is the source's fault.
                    sent.trail.held_up.set(true);
                    sent.trail.claimed.set(false);
                    let password = this.state.options.gateway.password.clone();
                    Stage::Rereading {
                        error: Box::pin(reread(password, used, error)),
                    }
                }
                Projected::Rereading { error } => return error.as_mut().poll(cx).map(Err),
                Projected::Failed { error } => {
                    return Poll::Ready(Err(error.take().unwrap_or_else(polled_after_completion)));
                }
            };
            this.stage.set(next);
        }
    }
}

impl State {
    /// Whether a response came from the site, by way of the gateway.
    fn is_sites<B>(&self, response: &Response<B>, sent: &Sent) -> bool {
        let (status, headers) = (response.status(), response.headers());
        let mut marks = self.options.gateway.error_headers.iter();
        let gateways = sent.plain
            && status.as_u16() >= 400
            && (is_gateways(status, headers) || marks.any(|name| headers.contains_key(name)));
        sent.trail.claimed.get() && !gateways
    }
}

/// The error for anything else. It has no body: a proxy's error page can quote the request,
/// credentials and all.
#[cold]
fn failure(result: Result<Parts, Error>, sent: &Sent) -> Error {
    if !sent.trail.claimed.get() {
        let error = Error::config(
            "GatewayAuthLayer must be directly above GatewayClient, or a transport that calls \
             `Credentials::take`. A client that is already built cannot use the gateway: build it \
             inside `GatewayClient::from_fn(|tunnel| builder.build(tunnel))`",
        );
        return result.err().into_iter().fold(error, Error::caused_by);
    }
    result.map_or_else(identity, |head| {
        Error::judged(Verdict::of_gateway(head.status, &head.headers, true))
            .with_headers(head.headers)
    })
}

/// tinyproxy, for one, refuses a login with 401.
fn is_refused_login(error: &Error) -> bool {
    let status = error.status().map(u16::from);
    error.kind() == ErrorKind::Gateway && matches!(status, Some(401 | 407))
}

async fn reread(password: Password, used: Secret, mut error: Error) -> Error {
    match password.load(Some(&used)).await {
        Ok(current) if same(&current, &used) => error,
        Ok(_) => {
            let verdict = &mut error.0.verdict;
            (verdict.class, verdict.blame) = (Class::Transient, Blame::StalePassword);
            verdict.rule = "the password has changed".into();
            error.0.kind = ErrorKind::Transport;
            error
        }
        Err(unreadable) => error.caused_by(unreadable),
    }
}
