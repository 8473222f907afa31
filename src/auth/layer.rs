use std::sync::Arc;

use http::HeaderMap;
use tower_layer::Layer;

use super::{
    authorizer::{Authorizer, Options},
    profile::Profile,
    service::GatewayAuth,
    visit::IdentityHeaders,
};
use crate::{
    Gateway, Lease, SessionId,
    settings::{HostSettings, LazyState},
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
                lease: Lease::rotating(),
                absolute_form: false,
                profiles: HostSettings::default(),
                identity_headers: None,
            }),
        }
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

    /// Shares session generations, and the bytes that count towards
    /// [`max_bytes`](Gateway::max_bytes), with the fleet.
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
