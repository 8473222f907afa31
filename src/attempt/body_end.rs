//! How a streamed body ends, for the layers that have already passed its response on.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Error;

type Listener = Box<dyn FnOnce(Option<&Error>) + Send>;

/// A response extension, which `ClassifyLayer` adds if the body is still to be streamed.
#[derive(Clone, Default)]
pub(crate) struct BodyEnd(Arc<Mutex<Vec<Listener>>>);

impl BodyEnd {
    /// Calls `listener` once: with the body's error, or with none if it ends or is dropped.
    #[cfg(feature = "stats")]
    pub(crate) fn listen(&self, listener: impl FnOnce(Option<&Error>) + Send + 'static) {
        self.0.lock().push(Box::new(listener));
    }

    /// Only the first report reaches the listeners.
    pub(crate) fn report(&self, error: Option<&Error>) {
        let listeners = std::mem::take(&mut *self.0.lock());
        for listener in listeners {
            listener(error);
        }
    }
}
