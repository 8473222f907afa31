//! Nothing hangs, under any mix of limits, broken URLs and outages.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use http::Request;
use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tower::{Layer, ServiceExt};
use tower_egress::{
    test_util::{Mock, Reply},
    *,
};

use crate::{crawl::Refusal, site::*};

const HOURS: f64 = 2.0;
/// Bounds the cost of a fast site. Its callers then pause, so that the run still lasts for hours.
const MOST_PAGES: u64 = 4000;
/// The limiter's probes of a silent host are at most 8 s apart, and a page takes up to 1 s.
const PROBE_INTERVAL: f64 = 10.0;

fn broken_urls(share: f64) -> Rule {
    refusing(move |arrival| Rng::with_seed(arrival.page).f64() < share)
}

/// A limit, some URLs that always fail, and up to three outages.
fn draw_rules(dice: &mut Rng) -> Vec<(Rule, Refusal)> {
    let refusals = [429, 429, 503, 403].map(Refusal::Status);
    let refusals = [&refusals[..], &[Refusal::RetryAfter, Refusal::Reset]].concat();
    let mut rules = Vec::new();
    for _ in 0..dice.u8(..4) {
        let start = dice.f64() * HOURS * 3600.0;
        let end = start + spread(dice, 1.0, 600.0);
        let refusal = refusals[dice.usize(..refusals.len())];
        rules.push((during(start, end, refusing(|_| true)), refusal));
    }
    let broken = dice.choice([0.0, 0.01, 0.3]).unwrap();
    let status = dice.choice([500, 403, 404]).unwrap();
    rules.push((broken_urls(broken), Refusal::Status(status)));

    let rate = spread(dice, 0.3, 50.0);
    let window = spread(dice, 2.0, 200.0);
    let limit = match dice.u8(..4) {
        0 => at_once(dice.usize(1..8)),
        1 => bucket(rate, spread(dice, 1.0, 50.0)),
        2 => fixed_window((rate * window).ceil() as u32, window),
        _ => sliding_window((rate * window).ceil() as usize, window),
    };
    rules.push((limit, refusals[dice.usize(..refusals.len())]));
    rules
}

/// What the site knows, in seconds since the start.
#[derive(Default)]
struct Log {
    last_request: f64,
    paused_until: f64,
}

fn site(mut rules: Vec<(Rule, Refusal)>, latency: f64, log: Arc<Mutex<Log>>) -> Mock {
    let start = Instant::now();
    let site = Mock::new(move |hit| {
        let arrival = Arrival {
            now: (hit.at - start).as_secs_f64(),
            serving: hit.others_open,
            page: hit.path[1..].parse().unwrap(),
        };
        let mut log = log.lock();
        log.last_request = arrival.now;
        let mut rules = rules.iter_mut();
        let refused = rules.find_map(|(rule, refusal)| Some((rule(arrival).err()?, *refusal)));
        let reply = match refused {
            None => Reply::ok("a page"),
            Some((_, Refusal::Status(status))) => Reply::status(status),
            Some((_, Refusal::Reset)) => Reply::reset(),
            Some((wait, Refusal::RetryAfter)) => {
                log.paused_until = log.paused_until.max(arrival.now + wait.ceil());
                Reply::rate(&wait.ceil().to_string())
            }
        };
        reply.after(latency)
    });
    site.without_log()
}

/// Fetches every `step`th page from `first`, in batches that are spread over the hours.
async fn call(client: Egress<Mock>, first: u64, step: u64) {
    let start = Instant::now();
    for page in (first..MOST_PAGES).step_by(step as usize) {
        let batch = page / (MOST_PAGES / 2);
        let due = Duration::from_secs_f64(batch as f64 * HOURS * 1800.0);
        tokio::time::sleep_until(start + due).await;
        let request = Request::get(format!("https://shop.test/{page}"));
        let request = request.body(String::new()).unwrap();
        let result = client.clone().oneshot(request).await;
        if let Some(wait) = result.err().and_then(|error| error.retry_after()) {
            sleep(wait).await;
        }
    }
}

/// Runs `callers` to their end. Panics at a silence that no pause or pace explains. A route that is
/// open explains none, since its requests leave the queue.
async fn crawl(name: &str, rules: Vec<(Rule, Refusal)>, latency: f64, callers: u64, lease: Lease) {
    let start = Instant::now();
    let log = Arc::<Mutex<Log>>::default();
    let gateway = Gateway::new("http://127.0.0.1:1", "account", "password").unwrap();
    let egress = EgressLayer::with_auth(GatewayAuthLayer::new(gateway).default_lease(lease));
    let client = egress.layer(site(rules, latency, log.clone()));
    let calls = (0..callers).map(|first| call(client.clone(), first, callers));
    let mut calls: JoinSet<()> = calls.collect();

    let mut last_empty: f64 = 0.0;
    while !calls.is_empty() {
        sleep(Duration::from_secs(5)).await;
        while let Some(ended) = calls.try_join_next() {
            ended.unwrap();
        }
        let now = start.elapsed().as_secs_f64();
        assert!(now < 10.0 * HOURS * 3600.0, "{name}: some never ended");
        let snapshot = egress.snapshot();
        let Some(host) = snapshot.hosts().iter().find(|host| host.queued() > 0) else {
            last_empty = now;
            continue;
        };
        let log = log.lock();
        let silence = now - last_empty.max(log.last_request).max(log.paused_until);
        let explained = host.pace().map_or(0.0, f64::recip) + PROBE_INTERVAL;
        assert!(
            silence <= explained,
            "{name}: at {now} s, {} wait, and nothing was sent for {silence:.0} s",
            host.queued()
        );
    }
}

fn with_a_thousand_waiting(latency: f64, rules: impl Fn() -> Vec<(Rule, Refusal)>) {
    for seed in 0..4 {
        let name = format!("seed {seed}");
        on_paused_clock(
            seed,
            crawl(&name, rules(), latency, 1000, Lease::rotating()),
        );
    }
}

#[test]
fn a_queue_keeps_moving_under_a_long_window_that_states_no_wait() {
    with_a_thousand_waiting(0.002, || {
        vec![(fixed_window(40, 60.0), Refusal::Status(429))]
    });
}

#[test]
fn a_queue_keeps_moving_with_hundreds_of_retries_at_its_front() {
    with_a_thousand_waiting(0.002, || {
        vec![
            (broken_urls(0.3), Refusal::Status(500)),
            (bucket(50.0, 20.0), Refusal::Status(429)),
        ]
    });
}

#[test]
fn every_request_ends_and_every_silence_is_explained() {
    let seeds = std::env::var("PROGRESS_SEEDS").map_or(28, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let mut dice = Rng::with_seed(seed);
        let rules = draw_rules(&mut dice);
        let latency = spread(&mut dice, 0.002, 1.0);
        let callers = match seed % 4 {
            0 => 2000,
            1 => dice.u64(300..2000),
            2 => spread(&mut dice, 2.0, 300.0) as u64,
            _ => dice.u64(1..3),
        };
        let leases = [Lease::rotating(), Lease::sticky("s"), Lease::pooled("p")];
        let lease = dice.choice(leases).unwrap();
        let name = format!("seed {seed}");
        on_paused_clock(seed, crawl(&name, rules, latency, callers, lease));
    }
}
