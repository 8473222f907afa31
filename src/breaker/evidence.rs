//! What a result implies about its route, and whether it is independent of earlier results.

use std::hash::Hasher;

use http::uri::PathAndQuery;
use siphasher::sip::SipHasher13;

use crate::{Attempt, Class, Party, Scope, Verdict};

/// Requests that break within this many seconds of each other may have shared a connection.
const AT_ONCE: f64 = 0.01;

#[derive(Clone, Debug)]
pub(super) enum Evidence {
    /// A page, a 404, or any other real answer.
    Success,
    Failure(Box<Failure>),
    Rate,
    /// The site was reached, but its answer says nothing about the route.
    Neutral,
    Nothing,
}

/// Its numbers have 32 bits, so that they pass through Lua unchanged.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Failure {
    pub(super) cause: String,
    pub(super) at: f64,
    pub(super) url: u32,
    pub(super) is_retry: bool,
    /// The site answered, as it does for a broken URL.
    pub(super) has_status: bool,
    /// The sticky exit that it counts against.
    pub(super) exit: Option<u32>,
    /// When its connection broke, if other requests could have been on that connection.
    pub(super) broke_at: Option<f64>,
    /// The limiter has attributed it to the host's pace.
    pub(super) is_pace: bool,
    /// Other requests were under way on the route.
    pub(super) in_crowd: bool,
}

/// What is known of the request that a result belongs to.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    url: u32,
    is_retry: bool,
    has_exit: bool,
}

impl Origin {
    pub(super) fn of(attempt: &Attempt, url: u32) -> Self {
        Self {
            url,
            is_retry: attempt.number() > 1,
            has_exit: attempt.exit().is_some(),
        }
    }
}

impl Evidence {
    pub(super) fn of(verdict: &Verdict, origin: Origin, now: f64) -> Self {
        let from_site = verdict.party == Party::Site;
        match (verdict.class, verdict.scope) {
            (Class::Ok, _) => Self::Success,
            _ if verdict.on_trial => Self::Neutral,
            (Class::Rate, _) if from_site => Self::Rate,
            (_, Scope::Route | Scope::Exit | Scope::Connection | Scope::Pace) => {
                Self::Failure(Box::new(Failure::new(verdict, origin, now)))
            }
            (Class::Terminal, _) if from_site && verdict.status.is_some() => Self::Success,
            _ if from_site => Self::Neutral,
            _ => Self::Nothing,
        }
    }
}

impl Failure {
    fn new(verdict: &Verdict, origin: Origin, now: f64) -> Self {
        let is_pace = verdict.scope == Scope::Pace;
        let blames_exit = matches!(verdict.scope, Scope::Exit | Scope::Connection)
            || (is_pace && verdict.class == Class::Identity);
        let session = verdict.session.filter(|_| blames_exit);
        // Through a gateway, a connection belongs to one exit.
        let may_share = verdict.scope == Scope::Connection && !origin.has_exit;
        Self {
            cause: verdict.to_string(),
            at: now,
            url: origin.url,
            is_retry: origin.is_retry,
            has_status: verdict.party == Party::Site && verdict.status.is_some(),
            exit: session.map(|id| (id.to_u64() >> u32::BITS) as u32),
            broke_at: may_share.then_some(now),
            is_pace,
            in_crowd: false,
        }
    }

    /// Whether this failure, of a request that was admitted at `admitted`, only repeats `earlier`.
    ///
    /// A URL that is requested again while nothing succeeds may be the only URL that the client
    /// uses on that host, so each such failure counts.
    pub(super) fn repeats(&self, earlier: &Self, admitted: f64, succeeded_since: bool) -> bool {
        let same_exit = self.exit.is_some() && self.exit == earlier.exit;
        let same_url = self.url == earlier.url && succeeded_since;
        let same_connection = match (earlier.broke_at, self.broke_at) {
            (Some(first), Some(second)) => admitted < first && (second - first).abs() < AT_ONCE,
            _ => false,
        };
        same_exit || same_url || same_connection
    }
}

/// What tells a URL from the others on its host.
pub(super) type Path = Option<PathAndQuery>;

/// A number for a URL on its host, which is the same in every process.
pub(super) fn url_number(path: &Path) -> u32 {
    let mut hasher = SipHasher13::new();
    let path = path.as_ref().map_or("", PathAndQuery::as_str);
    hasher.write(path.as_bytes());
    hasher.finish() as u32
}

#[cfg(test)]
mod tests {
    use http::{Request, StatusCode};

    use super::{Evidence, Failure, Origin};
    use crate::{Attempt, Class, Party, Scope, Verdict};

    #[test]
    fn only_the_sites_own_answers_speak_for_a_route() {
        let attempt = Attempt::of(&mut Request::new(()));
        let of = |verdict: Verdict| Evidence::of(&verdict, Origin::of(&attempt, 0), 1.0);
        let verdict = |class, party, scope| Verdict::new(class, party, "test").with_scope(scope);
        let dead = |party| verdict(Class::Terminal, party, Scope::Request);
        let block = verdict(Class::Identity, Party::Site, Scope::Exit);

        let not_found = |party| dead(party).with_status(StatusCode::NOT_FOUND);
        assert!(matches!(of(not_found(Party::Site)), Evidence::Success));
        assert!(matches!(of(not_found(Party::Gateway)), Evidence::Nothing));
        assert!(matches!(of(dead(Party::Site)), Evidence::Neutral));
        let busy = verdict(Class::Rate, Party::Gateway, Scope::Gateway);
        assert!(matches!(of(busy), Evidence::Nothing));
        assert!(matches!(of(block.clone()), Evidence::Failure(_)));
        let on_trial = Verdict {
            on_trial: true,
            ..block
        };
        assert!(matches!(of(on_trial), Evidence::Neutral));
    }

    #[test]
    fn requests_shared_a_connection_only_if_they_overlapped_and_broke_together() {
        let broken = |url, at| Failure {
            url,
            broke_at: Some(at),
            ..Failure::default()
        };
        let repeats = |admitted, at| broken(1, at).repeats(&broken(0, 5.0), admitted, false);
        assert!(repeats(4.0, 5.005));
        assert!(!repeats(5.001, 5.005));
        assert!(!repeats(4.0, 6.0));
    }
}
