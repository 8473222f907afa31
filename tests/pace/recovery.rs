//! No incident or stray refusal leaves a host slow for long.

use crate::{
    crawl::{Crawl, Refusal, SEEDS, Stack, Tally, Work},
    site::*,
};

const BARE: Refusal = Refusal::Status(429);
const INCIDENT_STARTS: f64 = 120.0;

/// Seconds from `end` to the start of the first ten that reach 80% of `pace`, and stay there for a
/// minute on average.
fn recovery(tally: &Tally, end: f64, pace: f64) -> f64 {
    let is_back = |after: &f64| {
        let reaches = |length| tally.pace(end + after, end + after + length) >= 0.8 * pace;
        reaches(10.0) && reaches(60.0)
    };
    (0..900)
        .map(f64::from)
        .find(is_back)
        .unwrap_or(f64::INFINITY)
}

/// The longest recovery of a site that allows 20 a second, after an incident of `length` seconds.
fn worst_recovery(limit: Refusal, length: f64, incident: impl Fn(u64) -> (Rule, Refusal)) -> f64 {
    let end = INCIDENT_STARTS + length;
    let stacks = |seed| [Stack::LimiterAlone, Stack::Rotating].map(|stack| (seed, stack));
    let runs = SEEDS.flat_map(stacks).map(|(seed, stack)| {
        let crawl = Crawl {
            stack,
            seconds: end + 600.0,
            ..Crawl::new(seed)
        };
        let (rule, refusal) = incident(seed);
        let incident = (during(INCIDENT_STARTS, end, rule), refusal);
        recovery(
            &crawl.run([incident, (bucket(20.0, 10.0), limit)]),
            end,
            20.0,
        )
    });
    runs.fold(0.0, f64::max)
}

#[test]
fn stray_refusals_never_hold_up_a_client_that_asks_little() {
    const HOURS: f64 = 6.0;
    for seed in SEEDS {
        let times: Vec<_> = (0..(HOURS * 7200.0) as u32)
            .map(|n| f64::from(n) / 2.0)
            .collect();
        let pages = times.len() as f64;
        let crawl = Crawl {
            seconds: HOURS * 3600.0,
            work: Work::At(times),
            ..Crawl::new(seed)
        };
        let refusal = [BARE, Refusal::RetryAfter][seed as usize % 2];
        let tally = crawl.run([(noise(0.02, seed), refusal)]);
        let done = tally.delivered as f64 / pages;
        let wait = tally.longest_wait;
        println!(
            "2% strays, {refusal:?}: {:.2}% done, longest wait {wait:.0} s",
            100.0 * done
        );
        assert!(done >= 0.99 && wait <= 120.0);
    }
}

#[test]
fn a_minute_in_which_half_is_refused_is_soon_forgotten() {
    for refusal in [BARE, Refusal::Status(503)] {
        let seconds = worst_recovery(refusal, 60.0, |seed| (noise(0.5, seed), refusal));
        println!("half get {refusal:?} for a minute: back after {seconds} s");
        assert!(seconds <= 180.0);
    }
}

#[test]
fn five_minutes_of_long_waits_are_soon_forgotten() {
    let seconds = worst_recovery(BARE, 300.0, |_| {
        let mut slow = bucket(0.5, 1.0);
        let rule: Rule = Box::new(move |arrival| slow(arrival).map_err(|_| 60.0));
        (rule, Refusal::RetryAfter)
    });
    println!("0.5 a second with Retry-After: 60: back after {seconds} s");
    assert!(seconds <= 480.0);
}

#[test]
fn an_outage_is_soon_forgotten() {
    for length in [20.0, 300.0] {
        let down = |_| (refusing(|_| true), Refusal::Status(503));
        let seconds = worst_recovery(Refusal::Status(503), length, down);
        println!("an outage of {length} s: back after {seconds} s");
        assert!(seconds <= 120.0);
    }
}

#[test]
fn strays_in_a_quiet_time_do_not_slow_the_next_batch() {
    const BATCH: usize = 10_000;
    let runs = SEEDS.map(|seed| {
        // The batch comes from 1 to 8 quiet requests after the second stray.
        let quiet = 20 + seed as u32;
        let batch_at = 5.0 * f64::from(quiet);
        let times = (0..quiet)
            .map(|n| 5.0 * f64::from(n))
            .chain([batch_at; BATCH]);
        let crawl = Crawl {
            latency: [0.02, 0.15][seed as usize % 2],
            work: Work::At(times.collect()),
            ..Crawl::new(seed)
        };
        let mut strays = vec![9, 19];
        let stray = refusing(move |arrival| {
            let before = strays.len();
            strays.retain(|page| *page != arrival.page);
            strays.len() < before
        });
        let tally = crawl.run([(stray, BARE)]);
        assert_eq!(tally.delivered, BATCH + quiet as usize);
        (tally.finished - batch_at) / (BATCH as f64 / crawl.unpaced())
    });
    let worst = runs.fold(0.0, f64::max);
    println!("a batch after two strays: {worst:.2} times as long as unpaced");
    assert!(worst <= 1.5);
}
