//! Compares the adaptive pace with fixed settings, on simulated sites that have several troubles.
//!
//! `PACE_SEED` and `PACE_SITES` choose the sites. `PACE_BLOCKS=1` makes them block exits too, and
//! `PACE_LOG=1` prints the layers' events.

#[expect(dead_code, reason = "the tests use the other models")]
#[path = "../tests/pace/site.rs"]
mod site;
#[expect(dead_code, reason = "the tests use the other site")]
#[path = "../tests/pace/troubled_site.rs"]
mod troubled_site;

use troubled_site::TroubledSite;

/// A site is shown if it misses either of these.
const SHOWN_PAGES: f64 = 0.995;
const SHOWN_TIME: f64 = 1.25;

fn main() {
    let setting = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let first: u64 = setting("PACE_SEED", 2000);
    let mut pages = Vec::new();
    let mut times = Vec::new();
    for seed in first..first + setting("PACE_SITES", 200) {
        let mut site = TroubledSite::draw(seed);
        if setting("PACE_BLOCKS", 0) != 0 {
            site = site.blocking_exits();
        }
        let found = site.compare();
        if found.pages < SHOWN_PAGES || found.time > Some(SHOWN_TIME) {
            println!("{found:.3?} on {site:.2?}");
        }
        pages.push(found.pages);
        times.extend(found.time);
    }

    pages.sort_by(f64::total_cmp);
    let whole = pages.iter().filter(|share| **share >= 1.0).count();
    println!(
        "pages, of the best fixed setting's: {:.1}% at worst, and all on {whole} of {} sites",
        100.0 * pages[0],
        pages.len()
    );
    times.sort_by(f64::total_cmp);
    if let Some(worst) = times.last() {
        let near = times.iter().filter(|time| **time <= 1.1).count();
        println!(
            "time, beside `adaptive = false`: {worst:.2} at worst, {:.2} at the median, and at \
             most 1.1 on {near} of {} sites",
            times[times.len() / 2],
            times.len()
        );
    }
}
