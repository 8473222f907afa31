use std::task::{Context, Poll};

use http::{Request, Response, header::PROXY_AUTHORIZATION, uri::Scheme};
use secrecy::ExposeSecret;
use tower_service::Service;

use super::{
    Login, ResponseFuture,
    future::{Sent, Stage},
    layer::State,
};
use crate::{
    BoxError, Credentials, Error, ErrorKind, Lease,
    attempt::trail::Trail,
    gateway::password::Secret,
    identity::credentials::Sticky,
    identity::session::Stamp,
    util::host::is_plain,
    util::{self, DeferredCall, Handle, inner_accessors},
};

/// Puts gateway credentials on each request. See the [module docs](crate::auth).
#[derive(Clone, Debug)]
pub struct GatewayAuth<S> {
    pub(super) inner: S,
    pub(super) state: Handle<State>,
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
        let state = self.state.clone();
        let password = &state.options.gateway.password;
        let shared =
            state.sessions.fleet.is_some() && state.lease(&request).get_session().is_some();
        let changing = if password.fixed().is_some() {
            None
        } else {
            password.known()
        };
        let stage = match password.fixed().or(changing.as_ref()).filter(|_| !shared) {
            Some(secret) => match state.authorize(&mut request, secret) {
                Ok(sent) => Stage::Called {
                    future: self.inner.call(request),
                    sent,
                },
                Err(error) => {
                    // A refusal must not leave the inner service's capacity reserved.
                    self.inner = self.inner.clone();
                    Stage::Failed { error: Some(error) }
                }
            },
            None => {
                let secret = Box::pin(prepare(state.clone(), state.lease(&request).clone()));
                Trail::of(&mut request).0.held_up.set(true);
                Stage::Preparing {
                    secret,
                    deferred: Some(DeferredCall::unready(&mut self.inner, request)),
                }
            }
        };
        ResponseFuture { stage, state }
    }
}

async fn prepare(state: Handle<State>, lease: Lease) -> Result<Secret, Error> {
    let secret = state.options.gateway.password.load(None).await?;
    if let (Some(name), Some(ttl)) = (lease.get_session(), lease.get_ttl()) {
        state.sessions.sync(name, ttl).await?;
    }
    Ok(secret)
}

impl State {
    fn lease<'a, B>(&'a self, request: &'a Request<B>) -> &'a Lease {
        request.extensions().get().unwrap_or(&self.options.lease)
    }

    /// Makes a request ready to leave, under the generation that its session has now.
    pub(super) fn authorize<B>(
        &self,
        request: &mut Request<B>,
        secret: &Secret,
    ) -> Result<Sent, Error> {
        let ((trail, host), plain) = (Trail::of(request), is_plain(request));
        if !(plain || request.uri().scheme() == Some(&Scheme::HTTPS)) || host.as_str().is_empty() {
            let why = "bad URL: it must be absolute, and start with http:// or https://";
            return Err(Error::local(ErrorKind::Terminal, why));
        }
        trail.rotates.set(true);
        trail.held_up.set(false);
        let fixed = self.options.gateway.password.fixed().is_some();
        let credentials = match (request.extensions().get(), self.constant.get()) {
            (Some(lease), _) => self.credentials(lease, secret, &trail)?,
            (None, Some(constant)) => constant.clone(),
            (None, None) => {
                let credentials = self.credentials(&self.options.lease, secret, &trail)?;
                // A grammar of the user's may give another answer each time.
                if fixed
                    && credentials.session().is_none()
                    && self.options.gateway.grammar.is_none()
                {
                    self.constant.set(credentials.clone()).ok();
                }
                credentials
            }
        };
        if plain && self.options.absolute_form {
            let header = credentials.proxy_authorization().clone();
            request
                .headers_mut()
                .try_insert(PROXY_AUTHORIZATION, header)
                .map_err(Error::new)?;
            trail.claimed.set(true);
        } else {
            request.headers_mut().remove(PROXY_AUTHORIZATION);
            credentials.seal(request);
        }
        Ok(Sent {
            trail,
            plain,
            secret: (!fixed).then(|| secret.clone()),
        })
    }

    fn credentials(
        &self,
        lease: &Lease,
        secret: &Secret,
        trail: &Trail,
    ) -> Result<Credentials, Error> {
        let (gateway, password) = (&self.options.gateway, secret.expose_secret());
        let login = Login::new(&gateway.account, password, lease).map_err(Error::config)?;
        let (Some(name), Some(ttl)) = (lease.get_session(), lease.get_ttl()) else {
            return self.write(login, secret, None);
        };
        let mut stamp = Stamp::now(&self.sessions, name, ttl);
        lease.run.iter().try_for_each(|run| run.check(&stamp))?;
        let credentials = match stamp.kept(lease, password) {
            Some(kept) => kept,
            None => {
                let mut lease = lease.clone();
                lease.run = None;
                let (id, expires) = (stamp.id, stamp.expires);
                let credentials = self.write(login, secret, Some(Sticky { lease, id, expires }))?;
                // A grammar of the user's may give another answer each time.
                if gateway.grammar.is_none() {
                    stamp.keep(&credentials);
                }
                credentials
            }
        };
        trail.stamp.set(Box::new(stamp)).ok();
        Ok(credentials)
    }

    fn write(
        &self,
        mut login: Login<'_>,
        secret: &Secret,
        sticky: Option<Sticky>,
    ) -> Result<Credentials, Error> {
        let gateway = &self.options.gateway;
        login.session = sticky.as_ref().map(|sticky| sticky.id);
        let pair = match &gateway.grammar {
            None => (
                login.shifter_username().map_err(Error::config)?,
                (**secret).clone(),
            ),
            Some(grammar) => grammar(&login)
                .map(|(username, password)| (username, password.into()))
                .map_err(|why| Error::config(format!("the grammar refused the lease: {why}")))?,
        };
        Credentials::new(gateway.address.clone(), pair, sticky)
    }
}
