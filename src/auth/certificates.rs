//! Decides whether a bad certificate comes from the site, or from one exit that intercepts TLS.

use parking_lot::Mutex;

use crate::gateway::recent::{Key, Recent};

/// How many exits must present a bad certificate before the site is blamed.
const EXITS_TO_AGREE: u32 = 2;
/// More exits are needed if the site has presented a good certificate before, since a long crawl
/// occasionally meets two bad exits in a row.
const EXITS_TO_OVERRULE: u32 = 4;

#[derive(Default)]
pub(super) struct Certificates(Mutex<Hosts>);

#[derive(Default)]
struct Hosts {
    good: Recent,
    bad: Recent,
}

impl Certificates {
    #[inline]
    pub(super) fn mark_good(&self, host: &str) {
        self.0.lock().good.insert(Key::of(host));
    }

    pub(super) fn is_good(&self, host: &str) -> bool {
        self.0.lock().good.contains(Key::of(host))
    }

    /// Whether to blame the site, now that one request has met a bad certificate on `exits` exits.
    ///
    /// A site that was blamed before is blamed at once, so that no more sessions are retired for
    /// it.
    pub(super) fn is_sites_fault(&self, host: &str, exits: u32) -> bool {
        let key = Key::of(host);
        let mut hosts = self.0.lock();
        if hosts.good.contains(key) && exits < EXITS_TO_OVERRULE {
            return false;
        }
        if exits >= EXITS_TO_AGREE {
            hosts.good.remove(key);
            hosts.bad.insert(key);
        }
        hosts.bad.contains(key)
    }
}

#[cfg(test)]
mod tests {
    use super::Certificates;

    #[test]
    fn a_site_is_blamed_when_exits_agree_and_until_it_shows_a_good_certificate() {
        let certificates = Certificates::default();
        let blames = |exits| certificates.is_sites_fault("a", exits);
        assert_eq!([1, 2, 1].map(blames), [false, true, true]);
        certificates.mark_good("a");
        assert_eq!([1, 3, 4, 1].map(blames), [false, false, true, true]);
    }
}
