//! All of the layers as one.
//!
//! ```no_run
//! use bytes::Bytes;
//! use http_body_util::Full;
//! use tower::{Layer, ServiceExt};
//! use tower_egress::{
//!     Egress, EgressLayer, Gateway, GatewayClient, HostLimitLayer, Limit, client::RustlsClient,
//! };
//!
//! type Client = Egress<GatewayClient<RustlsClient<Full<Bytes>>>>;
//!
//! # async fn run() -> Result<(), tower::BoxError> {
//! let egress = EgressLayer::new(Gateway::from_env()?)
//!     .limit(HostLimitLayer::new().host("tough.example", Limit::new().concurrency(4)));
//! let client: Client = egress.layer(GatewayClient::rustls()?);
//!
//! let response = client.oneshot(http::Request::get("https://tough.example/").body(Full::default())?).await?;
//! println!("{}", egress.snapshot());
//! # Ok(()) }
//! ```
//!
//! From the top: tracing, request stats, dead letters, shutdown, resumed downloads, redirects, the
//! cache, robots.txt, retries, host limits, the circuit breaker, stats, classification, decoding and
//! gateway credentials.

mod client;
mod optional;
mod service;
mod site;

use tower_layer::Stack;

use self::optional::OptionalLayers;
pub use self::{
    client::EgressClient,
    service::{Boxed, Egress, Extended, ResponseBody, ResponseFuture},
    site::Site,
};
#[cfg(feature = "serde")]
use crate::config::configured;
use crate::{
    CircuitBreakerLayer, ClassifyLayer, CloneBody, CopyFn, Gateway, GatewayAuthLayer,
    HostLimitLayer, IdentityRetryLayer, ShutdownLayer, StatsLayer, redirect::RedirectPolicy,
    settings::TransportSettings, stats::Snapshot, trace::Spans,
};

/// Applies [`Egress`]: every layer, in the right order. See the [module docs](self).
///
/// Each part starts with its defaults, and can be replaced by one that you have set up.
#[derive(Clone, Debug)]
#[must_use]
pub struct EgressLayer<C = CloneBody> {
    parts: Parts,
    copy: C,
}

#[derive(Clone, Debug)]
struct Parts {
    #[cfg(feature = "dead-letter")]
    dead_letter: crate::DeadLetterLayer,
    /// They apply to each part, whenever that is set.
    #[cfg(feature = "serde")]
    configs: Vec<crate::Config>,
    /// So do these, each with its pattern, or with none for the defaults.
    sites: Vec<(Option<String>, Site)>,
    optional: OptionalLayers,
    transport: TransportSettings,
    spans: Spans,
    shutdown: Option<ShutdownLayer>,
    redirect: RedirectPolicy,
    retry: IdentityRetryLayer,
    limit: HostLimitLayer,
    breaker: CircuitBreakerLayer,
    stats: StatsLayer,
    classify: ClassifyLayer,
    auth: GatewayAuthLayer,
    #[cfg(feature = "redis")]
    redis: Option<crate::Redis>,
}

impl Parts {
    /// Passes the fleet's handle to the parts that do not have one yet.
    #[cfg(feature = "redis")]
    fn share(&mut self) {
        let Some(redis) = &self.redis else { return };
        self.retry.setup.share_if_alone(redis);
        self.limit.setup.share_if_alone(redis);
        self.breaker.setup.share_if_alone(redis);
        self.auth.setup.share_if_alone(redis);
    }
}

impl EgressLayer {
    /// The whole stack for `gateway`, with default settings and no dead-letter queue.
    pub fn new(gateway: Gateway) -> Self {
        Self::with_auth(GatewayAuthLayer::new(gateway))
    }

    /// As [`new`](Self::new), with an auth layer that you have set up.
    pub fn with_auth(auth: GatewayAuthLayer) -> Self {
        let parts = Parts {
            #[cfg(feature = "dead-letter")]
            dead_letter: crate::DeadLetterLayer::off(),
            #[cfg(feature = "serde")]
            configs: Vec::new(),
            sites: Vec::new(),
            optional: OptionalLayers::default(),
            transport: TransportSettings::default(),
            spans: Spans::new(),
            shutdown: None,
            redirect: RedirectPolicy::new(),
            retry: IdentityRetryLayer::new(),
            limit: HostLimitLayer::new(),
            breaker: CircuitBreakerLayer::new(),
            stats: StatsLayer::new(),
            classify: ClassifyLayer::new(),
            auth,
            #[cfg(feature = "redis")]
            redis: None,
        };
        Self {
            parts,
            copy: CloneBody,
        }
    }
}

/// Each part has its setter, its field of a `Site`, and a function that applies a config to it.
macro_rules! parts {
    ($($(#[$meta:meta])* $part:ident $(($settings:ident))?: $type:ty = $apply:expr,)*) => {
        $(
            $(#[$meta])*
            pub fn $part(mut self, $part: $type) -> Self {
                $(let $part = (self.parts.sites.iter()).fold($part, |part, (pattern, site)| match pattern {
                    Some(pattern) => part.host(pattern, site.$settings.clone()),
                    None => part.defaults(site.$settings.clone()),
                });)?
                #[cfg(feature = "serde")]
                let $part = (self.parts.configs.iter()).fold($part, |part, it| $apply(it, part));
                self.parts.$part = $part;
                #[cfg(feature = "redis")]
                self.parts.share();
                self
            }
        )*

        #[cfg(feature = "serde")]
        fn configure_parts(mut self, config: &crate::Config) -> Self {
            $(self.parts.$part = $apply(config, self.parts.$part);)*
            self
        }
    };
}

impl<C> EgressLayer<C> {
    parts! {
        /// Replaces the settings of the trace layer.
        spans: Spans = crate::Config::apply_to_spans,
        /// Replaces the redirect policy.
        redirect: RedirectPolicy = crate::Config::apply_to_redirects,
        /// Replaces the retry layer.
        retry (retries): IdentityRetryLayer = crate::Config::apply_to_retry,
        /// Replaces the limit layer.
        limit (limit): HostLimitLayer = crate::Config::apply_to_limit,
        /// Replaces the breaker layer.
        breaker (breaker): CircuitBreakerLayer = crate::Config::apply_to_breaker,
        /// Replaces the classify layer.
        classify (rules): ClassifyLayer = crate::Config::apply_to_classify,
    }

    /// Applies these settings to every host.
    pub fn defaults(self, site: Site) -> Self {
        self.add_site(None, site)
    }

    /// Overrides the defaults, setting by setting, for the hosts that match `pattern`: `shop.example`,
    /// `shop.example:8080`, or `*.example` for all subdomains. A [`config`](Self::config) overrides both.
    pub fn host(self, pattern: &str, site: Site) -> Self {
        self.add_site(Some(pattern), site)
    }

    fn add_site(mut self, pattern: Option<&str>, site: Site) -> Self {
        macro_rules! apply {
        ($($part:ident: $settings:ident),*) => {$(
            let settings = site.$settings.clone();
            self.parts.$part = match pattern {
                Some(pattern) => self.parts.$part.host(pattern, settings),
                None => self.parts.$part.defaults(settings),
            };
        )*};
    }
        apply!(retry: retries, limit: limit, breaker: breaker, classify: rules, auth: profile, optional: options);
        self.parts.sites.push((pattern.map(str::to_owned), site));
        #[cfg(feature = "serde")]
        for config in std::mem::take(&mut self.parts.configs) {
            self = self.config(&config);
        }
        self
    }

    /// Obeys robots.txt on every host whose settings do not say otherwise, with this layer.
    #[cfg(feature = "robots")]
    pub fn robots(mut self, robots: crate::robots::RobotsLayer) -> Self {
        self.parts.optional.robots = Some(robots);
        self
    }

    /// Adds a cache.
    #[cfg(feature = "cache")]
    pub fn cache(mut self, cache: crate::cache::CacheLayer) -> Self {
        self.parts.optional.cache = Some(cache);
        self
    }

    /// Replaces the stats layer.
    pub fn stats(mut self, stats: StatsLayer) -> Self {
        self.parts.stats = stats;
        self
    }

    /// Drops the trace layer: a request gets no span, and no event for its start and end.
    pub fn without_trace(mut self) -> Self {
        self.parts.spans = self.parts.spans.enabled(false);
        self
    }

    /// Returns this stack with a layer of your own in place of its trace layer.
    ///
    /// The two stacks share their state, so this one still returns the
    /// [`snapshot`](Self::snapshot).
    ///
    /// ```
    /// # use tower_egress::{EgressLayer, Gateway};
    /// # let gateway = Gateway::new("http://gateway.example:8000", "acme", "secret")?;
    /// let egress = EgressLayer::new(gateway);
    /// let layer = egress.traced_by(tower_http::trace::TraceLayer::new_for_http());
    /// # Ok::<(), tower_egress::Error>(())
    /// ```
    pub fn traced_by<L>(&self, trace: L) -> Stack<Self, L>
    where
        C: Clone,
    {
        Stack::new(self.clone().without_trace(), trace)
    }

    /// Lets `shutdown` stop this stack gracefully. The requests that it stops are parked, if there
    /// is a dead-letter queue.
    pub fn shutdown(mut self, shutdown: &ShutdownLayer) -> Self {
        self.parts.shutdown = Some(shutdown.clone());
        self
    }

    /// Adds a layer that parks failed requests.
    #[cfg(feature = "dead-letter")]
    pub fn dead_letter(mut self, dead_letter: crate::DeadLetterLayer) -> Self {
        self.parts.dead_letter = dead_letter;
        #[cfg(feature = "serde")]
        for config in &self.parts.configs {
            self.parts.dead_letter = configured!(config, self.parts.dead_letter, parking);
        }
        self
    }

    /// Applies `config` to each part and to the transport, key by key, whether the part is set
    /// before or after. What it does not set, such as a validator, stays.
    ///
    /// A layer that you share with another stack stays shared. Two stacks cannot hold one host to
    /// different limits, or one account to different caps: the requests of the second then fail with
    /// [`ErrorKind::Config`](crate::ErrorKind::Config). So give both the same config.
    #[cfg(feature = "serde")]
    pub fn config(mut self, config: &crate::Config) -> Self {
        self.parts.auth = config.apply_to_auth(self.parts.auth);
        self.parts.optional = configured!(config, self.parts.optional, options);
        self.parts.transport = config.transport.or(self.parts.transport);
        #[cfg(feature = "dead-letter")]
        {
            self.parts.dead_letter = configured!(config, self.parts.dead_letter, parking);
        }
        self.parts.configs.push(config.clone());
        self.configure_parts(config)
    }

    /// Applies the rules, retries and limits of `config` to the running services, replacing those
    /// of any earlier config. A key that it omits reverts to its value in code, or to its default.
    ///
    /// Queues, learned limits, budgets and sessions are kept. New limits apply to queued requests
    /// too, new rules from the next attempt, and new retries from the next request.
    ///
    /// ```no_run
    /// # use tower_egress::{Config, EgressLayer};
    /// # fn on_sighup(egress: &EgressLayer) {
    /// let reloaded = Config::from_file("egress.toml").and_then(|config| egress.reload(&config));
    /// if let Err(error) = reloaded {
    ///     eprintln!("keeping the old settings: {error}");
    /// }
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the result would be invalid, or if any
    /// other key differs from the [`config`](Self::config) that the stack was built with. The error
    /// names those keys, which need a restart. The settings are then unchanged.
    #[cfg(feature = "serde")]
    pub fn reload(&self, config: &crate::Config) -> Result<(), crate::Error> {
        let parts = &self.parts;
        config.reload_all(&parts.configs, &parts.classify, &parts.retry, &parts.limit)
    }

    /// Shares the state of every part with the fleet, whether the part is set before or after.
    ///
    /// Another stack that has a clone of one of these layers must have the same handle.
    #[cfg(feature = "redis")]
    pub fn share(mut self, redis: &crate::Redis) -> Self {
        self.parts.redis = Some(redis.clone());
        self.parts.share();
        self
    }

    /// Copies request bodies with a function, in every part that needs a copy.
    /// See [`IdentityRetryLayer::copy_body`].
    pub fn copy_body<B>(self, copy: CopyFn<B>) -> EgressLayer<CopyFn<B>> {
        self.copy_body_with(copy)
    }

    /// As [`copy_body`](Self::copy_body), with any [`CopyBody`](crate::CopyBody).
    pub fn copy_body_with<D>(self, copy: D) -> EgressLayer<D> {
        EgressLayer {
            parts: self.parts,
            copy,
        }
    }

    /// The limit layer in use, for [`HostLimitLayer::update_host`] and
    /// [`update_defaults`](HostLimitLayer::update_defaults).
    pub fn get_limit(&self) -> &HostLimitLayer {
        &self.parts.limit
    }

    /// The statistics of all services that this layer has made.
    pub fn snapshot(&self) -> Snapshot {
        self.parts.stats.snapshot()
    }
}
