//! The calls that keep a route's health on Redis.

use super::{
    entry::MEMORY,
    health::{Health, Status},
};
use crate::{
    store::{
        Call,
        KeyType::{Set, SortedSet, State},
        Script,
    },
    util::host::Host,
};

static HEALTH: Script = Script::new(
    &[("health:", State), ("open-routes", Set)],
    include_str!("health.lua"),
);
static PROBE: Script = Script::new(
    &[("probe:", SortedSet), ("health:", State)],
    include_str!("probe.lua"),
);

pub(super) fn offer(host: &Host, country: &str, health: &Health, now: f64) -> Call {
    let cooldown = health.open_until().map_or(0.0, |until| until - now);
    HEALTH
        .call(host.as_str())
        .qualified(country)
        .arg("country", country)
        .flag("closed", health.status(now) == Status::Closed)
        .arg("lifetime", cooldown.max(0.0) + MEMORY.as_secs_f64())
}

/// Asks to send a route's one probe. The caller adds its lease's `id`, and the `timeout`.
pub(super) fn probe(host: &Host, country: &str) -> Call {
    PROBE
        .call(host.as_str())
        .qualified(country)
        .arg("lifetime", MEMORY.as_secs())
}
