use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tower_layer::Layer;

use super::{hosts::Hosts, service::HostLimit, settings::Limit};
use crate::{
    Error,
    settings::{HostSettings, LazyState},
};

/// Applies [`HostLimit`]. See the [module docs](crate::limit).
///
/// All services made by a layer, or by its clones, share one set of limits. So clones must agree: if
/// one is given other settings, its requests fail with [`ErrorKind::Config`](crate::ErrorKind::Config).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct HostLimitLayer {
    pub(crate) setup: LazyState<HostSettings<Limit>, Hosts>,
}

impl HostLimitLayer {
    /// Creates a layer that allows 8 concurrent requests per host, at an adaptive pace.
    pub fn new() -> Self {
        Self::default()
    }

    crate::settings::per_host_methods!(Limit);

    /// Shares slots, the rate, the adaptive pace, pauses and quotas with the fleet.
    #[cfg(feature = "redis")]
    pub fn share(mut self, redis: &crate::Redis) -> Self {
        self.setup.edit().fleet = Some(redis.clone());
        self
    }

    /// Changes the defaults of this layer's running services, queued requests included.
    /// What `limit` does not set stays as it is.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the result would be invalid. The settings
    /// are then unchanged.
    pub fn update_defaults(&self, limit: Limit) -> Result<(), Error> {
        self.setup
            .running()
            .update(|settings| settings.defaults(limit))
    }

    /// As [`update_defaults`](Self::update_defaults), for the hosts that match `pattern`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the result would be invalid. The settings
    /// are then unchanged.
    pub fn update_host(&self, pattern: &str, limit: Limit) -> Result<(), Error> {
        self.setup
            .running()
            .update(|settings| settings.host(pattern, limit))
    }
}

impl<S> Layer<S> for HostLimitLayer {
    type Service = HostLimit<S>;

    fn layer(&self, inner: S) -> Self::Service {
        static SERVICES: AtomicU64 = AtomicU64::new(0);
        HostLimit {
            inner,
            hosts: self.setup.state().clone(),
            id: SERVICES.fetch_add(1, Relaxed),
        }
    }
}
