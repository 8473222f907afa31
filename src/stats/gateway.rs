//! The gateway's latest status.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::metrics;
use crate::gateway::status::GatewayStatus;

#[derive(Default)]
pub(super) struct LatestStatus {
    /// The version of `status`. Nearly every report repeats it, and so needs no lock.
    version: AtomicU64,
    status: Mutex<Option<GatewayStatus>>,
}

impl LatestStatus {
    pub(super) fn get(&self) -> Option<GatewayStatus> {
        self.status.lock().clone()
    }

    /// Sets the gauges again, in case the exporter has dropped them as idle.
    pub(super) fn refresh(&self) {
        if let Some(status) = &*self.status.lock() {
            metrics::gateway(status);
        }
    }

    /// Takes a report, unless a later one has already arrived.
    pub(super) fn set(&self, status: &GatewayStatus) {
        if status.version <= self.version.load(Relaxed) {
            return;
        }
        // The gauges are set under the lock, so that they cannot disagree with the snapshot.
        let mut latest = self.status.lock();
        if self.version.fetch_max(status.version, Relaxed) < status.version {
            *latest = Some(status.clone());
            metrics::gateway(status);
        }
    }
}
