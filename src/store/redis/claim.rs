//! This worker's record of one lease on Redis.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use crate::{
    store::{Call, KeyType, Script},
    util::time::later,
};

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
