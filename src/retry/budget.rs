//! One host's retry budgets, as a pure function of events and of time in seconds.
//!
//! The field names are those of the `budget` key on Redis.

use super::settings::RetryValues;
use crate::{Class, store::replica::Machine};

/// Allows for floating-point rounding: ten times 0.1 is just under 1.
const ROUNDING: f64 = 1e-9;

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Budget {
    transient: Account,
    identity: Account,
}

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
struct Account {
    /// Retries that first attempts have earned.
    credit: f64,
    /// How much of the reserve was used at the time `at`.
    drawn: f64,
    at: f64,
}

pub(super) enum Event {
    FirstAttempt,
    /// A retry that was allowed. If workers allowed too many at once, the reserve is overdrawn.
    Retry {
        class: Class,
        at: f64,
    },
}

impl Budget {
    pub(super) fn allows(&self, class: Class, settings: &RetryValues, now: f64) -> bool {
        let account = match class {
            Class::Identity => &self.identity,
            _ => &self.transient,
        };
        let reserve_left = f64::from(settings.reserve) - account.drawn_at(now, settings);
        account.has_credit() || reserve_left >= 1.0 - ROUNDING
    }

    pub(super) fn has_used_reserve(&self) -> bool {
        self.transient.drawn > 0.0 || self.identity.drawn > 0.0
    }
}

impl Machine for Budget {
    type Event = Event;
    type Settings = RetryValues;
    type Effect = ();

    fn apply(&mut self, event: &Event, settings: &RetryValues) {
        match *event {
            Event::FirstAttempt => {
                self.transient.earn(settings.transient_budget, settings);
                self.identity.earn(settings.identity_budget, settings);
            }
            Event::Retry {
                class: Class::Identity,
                at,
            } => self.identity.spend(at, settings),
            Event::Retry { at, .. } => self.transient.spend(at, settings),
        }
    }
}

impl Account {
    fn has_credit(&self) -> bool {
        self.credit >= 1.0 - ROUNDING
    }

    fn drawn_at(&self, now: f64, settings: &RetryValues) -> f64 {
        let refilled = (now - self.at).max(0.0) * settings.reserve_refill;
        (self.drawn - refilled).max(0.0)
    }

    fn earn(&mut self, share: f64, settings: &RetryValues) {
        let most = share * f64::from(settings.budget_window);
        self.credit = (self.credit + share).min(most);
    }

    fn spend(&mut self, now: f64, settings: &RetryValues) {
        if self.has_credit() {
            self.credit -= 1.0;
        } else {
            self.drawn = self.drawn_at(now, settings) + 1.0;
            self.at = self.at.max(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Retries, settings::Settings};

    /// Takes every retry that the budget has.
    fn drain(budget: &mut Budget, class: Class, settings: &RetryValues, at: f64) -> u32 {
        let mut retries = 0;
        while budget.allows(class, settings, at) {
            budget.apply(&Event::Retry { class, at }, settings);
            retries += 1;
        }
        retries
    }

    #[test]
    fn each_class_has_its_own_earnings_and_a_reserve_that_refills() {
        let settings = Retries::new().reserve(2).resolve().unwrap();
        let mut budget = Budget::default();
        for _ in 0..10 {
            budget.apply(&Event::FirstAttempt, &settings);
        }
        assert_eq!(drain(&mut budget, Class::Transient, &settings, 1.0), 1 + 2);
        assert_eq!(drain(&mut budget, Class::Identity, &settings, 1.0), 3 + 2);
        assert_eq!(drain(&mut budget, Class::Transient, &settings, 2.0), 1);
        assert_eq!(drain(&mut budget, Class::Transient, &settings, 99.0), 2);
    }

    #[test]
    fn the_reserve_refills_at_its_set_rate() {
        let settings = Retries::new().reserve(10).reserve_refill(0.5);
        let settings = settings.resolve().unwrap();
        let mut budget = Budget::default();
        assert_eq!(drain(&mut budget, Class::Transient, &settings, 1.0), 10);
        assert_eq!(drain(&mut budget, Class::Transient, &settings, 7.0), 3);
    }

    #[test]
    fn retries_that_workers_took_at_once_are_paid_back() {
        let settings = Retries::new().reserve(1).resolve().unwrap();
        let mut budget = Budget::default();
        let class = Class::Transient;
        for _ in 0..3 {
            budget.apply(&Event::Retry { class, at: 1.0 }, &settings);
        }
        assert!(!budget.allows(class, &settings, 3.0));
        assert!(budget.allows(class, &settings, 4.0));
    }

    #[test]
    fn a_budget_knows_when_either_class_has_used_its_reserve() {
        let settings = Retries::new().resolve().unwrap();
        for class in [Class::Transient, Class::Identity] {
            let mut budget = Budget::default();
            assert!(!budget.has_used_reserve());
            budget.apply(&Event::Retry { class, at: 1.0 }, &settings);
            assert!(budget.has_used_reserve());
        }
    }
}
