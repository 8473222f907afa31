//! Adapting never loses to not adapting. `cargo bench --bench adapting` draws many more sites.

use crate::troubled_site::TroubledSite;

/// Sites on which one rule makes the difference.
const HARD_SITES: [u64; 13] = [
    1015, 1174, // a limit that refuses as the broken URLs do
    208, 3504, 3583, 4355, // an outage, with few callers
    244,  // a pool whose proven sessions are retired by broken URLs
    4437, 4463, // steps that only broken URLs have caused
    5162, 5992, // an exit that was told to wait for long, after an outage
    5626, // an open route, with a broken URL at nearly every caller
    5821, // a limit that the first calibration takes for noise
];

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
