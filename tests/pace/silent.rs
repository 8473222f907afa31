//! Sites that refuse with a 5xx, a block or a reset, for a limit or for none.

use crate::{
    crawl::{Crawl, Refusal, SEEDS, Stack, Work, Worst},
    site::*,
};

const UNAVAILABLE: Refusal = Refusal::Status(503);
const BLOCK: Refusal = Refusal::Status(403);

/// Each seed's crawl, and how its site refuses. They differ in latency too.
fn crawls() -> impl Iterator<Item = (Crawl, Refusal)> {
    SEEDS.map(|seed| {
        let crawl = Crawl {
            latency: [0.05, 0.15][seed as usize / 2 % 2],
            on_the_way: [0.1, 0.3][seed as usize / 4],
            ..Crawl::new(seed)
        };
        (crawl, [UNAVAILABLE, BLOCK][seed as usize % 2])
    })
}

/// Crawls a site that has a `limit`, and blocks a share of exits too.
fn assert_finds(name: &str, blocked: f64, limit: impl Fn(&Crawl) -> (Rule, f64), bar: (f64, f64)) {
    let worst = Worst::of(crawls().map(|(crawl, refusal)| {
        let (rule, tolerated) = limit(&crawl);
        let tally = crawl.run([(rule, refusal), (noise(blocked, crawl.seed), BLOCK)]);
        // Where exits are blocked, a few pages meet four refusals by chance.
        let unlucky = if blocked > 0.0 {
            tally.delivered / 100
        } else {
            0
        };
        assert!(tally.lost <= unlucky, "{crawl:?} lost {}", tally.lost);
        Worst {
            share: tally.pace(0.0, crawl.seconds) / (tolerated * (1.0 - blocked)),
            cost: tally.requests_a_page() * (1.0 - blocked),
        }
    }));
    println!("{name}: {worst}");
    assert!(worst.reaches(bar.0, bar.1), "{worst}");
}

macro_rules! sites {
    ($($name:ident: $blocked:expr, $limit:expr, $bar:expr;)*) => {$(
        #[test]
        fn $name() {
            assert_finds(stringify!($name), $blocked, $limit, $bar);
        }
    )*};
}

sites! {
    twenty_a_second_with_a_burst_of_20: 0.0, |_| (bucket(20.0, 20.0), 20.0), (0.9, 1.05);
    twenty_a_second_with_a_burst_of_2: 0.0, |_| (bucket(20.0, 2.0), 20.0), (0.9, 1.05);
    one_a_second: 0.0, |_| (bucket(1.0, 2.0), 1.0), (0.8, 1.1);
    sixty_in_each_three_seconds: 0.0, |_| (fixed_window(60, 3.0), 20.0), (0.85, 1.05);
    sixty_in_any_three_seconds: 0.0, |_| (sliding_window(60, 3.0), 20.0), (0.85, 1.05);
    six_hundred_in_each_minute: 0.0, |_| (fixed_window(600, 60.0), 10.0), (0.8, 1.05);
    three_at_once: 0.0, |crawl| (at_once(3), 3.0 / crawl.latency), (0.85, 1.05);
    twenty_a_second_with_a_fifth_of_exits_blocked: 0.2, |_| (bucket(20.0, 20.0), 20.0), (0.8, 1.1);
}

fn assert_stays_fast(failing: f64, stack: Stack, at_least: f64) {
    let worst = Worst::of(crawls().map(|(mut crawl, refusal)| {
        crawl.stack = stack;
        crawl.on_the_way = 1.0;
        crawl.latency *= [1.0, 5.0][crawl.seed as usize / 4];
        let tally = crawl.run([(noise(failing, crawl.seed), refusal)]);
        Worst {
            share: tally.requests as f64 / crawl.seconds / crawl.unpaced(),
            cost: tally.requests_a_page() * (1.0 - failing),
        }
    }));
    println!("no limit, {failing} fail, {stack:?}: {worst}");
    assert!(worst.share >= at_least, "{worst}");
}

#[test]
fn five_percent_of_noise_is_no_limit() {
    assert_stays_fast(0.05, Stack::LimiterAlone, 0.9);
    assert_stays_fast(0.05, Stack::Rotating, 0.9);
}

#[test]
fn a_quarter_of_noise_is_no_limit() {
    assert_stays_fast(0.25, Stack::LimiterAlone, 0.85);
    assert_stays_fast(0.25, Stack::Rotating, 0.85);
}

#[test]
fn nearly_half_of_noise_is_no_limit() {
    // The breaker would rightly open now and then at this share.
    assert_stays_fast(0.45, Stack::LimiterAlone, 0.75);
}

#[test]
fn once_refusals_prove_to_be_noise_their_retries_are_budgeted() {
    const PAGES: usize = 2000;
    /// Retries are free until the first step has proved useless. With no budget, there would be 500.
    const FREE: f64 = 100.0;
    for (mut crawl, _) in crawls() {
        crawl.work = Work::At(vec![0.0; PAGES]);
        crawl.latency /= 2.0;
        let tally = crawl.run([(noise(0.2, crawl.seed), UNAVAILABLE)]);
        let budget = 0.1 * PAGES as f64 + 20.0 + tally.finished;
        let retries = (tally.requests - PAGES) as f64;
        assert!(retries <= budget + FREE, "{retries}, seed {}", crawl.seed);
    }
}

#[test]
fn no_page_is_lost_while_a_fast_sites_limit_is_first_measured() {
    for (mut crawl, refusal) in crawls() {
        crawl.latency /= 10.0;
        crawl.seconds = 5.0;
        for share in [0.5, 0.65, 0.8] {
            let tally = crawl.run([(bucket(share * crawl.unpaced(), 10.0), refusal)]);
            assert_eq!(tally.lost, 0, "{share} of {crawl:?}");
        }
    }
}

#[test]
fn a_limit_that_speaks_with_blocks_is_not_pushed_through_on_new_exits() {
    let most = crawls().map(|(mut crawl, _)| {
        crawl.stack = Stack::Sticky;
        let tally = crawl.run([(bucket(20.0, 20.0), BLOCK)]);
        assert!(
            tally.lost == 0 && tally.pace(0.0, crawl.seconds) >= 18.0,
            "{crawl:?}"
        );
        tally.exits.len()
    });
    let most = most.max().unwrap();
    println!("a sticky lease under a limit that blocks: {most} exits in ten minutes");
    assert!(most <= 10);
}

#[test]
fn a_broken_section_costs_no_other_page() {
    for (mut crawl, _) in crawls() {
        for (first, length) in [(0, 15), (3, 12), (5000, 10), (5000, 15), (2000, 300)] {
            crawl.work = Work::At(vec![0.0; 10_000]);
            let broken = refusing(move |arrival| (first..first + length).contains(&arrival.page));
            let tally = crawl.run([(broken, Refusal::Status(500))]);
            let delivered = tally.delivered as u64;
            assert_eq!(
                delivered,
                10_000 - length,
                "{first}, {length}, seed {}",
                crawl.seed
            );
            assert!(
                tally.finished <= 60.0 + 1.2 * 10_000.0 / crawl.unpaced(),
                "{first}, {length}: {} s",
                tally.finished
            );
        }
    }
}

#[test]
fn an_outage_gets_only_a_trickle() {
    for (crawl, _) in crawls() {
        for (start, most) in [(0.0, 50), (60.0, 80)] {
            let tally = crawl.run([(refusing(move |arrival| arrival.now >= start), UNAVAILABLE)]);
            let wasted = tally.requests - tally.served.len();
            assert!(
                wasted <= most,
                "{wasted} requests in ten minutes, from {start} s"
            );
        }
    }
}
