//! Ten simulated minutes of the real layer against sites that do not state their tolerance.
//!
//! `cargo test --test suite pace:: -- --nocapture` prints the figures.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::prelude::*;

const MINUTES: f64 = 600.0;

/// Given the time, accepts a request or gives the seconds until it would.
type Tolerance = Box<dyn FnMut(f64) -> Result<(), f64> + Send>;

fn bucket(rate: impl Fn(f64) -> f64 + Send + 'static, burst: f64) -> Tolerance {
    let (mut tokens, mut last) = (burst, 0.0);
    Box::new(move |now| {
        (tokens, last) = (burst.min(tokens + (now - last) * rate(now)), now);
        if tokens < 1.0 {
            return Err((1.0 - tokens) / rate(now));
        }
        tokens -= 1.0;
        Ok(())
    })
}

fn fixed_window(most: u32, length: f64) -> Tolerance {
    let (mut ends, mut count) = (0.0, 0);
    Box::new(move |now| {
        if now >= ends {
            (ends, count) = (((now / length).floor() + 1.0) * length, 0);
        }
        count += 1;
        if count <= most {
            Ok(())
        } else {
            Err(ends - now)
        }
    })
}

fn sliding_window(most: usize, length: f64) -> Tolerance {
    let mut accepted = VecDeque::new();
    Box::new(move |now| {
        while accepted.front().is_some_and(|at| at + length <= now) {
            accepted.pop_front();
        }
        if accepted.len() >= most {
            return Err(accepted[0] + length - now);
        }
        accepted.push_back(now);
        Ok(())
    })
}

/// Going over earns a ban of two seconds, which each request during it starts again.
fn penalty_box(mut inner: Tolerance) -> Tolerance {
    let mut banned_until = 0.0;
    Box::new(move |now| {
        if now >= banned_until && inner(now).is_ok() {
            return Ok(());
        }
        banned_until = now + 2.0;
        Err(2.0)
    })
}

fn noise(share: f64, seed: u64) -> Tolerance {
    let mut dice = fastrand::Rng::with_seed(seed);
    Box::new(move |_| if dice.f64() < share { Err(1.0) } else { Ok(()) })
}

/// Gives pages a second, and requests a page. The site decides half way through the latency.
async fn crawl(site: Tolerance, says_when: bool, latency: f64, concurrency: usize) -> (f64, f64) {
    let (start, site) = (Instant::now(), Arc::new(parking_lot::Mutex::new(site)));
    let counts = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
    let tally = counts.clone();
    let transport = tower::service_fn(move |_: Request<()>| {
        let (site, tally) = (site.clone(), tally.clone());
        async move {
            sleep(secs(latency / 2.0)).await;
            let decision = site.lock()(since(start));
            tally[usize::from(decision.is_err())].fetch_add(1, Relaxed);
            sleep(secs(latency / 2.0)).await;
            let response = Response::builder().status(if decision.is_ok() { 200 } else { 429 });
            let wait = decision
                .err()
                .filter(|_| says_when)
                .map(|wait| wait.ceil() as u64);
            wait.into_iter()
                .fold(response, |r, wait| r.header("retry-after", wait))
                .body(String::new())
        }
    });
    let client = HostLimitLayer::new()
        .defaults(Limit::new().concurrency(concurrency))
        .layer(transport);
    let mut workers = tokio::task::JoinSet::new();
    for _ in 0..2 * concurrency {
        let (client, request) = (client.clone(), Request::get(URL).body(()).unwrap());
        workers
            .spawn(async move { while client.clone().oneshot(request.clone()).await.is_ok() {} });
    }
    sleep(secs(MINUTES)).await;
    let [pages, refused] = [0, 1].map(|at| counts[at].load(Relaxed) as f64);
    (pages / MINUTES, (pages + refused) / pages)
}

async fn assert_finds(name: &str, tolerated: f64, says_when: bool, site: impl Fn() -> Tolerance) {
    for latency in [0.05, 0.8] {
        // Enough slots for twice the tolerance, so that only the pace can hold it back.
        let concurrency = ((2.0 * tolerated * latency) as usize).max(8);
        let (pace, cost) = crawl(site(), says_when, latency, concurrency).await;
        let share = pace / tolerated;
        println!(
            "{name}, {latency} s: {:.0}% at {cost:.3} requests a page",
            share * 100.0
        );
        assert!(
            share >= 0.8 && cost <= 1.03,
            "{name}, {latency} s: {share} at {cost}"
        );
    }
}

macro_rules! sites {
    ($($name:ident: $tolerated:expr, $says_when:expr, $site:expr;)*) => {$(
        #[tokio::test(start_paused = true)]
        async fn $name() {
            assert_finds(stringify!($name), $tolerated, $says_when, || $site).await;
        }
    )*};
}

sites! {
    slow_bucket: 2.0, false, bucket(|_| 2.0, 5.0);
    bucket_of_20: 20.0, false, bucket(|_| 20.0, 10.0);
    bucket_of_20_with_retry_after: 20.0, true, bucket(|_| 20.0, 10.0);
    bucket_of_100_with_retry_after: 100.0, true, bucket(|_| 100.0, 100.0);
    fixed_window_with_retry_after: 20.0, true, fixed_window(60, 3.0);
    sliding_window_with_retry_after: 20.0, true, sliding_window(60, 3.0);
    sliding_window_without: 20.0, false, sliding_window(60, 3.0);
    ban_that_each_request_extends: 20.0, true, penalty_box(bucket(|_| 20.0, 10.0));
    tolerance_that_halves_then_doubles: 50.0 / 3.0, false,
        bucket(|now| if (200.0..400.0).contains(&now) { 10.0 } else { 20.0 }, 10.0);
}

async fn assert_keeps(random: f64, at_least: f64) {
    for (latency, seed) in [(0.05, 1), (0.8, 2), (0.8, 3), (0.2, 4)] {
        let (pace, cost) = crawl(noise(random, seed), false, latency, 8).await;
        let share = pace / (8.0 / latency * (1.0 - random));
        println!(
            "{random} at random, {latency} s: {:.0}% at {cost:.3} requests a page",
            share * 100.0
        );
        assert!(
            share >= at_least && cost <= 1.01 + random,
            "{latency} s: {share} at {cost}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn two_percent_of_random_refusals() {
    assert_keeps(0.02, 0.8).await;
}

#[tokio::test(start_paused = true)]
async fn five_percent_of_random_refusals() {
    assert_keeps(0.05, 0.6).await;
}
