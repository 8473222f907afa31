//! The layer that parks failed requests, and its settings.

use std::time::Duration;

use tower_layer::Layer;

use super::{queue::DeadLetterQueue, service::DeadLetter};
use crate::{
    CloneBody, CopyFn,
    settings::{
        HostSettings, LayerConfig, LayerState, LazyState, PerHost, per_host_methods, settings,
    },
};

/// Applies [`DeadLetter`]. See the [module docs](crate::dead_letter).
#[derive(Clone, Debug)]
#[must_use]
pub struct DeadLetterLayer<C = CloneBody> {
    setup: LazyState<HostSettings<Parking>, PerHost<ParkingValues>>,
    /// Only `EgressLayer` makes a layer with no queue, which parks nothing.
    pub(crate) queue: Option<DeadLetterQueue>,
    copy: C,
}

impl DeadLetterLayer {
    /// Creates a layer that parks failed requests in `queue`.
    pub fn new(queue: &DeadLetterQueue) -> Self {
        Self {
            queue: Some(queue.clone()),
            ..Self::off()
        }
    }

    pub(crate) fn off() -> Self {
        Self {
            setup: LazyState::default(),
            queue: None,
            copy: CloneBody,
        }
    }
}

impl<C> DeadLetterLayer<C> {
    per_host_methods!(Parking);

    /// Copies request bodies with a function, as
    /// [`IdentityRetryLayer::copy_body`](crate::IdentityRetryLayer::copy_body) does.
    /// A request whose body cannot be copied cannot be parked.
    pub fn copy_body<B>(self, copy: CopyFn<B>) -> DeadLetterLayer<CopyFn<B>> {
        self.copy_body_with(copy)
    }

    /// As [`copy_body`](Self::copy_body), with any [`CopyBody`](crate::CopyBody).
    pub fn copy_body_with<D>(self, copy: D) -> DeadLetterLayer<D> {
        DeadLetterLayer {
            setup: self.setup,
            queue: self.queue,
            copy,
        }
    }
}

impl<S, C: Clone> Layer<S> for DeadLetterLayer<C> {
    type Service = DeadLetter<S, C>;

    fn layer(&self, inner: S) -> Self::Service {
        // The series exists from the start, so that an alert sees its first increase.
        crate::util::metrics::count_not_parked(0);
        DeadLetter {
            inner,
            settings: self.setup.state().clone(),
            queue: self.queue.clone(),
            copy: self.copy.clone(),
        }
    }
}

settings! {
    /// How [`DeadLetterLayer`](super::DeadLetterLayer) parks a host's requests.
    pub struct Parking => ParkingValues {
        /// How long after parking a letter is due. A site that asks for longer gets up to a day.
        /// The default is 1 hour.
        replay_after: Duration = Duration::from_secs(3600),
        /// Whether sensitive headers, and a login in the URL, are stored. Off by default.
        ///
        /// A header is sensitive if it is marked so, or its name contains `auth`, `cookie`, `token`,
        /// `secret`, `password`, `session`, `key` or the like. A letter that lacks one is not sent
        /// until its replay supplies it. `Proxy-Authorization` is never stored.
        sensitive_headers: bool = false,
        /// The longest request body that is parked, in bytes. The default is 16 MiB.
        max_body: usize = 16 << 20,
    }
}

impl ParkingValues {
    fn check(&self) -> Result<(), String> {
        Ok(())
    }
}

impl From<&LayerConfig<HostSettings<Parking>>> for PerHost<ParkingValues> {
    fn from(config: &LayerConfig<HostSettings<Parking>>) -> Self {
        config.settings.resolve()
    }
}

impl LayerState<HostSettings<Parking>> for PerHost<ParkingValues> {}
