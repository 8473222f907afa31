//! Sites that are drawn at random, so that the controller cannot be fitted to a few.

use fastrand::Rng;

use crate::{
    crawl::{Crawl, Refusal, Stack, Worst},
    site::*,
};

/// Sets the first seed, to draw other sites.
const FIRST_SEED: &str = "PACE_SEED";

/// A limit that the crawl could exceed, what it is called, and the pages a second that it allows.
fn draw_limit(dice: &mut Rng, crawl: &Crawl) -> (Rule, String, f64) {
    let rate = (crawl.unpaced() / spread(dice, 1.5, 20.0)).clamp(1.0, 60.0);
    match dice.u8(..4) {
        0 => {
            let most = dice.usize(1..=crawl.concurrency / 2).min(12);
            let rate = most as f64 / crawl.latency;
            (at_once(most), format!("{most} at once"), rate)
        }
        1 => {
            let length = spread(dice, 2.0, 30.0);
            let most = (rate * length).ceil();
            let rule = match dice.bool() {
                true => fixed_window(most as u32, length),
                false => sliding_window(most as usize, length),
            };
            (rule, format!("{most} in {length:.0} s"), most / length)
        }
        _ => {
            let burst = spread(dice, 3.0, 50.0).max(rate * crawl.latency * crawl.on_the_way);
            let name = format!("{rate:.1} a second, burst {burst:.0}");
            (bucket(rate, burst), name, rate)
        }
    }
}

fn crawl_random_site(seed: u64, seconds: f64) -> Worst {
    let mut dice = Rng::with_seed(seed);
    let crawl = Crawl {
        stack: dice.choice([Stack::Rotating, Stack::Sticky]).unwrap(),
        concurrency: spread(&mut dice, 4.0, 65.0) as usize,
        latency: spread(&mut dice, 0.05, 0.8),
        on_the_way: spread(&mut dice, 0.05, 0.5),
        jitter: 0.6 * dice.f64(),
        seconds,
        ..Crawl::new(seed)
    };
    let refusals = [503, 403, 429, 502].map(Refusal::Status);
    let refusals: Vec<_> = refusals.into_iter().chain([Refusal::Reset]).collect();
    let refusal = dice.choice(refusals).unwrap();
    let (limit, name, tolerated) = draw_limit(&mut dice, &crawl);
    let tally = crawl.run([(limit, refusal)]);
    let found = Worst {
        share: tally.pace(0.0, seconds) / tolerated,
        cost: tally.requests_a_page(),
    };
    println!(
        "seed {seed}: {name}, {refusal:?}, {:?}, {} slots, {:.0} ms: {found}, {} lost",
        crawl.stack,
        crawl.concurrency,
        1000.0 * crawl.latency,
        tally.lost,
    );
    Worst {
        share: if tally.lost == 0 { found.share } else { 0.0 },
        ..found
    }
}

fn crawl_random_sites(offset: u64, count: u64, seconds: f64) -> Worst {
    let first = offset + std::env::var(FIRST_SEED).map_or(0, |seed| seed.parse().unwrap());
    let seeds = first..first + count;
    let worst = Worst::of(seeds.map(|seed| crawl_random_site(seed, seconds)));
    println!("the worst of {count} sites, over {seconds} s: {worst}");
    worst
}

#[test]
fn any_limit_is_found_in_ten_minutes_with_no_page_lost() {
    assert!(crawl_random_sites(0, 40, 600.0).reaches(0.6, 1.12));
}

#[test]
fn it_is_kept_for_hours() {
    assert!(crawl_random_sites(40, 8, 2.0 * 3600.0).reaches(0.75, 1.12));
}

#[test]
fn noise_does_not_add_up_over_hours() {
    for (failing, seed) in [0.01, 0.03, 0.08, 0.15, 0.35].into_iter().zip(0..) {
        let crawl = Crawl {
            stack: Stack::LimiterAlone,
            latency: 0.4,
            on_the_way: 1.0,
            seconds: 3.0 * 3600.0,
            ..Crawl::new(seed)
        };
        let tally = crawl.run([(noise(failing, seed), Refusal::Status(403))]);
        let share = tally.requests as f64 / crawl.seconds / crawl.unpaced();
        println!(
            "no limit, {failing} fail, for three hours: {:.0}%",
            100.0 * share
        );
        assert!(share >= 0.93);
    }
}
