use std::sync::OnceLock;

use tower_layer::Layer;

use super::{Gateway, GatewayAuth};
use crate::{
    Credentials, Lease,
    identity::session::Sessions,
    settings::{LayerConfig, LazyState},
    util::Handle,
};

/// Applies [`GatewayAuth`]. See the [module docs](crate::auth).
#[derive(Clone, Debug)]
#[must_use]
pub struct GatewayAuthLayer {
    pub(crate) setup: LazyState<Options, State>,
}

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(super) gateway: Gateway,
    pub(super) lease: Lease,
    pub(super) absolute_form: bool,
}

pub(crate) struct State {
    pub(super) options: Options,
    pub(super) sessions: Handle<Sessions>,
    /// The credentials of the default lease, when they can never change.
    pub(super) constant: OnceLock<Credentials>,
}

impl From<&LayerConfig<Options>> for State {
    fn from(config: &LayerConfig<Options>) -> Self {
        let sessions = Handle::new(Sessions::new(config.fleet.clone()));
        Self {
            options: config.settings.clone(),
            sessions,
            constant: OnceLock::new(),
        }
    }
}

impl GatewayAuthLayer {
    /// Logs in to `gateway`.
    pub fn new(gateway: Gateway) -> Self {
        Self {
            setup: LazyState::new(Options {
                gateway,
                lease: Lease::rotating(),
                absolute_form: false,
            }),
        }
    }

    /// The lease of requests that carry none. The default is [`Lease::rotating`].
    ///
    /// The layers above cannot see it, so they file such requests under a route with no country.
    pub fn default_lease(mut self, lease: Lease) -> Self {
        self.setup.edit().settings.lease = lease;
        self
    }

    /// Says that the inner service already sends `http://` requests to the gateway, in absolute
    /// form. They then keep their URI, and get a `Proxy-Authorization` header. Off by default.
    ///
    /// Around any other service, this sends the password to the site. `https://` requests are
    /// not affected.
    pub fn absolute_form(mut self, absolute_form: bool) -> Self {
        self.setup.edit().settings.absolute_form = absolute_form;
        self
    }

    /// Shares session generations with the fleet.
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
            state: self.setup.state().clone(),
        }
    }
}
