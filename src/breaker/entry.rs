//! What one process keeps for a route: its health, and the requests that are using it.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Semaphore, time::Instant};

use super::{
    health::{Event, Health, RECOGNITION, Status},
    settings::BreakerValues,
};
use crate::{
    RouteState,
    attempt::WeakObservers,
    store::{Entry, Fleet, Retention, replica::Replica},
};

/// How long a route is remembered after its last use, or after its cooldown if it is open.
pub(super) const MEMORY: Duration = Duration::from_secs(600);
/// The longest, in seconds, that a failing route waits for the results of requests in flight.
const LONGEST_HEARING: f64 = 5.0;
/// While a probe is in flight, other requests are told to retry after this many seconds, or after
/// the cooldown if that is shorter.
const PROBE_WAIT: f64 = 1.0;

/// A retry may be for a broken URL, and has fewer attempts left. So it is a probe only if no first
/// attempt has come within this many seconds of the cooldown's end.
const FIRST_ATTEMPTS_LEAD: f64 = 1.0;

pub(super) struct RouteEntry {
    pub(super) health: Replica<Health>,
    /// How many of this process's requests have a permit.
    pub(super) under_way: usize,
    /// When it was last used, or when its cooldown ends.
    pub(super) needed_until: Instant,
    /// The state that was last reported to events and observers.
    pub(super) announced: RouteState,
    pub(super) observers: WeakObservers,
    /// Handed to refused requests, so that those which wait can take turns. First attempts and retries
    /// queue apart, so that no number of retries keeps a first attempt from being the probe.
    pub(super) turns: [Option<Arc<Semaphore>>; 2],
    hearing: Option<Hearing>,
    probes: u64,
}

/// While a route is failing, new requests wait to see whether those in flight succeed.
struct Hearing {
    /// It has no permits, and is closed when the hearing ends.
    ended: Arc<Semaphore>,
    trial_sent: bool,
}

/// What a decision needs besides the entry.
#[derive(Clone, Copy)]
pub(super) struct Moment<'a> {
    pub(super) rules: &'a BreakerValues,
    /// The fleet, unless Redis is unavailable.
    pub(super) fleet: Option<&'a Fleet>,
    pub(super) now: f64,
}

pub(super) enum Decision {
    /// Send the request, with its id if it is a probe.
    Go { probe: Option<String> },
    /// Reject the request. It may retry after this many seconds.
    Refuse { wait: f64 },
    /// Wait until the semaphore is closed, or for this many seconds.
    Wait { ended: Arc<Semaphore>, at_most: f64 },
    /// Redis decides who sends the probe.
    AskForProbe,
}

impl RouteEntry {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            health: Replica::default(),
            under_way: 0,
            needed_until: now,
            announced: RouteState::default(),
            observers: WeakObservers::default(),
            turns: [None, None],
            hearing: None,
            probes: 0,
        }
    }

    pub(super) fn apply(&mut self, event: Event, moment: Moment<'_>) {
        self.health.apply(event, moment.rules, moment.fleet);
    }

    /// Decides whether to admit a request. An admitted one counts as in flight.
    pub(super) fn decide(&mut self, moment: Moment<'_>, is_retry: bool) -> Decision {
        let now = moment.now;
        let health = self.health.state();
        let lead = moment.rules.cooldown.as_secs_f64().min(FIRST_ATTEMPTS_LEAD);
        let retries_from = health.open_until().unwrap_or_default() + lead;
        let decision = match health.status(now) {
            Status::Closed => Decision::Go { probe: None },
            Status::Failing { since } => self.join_hearing(now - since, moment),
            Status::CoolingDown { until } => Decision::Refuse { wait: until - now },
            Status::AwaitingProbe if is_retry && now < retries_from => {
                Decision::Refuse { wait: 0.0 }
            }
            // Only Redis knows whether the worker that has the probe is alive.
            Status::Probing | Status::AwaitingProbe if moment.fleet.is_some() => {
                Decision::AskForProbe
            }
            Status::Probing => Decision::Refuse {
                wait: probe_wait(moment.rules),
            },
            Status::AwaitingProbe => {
                self.probes += 1;
                let id = self.probes.to_string();
                let probe = Some(id.clone());
                self.apply(Event::Probe { id, at: now }, moment);
                Decision::Go { probe }
            }
        };
        if matches!(decision, Decision::Go { .. }) {
            self.under_way += 1;
        }
        decision
    }

    /// Opens a failing route once no more results are expected. Returns whether it did.
    pub(super) fn open_if_heard(&mut self, moment: Moment<'_>) -> bool {
        let Status::Failing { since } = self.health.state().status(moment.now) else {
            return false;
        };
        // Other workers may have seen the route recover.
        if moment.fleet.is_some() && self.health.needs_refresh() {
            return false;
        }
        let heard_all = self.under_way == 0 && !self.awaits_trial(moment);
        let opens = heard_all || moment.now >= since + LONGEST_HEARING;
        if opens {
            self.apply(Event::Open { at: moment.now }, moment);
        }
        opens
    }

    /// If the route is no longer failing, returns the semaphore to close for those who waited.
    pub(super) fn end_hearing(&mut self, now: f64) -> Option<Arc<Semaphore>> {
        let health = self.health.state();
        let is_over = |_: &mut Hearing| !matches!(health.status(now), Status::Failing { .. });
        self.hearing.take_if(is_over).map(|hearing| hearing.ended)
    }

    fn join_hearing(&mut self, elapsed: f64, moment: Moment<'_>) -> Decision {
        let awaits_trial = self.awaits_trial(moment);
        let hearing = self.hearing.get_or_insert_with(|| Hearing {
            ended: Arc::new(Semaphore::new(0)),
            trial_sent: false,
        });
        if awaits_trial && (moment.fleet.is_none() || elapsed >= RECOGNITION) {
            hearing.trial_sent = true;
            return Decision::Go { probe: None };
        }
        let next_look = if awaits_trial {
            RECOGNITION
        } else {
            LONGEST_HEARING
        };
        Decision::Wait {
            ended: hearing.ended.clone(),
            at_most: next_look - elapsed,
        }
    }

    /// Whether one more request must be sent before the route opens.
    ///
    /// A limiter that was slowing the host has not yet tried the other end of its queue. And in a
    /// fleet, other workers' successes, or a learned limit, arrive some time after the refusals.
    fn awaits_trial(&self, moment: Moment<'_>) -> bool {
        let health = self.health.state();
        let trial_sent = (self.hearing.as_ref()).is_some_and(|hearing| hearing.trial_sent);
        let has_long_run = health.has_long_run(moment.rules);
        let was_held_back = has_long_run && health.may_be_limited();
        let fleet_may_know_more = moment.fleet.is_some()
            && (health.failed_in_crowd() || (has_long_run && health.has_worked()));
        !trial_sent && (was_held_back || fleet_may_know_more)
    }
}

/// Seconds after which a request should retry, if a probe is in flight.
pub(super) fn probe_wait(rules: &BreakerValues) -> f64 {
    rules.cooldown.as_secs_f64().min(PROBE_WAIT)
}

impl Entry for RouteEntry {
    fn retention(&self, now: Instant) -> Retention {
        if self.under_way > 0 || self.health.is_busy() {
            return Retention::Pinned;
        }
        if now.saturating_duration_since(self.needed_until) >= MEMORY {
            return Retention::Expired;
        }
        let health = self.health.state();
        if health.state() == RouteState::Open {
            return Retention::Pinned;
        }
        Retention::Evictable {
            troubled: health.has_failures(),
            used: self.needed_until,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Breaker,
        breaker::{
            evidence::{Evidence, Failure},
            health::Outcome,
        },
        settings::Settings,
    };

    /// A route that began to fail at second 10, with one request still in flight.
    fn failing(rules: &BreakerValues, is_pace: bool) -> RouteEntry {
        let mut entry = RouteEntry::new(Instant::now());
        entry.decide(at(rules, 9.0), false);
        for url in 0..rules.failures_in_a_row {
            let failure = Failure {
                url,
                is_pace,
                ..Failure::default()
            };
            let outcome = Outcome {
                evidence: Evidence::Failure(Box::new(failure)),
                admitted: 9.0,
                at: 10.0,
                probe: None,
            };
            entry.apply(Event::Result(outcome), at(rules, 10.0));
        }
        entry
    }

    fn at(rules: &BreakerValues, now: f64) -> Moment<'_> {
        Moment {
            rules,
            fleet: None,
            now,
        }
    }

    #[test]
    fn a_failing_route_waits_five_seconds_for_a_request_in_flight() {
        let rules = &Breaker::new().resolve().unwrap();
        let mut entry = failing(rules, false);
        let decision = entry.decide(at(rules, 12.0), false);
        assert!(matches!(decision, Decision::Wait { at_most: 3.0, .. }));
        let opens = [14.9, 15.0].map(|now| entry.open_if_heard(at(rules, now)));
        assert_eq!(opens, [false, true]);
    }

    #[test]
    fn a_route_that_may_only_be_limited_gets_one_more_request() {
        let rules = &Breaker::new().resolve().unwrap();
        let mut entry = failing(rules, true);
        let decisions = [(); 2].map(|()| entry.decide(at(rules, 10.0), false));
        assert!(matches!(
            decisions,
            [Decision::Go { .. }, Decision::Wait { .. }]
        ));
    }

    #[test]
    fn a_route_is_kept_while_it_is_in_use_or_open() {
        let rules = &Breaker::new().resolve().unwrap();
        let mut entry = failing(rules, false);
        let used = entry.needed_until;
        assert_eq!(entry.retention(used + MEMORY), Retention::Pinned);
        entry.under_way = 0;
        assert_eq!(
            entry.retention(used),
            Retention::Evictable {
                troubled: true,
                used
            }
        );
        assert!(entry.open_if_heard(at(rules, 10.0)));
        assert_eq!(entry.retention(used), Retention::Pinned);
        assert_eq!(entry.retention(used + MEMORY), Retention::Expired);
    }
}
