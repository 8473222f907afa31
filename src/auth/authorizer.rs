//! Chooses each request's exit, and writes its credentials.

use std::{sync::Arc, time::Duration};

use http::{Method, Request, header::PROXY_AUTHORIZATION, uri::Scheme};
use secrecy::ExposeSecret;

use super::{
    admission::Admission,
    certificates::Certificates,
    chooser::{Choice, Chooser},
    exchange::Exchange,
    profile::{Profile, ProfileValues},
    visit::{IdentityHeaders, Visit},
};
use crate::{
    Attempt, Credentials, Error, ErrorKind, Gateway, Lease, Verdict,
    attempt::marks::CanaryMark,
    gateway::{
        account::Account,
        address::Format,
        login::Login,
        pass::Pass,
        password::Secret,
        targets::{Needs, Target},
    },
    identity::{
        chain::Chain, credentials::Sticky, exit::Exit, memo::CredentialsMemo, pool::Pool,
        session::Session,
    },
    settings::{HostSettings, LayerConfig, PerHost},
    util::{
        host::{Host, is_plain},
        url,
    },
};

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) gateway: Gateway,
    pub(crate) lease: Lease,
    pub(super) absolute_form: bool,
    pub(super) profiles: HostSettings<Profile>,
    pub(super) identity_headers: Option<IdentityHeaders>,
}

/// The state that the services of one layer share.
pub(crate) struct Authorizer {
    pub(super) options: Options,
    pub(super) account: Arc<Account>,
    pub(super) certificates: Certificates,
    pub(super) chooser: Chooser,
    profiles: PerHost<ProfileValues>,
    memo: CredentialsMemo,
}

/// An exit, and the credentials that ask the gateway for it.
pub(super) struct Identity {
    choice: Choice,
    pub(super) credentials: Credentials,
}

impl From<&LayerConfig<Options>> for Authorizer {
    fn from(config: &LayerConfig<Options>) -> Self {
        Self {
            options: config.settings.clone(),
            account: Account::new(&config.settings.gateway, config.fleet.clone()),
            certificates: Certificates::default(),
            chooser: Chooser::new(config.fleet.clone(), config.settings.gateway.idle_expiry),
            profiles: config.settings.profiles.resolve(),
            memo: CredentialsMemo::default(),
        }
    }
}

impl Authorizer {
    /// The request's session, if a fleet shares it.
    #[inline]
    pub(super) fn shared_session<B>(&self, request: &Request<B>) -> Option<Session> {
        self.chooser.shared_session(self.lease(request))
    }

    /// The pool that a retry should wait on, if it would otherwise get an untested session.
    #[inline]
    pub(super) fn pool_to_wait_for<B>(
        &self,
        request: &Request<B>,
        attempt: &Attempt,
    ) -> Option<Arc<Pool>> {
        if attempt.facts().retries == 0 {
            return None;
        }
        let lease = self.lease(request);
        let chain = request.extensions().get::<Chain>();
        if lease.run.is_some() || chain.and_then(Chain::loan).is_some() {
            return None;
        }
        let pool = self.chooser.pool(lease, request)?;
        pool.has_proven_lent(self.chooser.limits(lease))
            .then_some(pool)
    }

    /// Prepares the request's wait for the gateway.
    #[inline]
    pub(super) fn admission<B>(&self, request: &Request<B>) -> Result<Admission, Error> {
        self.options.gateway.plan.check().map_err(Error::config)?;
        let host = Host::of(request);
        check_url(request, &host)?;
        let lease = self.lease(request);
        self.profiles.get(host.as_str())?;
        let target = Target::new(host, lease);
        let chain = request.extensions().get::<Chain>();
        let has_tunnel = chain.is_some_and(|chain| chain.has_tunnel_to(request.uri()));
        let needs = Needs {
            sticky: lease.get_ttl().is_some() || has_tunnel,
            plain: is_plain(request),
            canary: CanaryMark::is_on(request),
        };
        Ok(Admission::new(self.account.clone(), target, needs))
    }

    /// Chooses the exit, under the generation that the request's session has now.
    #[inline]
    pub(super) fn identify<B>(
        &self,
        request: &Request<B>,
        attempt: &Attempt,
        password: &Secret,
    ) -> Result<Identity, Error> {
        let lease = self.lease(request);
        let choice = self.chooser.choose(lease, request, attempt)?;
        let exit = &choice.exit;
        let write = || self.write_credentials(lease, password, exit);
        let credentials = if self.has_fixed_login() {
            self.memo.get_or_write(lease, exit, write)?
        } else {
            write()?
        };
        Ok(Identity {
            choice,
            credentials,
        })
    }

    /// A user's function may return a different username, or password, each time.
    #[inline]
    fn has_fixed_login(&self) -> bool {
        let gateway = &self.options.gateway;
        !matches!(gateway.format, Format::Grammar(_)) && gateway.password.fixed().is_some()
    }

    /// Puts the credentials on a request that is about to be sent.
    #[inline]
    pub(super) fn authorize<B>(
        &self,
        request: &mut Request<B>,
        attempt: &Attempt,
        identity: Identity,
        pass: Pass,
    ) -> Result<Exchange, Error> {
        url::move_login_to_header(request);
        let plain = is_plain(request);
        let Identity {
            choice,
            credentials,
        } = identity;
        if choice.uses_kept_tunnel() {
            let chain = request.extensions().get::<Chain>();
            let tunnel = chain
                .and_then(Chain::take_tunnel)
                .ok_or_else(tunnel_is_gone)?;
            request.extensions_mut().insert(tunnel);
        }
        let profile = self.profiles.get(pass.host())?;
        let identity_headers = self.options.identity_headers.as_ref();
        let visit = Visit::begin(
            request,
            &self.options.lease,
            &choice,
            profile,
            identity_headers,
        );
        self.touch(&choice.exit);
        if let Some(loan) = choice.loan {
            loan.count_use();
            attempt.set_loan(loan);
        }
        if plain && self.options.absolute_form {
            let header = credentials.proxy_authorization().clone();
            let inserted = request
                .headers_mut()
                .try_insert(PROXY_AUTHORIZATION, header);
            inserted.map_err(|error| Error::new(error).unsent())?;
            pass.mark_credentials_taken();
        } else {
            request.headers_mut().remove(PROXY_AUTHORIZATION);
            credentials.clone().seal(request, pass.clone());
        }
        tracing::trace!(target: "tower_egress", exit = ?choice.exit, "exit chosen");
        attempt.set_exit(choice.exit.clone());

        attempt.set_meter(pass.shared_meter());
        Ok(Exchange {
            attempt: attempt.clone(),
            exit: choice.exit,
            visit: visit.map(Box::new),
            credentials,
            pass,
            plain,
            canary: CanaryMark::is_on(request),
            head_only: request.method() == Method::HEAD,
        })
    }

    /// Notes that the gateway has seen the exit's session, if it expires idle ones.
    pub(super) fn touch(&self, exit: &Exit) {
        if self.options.gateway.idle_expiry != Duration::MAX
            && let Some(state) = exit.state()
        {
            state.touch();
        }
    }

    pub(super) fn lease<'a, B>(&'a self, request: &'a Request<B>) -> &'a Lease {
        request.extensions().get().unwrap_or(&self.options.lease)
    }

    pub(super) fn write_credentials(
        &self,
        lease: &Lease,
        password: &Secret,
        exit: &Exit,
    ) -> Result<Credentials, Error> {
        let gateway = &self.options.gateway;
        let new_login = |lease| {
            Login::new(&gateway.account, password.expose_secret(), lease).map_err(Error::config)
        };
        let lent = exit.pooled_name().map(|name| lease.clone().named(name));
        let mut login = new_login(lease)?;
        if let Some(lent) = &lent {
            login = new_login(lent)?;
        }
        login.session = exit.session();
        let (username, written) = match &gateway.format {
            Format::Shifter => {
                let username = login.shifter_username().map_err(Error::config)?;
                (username, (**password).clone())
            }
            Format::Templates(templates) => {
                let (username, password) = templates.write(&login).map_err(Error::config)?;
                (username, password.into())
            }
            Format::Grammar(grammar) => {
                let refused = |why| Error::config(format!("the grammar refused the lease: {why}"));
                let (username, password) = grammar(&login).map_err(refused)?;
                (username, password.into())
            }
        };
        let sticky = exit.state().and_then(|state| {
            Some(Sticky {
                lease: login.lease().without_flow(),
                id: exit.session()?,
                expires: exit.expires()?,
                exit: Arc::downgrade(state),
                exit_header: gateway.exit_header.clone(),
            })
        });
        let address = gateway.address.clone();
        Credentials::new(address, username, written, password.clone(), sticky)
    }
}

/// A layer has sent a copy of this hop, and the copy took the tunnel.
fn tunnel_is_gone() -> Error {
    Error::judged(Verdict::exit_changed(
        "the tunnel of the hop before is in use",
    ))
}

#[inline]
fn check_url<B>(request: &Request<B>, host: &Host) -> Result<(), Error> {
    let uri = request.uri();
    if url::has_bad_port(uri) {
        return Err(Error::config(
            "bad URL: its port must be a number up to 65535",
        ));
    }
    let is_http = uri.scheme() == Some(&Scheme::HTTPS) || is_plain(request);
    if is_http && !host.as_str().is_empty() {
        return Ok(());
    }
    let why = "bad URL: it must be absolute, and start with http:// or https://";
    Err(Error::local(ErrorKind::Terminal, why))
}
