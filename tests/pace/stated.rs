//! Sites that say 429, and do not say what they would tolerate.

use crate::{
    crawl::{Crawl, Refusal, Stack, Work, Worst},
    site::*,
};

const BARE: Refusal = Refusal::Status(429);
const TIMED: Refusal = Refusal::RetryAfter;

/// The limiter alone, against a site that decides half way through an even latency.
fn crawl(seed: u64, latency: f64, concurrency: usize) -> Crawl {
    Crawl {
        stack: Stack::LimiterAlone,
        concurrency,
        latency,
        on_the_way: 1.0,
        jitter: 0.0,
        ..Crawl::new(seed)
    }
}

/// `bars` has the percent of `tolerated` and the requests a page, at 50 ms and at 800 ms.
fn assert_finds(
    name: &str,
    tolerated: f64,
    site: impl Fn() -> (Rule, Refusal),
    bars: [(f64, f64); 2],
) {
    let found = [0.05, 0.8].map(|latency| {
        // Enough slots for twice the tolerance, so that only the pace can hold it back.
        let concurrency = ((2.0 * tolerated * latency) as usize).max(8);
        let crawl = crawl(0, latency, concurrency);
        let tally = crawl.run([site()]);
        Worst {
            share: tally.pace(0.0, crawl.seconds) / tolerated,
            cost: tally.requests_a_page(),
        }
    });
    println!("{name}: {} | {}", found[0], found[1]);
    for (found, (percent, cost)) in found.into_iter().zip(bars) {
        // The bars are rounded as the table is.
        assert!(
            found.reaches((percent - 0.5) / 100.0, cost + 0.0005),
            "{found}"
        );
    }
}

macro_rules! sites {
    ($($name:ident: $tolerated:expr, $site:expr, $bars:expr;)*) => {$(
        #[test]
        fn $name() {
            assert_finds(stringify!($name), $tolerated, || $site, $bars);
        }
    )*};
}

sites! {
    slow_bucket: 2.0, (bucket(2.0, 5.0), BARE), [(100.0, 1.017), (100.0, 1.021)];
    bucket_of_20: 20.0, (bucket(20.0, 10.0), BARE), [(100.0, 1.004), (99.0, 1.009)];
    bucket_of_20_with_retry_after: 20.0, (bucket(20.0, 10.0), TIMED), [(96.0, 1.003), (93.0, 1.008)];
    bucket_of_100_with_retry_after: 100.0, (bucket(100.0, 100.0), TIMED), [(100.0, 1.001), (96.0, 1.008)];
    fixed_window_with_retry_after: 20.0, (fixed_window(60, 3.0), TIMED), [(91.0, 1.007), (91.0, 1.007)];
    sliding_window_with_retry_after: 20.0, (sliding_window(60, 3.0), TIMED), [(86.0, 1.006), (89.0, 1.005)];
    sliding_window_without: 20.0, (sliding_window(60, 3.0), BARE), [(89.0, 1.004), (93.0, 1.009)];
    ban_that_each_request_extends: 20.0, (penalty_box(bucket(20.0, 10.0)), TIMED), [(90.0, 1.003), (87.0, 1.024)];
    tolerance_that_halves_then_doubles: 50.0 / 3.0, (halving(), BARE), [(94.0, 1.010), (94.0, 1.016)];
}

fn halving() -> Rule {
    let rate = |now| {
        if (200.0..400.0).contains(&now) {
            10.0
        } else {
            20.0
        }
    };
    changing_bucket(rate, 10.0)
}

#[test]
fn refusals_at_random_cost_little_of_the_pace() {
    for (random, at_least) in [(0.02, 0.965), (0.05, 0.755)] {
        let runs = [(0.05, 1), (0.8, 2), (0.8, 3), (0.2, 4)].map(|(latency, seed)| {
            let crawl = crawl(seed, latency, 8);
            let tally = crawl.run([(noise(random, seed), BARE)]);
            Worst {
                share: tally.requests as f64 / crawl.seconds / crawl.unpaced(),
                cost: tally.requests_a_page(),
            }
        });
        let worst = Worst::of(runs);
        println!("{random} of 429s at random: {worst}");
        assert!(worst.reaches(at_least, 1.01 + random), "{worst}");
    }
}

#[test]
fn urls_that_are_always_told_to_slow_down_cost_no_other_page() {
    for (seed, refusal) in [(0, BARE), (1, BARE), (2, TIMED)] {
        let crawl = Crawl {
            work: Work::At(vec![0.0; 5000]),
            seconds: 7200.0,
            ..Crawl::new(seed)
        };
        let tally = crawl.run([(refusing(|arrival| arrival.page % 10 == 3), refusal)]);
        println!(
            "one URL in ten is always {refusal:?}: done in {:.0} s",
            tally.finished
        );
        assert_eq!((tally.delivered, tally.lost), (4500, 500));
        // Each of the 2,000 refusals may ask for a pause of a second.
        assert!(tally.finished < 2500.0, "{}", tally.finished);
    }
}
