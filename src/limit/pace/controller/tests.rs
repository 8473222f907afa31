use std::time::Duration;

use super::*;
use crate::{Limit, settings::Settings};

const UNAVAILABLE: Outcome = Outcome::Refused(Refusal::ServerError(503));

/// Sends for `seconds`, as fast as the controller allows and at most 100 a second.
/// Returns the controller, and the share of the requests that were answered.
fn drive(seconds: f64, mut site: impl FnMut(f64) -> Outcome) -> (Controller, f64) {
    let limit = Limit::new().resolve().unwrap();
    let mut controller = Controller::default();
    let mut now = 1.0;
    let mut sent = 0;
    let mut answered = 0;
    while now < seconds {
        sent += 1;
        let mut seen = Observation::example(sent, now, site(now));
        seen.ticket.allowance = controller.allowance();
        answered += u64::from(seen.outcome == Outcome::Answered);
        controller.apply(&seen, &limit);
        now += controller
            .allowance()
            .rate
            .unwrap_or(100.0)
            .min(100.0)
            .recip();
    }
    (controller, answered as f64 / sent as f64)
}

#[test]
fn refusals_that_stop_at_a_lower_pace_are_a_limit() {
    let mut full_at = 0.0_f64;
    let (controller, answered) = drive(100.0, |now| {
        if full_at > now + 0.5 {
            return UNAVAILABLE;
        }
        full_at = full_at.max(now) + 0.05;
        Outcome::Answered
    });
    let conclusion = controller.learned().unwrap().to_string();
    assert_eq!(conclusion, "limited to 20 a second; refuses with 503");
    assert!(answered > 0.97);
}

#[test]
fn refusals_that_go_on_at_any_pace_are_noise() {
    let mut dice = fastrand::Rng::with_seed(1);
    let (controller, _) = drive(30.0, |_| match dice.u8(..4) {
        0 => UNAVAILABLE,
        _ => Outcome::Answered,
    });
    assert!(controller.allowance().is_unlimited());
    assert_eq!(controller.learned(), None);
}

#[cfg(all(feature = "redis", feature = "dead-letter"))]
#[test]
fn a_stored_controller_of_format_version_1_opens_whole() {
    use serde_json::Value;

    use crate::store::Stored;

    /// Fields may have been added since.
    fn assert_has_all(now: &Value, stored: &Value) {
        match stored {
            Value::Object(fields) => fields
                .iter()
                .for_each(|(name, it)| assert_has_all(&now[name], it)),
            Value::Array(items) => {
                assert_eq!(now.as_array().map(Vec::len), Some(items.len()));
                (0..items.len()).for_each(|index| assert_has_all(&now[index], &items[index]));
            }
            _ => assert_eq!(now, stored),
        }
    }

    let fixture = include_str!("../../../../tests/fixtures/pace-v1.json");
    let mut fixture: Value = serde_json::from_str(fixture).unwrap();
    let controller = Controller::decode(&fixture.encode()).unwrap();
    // This field is no longer read or written.
    fixture.as_object_mut().unwrap().remove("inherited_step");
    assert_has_all(&serde_json::to_value(&controller).unwrap(), &fixture);
    let conclusion = controller.learned().unwrap().to_string();
    assert_eq!(
        conclusion,
        "limited to 20 a second and 3 at once; refuses with 503"
    );
}

#[test]
fn a_host_that_has_answered_is_never_taken_for_a_new_one() {
    for limit in [Limit::new(), Limit::new().adaptive(false)] {
        let limit = limit.resolve().unwrap();
        let mut controller = Controller::default();
        assert!(!controller.has_answered());
        for (number, outcome) in [(1, Outcome::Answered), (2, UNAVAILABLE)] {
            controller.apply(&Observation::example(number, 1.0, outcome), &limit);
            assert!(controller.has_answered());
        }
    }
}

#[test]
fn answers_that_are_heard_after_the_first_refusal_count_in_the_first_pace() {
    let limit = Limit::new().resolve().unwrap();
    let slow_down = Outcome::SlowDown {
        status: 429,
        wait: 1.0,
    };
    // Of 20 requests that are sent together, the site refuses the 18th.
    let pace_after = |order: &[u64]| {
        let mut controller = Controller::default();
        for &number in order {
            let mut seen = Observation::example(number, 1.0, Outcome::Answered);
            seen.ticket.beside = (number as usize - 1).min(7);
            if number == 18 {
                seen.outcome = slow_down;
            }
            controller.apply(&seen, &limit);
        }
        controller.allowance().rate.unwrap()
    };
    let in_order: Vec<u64> = (1..=20).collect();
    let mut refusal_first = in_order.clone();
    refusal_first.swap(0, 17);
    for order in [in_order, refusal_first] {
        assert!((pace_after(&order) - 19.0).abs() < 1e-9, "{order:?}");
    }
}

#[test]
fn a_limit_is_suspected_from_the_alarm_until_its_refusals_stop() {
    let limit = Limit::new().resolve().unwrap();
    let refusal = Refusal::ServerError(503);
    let mut controller = Controller::default();
    controller.apply(&Observation::example(1, 1.0, Outcome::Answered), &limit);
    let suspected = [2, 3, 4].map(|number| {
        let seen = Observation::example(number, 1.0, UNAVAILABLE);
        controller.apply(&seen, &limit);
        controller.suspects_limit(refusal, seen.ticket)
    });
    assert_eq!(suspected, [false, false, true]);
    assert!(controller.allowance().is_unlimited());

    let later = Observation::example(500, 3.0, UNAVAILABLE);
    assert!(!controller.suspects_limit(refusal, later.ticket));
}

#[test]
fn a_host_that_stays_down_after_a_step_is_not_suspected_of_a_limit() {
    let limit = Limit::new().resolve().unwrap();
    let mut controller = Controller::default();
    controller.apply(&Observation::example(1, 1.0, Outcome::Answered), &limit);
    for number in 2..10 {
        controller.apply(&Observation::example(number, 1.0, UNAVAILABLE), &limit);
    }
    assert!(!controller.allowance().is_unlimited());

    let refusal = Refusal::ServerError(502);
    for number in 10..100 {
        let mut seen = Observation::example(number, number as f64, Outcome::Refused(refusal));
        seen.ticket.allowance = controller.allowance();
        controller.apply(&seen, &limit);
        assert!(!controller.suspects_limit(refusal, seen.ticket), "{number}");
    }
}

#[test]
fn only_real_answers_raise_the_pace() {
    let slow_down = Outcome::SlowDown {
        status: 429,
        wait: 0.0,
    };
    for refusal in [UNAVAILABLE, Outcome::Refused(Refusal::Block(403))] {
        let mut first = Some(slow_down);
        let (controller, _) = drive(40.0, |_| first.take().unwrap_or(refusal));
        assert!(controller.allowance().rate.unwrap() <= 1.0);
    }
}

#[test]
fn an_adopted_pace_is_kept_until_the_gate_starts_counting_again() {
    let limit = Limit::new().resolve().unwrap();
    let mut controller = Controller::default();
    assert_eq!(controller.most_retries(), None);
    let mut first = Observation::example(50, 1.0, Outcome::Answered);
    first.ticket.allowance.rate = Some(19.0);
    controller.apply(&first, &limit);
    assert!((controller.allowance().rate.unwrap() - 19.0).abs() < 1e-9);
    // The pace has yet to be proven here, so a request that has failed twice waits.
    assert_eq!(controller.most_retries(), Some(1));

    controller.apply(&Observation::example(1, 60.0, Outcome::Answered), &limit);
    assert!(controller.allowance().is_unlimited());
}

#[test]
fn a_host_is_hopeless_after_two_longest_pauses_of_nothing_but_rate() {
    let limit = Limit::new().max_pause(Duration::from_secs(10));
    let limit = limit.resolve().unwrap();
    let mut controller = Controller::default();
    let slow_down = Outcome::SlowDown {
        status: 429,
        wait: 0.0,
    };
    let is_hopeless = [(1, 1.0), (2, 20.0), (3, 21.0)].map(|(number, at)| {
        let seen = Observation::example(number, at, slow_down);
        controller.apply(&seen, &limit).is_hopeless
    });
    assert_eq!(is_hopeless, [false, false, true]);
}

#[test]
fn undoing_a_step_for_broken_urls_keeps_the_pace_of_a_429() {
    let limit = Limit::new().resolve().unwrap();
    for is_stated in [false, true] {
        let mut controller = Controller::default();
        let mut number = 0;
        let mut apply = |outcome, retried| {
            number += 1;
            let mut seen = Observation::example(number, number as f64 / 10.0, outcome);
            seen.ticket.allowance = controller.allowance();
            seen.can_be_retried = true;
            seen.retried = retried;
            controller.apply(&seen, &limit);
            controller.allowance().rate
        };
        let steps = [Outcome::Answered, UNAVAILABLE].repeat(8).into_iter();
        assert!(steps.filter_map(|it| apply(it, None)).count() > 0);
        if is_stated {
            let slow_down = Outcome::SlowDown {
                status: 429,
                wait: 1.0,
            };
            apply(slow_down, None);
        }
        let last = (0..10).map(|_| {
            apply(UNAVAILABLE, Some(Refusal::ServerError(503)));
            apply(Outcome::Answered, None)
        });
        assert_eq!(last.fold(None, |_, pace| pace).is_some(), is_stated);
    }
}
