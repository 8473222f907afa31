//! Leases on Redis: renewed while this process holds them, and expiring when it dies.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::Redis;
use crate::{
    store::{Call, KeyType, Script},
    util::time::later,
};

pub(super) static LEASE: Script =
    Script::new(&[("alive", KeyType::SortedSet)], include_str!("lease.lua"));

pub(super) struct Claim {
    key: String,
    id: Arc<str>,
    wake: Notify,
    /// The end of a pause that a script has announced to this lease's holder.
    pause: Mutex<Option<Instant>>,
}

/// Receives what scripts publish for one lease.
pub(crate) struct Mailbox(Arc<Claim>);

impl Mailbox {
    /// The end of a pause that has been announced since the last call.
    pub(crate) fn take_pause(&self) -> Option<Instant> {
        self.0.pause.lock().take()
    }
}

/// A member of a sorted set that is scored by expiry. Dropping it removes the member.
///
/// It is made before the script that grants it runs, so a grant whose reply is never read is
/// given back too.
pub(crate) struct Held {
    redis: Redis,
    claim: Arc<Claim>,
}

impl Redis {
    /// Prepares a lease in the first key of `call`.
    pub(crate) fn hold(&self, call: &Call) -> Held {
        let id: Arc<str> =
            format!("{}:{}", self.0.worker, self.0.next_id.fetch_add(1, Relaxed)).into();
        let key = self.keys(call).into_iter().next().unwrap_or_default();
        let claim = Arc::new(Claim {
            key,
            id: id.clone(),
            wake: Notify::new(),
            pause: Mutex::new(None),
        });
        self.0.claims.lock().insert(id, claim.clone());
        Held {
            redis: self.clone(),
            claim,
        }
    }

    /// Works on a server that is of no use to the layers too, since its letters can be taken.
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

impl Claim {
    pub(super) fn wake(&self) {
        self.wake.notify_one();
    }

    pub(super) fn pause_for(&self, pause: Duration) {
        let mut until = self.pause.lock();
        *until = (*until).max(Some(later(Instant::now(), pause)));
    }

    fn keys(&self) -> &[String] {
        std::slice::from_ref(&self.key)
    }

    fn call(&self, operation: &str) -> Call {
        LEASE
            .call("")
            .arg("operation", operation)
            .arg("id", &self.id)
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
        self.redis.0.claims.lock().remove(self.id())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some(claim) = self.unregister() {
            self.redis.end(claim);
        }
    }
}
