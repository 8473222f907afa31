//! Whether this worker shares its state, and why not.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{store::Epoch, util::metrics::StoreMeters};

/// How long sharing stays off after an eviction. A server that has evicted keys is likely to do so
/// again, and each time the fleet exceeds its limits until it notices.
const HOLD_OFF: Duration = Duration::from_secs(30);
const EVICTION: &str =
    "Redis has lost the fleet's keys, probably by eviction; set `maxmemory-policy noeviction`";

pub(super) struct Link {
    faults: Mutex<Faults>,
    /// True only while there is no fault. It changes only under the lock of `faults`.
    connected: AtomicBool,
    epoch: AtomicU64,
    pub(super) fallback: bool,
    meters: StoreMeters,
}

#[derive(Default)]
struct Faults {
    /// Why the server takes no calls.
    outage: Option<String>,
    evicted_at: Option<Instant>,
}

impl Link {
    /// It starts as connected, so that a failure of the first connection is reported as a loss.
    pub(super) fn new(prefix: &str, fallback: bool) -> Self {
        Self {
            faults: Mutex::default(),
            connected: AtomicBool::new(true),
            epoch: AtomicU64::new(0),
            fallback,
            meters: StoreMeters::new(prefix),
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.connected.load(SeqCst)
    }

    /// Why the server takes no calls. One that has only evicted keys does take them.
    pub(super) fn outage(&self) -> Option<String> {
        self.faults.lock().outage.clone()
    }

    pub(super) fn epoch(&self) -> Epoch {
        Epoch(self.epoch.load(SeqCst))
    }

    pub(super) fn end_epoch(&self) {
        self.epoch.fetch_add(1, SeqCst);
    }

    /// Returns whether this stopped the sharing.
    pub(super) fn begin_outage(&self, cause: &str) -> bool {
        self.disconnect(cause, |faults| {
            faults.outage.get_or_insert_with(|| cause.to_owned());
        })
    }

    /// Returns whether this stopped the sharing.
    pub(super) fn begin_hold_off(&self) -> bool {
        self.disconnect(EVICTION, |faults| faults.evicted_at = Some(Instant::now()))
    }

    pub(super) fn end_outage(&self) {
        self.faults.lock().outage = None;
    }

    /// Starts sharing again, if it is off and no fault remains.
    pub(super) fn resume(&self) {
        let faults = self.faults.lock();
        let is_held_off = faults.evicted_at.is_some_and(|at| at.elapsed() < HOLD_OFF);
        if faults.outage.is_some() || is_held_off || self.connected.swap(true, SeqCst) {
            return;
        }
        drop(faults);
        tracing::info!(target: "tower_egress", event = "store_resumed", "Redis is back");
    }

    pub(super) fn export_metrics(&self) {
        self.meters.set_connected(self.is_connected());
    }

    fn disconnect(&self, cause: &str, record: impl FnOnce(&mut Faults)) -> bool {
        let mut faults = self.faults.lock();
        record(&mut faults);
        if !self.connected.swap(false, SeqCst) {
            return false;
        }
        self.end_epoch();
        drop(faults);
        self.meters.count_loss();
        self.export_metrics();
        tracing::warn!(
            target: "tower_egress",
            event = "store_lost",
            cause,
            fallback = self.fallback,
            "Redis is unavailable"
        );
        true
    }
}
