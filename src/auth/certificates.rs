//! Decides whether a bad certificate comes from one exit that intercepts TLS, from the site, or from
//! the set-up.

use std::collections::HashSet;

use parking_lot::Mutex;

use crate::gateway::recent::{Key, Recent};

/// How many exits must present a bad certificate before the site is blamed.
const EXITS_TO_AGREE: u32 = 2;
/// More exits are needed if the site has presented a good certificate before, since a long crawl
/// occasionally meets two bad exits in a row.
const EXITS_TO_OVERRULE: u32 = 4;

// The set-up is blamed once this many domains have shown bad certificates, with no good one between
// them. Some sites of any long list have one, so the count depends on what else is known.
/// Domains whose hosts have shown a good certificate before.
const DOMAINS_TURNED_BAD: usize = 3;
/// Any domains, before a good certificate has been seen at all.
const DOMAINS_AT_START: usize = 5;
const DOMAINS_AT_ANY_TIME: usize = 20;

#[derive(Default)]
pub(super) struct Certificates(Mutex<Hosts>);

#[derive(Default)]
struct Hosts {
    good: Recent,
    bad: Recent,
    has_seen_good: bool,
    /// The domains that have shown a bad certificate since the last good one.
    bad_domains: HashSet<String>,
    /// Those among them that have shown a good one before.
    turned_bad: HashSet<String>,
    ever_good: Recent,
}

impl Certificates {
    pub(super) fn mark_good(&self, host: &str) {
        let mut hosts = self.0.lock();
        hosts.good.insert(Key::of(host));
        hosts.ever_good.insert(Key::of(host));
        hosts.has_seen_good = true;
        hosts.bad_domains.clear();
        hosts.turned_bad.clear();
    }

    /// Counts a host whose certificate is bad. Returns whether the set-up is to blame.
    pub(super) fn fail_everywhere(&self, host: &str) -> bool {
        let mut hosts = self.0.lock();
        if hosts.bad_domains.len() < DOMAINS_AT_ANY_TIME {
            hosts.bad_domains.insert(domain_of(host).to_owned());
            if hosts.ever_good.contains(Key::of(host)) {
                hosts.turned_bad.insert(domain_of(host).to_owned());
            }
        }
        let enough = match hosts.has_seen_good {
            true => DOMAINS_AT_ANY_TIME,
            false => DOMAINS_AT_START,
        };
        hosts.bad_domains.len() >= enough || hosts.turned_bad.len() >= DOMAINS_TURNED_BAD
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

/// A host's last two labels. The hosts of one site often share a certificate.
fn domain_of(host: &str) -> &str {
    let start = host.rmatch_indices('.').nth(1).map_or(0, |(at, _)| at + 1);
    &host[start..]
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
