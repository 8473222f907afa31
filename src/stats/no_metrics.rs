//! A no-op exporter, for builds without the `metrics` feature.

use super::figures::{Outcome, Sample};
use crate::{
    RouteState,
    attempt::{DialReport, LookalikeEvent, Saving},
    gateway::status::GatewayStatus,
};

pub(super) fn gateway(_: &GatewayStatus) {}

pub(super) fn tier(_: &str, _: u64, _: u64) {}

pub(super) struct Labels;

impl Labels {
    pub(super) fn new(_: usize) -> Self {
        Self
    }

    pub(super) fn meters(&self, _: &str, _: &str) -> Meters {
        Meters
    }
}

pub(super) struct Meters;

impl Meters {
    pub(super) fn count(&self, _: &Sample) {}
    pub(super) fn request(&self, _: Outcome) {}
    pub(super) fn queued(&self, _: usize) {}
    pub(super) fn estimated_bytes(&self, _: u64) {}
    pub(super) fn dial(&self, _: &DialReport) {}
    pub(super) fn lookalike(&self, _: LookalikeEvent) {}
    pub(super) fn saving(&self, _: &Saving) {}
    pub(super) fn route(&self, _: RouteState) {}
    pub(super) fn pace(&self, _: Option<f64>) {}
    pub(super) fn bytes(&self, _: u64) {}
}
