//! The calls that keep a route's health on Redis.

use super::{
    entry::MEMORY,
    evidence::Failure,
    health::{Health, Status},
};
use crate::{
    store::{
        Call,
        KeyType::{List, Set, SortedSet, State},
        Reply, Script,
    },
    util::host::Host,
};

/// How many hex digits of a session's id make the number of its exit.
const EXIT_DIGITS: usize = 8;

static HEALTH: Script = Script::new(
    &[
        ("health:", State),
        ("failures:", List),
        ("open-routes", Set),
    ],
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

/// The failures that 0.1.0 listed, each as a session's id (possibly empty), a space, and the cause.
pub(super) fn old_failures(reply: &Reply) -> impl Iterator<Item = Failure> {
    reply.texts("old_failure").map(|line| {
        let (session, cause) = line.split_once(' ').unwrap_or_default();
        let digits = session.get(..EXIT_DIGITS).unwrap_or_default();
        Failure {
            cause: cause.to_owned(),
            exit: u32::from_str_radix(digits, 16).ok(),
            ..Failure::default()
        }
    })
}

/// Asks to send a route's one probe. The caller adds its lease's `id`, and the `timeout`.
pub(super) fn probe(host: &Host, country: &str) -> Call {
    PROBE
        .call(host.as_str())
        .qualified(country)
        .arg("lifetime", MEMORY.as_secs())
}
