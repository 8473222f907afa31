use std::task::{Context, Poll};

use http::{Request, Response};
use tower_service::Service;

use super::{
    authorizer::Authorizer,
    future::{ResponseFuture, State},
};
use crate::{
    Attempt, BoxError, Error,
    attempt::{Phase, Stage, deferred::DeferredCall},
    gateway::password::{Password, Secret},
    identity::session::Session,
    util::{self, Handle, inner_accessors, release_readiness},
};

/// Puts gateway credentials on each request. See the [module docs](crate::auth).
#[derive(Clone, Debug)]
pub struct GatewayAuth<S> {
    pub(super) inner: S,
    pub(super) authorizer: Handle<Authorizer>,
}

impl<S> GatewayAuth<S> {
    inner_accessors!();

    /// Sends the request at once, if nothing has to be waited for.
    fn start<B>(
        &mut self,
        mut request: Request<B>,
        attempt: &Attempt,
    ) -> Result<State<S, B, S::Future>, Error>
    where
        S: Service<Request<B>> + Clone,
    {
        let source = &self.authorizer.options.gateway.password;
        let shared_session = self.authorizer.shared_session(&request);
        let mut check = attempt.send_check(Phase::Authorizing);

        let Some(password) = source.known().filter(|_| shared_session.is_none()) else {
            attempt.set_phase(Phase::Authorizing);
            return Ok(State::Preparing {
                password: Box::pin(prepare(source.clone(), shared_session)),
                call: Some(DeferredCall::releasing(&mut self.inner, request, check)),
            });
        };
        // This comes first, so that a lease which cannot work takes no turn.
        let identity = self.authorizer.identify(&request, attempt, &password)?;
        if !check.try_pass()? {
            let call = DeferredCall::releasing(&mut self.inner, request, check);
            return Ok(State::Waiting { call, password });
        }
        let authorized = self.authorizer.authorize(&mut request, attempt, identity)?;
        let future = self.inner.call(request);
        Ok(State::Called { future, authorized })
    }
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
        let state = self.start(request, &attempt).unwrap_or_else(|error| {
            release_readiness(&mut self.inner);
            State::Failed { error: Some(error) }
        });
        ResponseFuture {
            state,
            attempt,
            authorizer: self.authorizer.clone(),
        }
    }
}

/// Reads the password, and the fleet's generation of the session.
async fn prepare(source: Password, shared_session: Option<Session>) -> Result<Secret, Error> {
    let password = source.load(None).await?;
    if let Some(session) = shared_session {
        session.sync().await?;
    }
    Ok(password)
}
