//! Chooses each request's exit, and writes its credentials.

use std::sync::{Arc, OnceLock};

use http::{Method, Request, header::PROXY_AUTHORIZATION, uri::Scheme};
use secrecy::ExposeSecret;

use super::{admission::Admission, certificates::Certificates, exchange::Exchange};
use crate::{
    Attempt, Credentials, Error, ErrorKind, Gateway, Lease,
    attempt::marks::CanaryMark,
    gateway::{
        account::Account,
        address::Format,
        login::Login,
        meter::Meter,
        pass::Pass,
        password::Secret,
        targets::{Needs, Target},
    },
    identity::{
        credentials::Sticky,
        exit::Exit,
        session::{Session, Sessions},
        strikes::Retirement,
    },
    settings::LayerConfig,
    util::{
        Handle,
        host::{Host, is_plain},
        url,
    },
};

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) gateway: Gateway,
    pub(crate) lease: Lease,
    pub(super) absolute_form: bool,
}

/// The state that the services of one layer share.
pub(crate) struct Authorizer {
    pub(super) options: Options,
    pub(super) account: Arc<Account>,
    pub(super) certificates: Certificates,
    sessions: Handle<Sessions>,
    /// The credentials of the default lease, when they can never change.
    default_credentials: OnceLock<Credentials>,
}

/// An exit, and the credentials that ask the gateway for it.
pub(super) struct Identity {
    exit: Exit,
    pub(super) credentials: Credentials,
    password: Secret,
}

impl From<&LayerConfig<Options>> for Authorizer {
    fn from(config: &LayerConfig<Options>) -> Self {
        Self {
            options: config.settings.clone(),
            account: Account::new(&config.settings.gateway, config.fleet.clone()),
            certificates: Certificates::default(),
            sessions: Handle::new(Sessions::new(config.fleet.clone())),
            default_credentials: OnceLock::new(),
        }
    }
}

impl Authorizer {
    /// The request's session, if a fleet shares it.
    pub(super) fn shared_session<B>(&self, request: &Request<B>) -> Option<Session> {
        self.session(self.lease(request)).filter(Session::is_shared)
    }

    /// Prepares the request's wait for the gateway.
    pub(super) fn admission<B>(&self, request: &Request<B>) -> Result<Admission, Error> {
        self.options.gateway.plan.check().map_err(Error::config)?;
        let host = Host::of(request);
        check_url(request, &host)?;
        let lease = self.lease(request);
        let target = Target::new(host.name(), lease);
        let needs = Needs {
            sticky: lease.get_session().is_some(),
            plain: is_plain(request),
            canary: CanaryMark::is_on(request),
        };
        Ok(Admission::new(self.account.clone(), target, needs))
    }

    /// Chooses the exit, under the generation that the request's session has now.
    pub(super) fn identify<B>(
        &self,
        request: &Request<B>,
        attempt: &Attempt,
        password: &Secret,
    ) -> Result<Identity, Error> {
        let own_lease = request.extensions().get::<Lease>();
        if own_lease.is_none()
            && let Some(credentials) = self.default_credentials.get()
        {
            return Ok(Identity {
                exit: Exit::rotating(),
                credentials: credentials.clone(),
                password: password.clone(),
            });
        }

        let gateway = &self.options.gateway;
        let lease = own_lease.unwrap_or(&self.options.lease);
        let login = Login::new(&gateway.account, password.expose_secret(), lease);
        let login = login.map_err(Error::config)?;
        let exit = self.choose_exit(lease, attempt)?;
        let credentials = self.write_credentials(login, password, &exit)?;

        // A grammar of the user's may return another username each time.
        let constant = gateway.password.fixed().is_some()
            && !matches!(gateway.format, Format::Grammar(_))
            && exit.session().is_none();
        if own_lease.is_none() && constant {
            self.default_credentials.set(credentials.clone()).ok();
        }
        Ok(Identity {
            exit,
            credentials,
            password: password.clone(),
        })
    }

    /// Puts the credentials on a request that is about to be sent.
    pub(super) fn authorize<B>(
        &self,
        request: &mut Request<B>,
        attempt: &Attempt,
        identity: Identity,
        pass: Pass,
    ) -> Result<Box<Exchange>, Error> {
        url::move_login_to_header(request);
        let plain = is_plain(request);
        let credentials = identity.credentials;
        if plain && self.options.absolute_form {
            let header = credentials.proxy_authorization().clone();
            let inserted = request
                .headers_mut()
                .try_insert(PROXY_AUTHORIZATION, header);
            inserted.map_err(|error| Error::new(error).unsent())?;
            attempt.mark_credentials_taken();
        } else {
            request.headers_mut().remove(PROXY_AUTHORIZATION);
            credentials.clone().seal(request, attempt, pass.clone());
        }
        tracing::trace!(target: "tower_egress", exit = ?identity.exit, "exit chosen");
        attempt.set_exit(identity.exit.clone());

        let meter = Arc::new(Meter {
            account: self.account.clone(),
            bill: Attempt::bill_of(request),
            observers: attempt.observers(),
        });
        attempt.set_meter(meter.clone());
        Ok(Box::new(Exchange {
            attempt: attempt.clone(),
            exit: identity.exit,
            credentials,
            password: identity.password,
            pass,
            meter,
            plain,
            canary: CanaryMark::is_on(request),
            head_only: request.method() == Method::HEAD,
        }))
    }

    fn lease<'a, B>(&'a self, request: &'a Request<B>) -> &'a Lease {
        request.extensions().get().unwrap_or(&self.options.lease)
    }

    fn session(&self, lease: &Lease) -> Option<Session> {
        let name = lease.get_session()?;
        Some(Session::new(&self.sessions, name, lease.get_ttl()?))
    }

    fn choose_exit(&self, lease: &Lease, attempt: &Attempt) -> Result<Exit, Error> {
        let Some(session) = self.session(lease) else {
            return Ok(Exit::rotating());
        };
        let retirement = attempt.facts().retirement.unwrap_or(Retirement::DEFAULT);
        let exit = Exit::sticky(session, retirement);
        if let Some(run) = &lease.run {
            run.check(&exit)?;
        }
        Ok(exit)
    }

    fn write_credentials(
        &self,
        mut login: Login<'_>,
        password: &Secret,
        exit: &Exit,
    ) -> Result<Credentials, Error> {
        let gateway = &self.options.gateway;
        login.session = exit.session();
        let (username, password) = match &gateway.format {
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
        let sticky = exit.session().zip(exit.expires()).map(|(id, expires)| {
            let mut lease = login.lease().clone();
            // The credentials may outlive the flow, in a transport's cache.
            lease.run = None;
            Sticky { lease, id, expires }
        });
        Credentials::new(gateway.address.clone(), username, password, sticky)
    }
}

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
