use std::{fmt, sync::Arc, time::SystemTime};

use bytes::Bytes;
use http::{Request, Uri};

use super::record::Record;
use crate::{ErrorKind, attempt::marks::Omitted};

/// The kinds of failure that may be temporary.
pub(super) const PARKED: [ErrorKind; 7] = [
    ErrorKind::Terminal,
    ErrorKind::Exhausted,
    ErrorKind::RouteUnavailable,
    ErrorKind::Overloaded,
    ErrorKind::Gateway,
    ErrorKind::Transport,
    ErrorKind::Shutdown,
];

/// A parked request, taken for replay.
///
/// While this value lives, no other replay takes the letter. If it is dropped without
/// [`DeadLetterQueue::ack`](super::DeadLetterQueue::ack), the letter stays in the queue.
pub struct Letter {
    pub(super) record: Record,
    request: Request<Bytes>,
    _claim: Box<dyn Send + Sync>,
}

impl Letter {
    pub(super) fn new(record: Record, claim: impl Send + Sync + 'static) -> Result<Self, String> {
        Ok(Self {
            request: record.request()?.map(Bytes::from),
            record,
            _claim: Box::new(claim),
        })
    }

    /// Returns the request, with its lease and rules. If it fails again, it is parked as this same
    /// letter.
    ///
    /// Add the [`omitted_headers`](Self::omitted_headers) to it, and its validator if it had one.
    /// Without them it fails with [`ErrorKind::Config`], and the letter stays.
    ///
    /// `B` can be `Full<Bytes>`. For another body, take `Bytes` and use [`Request::map`].
    pub fn request<B: From<Bytes>>(&self) -> Request<B> {
        let mut request = self.request.clone().map(B::from);
        if let Some(omitted) = request.extensions_mut().get_mut::<Omitted>() {
            omitted.were_supplied = Arc::default();
        }
        request
    }

    /// Returns the names of the credentials that the request had, and that were not stored.
    pub fn omitted_headers(&self) -> &[String] {
        self.record.omitted()
    }

    /// Returns the request's URL.
    pub fn uri(&self) -> &Uri {
        self.request.uri()
    }

    /// Returns the letter's key: a hash of its request, with its lease and rules.
    pub fn key(&self) -> &str {
        &self.record.key
    }

    /// Returns the kind of the error that last parked it, or `None` if this release does not park
    /// that kind.
    pub fn kind(&self) -> Option<ErrorKind> {
        PARKED
            .into_iter()
            .find(|kind| kind.as_str() == self.record.kind)
    }

    /// Returns the message of the error that last parked it.
    pub fn error(&self) -> &str {
        &self.record.error
    }

    /// Returns how many attempts were made before it was last parked.
    pub fn attempts(&self) -> u32 {
        self.record.attempts
    }

    /// Returns how many times it has been parked.
    pub fn count(&self) -> u32 {
        self.record.count
    }

    /// Returns when it is due for replay.
    pub fn due(&self) -> SystemTime {
        self.record.due
    }

    /// Returns whether the request is unsafe to repeat, and the site may have acted on it.
    pub fn may_have_been_applied(&self) -> bool {
        self.record.applied
    }
}

impl fmt::Debug for Letter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Letter")
            .field("key", &self.key())
            .field("kind", &self.record.kind)
            .field("count", &self.count())
            .finish_non_exhaustive()
    }
}
