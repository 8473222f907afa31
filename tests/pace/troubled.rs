//! Adapting never loses to not adapting. `cargo bench --bench adapting` draws many more sites.

use tower_egress::Limit;

use crate::troubled_site::TroubledSite;

/// Sites on which one rule makes the difference.
const HARD_SITES: [u64; 27] = [
    7189, 8142, 8827, 10817, 26677, 28521, // a limit that refuses as the broken URLs do
    208, 3504, 3583, 4355, 4947, // an outage, with few callers
    244,  // a pool whose proven sessions are retired by broken URLs
    4437, 4463, 12375, // steps that only broken URLs have caused
    5162, 5992,  // an exit that was told to wait for long, after an outage
    5626,  // an open route, with a broken URL at nearly every caller
    10201, // a sticky exit whose bodies time out
    13979, // a calibration that has only retries to send
    24424, // an outage that begins in a calibration
    5031, 9815,  // a silence whose probes are retries of broken URLs
    12015, // retries that arrived together with many first attempts
    8375,  // an outage that begins during a detour
    12702, // a slow exit, after a site that hung from the start
    5821,  // a limit that the first calibration takes for noise
];

/// Returns how many of the sites could be timed.
fn assert_adapting_pays(seeds: impl IntoIterator<Item = u64>) -> u32 {
    let mut timed = 0;
    for seed in seeds {
        let site = TroubledSite::draw(seed);
        let found = site.compare();
        let is_in_time = found.time.is_none_or(|time| time <= 1.5);
        assert!(found.pages >= 0.99 && is_in_time, "{found:?} on {site:?}");
        timed += u32::from(found.time.is_some());
    }
    timed
}

#[test]
fn adapting_loses_no_pages_and_little_time() {
    assert!(assert_adapting_pays(0..5) >= 1);
}

#[test]
fn nor_does_it_on_more_and_harder_sites() {
    assert!(assert_adapting_pays(0..12) >= 4);
    assert!(assert_adapting_pays(HARD_SITES) >= 4);
}

#[test]
fn blocked_exits_among_broken_urls_are_not_taken_for_a_limit() {
    for seed in 1..=6 {
        let site = TroubledSite::with_blocked_exits(seed);
        let [adapting, plain] = [true, false].map(|it| site.crawl(Limit::new().adaptive(it)));
        let time = adapting.seconds / plain.seconds;
        println!("seed {seed}: {time:.2} times as long");
        assert!(adapting.delivered >= plain.delivered && time < 1.75);
    }
}

#[test]
fn blocked_exits_among_broken_urls_do_not_slow_a_host_step_after_step() {
    for seed in [1_000_007, 1_000_010, 1_000_033, 1_000_081, 1_000_148] {
        let site = TroubledSite::draw(seed).blocking_exits();
        let [adapting, plain] = [true, false].map(|it| site.crawl(site.limit().adaptive(it)));
        let time = adapting.seconds / plain.seconds;
        let pages = adapting.delivered as f64 / plain.delivered as f64;
        println!("seed {seed}: {time:.2} times as long, for {pages:.4} of the pages");
        // Either crawl can lose a page to four blocks in a row. With few callers, the backoffs of the
        // retries that save pages can triple the time.
        assert!(pages >= 0.999 && time < 4.0);
    }
}
