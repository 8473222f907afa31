//! Falls back to HTTP/1.1 for a site that negotiates HTTP/2, and then says `HTTP_1_1_REQUIRED`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hashlink::LinkedHashSet;
use http::Request;
use parking_lot::Mutex;

use super::connections::Connections;
use crate::{Error, Verdict, util::host::Host, verdict::failure};

/// Few sites ask for this. One that has been forgotten costs one more dial.
const MAX_HOSTS: usize = 1024;

/// The hosts that have required HTTP/1.1.
#[derive(Default)]
pub(super) struct Http1Hosts {
    /// Lets other requests skip the lock.
    has_any: AtomicBool,
    /// The oldest first.
    hosts: Mutex<LinkedHashSet<String>>,
}

impl Http1Hosts {
    pub(super) fn contains<B>(&self, request: &Request<B>) -> bool {
        self.has_any.load(Relaxed) && self.hosts.lock().contains(Host::of(request).as_str())
    }

    /// If `error` is the site's demand for HTTP/1.1, marks the request to be resent with a new
    /// client. The error stays as it is if this client already knew of the demand, and ignored it.
    pub(super) fn fall_back(&self, error: Error, host: &str, client: &Connections) -> Error {
        if client.requires_http1() || !failure::chain(&error).any(failure::is_http1_required) {
            return error;
        }
        tracing::debug!(target: "tower_egress", host, "the site requires HTTP/1.1");
        let mut hosts = self.hosts.lock();
        hosts.insert(host.to_owned());
        if hosts.len() > MAX_HOSTS {
            hosts.pop_front();
        }
        self.has_any.store(true, Relaxed);
        client.mark_stale();
        error.rejudged(Verdict::to_resend("the site requires HTTP/1.1"))
    }
}
