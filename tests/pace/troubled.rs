//! Adapting never loses to not adapting. `cargo bench --bench adapting` draws many more sites.

use crate::troubled_site::TroubledSite;

/// A limit that refuses as broken URLs do, outages with few callers, and a pool with broken URLs.
const HARD_SITES: [u64; 6] = [1015, 1174, 208, 3504, 3583, 244];

#[test]
fn adapting_loses_no_pages_and_little_time() {
    let mut timed = 0;
    for seed in (0..24).chain(HARD_SITES) {
        let site = TroubledSite::draw(seed);
        let found = site.compare();
        let is_in_time = found.time.is_none_or(|time| time <= 1.5);
        assert!(found.pages >= 0.99 && is_in_time, "{found:?} on {site:?}");
        timed += u32::from(found.time.is_some());
    }
    assert!(timed >= 8, "only {timed} sites were timed");
}
