//! This process as Redis knows it, and its record of each lease.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use crate::{
    store::{Call, KeyType, Script},
    util::time::{later, seconds},
};

pub(super) struct Worker {
    pub(super) name: String,
    /// The start of the name of each worker's channel.
    pub(super) channels: String,
    /// How long a lease lasts unless it is renewed.
    pub(super) lease: Duration,
    /// The leases that it holds or waits for, by id.
    pub(super) claims: Mutex<HashMap<Arc<str>, Arc<Claim>>>,
    next_id: AtomicU64,
}

impl Worker {
    pub(super) fn new(prefix: &str, lease: Duration) -> Self {
        let number = fastrand::u64(..) ^ u64::from(std::process::id());
        Self {
            name: format!("{number:016x}"),
            channels: format!("{prefix}:wake:"),
            lease,
            claims: Mutex::default(),
            next_id: AtomicU64::new(0),
        }
    }

    /// Registers a new lease in `key`.
    pub(super) fn claim(&self, key: String) -> Arc<Claim> {
        let number = self.next_id.fetch_add(1, Relaxed);
        let id: Arc<str> = format!("{}:{number}", self.name).into();
        let claim = Arc::new(Claim::new(key, id.clone()));
        self.claims.lock().insert(id, claim.clone());
        claim
    }

    /// The hash tag of its own key.
    pub(super) fn tag(&self) -> String {
        format!("worker:{}", self.name)
    }

    /// Wakes everything that waits for a lease.
    pub(super) fn wake_all(&self) {
        for claim in self.claims.lock().values() {
            claim.wake.notify_one();
        }
    }

    /// Delivers what a script has published: the id of a lease, and perhaps the seconds of a pause.
    pub(super) fn deliver(&self, message: &str) {
        let (id, pause) = message.split_once(' ').unwrap_or((message, ""));
        if let Some(claim) = self.claims.lock().get(id) {
            match pause.parse() {
                Ok(pause) => claim.pause_for(seconds(pause)),
                Err(_) => claim.wake.notify_one(),
            }
        }
    }
}

pub(super) static LEASE: Script =
    Script::new(&[("alive", KeyType::SortedSet)], include_str!("lease.lua"));

pub(super) struct Claim {
    key: String,
    pub(super) id: Arc<str>,
    pub(super) wake: Notify,
    /// The end of a pause that a script has announced to this lease's holder.
    pause: Mutex<Option<Instant>>,
}

/// Receives what scripts publish for one lease.
pub(crate) struct Mailbox(pub(super) Arc<Claim>);

impl Mailbox {
    /// The end of a pause that has been announced since the last call.
    pub(crate) fn take_pause(&self) -> Option<Instant> {
        self.0.pause.lock().take()
    }
}

impl Claim {
    pub(super) fn new(key: String, id: Arc<str>) -> Self {
        Self {
            key,
            id,
            wake: Notify::new(),
            pause: Mutex::new(None),
        }
    }

    pub(super) fn pause_for(&self, pause: Duration) {
        let mut until = self.pause.lock();
        *until = (*until).max(Some(later(Instant::now(), pause)));
    }

    pub(super) fn keys(&self) -> &[String] {
        std::slice::from_ref(&self.key)
    }

    pub(super) fn call(&self, operation: &str) -> Call {
        let call = LEASE.call("").arg("operation", operation);
        call.arg("id", &self.id)
    }
}
