//! Detects a rule that is wrong, or that no longer matches a site's markup.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;

use crate::{SessionId, util::host::Host};

/// A rule that fails under this many identities in a row is reported as suspect. So many exits are
/// unlikely to be blocked all at once.
const SUSPECT_AFTER: usize = 10;

/// For how many hosts a rule's failures are remembered. A default rule can apply to millions.
const MAX_HOSTS: usize = 64;

/// Where a body came from.
pub(super) struct Origin<'a> {
    pub(super) host: &'a Host,
    pub(super) session: Option<SessionId>,
}

/// A rule's failures on each host, since it last passed there.
#[derive(Debug, Default)]
pub(super) struct History {
    /// Lets a rule that is failing nowhere pass without the lock.
    has_streaks: AtomicBool,
    /// The host that failed longest ago is first.
    streaks: Mutex<VecDeque<Streak>>,
}

#[derive(Debug)]
struct Streak {
    host: Host,
    /// `None` is a rotating request, which is always a new identity.
    identities: Vec<Option<SessionId>>,
}

impl History {
    pub(super) fn passed(&self, origin: &Origin<'_>) {
        if self.has_streaks.load(Relaxed) {
            let mut streaks = self.streaks.lock();
            streaks.retain(|streak| streak.host.as_str() != origin.host.as_str());
            self.has_streaks.store(!streaks.is_empty(), Relaxed);
        }
    }

    /// Warns once for each streak.
    pub(super) fn failed(&self, origin: &Origin<'_>, rule: &str) {
        if self.lengthen_streak(origin) {
            tracing::warn!(
                target: "tower_egress",
                event = "rule_never_passes",
                host = %origin.host,
                rule,
                "a rule has failed under ten identities in a row; it may be wrong or out of date"
            );
        }
    }

    /// Returns whether this failure makes the rule suspect.
    fn lengthen_streak(&self, origin: &Origin<'_>) -> bool {
        let mut streaks = self.streaks.lock();
        let is_hosts = |streak: &Streak| streak.host.as_str() == origin.host.as_str();
        let index = streaks.iter().position(is_hosts);
        let known = index.and_then(|index| streaks.remove(index));
        let mut streak = known.unwrap_or_else(|| Streak {
            host: origin.host.clone(),
            identities: Vec::new(),
        });
        let is_new = origin.session.is_none() || !streak.identities.contains(&origin.session);
        let counts = is_new && streak.identities.len() < SUSPECT_AFTER;
        if counts {
            streak.identities.push(origin.session);
        }
        let is_suspect = counts && streak.identities.len() == SUSPECT_AFTER;

        if streaks.len() == MAX_HOSTS {
            streaks.pop_front();
        }
        streaks.push_back(streak);
        self.has_streaks.store(true, Relaxed);
        is_suspect
    }
}

#[cfg(test)]
mod tests {
    use super::{History, Origin, SUSPECT_AFTER};
    use crate::{SessionId, util::host::Host};

    #[test]
    fn a_streak_counts_each_session_once_and_ends_with_a_pass_on_its_own_host() {
        let history = History::default();
        let [a, b] = ["a", "b"].map(|name| Host::parse(name).unwrap());
        let origin = |host, generation: usize| Origin {
            host,
            session: Some(SessionId::new("job", generation as u64)),
        };
        let becomes_suspect_at = |host| {
            (0..100).find(|failure| {
                history.lengthen_streak(&origin(&b, *failure));
                history.passed(&origin(&b, 0));
                history.lengthen_streak(&origin(host, failure / 2))
            })
        };
        assert_eq!(becomes_suspect_at(&a), Some(2 * (SUSPECT_AFTER - 1)));
        assert_eq!(becomes_suspect_at(&a), None);
        history.passed(&origin(&b, 0));
        history.passed(&origin(&a, 0));
        assert_eq!(becomes_suspect_at(&a), Some(2 * (SUSPECT_AFTER - 1)));
    }
}
