//! Which of two waiting requests goes first.

use http::Request;

/// A request extension that puts a request ahead of those with a lower priority, in its host's queue
/// and in the gateway's. The default is 0, and equals keep their order.
///
/// It never takes a request past a limit, a pause or a full queue. A steady stream of higher
/// priorities keeps lower ones waiting.
///
/// ```
/// let urgent = http::Request::get("https://shop.example/p/1")
///     .extension(tower_egress::Priority(1))
///     .body(())?;
/// # Ok::<(), http::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Priority(pub i32);

impl Priority {
    /// For a request that others of its host wait for, such as a login. `HostLimitLayer` passes it on even
    /// if those fill its quota of requests that dial ahead. It still needs a slot.
    pub const FIRST: Self = Self(i32::MAX);
}

impl Priority {
    pub(crate) fn of<B>(request: &Request<B>) -> Self {
        request.extensions().get().copied().unwrap_or_default()
    }
}
