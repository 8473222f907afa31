use std::time::Duration;

use super::*;
use crate::{Breaker, settings::Settings};

/// Records results of requests that were all under way together.
fn record(health: &mut Health, evidence: impl IntoIterator<Item = Evidence>) -> Status {
    record_at(health, 1.0, 2.0, evidence)
}

fn record_at(
    health: &mut Health,
    admitted: f64,
    at: f64,
    evidence: impl IntoIterator<Item = Evidence>,
) -> Status {
    for evidence in evidence {
        let outcome = Outcome {
            evidence,
            admitted,
            at,
            probe: None,
        };
        apply(health, Event::Result(outcome));
    }
    health.status(at)
}

fn apply(health: &mut Health, event: Event) {
    health.apply(&event, &Breaker::new().resolve().unwrap());
}

fn failures(count: u32, change: impl Fn(&mut Failure)) -> impl Iterator<Item = Evidence> {
    (0..count).map(move |url| {
        let mut failure = Failure {
            url,
            ..Failure::default()
        };
        change(&mut failure);
        Evidence::Failure(Box::new(failure))
    })
}

const FAILING: Status = Status::Failing { since: 2.0 };

#[test]
fn the_failures_of_one_exit_connection_or_url_count_once() {
    let changes: [fn(&mut Failure); 3] = [
        |failure| failure.exit = Some(7),
        |failure| failure.broke_at = Some(2.0),
        |failure| failure.is_retry = failure.url > 0,
    ];
    for change in changes {
        let mut health = Health::default();
        assert_eq!(record(&mut health, failures(30, change)), Status::Closed);
        assert_eq!(health.window.failures(), 1);
    }
    assert_eq!(
        record(&mut Health::default(), failures(10, |_| {})),
        FAILING
    );
}

#[test]
fn a_success_that_a_run_of_failures_overtook_clears_the_route() {
    let mut health = Health::default();
    assert_eq!(record(&mut health, failures(30, |_| {})), FAILING);
    assert_eq!(record(&mut health, [Evidence::Success]), Status::Closed);
    assert_eq!(health.state(), RouteState::Healthy);
}

#[test]
fn a_run_that_overtook_a_success_counts_once_only_in_a_short_window() {
    for (earlier_successes, expected) in [(0, 1), (100, 6)] {
        let mut health = Health::default();
        record(
            &mut health,
            (0..earlier_successes).map(|_| Evidence::Success),
        );
        record(&mut health, failures(6, |_| {}).chain([Evidence::Success]));
        assert_eq!(health.window.failures(), expected);
    }
}

#[test]
fn the_pace_excuses_only_a_route_that_has_worked() {
    let paced = || failures(10, |failure| failure.is_pace = true);
    assert_eq!(record(&mut Health::default(), paced()), FAILING);
    let worked = [Evidence::Success].into_iter().chain(paced());
    assert_eq!(record(&mut Health::default(), worked), Status::Closed);
}

#[test]
fn failures_that_a_minute_at_a_lower_pace_has_not_cured_complete_a_run() {
    for (at, expected) in [
        (61.0, Status::Closed),
        (62.0, Status::Failing { since: 62.0 }),
    ] {
        let mut health = Health::default();
        record(&mut health, [Evidence::Success]);
        record(&mut health, failures(9, |it| it.is_pace = true));
        assert_eq!(
            record_at(&mut health, at, at, failures(1, |_| {})),
            expected
        );
    }
}

#[test]
fn a_success_after_a_pause_forgives_the_failures_that_led_to_it() {
    for (admitted, expected) in [(2.9, 1), (3.0, 0)] {
        let mut health = Health::default();
        assert_eq!(record(&mut health, failures(10, |it| it.at = 1.5)), FAILING);
        record_at(&mut health, admitted, 3.5, [Evidence::Success]);
        assert_eq!(health.window.failures(), expected);
    }
}

#[test]
fn the_pace_excuses_only_the_failures_of_the_last_second() {
    for (at, expected) in [(8.9, 1), (9.5, 0)] {
        let mut health = Health::default();
        record(&mut health, [Evidence::Success]);
        record(&mut health, failures(1, |it| it.at = at));
        record_at(&mut health, 9.0, 10.0, failures(1, |it| it.is_pace = true));
        assert_eq!(health.window.failures(), expected);
    }
}

#[test]
fn the_pace_excuses_the_failures_that_a_failing_route_has_waited_on() {
    let mut health = Health::default();
    record(&mut health, [Evidence::Success]);
    assert_eq!(record(&mut health, failures(10, |it| it.at = 1.5)), FAILING);
    record_at(&mut health, 3.0, 4.0, failures(1, |it| it.is_pace = true));
    assert_eq!(health.window.failures(), 0);
}

#[test]
fn a_failure_that_overlaps_another_request_is_in_a_crowd_whoever_saw_it() {
    for (admitted, expected) in [(1.5, true), (2.5, false)] {
        for other in failures(1, |it| it.url = 7).chain([Evidence::Success]) {
            let mut health = Health::default();
            record(&mut health, failures(1, |_| {}));
            record_at(&mut health, admitted, 3.0, [other]);
            assert_eq!(health.failed_in_crowd(), expected);
        }
    }
}

#[test]
fn a_route_opens_after_five_minutes_of_nothing_but_rate() {
    let mut health = Health::default();
    let mut answer = |at, evidence| record_at(&mut health, at, at, [evidence]);
    answer(1.0, Evidence::Rate);
    answer(200.0, Evidence::Neutral);
    answer(201.0, Evidence::Rate);
    assert_eq!(answer(500.0, Evidence::Rate), Status::Closed);
    assert_eq!(
        answer(501.0, Evidence::Rate),
        Status::CoolingDown { until: 503.0 }
    );
    assert_eq!(health.open_until(), Some(503.0));
    assert!(health.has_failures());
}

fn opened() -> Health {
    let mut health = Health::default();
    record(&mut health, failures(10, |_| {}));
    apply(&mut health, Event::Open { at: 2.0 });
    health
}

/// Sends a probe as soon as one may go. Returns the seconds until the next.
fn probe(health: &mut Health, evidence: Evidence) -> f64 {
    let at = health.open_until;
    let id = "probe".to_owned();
    let outcome = Outcome {
        evidence,
        admitted: at,
        at,
        probe: Some(id.clone()),
    };
    apply(health, Event::Probe { id, at });
    apply(health, Event::Result(outcome));
    health.open_until - at
}

#[test]
fn a_probe_with_another_status_is_followed_at_once_by_up_to_ten_more() {
    let forbidden = |failure: &mut Failure| {
        failure.has_status = true;
        failure.cause = "403".to_owned();
    };
    let mut health = opened();
    let waits = failures(11, forbidden).map(|it| probe(&mut health, it));
    assert_eq!(waits.collect::<Vec<_>>()[9..], [0.0, 2.0 + 2.0]);

    let retry = |url| {
        let mut failure = Failure {
            url,
            is_retry: true,
            ..Failure::default()
        };
        forbidden(&mut failure);
        Evidence::Failure(Box::new(failure))
    };
    assert_eq!(
        [3, 99].map(|url| probe(&mut health, retry(url))),
        [0.0, 8.0]
    );
    let at_once = (0..99).take_while(|_| probe(&mut health, retry(3)) == 0.0);
    assert_eq!(at_once.count(), 29);
}

#[test]
fn ten_more_urls_are_tried_before_the_waiting_requests_fail() {
    for (has_status, expected) in [(true, 10), (false, 0)] {
        let mut health = opened();
        let mut at_once = Vec::new();
        for failure in failures(50, |it| it.has_status = has_status) {
            if probe(&mut health, failure) == 0.0 {
                at_once.push(health.open_until - 2.0);
            }
        }
        assert_eq!(at_once, vec![240.0; expected]);
    }
}

#[test]
fn neither_earlier_doubts_nor_a_long_cooldown_cost_the_last_probes() {
    let rules = Breaker::new().cooldown(Duration::from_secs(1000));
    let rules = &rules.resolve().unwrap();
    let mut health = opened();
    let failure = Failure {
        has_status: true,
        cause: "403".to_owned(),
        ..Failure::default()
    };
    let times = (0..30).map(|_| {
        let at = health.open_until;
        health.count_bad_probe(&failure, rules, at);
        at - 2.0
    });
    assert_eq!(times.filter(|at| *at == 240.0).count(), 11);
}

#[test]
fn a_minute_of_refused_retries_opens_a_route_for_their_cause() {
    let mut health = Health::default();
    for failure in failures(5, |it| it.cause = "403".to_owned()) {
        record(&mut health, [failure, Evidence::Success]);
    }
    let retry = |is_pace| {
        move |failure: &mut Failure| {
            failure.is_retry = true;
            failure.is_pace = is_pace;
            failure.cause = "503".to_owned();
        }
    };
    record_at(&mut health, 9.0, 9.0, failures(10, retry(true)));
    record_at(&mut health, 69.0, 69.0, failures(1, retry(false)));
    apply(&mut health, Event::Open { at: 69.0 });
    assert_eq!(health.cause(), Some("503"));
}

#[test]
fn the_cooldown_doubles_up_to_its_bound_until_a_probe_succeeds() {
    let mut health = opened();
    let mut probe = |evidence| probe(&mut health, evidence);
    let failure = || Evidence::Failure(Box::default());
    assert_eq!(
        [(); 5].map(|()| probe(failure())),
        [4.0, 8.0, 16.0, 30.0, 30.0]
    );
    assert_eq!([Evidence::Success, failure()].map(probe), [0.0, 2.0]);
}

#[test]
fn an_event_that_another_worker_has_overtaken_changes_nothing() {
    let mut health = Health::default();
    apply(&mut health, Event::Open { at: 2.0 });
    assert_eq!(record(&mut health, failures(10, |_| {})), FAILING);
    for at in [2.0, 9.0] {
        apply(&mut health, Event::Open { at });
    }
    assert_eq!(health.open_until(), Some(4.0));
    for (id, at) in [("early", 3.0), ("first", 4.0), ("second", 5.0)] {
        let id = id.to_owned();
        apply(&mut health, Event::Probe { id, at });
    }
    assert_eq!(health.probe, "first");
}
