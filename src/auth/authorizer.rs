//! Chooses each request's exit, and writes its credentials.

use std::sync::{Arc, atomic::AtomicBool};

use http::{Method, Request, header::PROXY_AUTHORIZATION, uri::Scheme};
use secrecy::ExposeSecret;
use tokio::time::Instant;

use super::{
    certificates::Certificates,
    chooser::{Choice, Chooser},
    exchange::Exchange,
    profile::{Profile, ProfileValues},
    set_up::{OnExit, Record, SetUp},
    tiers::{self, Chosen, Tier, Tiers},
    visit::{IdentityHeaders, Visit},
};
use crate::{
    Attempt, Credentials, Error, ErrorKind, Gateway, Lease, SessionId, Verdict,
    attempt::marks::{Omitted, SetUpMark},
    gateway::{
        account::Permit,
        login::Login,
        meter::Meter,
        pass::Pass,
        password::Secret,
        targets::{Needs, Target},
    },
    identity::{chain::Chain, credentials::Sticky, exit::Exit, exit_state::ExitState, pool::Loan},
    settings::{HostSettings, LayerConfig, LayerState, PerHost, Sibling},
    store::Table,
    util::{
        host::{Host, is_plain},
        opaque_debug, url,
    },
};

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) gateway: Gateway,
    /// The cheaper gateways and their names, the cheapest first.
    pub(crate) tiers: Vec<(String, Gateway)>,
    pub(crate) lease: Lease,
    pub(super) absolute_form: bool,
    pub(super) profiles: HostSettings<Profile>,
    pub(super) identity_headers: Option<IdentityHeaders>,
}

/// The state that the services of one layer share.
pub(crate) struct Authorizer {
    pub(super) options: Options,
    pub(super) tiers: Tiers,
    pub(super) certificates: Arc<Certificates>,
    pub(super) chooser: Arc<Chooser>,
    set_ups: Arc<Table<Arc<Record>>>,
    pub(super) profiles: PerHost<ProfileValues>,
    /// The session of requests that have no lease, on hosts that keep cookies. Its name is random,
    /// since no other process has its jar.
    cookie_session: String,
}

opaque_debug!(Authorizer);

impl From<&LayerConfig<Options>> for Authorizer {
    fn from(config: &LayerConfig<Options>) -> Self {
        let chooser = Chooser::new(config.fleet.clone());
        let Options { gateway, tiers, .. } = &config.settings;
        Self {
            options: config.settings.clone(),
            tiers: Tiers::new(gateway, tiers, config.fleet.as_ref()),
            certificates: Arc::default(),
            chooser: Arc::new(chooser),
            set_ups: Arc::default(),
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
        if !is_same_account(ours, theirs) {
            return Ok(None);
        }
        let (our_tiers, their_tiers) = (&config.settings.tiers, &sibling.config.settings.tiers);
        let has_same_tiers = our_tiers.len() == their_tiers.len()
            && (our_tiers.iter().zip(their_tiers))
                .all(|(ours, theirs)| ours.0 == theirs.0 && has_same_limits(&ours.1, &theirs.1));
        if !has_same_limits(ours, theirs) || !has_same_tiers {
            return Err(
                "a clone of this GatewayAuthLayer is in use with other limits for the same \
                 account: give both stacks the same `[gateway]` table and tiers",
            );
        }
        let state = sibling.state;
        Ok(Some(Arc::new(Self {
            options: config.settings.clone(),
            tiers: state.tiers.shared(ours, our_tiers),
            certificates: state.certificates.clone(),
            chooser: state.chooser.clone(),
            set_ups: state.set_ups.clone(),
            profiles: config.resolve(&config.settings.profiles),
            cookie_session: state.cookie_session.clone(),
        })))
    }
}

fn is_same_account(one: &Gateway, other: &Gateway) -> bool {
    one.endpoints == other.endpoints && one.account == other.account
}

fn has_same_limits(one: &Gateway, other: &Gateway) -> bool {
    is_same_account(one, other) && one.plan == other.plan && one.idle_expiry == other.idle_expiry
}

impl Authorizer {
    /// The lease that a request is sent under.
    pub(super) fn whole_lease<B>(&self, request: &Request<B>) -> Result<Lease, Error> {
        let own = request.extensions().get::<Lease>().cloned();
        let own = own.unwrap_or_default();
        let profile = self.profiles.of(request)?;
        let mut lease = own.inheriting(&profile.lease.inheriting(&self.options.lease));
        let keeps_cookies = profile.cookies;
        let uses_cookie_session = || match Chain::of(request) {
            Some(chain) => chain.uses_cookie_session(keeps_cookies),
            None => keeps_cookies,
        };
        let names_a_kind = own.names_a_kind() || profile.lease.names_a_kind();
        if !names_a_kind && lease.get_ttl().is_none() && uses_cookie_session() {
            lease = lease.named(&self.cookie_session);
        }
        Ok(lease)
    }

    /// Completes the request's lease, and chooses its tier.
    pub(super) fn choose_tier<B>(
        &self,
        request: &mut Request<B>,
        attempt: &Attempt,
    ) -> Result<Chosen, Error> {
        tiers::check(&self.options.gateway, &self.options.tiers).map_err(Error::config)?;
        if self.options.absolute_form && !self.options.tiers.is_empty() {
            return Err(Error::config(
                "`absolute_form` sends to one gateway, so it cannot have tiers",
            ));
        }
        let lease = self.whole_lease(request)?;
        request.extensions_mut().insert(lease);
        check_url(request, &Host::of(request))?;
        let host = self.profiles.host_of(request);
        let profile = self.profiles.of(request)?;
        self.tiers
            .choose(request, attempt, (&host, profile), self.lease(request))
    }

    /// The step that the request's exit must have been through, if there is one.
    pub(super) fn set_up<B>(&self, request: &Request<B>) -> Option<SetUp> {
        let step = self.profiles.of(request).ok()?.set_up.clone()?;
        if self.lease(request).get_ttl().is_none() || SetUpMark::is_on(request) {
            return None;
        }
        let host = self.profiles.host_of(request);
        let record = self
            .set_ups
            .with(host.as_str(), Instant::now(), Arc::default, |it| it.clone());
        let caller = request.extensions().get().cloned();
        Some(SetUp {
            step,
            caller,
            host,
            record,
        })
    }

    /// Chooses the exit, under the generation that the request's session has now.
    fn choose<B>(
        &self,
        request: &Request<B>,
        attempt: &Attempt,
        tier: &Tier,
        proven: Option<Arc<Loan>>,
    ) -> Result<Choice, Error> {
        if let Some(exit) = request.extensions().get::<OnExit>() {
            return exit.choice();
        }
        let lease = self.lease(request);
        let chain = Chain::of(request);
        // Without sessions, a redirect's cookies are sent on from whichever exit it gets.
        let can_keep_exit = || tier.can_keep_exit(lease);
        let needs_session = |chain: &&Chain| lease.get_ttl().is_none() && chain.needs_session();
        let host = self.profiles.host_of(request);
        let choice = match chain.filter(needs_session) {
            Some(chain) if can_keep_exit() => self.chooser.own_session(tier, lease, chain),
            _ => self.chooser.choose(
                tier,
                lease,
                &host,
                chain.zip(Some(request.uri())),
                attempt,
                proven,
            )?,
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

    /// Puts the credentials on a request that is about to be sent.
    pub(super) fn authorize<B>(
        &self,
        request: &mut Request<B>,
        attempt: &Attempt,
        admitted: Admitted,
        keeps_connections: Arc<AtomicBool>,
    ) -> Result<Exchange, Error> {
        let Admitted {
            chosen,
            target,
            needs,
            permit,
            password,
            proven,
            prepared,
        } = admitted;
        let tier = &chosen.tier;
        let mut choice = self.choose(request, attempt, tier, proven)?;
        if prepared.is_some_and(|ready| {
            choice
                .state
                .as_ref()
                .is_none_or(|it| !Arc::ptr_eq(it, &ready))
        }) {
            let why = "the session lost its exit after its set-up";
            return Err(Error::judged(Verdict::to_resend(why)));
        }
        choice.exit.set_origin(chosen.origin());
        let turn = attempt.facts().turn.unwrap_or_else(|| fastrand::u64(..));
        let credentials = write_credentials(
            &tier.gateway,
            self.lease(request),
            &password,
            &choice.exit,
            turn,
        )?;
        let meter = Meter {
            account: tier.account.clone(),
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
        // On `http://`, a gateway's error page can quote the request.
        attempt.note_secret(credentials.login_header().cloned());
        attempt.note_secret(password.expose_secret().try_into().ok());
        if let Some(state) = choice.exit.state() {
            state.begin_idling();
        }
        if let Some(loan) = choice.loan.clone() {
            loan.member.count_use();
            // The session returns to its pool only once it has been judged.
            attempt.on_conclusion(move |_| drop(loan));
        }
        if needs.plain && self.options.absolute_form {
            if let Some(header) = credentials.login_header().cloned() {
                let inserted = request
                    .headers_mut()
                    .try_insert(PROXY_AUTHORIZATION, header);
                inserted.map_err(|error| Error::new(error).unsent())?;
            }
            pass.mark_credentials_taken();
        } else {
            request.headers_mut().remove(PROXY_AUTHORIZATION);
            credentials.clone().seal(request, pass.clone());
        }
        tracing::trace!(target: "tower_egress", exit = ?choice.exit, "exit chosen");
        attempt.set_exit(choice.exit.clone());

        pass.meter_attempt(attempt);
        Ok(Exchange {
            tier: chosen.tier,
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

    pub(super) fn lease<'a, B>(&'a self, request: &'a Request<B>) -> &'a Lease {
        request.extensions().get().unwrap_or(&self.options.lease)
    }
}

/// `turn` chooses the address, unless the exit already has one.
fn write_credentials(
    gateway: &Gateway,
    lease: &Lease,
    password: &Secret,
    exit: &Exit,
    turn: u64,
) -> Result<Credentials, Error> {
    let new_login = |lease| {
        Login::new(&gateway.account, password.expose_secret(), lease).map_err(Error::config)
    };
    let lent = exit.pooled_name().map(|name| lease.clone().named(name));
    let mut login = new_login(lease)?;
    if let Some(lent) = &lent {
        login = new_login(lent)?;
    }
    login.session = exit.session();
    let turn = match (lease.get_session().zip(exit.generation()), exit.state()) {
        // Every worker of a fleet must choose the same.
        (Some((name, generation)), _) => SessionId::new(name, 0).to_u64().wrapping_add(generation),
        (None, Some(state)) => state.keep_turn(turn),
        (None, None) => turn,
    };
    let endpoint = gateway.endpoint(lease, turn).map_err(Error::config)?;
    let (username, written) = gateway.write(&login, &endpoint).map_err(Error::config)?;
    let sticky = exit.state().and_then(|state| {
        Some(Sticky {
            lease: login.lease().without_flow(),
            id: exit.session()?,
            expires: exit.expires()?,
            exit: Arc::downgrade(state),
            exit_header: gateway.exit_header.clone(),
        })
    });
    Credentials::new(endpoint, username, written.into(), password.clone(), sticky)
}

/// A layer has sent a copy of this hop, and the copy took the tunnel.
fn tunnel_is_gone() -> Error {
    Error::judged(Verdict::to_resend("the tunnel of the hop before is in use"))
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

/// A request that may now be given its exit.
pub(super) struct Admitted {
    pub(super) chosen: Chosen,
    pub(super) target: Target,
    pub(super) needs: Needs,
    pub(super) permit: Permit,
    pub(super) password: Secret,
    pub(super) proven: Option<Arc<Loan>>,
    /// The exit that has been set up for it.
    pub(super) prepared: Option<Arc<ExitState>>,
}
