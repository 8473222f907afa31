//! Which hosts and leases the gateway serves, and which it does not.

use std::time::Duration;

use hashlink::LinkedHashMap;

use tokio::time::Instant;

use super::{
    cause::Cause,
    recent::{Key, Recent},
};
use crate::{Lease, Priority, Verdict, util::host::Host};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How long a target's failures are remembered after the last of them.
const REMEMBER_FOR: Duration = Duration::from_secs(60);
/// How long a barred target is not dialled after each refusal.
const RETRY_BARRED_AFTER: Duration = Duration::from_secs(5);
/// The most targets with failures that are remembered. Past it, the oldest is forgotten.
const MAX_FAILING: usize = 1024;

/// What a request asks the gateway for: a host, from a place.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub(crate) host: Host,
    route: Key,
    place: Key,
}

impl Target {
    pub(crate) fn new(host: Host, lease: &Lease) -> Self {
        let place = if lease.names_a_place() {
            let area = (lease.get_country(), lease.get_region(), lease.get_city());
            Key::of((area, lease.get_asn()))
        } else {
            Key::of(())
        };
        Self {
            route: Key::of((host.as_str(), place)),
            host,
            place,
        }
    }

    /// The key that failures are counted under. The login includes the place, but not the host.
    pub(super) fn key(&self, cause: Cause) -> Key {
        if cause == Cause::Login {
            self.place
        } else {
            self.route
        }
    }
}

/// What a request needs before it goes to the transport.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Needs {
    /// It may find a connection open. If not, the transport asks for a permit when it dials.
    pub(crate) may_reuse: bool,
    /// The gateway forwards it, and so judges it even on an open connection.
    pub(crate) plain: bool,
    /// It is meant to find out the gateway's state, so it does not wait for a probe.
    pub(crate) canary: bool,
    pub(crate) priority: Priority,
}

/// A target that has failed, and has not been served since.
pub(super) struct Suspect {
    pub(super) strikes: u32,
    pub(super) first: Instant,
    pub(super) last: Instant,
    /// If a dial from this number on succeeds, others are served while this target is not.
    since: u64,
}

/// A target whose failures are its own, and say nothing about the account.
struct Faulty {
    /// The gateway's refusal. `None` if it only fails to reach the target.
    refusal: Option<Verdict>,
    last: Instant,
}

#[derive(Default)]
pub(super) struct Targets {
    served: Recent,
    /// In both maps, the target that failed longest ago is first.
    suspects: LinkedHashMap<Key, Suspect>,
    faulty: LinkedHashMap<Key, Faulty>,
    next_sweep: Option<Instant>,
}

impl Targets {
    pub(super) fn mark_served(&mut self, target: &Target) {
        for key in [target.route, target.place] {
            self.served.insert(key);
            self.suspects.remove(&key);
            self.faulty.remove(&key);
        }
    }

    pub(super) fn was_served(&self, key: Key) -> bool {
        self.served.contains(key)
    }

    /// Counts a failure against a target.
    pub(super) fn strike(&mut self, key: Key, since: u64, now: Instant) -> &Suspect {
        if self.suspects.len() >= MAX_FAILING {
            self.suspects.pop_front();
        }
        let suspect = self.suspects.entry(key).or_insert(Suspect {
            strikes: 0,
            since,
            first: now,
            last: now,
        });
        suspect.strikes = suspect.strikes.saturating_add(1);
        suspect.last = now;
        suspect
    }

    /// The number of the dial from which a target has been failing.
    pub(super) fn failing_since(&self, key: Key) -> Option<u64> {
        Some(self.suspects.get(&key)?.since)
    }

    pub(super) fn mark_faulty(&mut self, key: Key, refusal: Option<Verdict>, now: Instant) {
        self.suspects.remove(&key);
        self.faulty.insert(key, Faulty { refusal, last: now });
        if self.faulty.len() > MAX_FAILING {
            self.faulty.pop_front();
        }
    }

    pub(super) fn is_faulty(&self, key: Key) -> bool {
        self.faulty.contains_key(&key)
    }

    /// The refusal that another dial would get, if the target was barred a moment ago.
    pub(super) fn fresh_refusal(&self, target: &Target, now: Instant) -> Option<&Verdict> {
        [target.route, target.place]
            .iter()
            .filter_map(|key| self.faulty.get(key))
            .filter(|faulty| now - faulty.last < RETRY_BARRED_AFTER)
            .find_map(|faulty| faulty.refusal.as_ref())
    }

    pub(super) fn barred(&self) -> usize {
        let refused = self.faulty.values().filter(|it| it.refusal.is_some());
        refused.count()
    }

    /// Forgets old failures.
    pub(super) fn sweep(&mut self, now: Instant) {
        if self.next_sweep.is_some_and(|next| now < next) {
            return;
        }
        self.next_sweep = Some(now + SWEEP_INTERVAL);
        self.suspects.retain(|_, it| now - it.last < REMEMBER_FOR);
        self.faulty.retain(|_, it| now - it.last < REMEMBER_FOR);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::{Cause, MAX_FAILING, REMEMBER_FOR, RETRY_BARRED_AFTER, Target, Targets};
    use crate::{Lease, Verdict, util::host::Host};

    fn bar(targets: &mut Targets, host: &str, cause: Cause, now: Instant) {
        let key = Target::new(Host::parse(host).unwrap(), &Lease::rotating()).key(cause);
        targets.mark_faulty(key, Some(Verdict::transport("no")), now);
    }

    #[test]
    fn a_refused_login_bars_a_place_and_any_other_refusal_a_host() {
        let now = Instant::now();
        for (cause, expected) in [
            (Cause::Login, [true, true, false]),
            (Cause::Forbidden, [true, false, false]),
        ] {
            let mut targets = Targets::default();
            bar(&mut targets, "a", cause, now);
            let asked = [
                Target::new(Host::parse("a").unwrap(), &Lease::sticky("s")),
                Target::new(Host::parse("b").unwrap(), &Lease::rotating()),
                Target::new(Host::parse("a").unwrap(), &Lease::rotating().country("de")),
            ];
            let barred = asked.map(|target| targets.fresh_refusal(&target, now).is_some());
            assert_eq!(barred, expected);
        }
    }

    #[test]
    fn bars_are_bounded_and_expire() {
        let (mut targets, now) = (Targets::default(), Instant::now());
        for host in 0..2 * MAX_FAILING {
            bar(&mut targets, &host.to_string(), Cause::Forbidden, now);
        }
        bar(&mut targets, "a", Cause::Forbidden, now);
        assert_eq!(targets.barred(), MAX_FAILING);

        let target = Target::new(Host::parse("a").unwrap(), &Lease::rotating());
        let later = now + RETRY_BARRED_AFTER;
        assert!(targets.fresh_refusal(&target, later).is_none());
        targets.sweep(now + REMEMBER_FOR);
        assert_eq!(targets.barred(), 0);
    }
}
