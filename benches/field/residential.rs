//! Exits that are as slow as residential ones, and quick ones in a datacenter.
//!
//! The quantiles are those of US exits in Floppydata's Residential Proxy Benchmark 2026 (CC BY 4.0).

use std::collections::HashMap;

use crate::support::exits::{Connect, Exit};

/// The standard normal scores of p50, p90, p95 and p99.
const SCORES: [f64; 4] = [0.0, 1.2816, 1.6449, 2.3263];
/// Seconds for TCP, CONNECT and TLS.
const SETUP: [f64; 4] = [0.505, 1.537, 4.758, 5.401];
/// Seconds from then to the first byte: a round trip, and the site's time.
const FIRST_BYTE: [f64; 4] = [0.165, 0.336, 0.425, 1.0];
pub const SITE_TIME: f64 = 0.03;
/// The share of exits that fail. Half of them answer 502, and half never answer.
const FAILURES: f64 = 0.006;

/// Bytes a second: the range of most exits, and of the share that is far slower. These are assumed.
const BANDWIDTH: [f64; 2] = [0.2e6, 2e6];
const SLOW_BANDWIDTH: [f64; 2] = [5e3, 20e3];
const SLOW_SHARE: f64 = 0.03;

/// The address that the site sees for any datacenter exit.
pub const DATACENTER: u32 = 0;

pub fn datacenter(_: &Connect) -> Exit {
    Exit::after(0.05)
        .round_trip(0.05)
        .bandwidth(10e6)
        .address(DATACENTER)
}

/// Returns a seeded source of exits. A sticky session keeps its exit.
pub fn exits(seed: u64) -> impl FnMut(&Connect) -> Exit + Send {
    let mut dice = fastrand::Rng::with_seed(seed);
    let mut sessions = HashMap::new();
    move |connect| {
        if let Some(known) = sessions.get(&connect.username) {
            return *known;
        }
        let round_trip = round_trip(&mut dice);
        // The TLS handshake takes one round trip of the set-up.
        let setup = (draw(SETUP, &mut dice) - round_trip).max(0.0);
        let exit = match dice.f64() / FAILURES {
            ..0.5 => Exit::hanging(),
            ..1.0 => Exit::after(setup).status(502),
            _ => Exit::after(setup)
                .round_trip(round_trip)
                .bandwidth(bandwidth(&mut dice)),
        };
        if connect.username.contains("-sid-") {
            sessions.insert(connect.username.clone(), exit);
        }
        exit
    }
}

fn bandwidth(dice: &mut fastrand::Rng) -> f64 {
    let [low, high] = if dice.f64() < SLOW_SHARE {
        SLOW_BANDWIDTH
    } else {
        BANDWIDTH
    };
    low * (high / low).powf(dice.f64())
}

fn round_trip(dice: &mut fastrand::Rng) -> f64 {
    (draw(FIRST_BYTE, dice) - SITE_TIME).max(0.0)
}

/// Draws from a distribution that is log-normal between its `quantiles`, and beyond them.
fn draw(quantiles: [f64; 4], dice: &mut fastrand::Rng) -> f64 {
    let radius = (-2.0 * (1.0 - dice.f64()).ln()).sqrt();
    let score = radius * (std::f64::consts::TAU * dice.f64()).cos();
    let at = SCORES[1..3].iter().filter(|knot| score > **knot).count();
    let along = (score - SCORES[at]) / (SCORES[at + 1] - SCORES[at]);
    quantiles[at] * (quantiles[at + 1] / quantiles[at]).powf(along)
}
