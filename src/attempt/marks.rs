//! Request extensions that last for more than one attempt.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use http::Request;

/// Marks a canary's request: it is tried once, passes an open route, and is never parked.
#[derive(Clone, Copy)]
pub(crate) struct CanaryMark;

impl CanaryMark {
    pub(crate) fn is_on<B>(request: &Request<B>) -> bool {
        request.extensions().get::<Self>().is_some()
    }
}

/// Set once a redirect shows that the site acted on the original request. Clones share the flag.
#[derive(Clone, Default)]
pub(crate) struct Applied(Arc<AtomicBool>);

impl Applied {
    #[cfg(feature = "tower-http")]
    pub(crate) fn set(&self) {
        self.0.store(true, Relaxed);
    }

    pub(crate) fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }
}
