use std::time::Duration;

use tokio::time::Instant;
use tower_layer::Layer;

use super::{
    service::{Readying, Shutdown},
    signal::Signal,
};
use crate::util::time::later;

/// Applies [`Shutdown`], and begins the shutdown. See the [module docs](crate::shutdown).
///
/// All services made by a layer, or by its clones, shut down together.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ShutdownLayer {
    signal: Signal,
}

impl ShutdownLayer {
    /// Creates a layer that forwards every request until [`begin`](Self::begin) is called.
    pub fn new() -> Self {
        Self::default()
    }

    /// Begins the shutdown. Requests on the wire have `grace` to finish.
    ///
    /// A later call can shorten the grace period, but cannot lengthen it.
    pub fn begin(&self, grace: Duration) {
        let grace_ms = u64::try_from(grace.as_millis()).unwrap_or(u64::MAX);
        tracing::info!(target: "tower_egress", event = "shutdown", grace_ms, "shutting down");
        self.signal.begin(later(Instant::now(), grace));
    }

    /// Returns whether the shutdown has begun.
    pub fn has_begun(&self) -> bool {
        self.signal.deadline().is_some()
    }

    /// Waits until the shutdown has begun.
    pub async fn begun(&self) {
        self.signal.clone().begun().await;
    }

    /// Applies `layer`, or else makes a service that never shuts down, and has no cost.
    pub(crate) fn optional<S>(layer: Option<&Self>, inner: S) -> Shutdown<S> {
        let signal = layer.map(|layer| layer.signal.clone());
        Shutdown {
            inner,
            signal,
            readying: Readying::default(),
        }
    }
}

impl<S> Layer<S> for ShutdownLayer {
    type Service = Shutdown<S>;

    fn layer(&self, inner: S) -> Self::Service {
        Self::optional(Some(self), inner)
    }
}
