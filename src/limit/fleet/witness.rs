//! Notices that Redis has lost a host's keys, by asking it for what it has recently stored.

use super::scripts;
use crate::{
    store::{Call, Epoch, Fleet, Reply},
    util::host::Host,
};

/// The latest slot that this worker was granted on a host.
#[derive(Clone)]
pub(in crate::limit) struct Witness {
    slot: String,
    /// On Redis's clock.
    granted_at: f64,
    /// The gate's stamp at that time.
    stamp: f64,
    /// The epoch in which the slot was asked for. In any later one, a loss is already known.
    epoch: Epoch,
}

impl Witness {
    pub(super) fn new(slot: &str, grant: &Reply, epoch: Epoch) -> Self {
        Self {
            slot: slot.to_owned(),
            granted_at: grant.number("now"),
            stamp: grant.number("stamp"),
            epoch,
        }
    }

    /// Makes a call of `admit.lua` check the witness too.
    pub(super) fn add_to(&self, call: Call) -> Call {
        call.arg("witness", &self.slot)
            .arg("witness_at", self.granted_at)
            .arg("witness_stamp", self.stamp)
    }

    /// Whether the reply to that call shows an eviction.
    pub(super) fn shows_eviction(&self, reply: &Reply, fleet: &Fleet) -> bool {
        // A slot is no longer held from before its release is sent, so a release is never
        // mistaken for an eviction.
        let lost_slot = reply.bytes("lost_slot").is_some() && fleet.holds(&self.slot);
        let lost_gate = reply.bytes("lost_gate").is_some();
        (lost_slot || lost_gate) && self.epoch == fleet.epoch()
    }
}

/// Stops sharing. If the gate is unchanged, it gets a new stamp, so that workers which held no slot
/// notice too.
pub(super) fn report_eviction(fleet: &Fleet, host: &Host, reply: &Reply) {
    if reply.bytes("lost_gate").is_none() {
        fleet.post(scripts::restamp(host), None, |_| {});
    }
    fleet.note_eviction();
}
