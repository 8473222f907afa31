//! A value that can be replaced while requests use it.

use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;

/// Until it is first replaced, reading it takes no lock.
pub(crate) struct Reloadable<T> {
    initial: T,
    latest: OnceLock<RwLock<Arc<T>>>,
}

/// The value that a [`Reloadable`] had at one moment.
pub(crate) struct Version<T>(Option<Arc<T>>);

impl<T> Reloadable<T> {
    pub(crate) fn new(initial: T) -> Self {
        Self {
            initial,
            latest: OnceLock::new(),
        }
    }

    #[inline]
    pub(crate) fn version(&self) -> Version<T> {
        Version(self.latest.get().map(|latest| latest.read().clone()))
    }

    #[inline]
    pub(crate) fn at<'a>(&'a self, version: &'a Version<T>) -> &'a T {
        version.0.as_deref().unwrap_or(&self.initial)
    }

    #[cfg(feature = "serde")]
    pub(crate) fn replace(&self, value: T) {
        let value = Arc::new(value);
        let latest = self.latest.get_or_init(|| RwLock::new(value.clone()));
        *latest.write() = value;
    }
}
