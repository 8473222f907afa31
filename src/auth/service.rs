use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use http::{HeaderMap, Request, Response};
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::{
    admission::Admission,
    authorizer::{Admitted, Authorizer, Options},
    exchange::Exchange,
    preview::Previewer,
    profile::Profile,
    tiers::Chosen,
    visit::IdentityHeaders,
};
use crate::{
    Attempt, BoxError, Class, Error, Gateway, Lease, Reason, SessionId,
    attempt::{Observer, Stage, deferred::Deferred},
    gateway::standing::CheapTier,
    settings::{HostSettings, LazyState},
    util::{self, BoxFuture, inner_accessors, opaque_debug},
};

/// Applies [`GatewayAuth`]. See the [module docs](crate::auth).
#[derive(Clone, Debug)]
#[must_use]
pub struct GatewayAuthLayer {
    pub(crate) setup: LazyState<Options, Authorizer>,
}

impl GatewayAuthLayer {
    /// Creates a layer that logs in to `gateway`.
    pub fn new(gateway: Gateway) -> Self {
        Self {
            setup: LazyState::new(Options {
                gateway,
                tiers: Vec::new(),
                lease: Lease::rotating(),
                absolute_form: false,
                profiles: HostSettings::default(),
                identity_headers: None,
            }),
        }
    }

    /// Adds a cheaper gateway, or replaces the one of this name. Each host is served by the cheapest that
    /// it accepts, and the layer's own gateway is the last resort.
    ///
    /// ```
    /// use tower_egress::{Gateway, GatewayAuthLayer};
    ///
    /// let residential = Gateway::new("http://gateway.example:8000", "acme", "secret")?;
    /// let datacenter = Gateway::without_login("http://dc.example:{10001..10100}")?;
    /// let layer = GatewayAuthLayer::new(residential.price_per_gigabyte(3.0))
    ///     .tier("datacenter", datacenter.price_per_gigabyte(0.5));
    /// # Ok::<(), tower_egress::Error>(())
    /// ```
    ///
    /// Tiers are tried in the order of their prices, and one with no price counts as free. Trying one
    /// needs `IdentityRetryLayer` above. Sticky sessions and flows use the layer's own gateway, unless
    /// their host has a [`via`](Profile::via).
    pub fn tier(mut self, name: &str, gateway: Gateway) -> Self {
        let tiers = &mut self.setup.edit().settings.tiers;
        tiers.retain(|(known, _)| known != name);
        tiers.push((name.to_owned(), gateway));
        let price = |tier: &Gateway| tier.plan.price_per_gigabyte.unwrap_or_default();
        tiers.sort_by(|(_, one), (_, other)| price(one).total_cmp(&price(other)));
        self
    }

    /// The lease of requests that carry none, and the source of what a request's own lease does not
    /// say. The default is [`Lease::rotating`].
    ///
    /// The layers above cannot see it, so they count such requests under a route with no country.
    pub fn default_lease(mut self, lease: Lease) -> Self {
        self.setup.edit().settings.lease = lease;
        self
    }

    /// Applies these settings to every host.
    pub fn defaults(mut self, profile: Profile) -> Self {
        self.setup.edit().settings.profiles.defaults(profile);
        self
    }

    /// Overrides the defaults, setting by setting, for the hosts that match `pattern`:
    /// `shop.example`, `shop.example:8080`, or `*.example` for all subdomains.
    ///
    /// An invalid pattern or setting fails every request with
    /// [`ErrorKind::Config`](crate::ErrorKind::Config).
    pub fn host(mut self, pattern: &str, profile: Profile) -> Self {
        self.setup.edit().settings.profiles.host(pattern, profile);
        self
    }

    /// Sets a function that generates headers for each identity, such as the language of its
    /// country.
    ///
    /// `make` is called once for each exit, with its session unless it is a rotating one. A
    /// request's own headers take precedence over these, and these over its host's [`Profile`].
    ///
    /// ```
    /// use http::{HeaderMap, HeaderValue, header::ACCEPT_LANGUAGE};
    ///
    /// # let gateway = tower_egress::Gateway::new("http://gateway.example:8000", "acme", "secret")?;
    /// let layer = tower_egress::GatewayAuthLayer::new(gateway).identity_headers(|lease, _session| {
    ///     let language = if lease.get_country() == Some("de") { "de" } else { "en" };
    ///     HeaderMap::from_iter([(ACCEPT_LANGUAGE, HeaderValue::from_static(language))])
    /// });
    /// # Ok::<(), tower_egress::Error>(())
    /// ```
    pub fn identity_headers(
        mut self,
        make: impl Fn(&Lease, Option<SessionId>) -> HeaderMap + Send + Sync + 'static,
    ) -> Self {
        self.setup.edit().settings.identity_headers = Some(IdentityHeaders(Arc::new(make)));
        self
    }

    /// Declares that the inner service already sends `http://` requests to the gateway, in absolute
    /// form. They then keep their URI, and get a `Proxy-Authorization` header. Off by default.
    ///
    /// Around any other service, this sends the password to the site. `https://` requests are
    /// not affected.
    pub fn absolute_form(mut self, absolute_form: bool) -> Self {
        self.setup.edit().settings.absolute_form = absolute_form;
        self
    }

    /// Returns what tells a layer above how this one, with the settings that it has now, will send a
    /// request. `CacheLayer` and `RobotsLayer` take it.
    pub fn previewer(&self) -> Previewer {
        Previewer(Some(self.setup.state().clone()))
    }

    /// Shares session generations, what has been spent, and each host's tier with the fleet.
    #[cfg(feature = "redis")]
    pub fn share(mut self, redis: &crate::Redis) -> Self {
        self.setup.edit().fleet = Some(redis.clone());
        self
    }
}

impl<S> Layer<S> for GatewayAuthLayer {
    type Service = GatewayAuth<S>;

    fn layer(&self, inner: S) -> Self::Service {
        GatewayAuth {
            inner,
            authorizer: self.setup.state().clone(),
            keeps_connections: Arc::default(),
        }
    }
}

/// Puts gateway credentials on each request. See the [module docs](crate::auth).
#[derive(Clone, Debug)]
pub struct GatewayAuth<S> {
    pub(super) inner: S,
    pub(super) authorizer: Arc<Authorizer>,
    /// Set once the inner service has shown that it keeps tunnels, and asks for a permit when it
    /// dials. Another service of the same layer may not.
    pub(super) keeps_connections: Arc<AtomicBool>,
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
        let attempt = Attempt::at(Stage::Auth, &mut request);
        let keeps_connections = self.keeps_connections.load(Relaxed);
        let chosen = self.authorizer.choose_tier(&mut request, &attempt);
        let tier = chosen.as_ref().ok().cloned();
        let admission = chosen.map(|chosen| {
            Admission::new(
                &self.authorizer,
                chosen,
                &request,
                &attempt,
                keeps_connections,
            )
        });
        let wait = {
            let attempt = attempt.clone();
            async move { admission?.wait(&attempt).await }
        };
        ResponseFuture {
            call: Deferred::new(&mut self.inner, request, wait),
            failure: None,
            chosen: tier,
            attempt,
            authorizer: self.authorizer.clone(),
            keeps_connections: self.keeps_connections.clone(),
        }
    }
}

pin_project! {
    /// The future of [`GatewayAuth`].
    pub struct ResponseFuture<S, B, F> {
        #[pin]
        call: Deferred<S, B, F, Admitted, Exchange>,
        // Finds out what a failed call says about the gateway.
        failure: Option<BoxFuture<Error>>,
        chosen: Option<Chosen>,
        attempt: Attempt,
        authorizer: Arc<Authorizer>,
        keeps_connections: Arc<AtomicBool>,
    }
}

opaque_debug!(ResponseFuture<S, B, F>);

impl<S, B, F, ResBody> Future for ResponseFuture<S, B, F>
where
    S: Service<Request<B>, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Response<ResBody>, S::Error>>,
{
    type Output = Result<Response<ResBody>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let attempt = &*this.attempt;
        let authorizer = &*this.authorizer;
        let mut result = loop {
            if let Some(failure) = this.failure {
                let error = ready!(failure.as_mut().poll(cx));
                *this.failure = None;
                break Err(error);
            }
            // The exit is chosen last, since its session may have been retired during the wait.
            let authorize = |admitted, request: &mut _| {
                authorizer.authorize(request, attempt, admitted, this.keeps_connections.clone())
            };
            let (result, exchange) = ready!(this.call.as_mut().poll(attempt, cx, authorize));
            let Some(mut exchange) = exchange else {
                break result;
            };
            let certificates = &authorizer.certificates;
            match exchange.screen(result) {
                Ok(mut response) => {
                    if let Some(state) = exchange.exit.state() {
                        state.note_answer();
                    }
                    exchange.served(&mut response, certificates);
                    break Ok(response);
                }
                Err(error) => {
                    let failure = exchange.fail(error, certificates.clone());
                    *this.failure = Some(Box::pin(failure));
                }
            }
        };
        let chosen = this.chosen.as_ref();
        if let Err(error) = &mut result {
            if let Some(cheap) = chosen.and_then(|it| it.cheap.as_ref()) {
                pass_on_if_barred(error, cheap);
            }
            attempt.label_error(error);
        }
        let tier = chosen.map_or(authorizer.tiers.dearest(), |it| &it.tier);
        attempt.observers().on_gateway(&tier.account.status());
        attempt.pass_up(Stage::Auth, &mut result);
        Poll::Ready(result)
    }
}

/// A host that a cheaper gateway will not serve goes to the next.
fn pass_on_if_barred(error: &mut Error, tier: &CheapTier) {
    if error.reason() == Some(Reason::Barred) {
        tier.bar(&error.to_string());
        let mut verdict = error.verdict().clone();
        verdict.class = Class::Transient;
        tier.pass_on(&mut verdict);
        *error = Error::judged(verdict);
    }
}
