//! The gateway's latest status, and what each tier has carried.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::metrics;
use crate::{auth::tiers::GATEWAY, gateway::status::GatewayStatus};

/// The statistics of one [tier](crate::GatewayAuthLayer::tier), since the start.
#[derive(Clone, Debug)]
pub struct TierRow {
    name: String,
    pages: u64,
    bytes: u64,
    status: Option<GatewayStatus>,
}

impl TierRow {
    /// Its name. The dearest is `gateway`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How many validated 2xx responses it has served.
    pub fn pages(&self) -> u64 {
        self.pages
    }

    /// The bytes that it has billed.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// What they have cost, given its [price](crate::Gateway::price_per_gigabyte).
    pub fn cost(&self) -> Option<f64> {
        self.status.as_ref()?.cost_of(self.bytes as f64)
    }

    /// The state of its gateway.
    pub fn status(&self) -> Option<&GatewayStatus> {
        self.status.as_ref()
    }
}

#[derive(Default)]
pub(super) struct Gateways {
    /// The version of `dearest`. Nearly every report repeats it, and so needs no lock.
    version: AtomicU64,
    dearest: Mutex<Option<GatewayStatus>>,
    tiers: Mutex<Vec<TierRow>>,
}

impl Gateways {
    pub(super) fn dearest(&self) -> Option<GatewayStatus> {
        self.dearest.lock().clone()
    }

    pub(super) fn tiers(&self) -> Vec<TierRow> {
        self.tiers.lock().clone()
    }

    /// Sets the gauges again, in case the exporter has dropped them as idle.
    pub(super) fn refresh(&self) {
        self.dearest.lock().iter().for_each(metrics::gateway);
        let tiers = self.tiers.lock();
        tiers
            .iter()
            .filter_map(TierRow::status)
            .for_each(metrics::gateway);
    }

    /// Takes a report, unless a later one has already arrived. The gauges are set under a lock, so that
    /// they cannot disagree with the snapshot.
    pub(super) fn set(&self, status: &GatewayStatus) {
        if let Some(tier) = &status.tier {
            self.with_tier(tier, |row| {
                if row
                    .status
                    .as_ref()
                    .is_none_or(|it| it.version < status.version)
                {
                    metrics::gateway(row.status.insert(status.clone()));
                }
            });
        }
        let is_dearest = status.tier.as_deref().is_none_or(|tier| tier == GATEWAY);
        if !is_dearest || status.version <= self.version.load(Relaxed) {
            return;
        }
        let mut latest = self.dearest.lock();
        if self.version.fetch_max(status.version, Relaxed) < status.version {
            metrics::gateway(latest.insert(status.clone()));
        }
    }

    pub(super) fn count(&self, tier: &str, pages: u64, bytes: u64) {
        self.with_tier(tier, |row| {
            row.pages += pages;
            row.bytes = row.bytes.saturating_add(bytes);
        });
        metrics::tier(tier, pages, bytes);
    }

    fn with_tier(&self, name: &str, act: impl FnOnce(&mut TierRow)) {
        let mut tiers = self.tiers.lock();
        let index = tiers.binary_search_by(|row| row.name().cmp(name));
        let index = index.unwrap_or_else(|index| {
            let row = TierRow {
                name: name.to_owned(),
                pages: 0,
                bytes: 0,
                status: None,
            };
            tiers.insert(index, row);
            index
        });
        act(&mut tiers[index]);
    }
}
