//! The transports that keep an account's connections open between requests.

use std::{sync::Weak, time::Duration};

/// How often idle connections are looked for, while requests wait for room. This leaves time for
/// the previous batch to close.
pub(super) const RECLAIM_INTERVAL: Duration = Duration::from_millis(20);
/// After a request has waited this long for room, sessions in use close their connections too.
const RECLAIM_BUSY_AFTER: Duration = Duration::from_secs(2);

/// A holder of connections that can close some, to make room for others.
pub(crate) trait Reclaim: Send + Sync {
    /// Closes about `count` idle connections. If it has none and this is `urgent`, it releases some
    /// that are in use, which close when their requests end.
    fn reclaim(&self, count: usize, urgent: bool);
}

#[derive(Clone, Default)]
pub(super) struct Pools(Vec<Weak<dyn Reclaim>>);

impl Pools {
    #[cfg(feature = "hyper")]
    pub(super) fn add(&mut self, pool: Weak<dyn Reclaim>) {
        let is_another = |known: &Weak<_>| known.strong_count() > 0 && !known.ptr_eq(&pool);
        self.0.retain(is_another);
        self.0.push(pool);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Asks for room for `count` requests, the next of which has `waited`.
    pub(super) fn reclaim(&self, count: usize, waited: Duration) {
        for pool in self.0.iter().filter_map(Weak::upgrade) {
            pool.reclaim(count, waited >= RECLAIM_BUSY_AFTER);
        }
    }
}
