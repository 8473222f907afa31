use tower_layer::Layer;

use super::{
    queue::DeadLetterQueue,
    service::DeadLetter,
    settings::{Parking, ParkingValues},
};
use crate::{
    CloneBody, CopyFn,
    settings::{HostSettings, LazyState, PerHost, per_host_methods},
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
