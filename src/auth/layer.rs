use tower_layer::Layer;

use super::{
    authorizer::{Authorizer, Options},
    service::GatewayAuth,
};
use crate::{Gateway, Lease, settings::LazyState};

/// Applies [`GatewayAuth`]. See the [module docs](crate::auth).
#[derive(Clone, Debug)]
#[must_use]
pub struct GatewayAuthLayer {
    pub(crate) setup: LazyState<Options, Authorizer>,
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
        }
    }
}
