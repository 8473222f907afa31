//! Leases on Redis: renewed while this process holds them, and expiring when it dies.

use std::{sync::Arc, time::Duration};

use super::{
    Redis,
    worker::{Claim, Mailbox},
};
use crate::store::Call;

/// A member of a sorted set that is scored by expiry. Dropping it removes the member.
///
/// It is made before the script that grants it runs, so a grant whose reply is never read is
/// released too.
pub(crate) struct Held {
    redis: Redis,
    claim: Arc<Claim>,
}

impl Redis {
    /// Prepares a lease in the first key of `call`.
    pub(crate) fn hold(&self, call: &Call) -> Held {
        let key = self.keys(call).into_iter().next().unwrap_or_default();
        Held {
            redis: self.clone(),
            claim: self.0.worker.claim(key),
        }
    }

    /// Whether the lease `id` is this worker's, and its release has not begun.
    pub(crate) fn holds(&self, id: &str) -> bool {
        self.0.worker.claims.lock().contains_key(id)
    }

    /// Also works on a server that the layers treat as unavailable, since its letters can still be
    /// claimed.
    pub(super) fn renew(&self, claim: Arc<Claim>) {
        let redis = self.clone();
        self.background(async move {
            redis.eval(claim.keys(), &claim.call("renew")).await.ok();
        });
    }

    pub(super) fn end(&self, claim: Arc<Claim>) {
        let redis = self.clone();
        self.background(async move {
            if redis
                .run_on(claim.keys(), &claim.call("end"))
                .await
                .is_err()
            {
                redis.0.orphans.lock().push(claim);
            }
        });
    }
}

impl Held {
    /// The worker's name, a colon, and a number.
    pub(crate) fn id(&self) -> &str {
        &self.claim.id
    }

    pub(crate) fn mailbox(&self) -> Mailbox {
        Mailbox(self.claim.clone())
    }

    /// Waits until a script publishes this lease's id, Redis is lost, or `at_most` has passed.
    pub(crate) async fn woken(&self, at_most: Duration) {
        tokio::time::timeout(at_most, self.claim.wake.notified())
            .await
            .ok();
    }

    /// For a lease that Redis does not have, or no longer has.
    pub(crate) fn forget(self) {
        self.into_claim();
    }

    pub(super) fn into_claim(self) -> Option<Arc<Claim>> {
        self.unregister()
    }

    fn unregister(&self) -> Option<Arc<Claim>> {
        self.redis.0.worker.claims.lock().remove(self.id())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some(claim) = self.unregister() {
            self.redis.end(claim);
        }
    }
}
