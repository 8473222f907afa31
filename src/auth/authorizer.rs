//! Chooses each request's exit, and writes its credentials.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use http::{Method, Request, header::PROXY_AUTHORIZATION, uri::Scheme};
use secrecy::ExposeSecret;

use super::{
    certificates::Certificates,
    chooser::{Choice, Chooser},
    exchange::Exchange,
    profile::{Profile, ProfileValues},
    visit::{IdentityHeaders, Visit},
};
use crate::{
    Attempt, Credentials, Error, ErrorKind, Gateway, Lease, Verdict,
    attempt::marks::Omitted,
    gateway::{
        account::{Account, Permit},
        address::Format,
        login::Login,
        meter::Meter,
        pass::Pass,
        password::Secret,
        targets::{Needs, Target},
    },
    identity::{
        chain::Chain,
        credentials::Sticky,
        exit::Exit,
        pool::{Loan, Pool},
    },
    settings::{HostSettings, LayerConfig, LayerState, PerHost, Sibling},
    util::{
        host::{Host, is_plain},
        opaque_debug, url,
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
    pub(super) certificates: Arc<Certificates>,
    pub(super) chooser: Arc<Chooser>,
    pub(super) profiles: PerHost<ProfileValues>,
    /// The session of requests that have no lease, on hosts that keep cookies. Its name is random,
    /// since no other process has its jar.
    cookie_session: String,
}

opaque_debug!(Authorizer);

impl From<&LayerConfig<Options>> for Authorizer {
    fn from(config: &LayerConfig<Options>) -> Self {
        let chooser = Chooser::new(config.fleet.clone(), config.settings.gateway.idle_expiry);
        Self {
            options: config.settings.clone(),
            account: Account::new(&config.settings.gateway, config.fleet.clone()),
            certificates: Arc::default(),
            chooser: Arc::new(chooser),
            profiles: config.resolve(&config.settings.profiles),
            cookie_session: format!("cookies-{:032x}", fastrand::u128(..)),
        }
    }
}

impl LayerState<Options> for Authorizer {
    fn shared_with(
        sibling: Sibling<'_, Options, Self>,
        config: &LayerConfig<Options>,
    ) -> Result<Option<Arc<Self>>, &'static str> {
        let ours = &config.settings.gateway;
        let theirs = &sibling.config.settings.gateway;
        if ours.address != theirs.address || ours.account != theirs.account {
            return Ok(None);
        }
        if ours.plan != theirs.plan || ours.idle_expiry != theirs.idle_expiry {
            return Err(
                "a clone of this GatewayAuthLayer is in use with other limits for the same \
                 account: give both stacks the same `[gateway]` table",
            );
        }
        let state = sibling.state;
        Ok(Some(Arc::new(Self {
            options: config.settings.clone(),
            account: state.account.clone(),
            certificates: state.certificates.clone(),
            chooser: state.chooser.clone(),
            profiles: config.resolve(&config.settings.profiles),
            cookie_session: state.cookie_session.clone(),
        })))
    }
}

impl Authorizer {
    /// Replaces the request's lease with the one that it is sent under. This comes before all else.
    pub(super) fn complete_lease<B>(&self, request: &mut Request<B>) -> Result<(), Error> {
        let own = request.extensions().get::<Lease>().cloned();
        let own = own.unwrap_or_default();
        let mut lease = own.inheriting(&self.options.lease);
        let keeps_cookies = self.profiles.of(request)?.cookies;
        let uses_cookie_session = || match Chain::of(request) {
            Some(chain) => chain.uses_cookie_session(keeps_cookies),
            None => keeps_cookies,
        };
        if !own.names_a_kind() && lease.get_ttl().is_none() && uses_cookie_session() {
            lease = lease.named(&self.cookie_session);
        }
        request.extensions_mut().insert(lease);
        Ok(())
    }

    /// Chooses the exit, under the generation that the request's session has now.
    fn choose<B>(
        &self,
        request: &Request<B>,
        attempt: &Attempt,
        password: &Secret,
        proven: Option<Arc<Loan>>,
    ) -> Result<Choice, Error> {
        let lease = self.lease(request);
        let chain = Chain::of(request);
        let can_keep_exit = || self.can_keep_exit(lease, password);
        let needs_session = |chain: &&Chain| lease.get_ttl().is_none() && chain.needs_session();
        let host = self.profiles.host_of(request);
        let choice = match chain.filter(needs_session) {
            Some(chain) if can_keep_exit() => self.chooser.own_session(lease, chain),
            _ => self
                .chooser
                .choose(lease, &host, request, attempt, proven)?,
        };
        if let Some(chain) = chain
            && chain.has_cookies_of_other_exit(choice.state.as_ref())
            && can_keep_exit()
        {
            chain.ask_for_session();
            let why = "the exit that received a redirect's cookies is gone";
            return Err(Error::local(ErrorKind::SessionRetired, why));
        }
        Ok(choice)
    }

    /// Whether the gateway's format has sessions. If not, nothing can be known of a request's exit,
    /// and a redirect's cookies are sent on from whichever it gets.
    fn can_keep_exit(&self, lease: &Lease, password: &Secret) -> bool {
        let limits = self.chooser.limits(lease);
        let loan = Pool::new(limits.ttl).lend(limits, Duration::ZERO);
        let exit = Exit::pooled(&loan);
        self.write_credentials(lease, password, &exit).is_ok()
    }

    /// Puts the credentials on a request that is about to be sent.
    pub(super) fn authorize<B>(
        &self,
        request: &mut Request<B>,
        attempt: &Attempt,
        admitted: Admitted,
        keeps_connections: Arc<AtomicBool>,
    ) -> Result<Exchange, Error> {
        let Admitted {
            target,
            needs,
            permit,
            password,
            proven,
        } = admitted;
        let choice = self.choose(request, attempt, &password, proven)?;
        let credentials = self.write_credentials(self.lease(request), &password, &choice.exit)?;
        let meter = Meter {
            account: self.account.clone(),
            bill: Attempt::bill_of(request),
            observers: attempt.observers(),
        };
        let pass = Pass::new(meter, target, needs, permit, keeps_connections);
        url::move_login_to_header(request);
        if choice.uses_kept_tunnel() {
            let chain = request.extensions().get::<Chain>();
            let tunnel = chain
                .and_then(Chain::take_tunnel)
                .ok_or_else(tunnel_is_gone)?;
            request.extensions_mut().insert(tunnel);
        }
        let lease = self.lease(request).clone();
        let profile = self.profiles.of(request)?;
        let identity_headers = self.options.identity_headers.as_ref();
        let visit = Visit::begin(request, &lease, &choice, profile, identity_headers);
        if let Some(omitted) = request.extensions().get::<Omitted>() {
            omitted.check(request.headers())?;
        }
        attempt.note_secrets(request.headers());
        self.touch(&choice.exit);
        if let Some(loan) = choice.loan.clone() {
            loan.member.count_use();
            // The session returns to its pool only once it has been judged.
            attempt.on_conclusion(move |_| drop(loan));
        }
        if needs.plain && self.options.absolute_form {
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

        pass.meter_attempt(attempt);
        Ok(Exchange {
            attempt: attempt.clone(),
            exit: choice.exit,
            loan: choice.loan,
            run: lease.run,
            visit,
            credentials,
            pass,
            plain: needs.plain,
            canary: needs.canary,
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

    fn write_credentials(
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
    Error::judged(Verdict::to_resend("the tunnel of the hop before is in use"))
}

pub(super) fn check_url<B>(request: &Request<B>, host: &Host) -> Result<(), Error> {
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

/// A request that may now be given its exit.
pub(super) struct Admitted {
    pub(super) target: Target,
    pub(super) needs: Needs,
    pub(super) permit: Permit,
    pub(super) password: Secret,
    pub(super) proven: Option<Arc<Loan>>,
}
