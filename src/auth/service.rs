use std::{
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use tower_service::Service;

use super::{
    authorizer::Authorizer,
    future::{Held, ResponseFuture, State},
    planner::EarlyLogin,
};
use crate::{
    Attempt, BoxError, Error,
    attempt::{Phase, Stage, deferred::DeferredCall},
    gateway::password::Secret,
    identity::{pool::Pool, session::Session},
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
        let authorizer = &self.authorizer;
        authorizer.complete_lease(&mut request)?;
        let mut admission = authorizer.admission(&request)?;
        let mut check = attempt.send_check(Phase::Authorizing);
        let mut hold = |request, check, admission| {
            let call = DeferredCall::releasing(&mut self.inner, request, check);
            Box::new(Held { call, admission })
        };

        let preparation = Preparation::new(authorizer, &request, attempt);
        let known = authorizer.options.gateway.password.known();
        let Some(password) = known.filter(|_| !preparation.is_needed()) else {
            attempt.set_phase(Phase::Authorizing);
            return Ok(State::Preparing {
                password: Box::pin(preparation.run(authorizer.clone(), attempt.clone())),
                held: Some(hold(request, check, admission)),
            });
        };
        // This comes first, so that an invalid lease does not use up a send time.
        let identity = authorizer.identify(&request, attempt, &password)?;
        if !(admission.try_enter()? && check.try_pass()?) {
            let held = hold(request, check, admission);
            return Ok(State::Waiting {
                held: Some(held),
                password: password.into_owned(),
            });
        }
        let pass = admission.into_pass(&request, attempt);
        let exchange = authorizer.authorize(&mut request, attempt, identity, pass)?;
        Ok(State::Called {
            future: self.inner.call(request),
            exchange: Some(exchange),
        })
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
        if let Some(scout) = attempt.scout() {
            scout.add(EarlyLogin(self.authorizer.clone()));
        }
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

/// What has to be read before a request's credentials can be written.
struct Preparation {
    /// The password that the gateway last refused. Its source may have a new one.
    refused: Option<Secret>,
    /// The session, if the fleet has to be asked for its generation.
    session: Option<Session>,
    /// Whether the fleet's total spend must be fetched first.
    spend_is_unknown: bool,
    /// The pool, if the request is a retry that waits for one of its proven sessions.
    pool: Option<Arc<Pool>>,
}

impl Preparation {
    fn new<B>(authorizer: &Authorizer, request: &Request<B>, attempt: &Attempt) -> Self {
        let source = &authorizer.options.gateway.password;
        let can_change = source.fixed().is_none();
        Self {
            refused: can_change
                .then(|| authorizer.account.refused_password())
                .flatten(),
            session: authorizer.shared_session(request),
            spend_is_unknown: authorizer.account.spend.needs_sync(),
            pool: authorizer.pool_to_wait_for(request, attempt),
        }
    }

    /// Whether there is anything to wait for, other than a password that has never been read.
    fn is_needed(&self) -> bool {
        self.refused.is_some()
            || self.session.is_some()
            || self.spend_is_unknown
            || self.pool.is_some()
    }

    async fn run(self, authorizer: Handle<Authorizer>, attempt: Attempt) -> Result<Secret, Error> {
        let source = &authorizer.options.gateway.password;
        let password = source.load(self.refused.as_ref()).await?;
        if let Some(session) = self.session {
            session.sync().await?;
        }
        authorizer.account.spend.sync().await?;
        if let Some(pool) = self.pool {
            attempt.set_phase(Phase::Queued);
            if let Some(loan) = pool.await_proven().await {
                attempt.set_loan(loan);
            }
        }
        Ok(password)
    }
}
