//! How long to wait before the next attempt.

use std::time::Duration;

use super::settings::RetryValues;
use crate::{Class, Scope, Verdict, util::time::seconds, verdict::Disposition};

/// A wait that was asked for is lengthened by up to this share, so that retries are not
/// synchronised. It is never shortened: an early retry would be refused again.
const JITTER_SHARE: f64 = 0.1;
/// The most seconds that this adds.
const MAX_JITTER: f64 = 1.0;
/// The backoff has reached any `max_backoff` long before this many doublings.
const MAX_DOUBLINGS: u32 = 100;

/// The wait before retry number `retry`, from 0. `random` is uniform between 0 and 1.
pub(super) fn wait(settings: &RetryValues, verdict: &Verdict, retry: u32, random: f64) -> Duration {
    if verdict.disposition == Disposition::Cured {
        return Duration::ZERO;
    }
    if let Some(asked) = verdict.wait {
        let asked = asked.as_secs_f64();
        let jitter = (asked * JITTER_SHARE).min(MAX_JITTER);
        return seconds(asked + random * jitter);
    }
    let mut doublings = retry.min(MAX_DOUBLINGS);
    if verdict.class == Class::Rate || verdict.scope == Scope::Pace {
        doublings += 1;
    }
    let ceiling = settings.backoff.as_secs_f64() * 2_f64.powf(doublings.into());
    seconds(random * ceiling.min(settings.max_backoff.as_secs_f64()))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::{Class, Party, Retries, Verdict, settings::Settings};

    fn longest_wait(verdict: &Verdict, retry: u32) -> f64 {
        let settings = Retries::new().resolve().unwrap();
        super::wait(&settings, verdict, retry, 1.0).as_secs_f64()
    }

    #[test]
    fn the_backoff_doubles_up_to_its_bound_and_starts_higher_for_rate() {
        let transient = Verdict::new(Class::Transient, Party::Site, "test");
        let waits = [0, 1, 2, u32::MAX].map(|retry| longest_wait(&transient, retry));
        assert_eq!(waits, [1.0, 2.0, 4.0, 60.0]);
        let rate = Verdict::new(Class::Rate, Party::Site, "test");
        assert_eq!(longest_wait(&rate, 0), 2.0);
    }

    #[test]
    fn a_wait_that_was_asked_for_gains_a_tenth_and_at_most_a_second() {
        let asking = |seconds| {
            Verdict::new(Class::Rate, Party::Site, "test").with_wait(Duration::from_secs(seconds))
        };
        assert_eq!(longest_wait(&asking(5), 3), 5.5);
        assert_eq!(longest_wait(&asking(100), 3), 101.0);
    }
}
