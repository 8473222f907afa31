//! The serialised form of a snapshot. Its keys are part of the API.

use std::{collections::BTreeMap, time::Duration};

use serde::{Serialize, Serializer};

use super::{Figures, Row, Snapshot, TierRow};
use crate::{
    Class, RouteState,
    attempt::{DialOutcome, LookalikeEvent},
    gateway::status::GatewayStatus,
};

#[derive(Serialize)]
struct SnapshotFields<'a> {
    hosts: &'a [Row],
    routes: &'a [Row],
    gateway: Option<GatewayFields<'a>>,
    tiers: Vec<TierFields<'a>>,
    cost: Option<f64>,
    cost_per_thousand_pages: Option<f64>,
}

#[derive(Serialize)]
struct GatewayFields<'a> {
    address: &'a str,
    state: &'static str,
    connection_limit: Option<usize>,
    barred: usize,
}

#[derive(Serialize)]
struct TierFields<'a> {
    name: &'a str,
    pages: u64,
    bytes: u64,
    cost: Option<f64>,
    gateway: Option<GatewayFields<'a>>,
}

impl<'a> From<&'a TierRow> for TierFields<'a> {
    fn from(tier: &'a TierRow) -> Self {
        Self {
            name: tier.name(),
            pages: tier.pages(),
            bytes: tier.bytes(),
            cost: tier.cost(),
            gateway: tier.status().map(GatewayFields::from),
        }
    }
}

#[derive(Serialize)]
struct RowFields<'a> {
    host: &'a str,
    country: Option<&'a str>,
    state: Option<&'static str>,
    tier: Option<&'a str>,
    queued: usize,
    pace: Option<f64>,
    learned_rate: Option<f64>,
    learned_concurrency: Option<usize>,
    total: &'a Figures,
    recent: &'a Figures,
}

#[derive(Serialize)]
struct FigureFields {
    requests: BTreeMap<&'static str, u64>,
    attempts: BTreeMap<&'static str, u64>,
    dials: BTreeMap<&'static str, u64>,
    raced_dials: u64,
    lookalikes: BTreeMap<&'static str, u64>,
    pages: u64,
    not_modified: u64,
    cache_hits: u64,
    cache_revalidations: u64,
    saved_bytes: u64,
    saved_cost: Option<f64>,
    bytes: u64,
    estimated_bytes: u64,
    success_rate: Option<f64>,
    retry_ratio: Option<f64>,
    p50_seconds: Option<f64>,
    p95_seconds: Option<f64>,
    setup_p50_seconds: Option<f64>,
    site_p50_seconds: Option<f64>,
}

impl<'a> From<&'a GatewayStatus> for GatewayFields<'a> {
    fn from(status: &'a GatewayStatus) -> Self {
        Self {
            address: status.address(),
            state: status.state().as_str(),
            connection_limit: status.connection_limit(),
            barred: status.barred(),
        }
    }
}

impl Serialize for Snapshot {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = SnapshotFields {
            hosts: self.hosts(),
            routes: self.routes(),
            gateway: self.gateway().map(GatewayFields::from),
            tiers: self.tiers().iter().map(TierFields::from).collect(),
            cost: self.cost(),
            cost_per_thousand_pages: self.cost_per_thousand_pages(),
        };
        fields.serialize(serializer)
    }
}

impl Serialize for Row {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let learned = self.learned_limit();
        let fields = RowFields {
            host: self.host(),
            country: self.country(),
            state: self.state().map(RouteState::as_str),
            tier: self.tier(),
            queued: self.queued(),
            pace: self.pace(),
            learned_rate: learned.and_then(|limit| limit.rate()),
            learned_concurrency: learned.and_then(|limit| limit.concurrency()),
            total: self.total(),
            recent: self.recent(),
        };
        fields.serialize(serializer)
    }
}

impl Serialize for Figures {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let seconds = |time: Option<Duration>| time.map(|time| time.as_secs_f64());
        let attempts = Class::ALL.map(|class| (class.as_str(), self.attempts_of(class)));
        let dials = DialOutcome::ALL.map(|outcome| (outcome.as_str(), self.dials_of(outcome)));
        let fields = FigureFields {
            requests: self.outcomes().collect(),
            attempts: attempts.into(),
            dials: dials.into(),
            raced_dials: self.raced_dials(),
            lookalikes: LookalikeEvent::ALL
                .map(|it| (it.as_str(), self.lookalikes(it)))
                .into(),
            pages: self.pages(),
            not_modified: self.not_modified(),
            cache_hits: self.cache_hits(),
            cache_revalidations: self.cache_revalidations(),
            saved_bytes: self.saved_bytes(),
            saved_cost: self.saved_cost(),
            bytes: self.bytes(),
            estimated_bytes: self.estimated_bytes(),
            success_rate: self.success_rate(),
            retry_ratio: self.retry_ratio(),
            p50_seconds: seconds(self.p50()),
            p95_seconds: seconds(self.p95()),
            setup_p50_seconds: seconds(self.setup_time(0.5)),
            site_p50_seconds: seconds(self.site_time(0.5)),
        };
        fields.serialize(serializer)
    }
}
