use tower_layer::Layer;

use super::{routes::Routes, service::CircuitBreaker, settings::Breaker};
use crate::settings::{HostSettings, LazyState};

/// Applies [`CircuitBreaker`]. See the [module docs](crate::breaker).
///
/// All services made by a layer, or by its clones, share one view of each route.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CircuitBreakerLayer {
    pub(crate) setup: LazyState<HostSettings<Breaker>, Routes>,
}

impl CircuitBreakerLayer {
    /// Creates a layer with the default [`Breaker`] settings.
    pub fn new() -> Self {
        Self::default()
    }

    crate::settings::per_host_methods!(Breaker);

    /// Shares route health, and each route's one probe, with the fleet.
    #[cfg(feature = "redis")]
    pub fn share(mut self, redis: &crate::Redis) -> Self {
        self.setup.edit().fleet = Some(redis.clone());
        self
    }
}

impl<S> Layer<S> for CircuitBreakerLayer {
    type Service = CircuitBreaker<S>;

    fn layer(&self, inner: S) -> Self::Service {
        CircuitBreaker {
            inner,
            routes: self.setup.state().clone(),
        }
    }
}
