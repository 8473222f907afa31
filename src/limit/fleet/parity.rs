//! Feeds the same random events to the gate in Rust and to the one in Lua, and compares them.

#[allow(dead_code, unreachable_pub, reason = "the suite uses the rest")]
#[path = "../../../tests/support/servers.rs"]
mod servers;

use std::time::Duration;

use fastrand::Rng;

use super::scripts::{self, HORIZON};
use crate::{
    Limit, Redis,
    limit::{
        gate::{Allowance, Decision, Gate, Report, StatedQuota, Ticket},
        settings::LimitValues,
    },
    settings::Settings,
    store::{Call, Reply},
    util::host::Host,
};

const SEEDS: u64 = 30;
const EVENTS: usize = 400;
/// The longest that `admit.lua` tells a waiter to sleep.
const POLL: f64 = 0.5;

struct Pair {
    dice: Rng,
    redis: Redis,
    host: Host,
    gate: Gate,
    limit: LimitValues,
    /// The requests that have a slot, by the id of its lease.
    open: Vec<(String, Ticket)>,
    now: f64,
}

#[track_caller]
fn assert_near(lua: f64, rust: f64) {
    assert!((lua - rust).abs() < 1e-6, "Lua has {lua}, and Rust {rust}");
}

fn random_limit(dice: &mut Rng) -> LimitValues {
    let limit = Limit::new()
        .concurrency(dice.usize(1..6))
        .rate(dice.choice([0.7, 3.0, 31.0, f64::INFINITY]).unwrap())
        .burst(dice.u32(1..4))
        .adaptive(dice.u8(..5) > 0)
        .follow_quota(dice.u8(..4) > 0)
        .max_pause(Duration::from_secs(2));
    limit.resolve().unwrap()
}

fn random_report(dice: &mut Rng) -> Report {
    let seconds = dice.f64().powi(3) * 3.0;
    match dice.u8(..20) {
        0..6 => Report::Answered(None),
        6..12 => Report::Answered(Some(StatedQuota {
            left: dice.u32(..6),
            reset: seconds,
        })),
        12..15 => Report::Pause {
            wait: if dice.bool() { seconds } else { 0.0 },
            refuse_for: if dice.u8(..8) == 0 { 1.0 } else { 0.0 },
        },
        15..19 => Report::Unsent,
        _ => Report::Nothing,
    }
}

impl Pair {
    async fn run(&self, call: Call) -> Reply {
        let call = call.arg("now", self.now);
        self.redis.try_run(&call).await.unwrap()
    }

    /// Returns the status that both returned.
    async fn admit(&mut self, id: String) -> String {
        let reply = self.run(scripts::admit(&self.host, &id, &self.limit)).await;
        let open = self.open.len();
        let now = self.now;
        let (status, wait) = match self.gate.decide(&self.limit, open, now) {
            Decision::Go => ("go", 0.0),
            Decision::WaitUntil(at) if at <= now + HORIZON => ("go", at - now),
            Decision::WaitUntil(at) => ("wait", (at - now - HORIZON).min(POLL)),
            Decision::WaitForSlot => ("wait", POLL),
            Decision::PausedUntil(at) => ("paused", at - now),
            Decision::Refuse { come_back } => ("refused", come_back - now),
        };
        assert_eq!(reply.text("status"), status);
        assert_near(reply.number("wait"), wait);
        if status == "go" {
            let ours = self.gate.send(open, now + wait);
            let theirs = scripts::ticket(&reply);
            assert_near(theirs.at, ours.at);
            assert_eq!(
                Ticket {
                    at: ours.at,
                    ..theirs
                },
                ours
            );
            self.open.push((id, ours));
        } else {
            self.settle(&id, Ticket::default(), Report::Nothing).await;
        }
        status.to_owned()
    }

    async fn settle(&mut self, id: &str, ticket: Ticket, report: Report) {
        let call = scripts::settle(&self.host, ticket, report, Some(id), &self.limit);
        let reply = self.run(call).await;
        let pause = (self.gate).settle(&self.limit, ticket.number, report, self.now);
        assert_eq!(reply.optional_number("pause"), pause);
    }

    async fn allow(&mut self, written_before: bool) {
        let allowance = Allowance {
            rate: self.dice.bool().then(|| 0.5 + self.dice.f64() * 40.0),
            slots: self.dice.bool().then(|| self.dice.usize(1..5)),
        };
        let call = scripts::publish(&self.host, allowance)
            .arg("expected", if written_before { "any" } else { "" })
            .arg("state", "any");
        assert_eq!(self.run(call).await.bytes("state"), None);
        self.gate.allow(allowance, self.now);
    }
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn the_gate_in_lua_decides_as_the_one_in_rust_does() {
    let server = servers::RedisServer::start();
    let day = Duration::from_secs(86_400);
    let builder = Redis::builder(&server.url()).timeout(day).claim_ttl(day);
    let redis = builder.connect().await.unwrap();
    let mut statuses = std::collections::BTreeSet::new();
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut dice = Rng::with_seed(seed);
        let mut pair = Pair {
            limit: random_limit(&mut dice),
            dice,
            redis: redis.clone(),
            host: Host::parse(&format!("seed{seed}.test")).unwrap(),
            gate: Gate::default(),
            open: Vec::new(),
            now: 1000.0,
        };
        pair.allow(false).await;
        for event in 0..EVENTS {
            pair.now += pair.dice.f64().powi(4) * 0.6;
            match pair.dice.u8(..40) {
                0 => pair.limit = random_limit(&mut pair.dice),
                1..4 => pair.allow(true).await,
                4..20 if !pair.open.is_empty() => {
                    let (id, ticket) = pair.open.remove(pair.dice.usize(..pair.open.len()));
                    let report = random_report(&mut pair.dice);
                    pair.settle(&id, ticket, report).await;
                }
                _ => {
                    statuses.insert(pair.admit(format!("w:{event}")).await);
                }
            }
        }
    }
    assert!(statuses.iter().eq(["go", "paused", "refused", "wait"]));
}
