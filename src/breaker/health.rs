//! A route's health, as a pure function of results and time. `health.lua` is its twin for a fleet.

use std::{borrow::Cow, collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::settings::BreakerValues;
use crate::{Class, Party, RouteState, Scope, SessionId, Verdict, util::time::later};

/// While a probe is out, others are told to come back after this, or the cooldown if it is shorter.
pub(super) const PROBE_WAIT: Duration = Duration::from_secs(1);
pub(super) const ONLY_RATE: &str = "nothing but rate limits";

/// What a result says of its route.
#[derive(Clone)]
pub(super) enum Sign {
    Success,
    Failure(Failure),
    Rate,
    /// Some other answer from the site.
    Answer,
    Nothing,
}

#[derive(Clone)]
pub(super) struct Failure {
    pub(super) cause: Cow<'static, str>,
    /// The session, if this was a block.
    pub(super) blocked: Option<SessionId>,
}

impl Sign {
    #[inline]
    pub(super) fn of(verdict: &Verdict, session: Option<SessionId>) -> Self {
        match (verdict.class, verdict.scope) {
            (Class::Ok, _) => Self::Success,
            (class, Scope::Route | Scope::Exit | Scope::Connection) => Self::Failure(Failure {
                cause: verdict.to_string().into(),
                blocked: session.filter(|_| class == Class::Identity),
            }),
            _ if verdict.is_site_rate() => Self::Rate,
            _ if verdict.party == Party::Site => Self::Answer,
            _ => Self::Nothing,
        }
    }
}

#[derive(Default)]
pub(super) struct Health {
    /// One bit a result, the latest lowest; set for a failure.
    window: u128,
    results: u32,
    /// The failures in the window, oldest first.
    failures: VecDeque<Failure>,
    streak: u32,
    pub(super) degraded: bool,
    only_rate_since: Option<Instant>,
    pub(super) open: Option<Open>,
    /// Rises with each change of state and each probe. A result counts only in its own epoch.
    pub(super) epoch: u64,
}

pub(super) struct Open {
    pub(super) until: Instant,
    pub(super) cause: Cow<'static, str>,
    successes: u32,
    /// When the probe that is out loses its place.
    probe: Option<Instant>,
}

impl Health {
    pub(super) fn state(&self) -> RouteState {
        match (&self.open, self.degraded) {
            (Some(_), _) => RouteState::Open,
            (None, true) => RouteState::Degraded,
            (None, false) => RouteState::Healthy,
        }
    }

    pub(super) fn has_failures(&self) -> bool {
        self.window != 0 || self.only_rate_since.is_some()
    }

    /// The epoch in which a request may go, or when to come back.
    pub(super) fn admit(&mut self, rules: &BreakerValues, now: Instant) -> Result<u64, Instant> {
        match &mut self.open {
            None => {}
            Some(open) if now < open.until => return Err(open.until),
            Some(open) if open.probe.is_some_and(|lapses| now < lapses) => {
                return Err(later(now, rules.cooldown.min(PROBE_WAIT)));
            }
            Some(open) => {
                open.probe = Some(later(now, rules.probe_timeout));
                self.epoch += 1;
            }
        }
        Ok(self.epoch)
    }

    pub(super) fn record(&mut self, rules: &BreakerValues, epoch: u64, sign: Sign, now: Instant) {
        if epoch != self.epoch {
            return;
        }
        if let Some(open) = &mut self.open {
            open.probe = None;
        }
        match sign {
            Sign::Nothing => return,
            Sign::Rate => {
                if now
                    >= later(
                        *self.only_rate_since.get_or_insert(now),
                        rules.rate_patience,
                    )
                {
                    self.trip(later(now, rules.cooldown), ONLY_RATE.into());
                }
                return;
            }
            _ => self.only_rate_since = None,
        }
        match (&mut self.open, sign) {
            (Some(open), Sign::Success) => {
                open.successes += 1;
                if open.successes >= rules.probes {
                    self.close();
                }
            }
            (Some(open), Sign::Failure(_)) => {
                let cause = std::mem::take(&mut open.cause);
                self.trip(later(now, rules.cooldown), cause);
            }
            (None, Sign::Success) => self.count(rules, None, now),
            (None, Sign::Failure(failure)) => {
                let counted =
                    |old: &Failure| old.blocked.is_some() && old.blocked == failure.blocked;
                if !self.failures.iter().any(counted) {
                    self.count(rules, Some(failure), now);
                }
            }
            _ => {}
        }
    }

    fn count(&mut self, rules: &BreakerValues, failure: Option<Failure>, now: Instant) {
        if self.window == 0 && failure.is_none() {
            self.results = (self.results + 1).min(rules.health_window);
            self.degraded = false;
            return;
        }
        if self.window >> (rules.health_window - 1) & 1 == 1 {
            self.failures.pop_front();
        }
        self.window = (self.window << 1 | u128::from(failure.is_some()))
            & u128::MAX >> (128 - rules.health_window);
        self.results = (self.results + 1).min(rules.health_window);
        self.streak = if failure.is_some() {
            self.streak.saturating_add(1)
        } else {
            0
        };
        self.failures.extend(failure);

        let share = f64::from(self.results - self.window.count_ones()) / f64::from(self.results);
        let under =
            |bar: f64, least: u32| self.results >= least.min(rules.health_window) && share < bar;
        self.degraded = under(rules.degraded_below, rules.degraded_min_results);
        if self.streak >= rules.failures_in_a_row
            || under(rules.open_below, rules.open_min_results)
            || (self.degraded && rules.open_when_degraded)
        {
            let times = |cause: &str| self.failures.iter().filter(|f| f.cause == cause).count();
            let commonest = self
                .failures
                .iter()
                .map(|f| &f.cause)
                .max_by_key(|cause| times(cause));
            self.trip(
                later(now, rules.cooldown),
                commonest.cloned().unwrap_or_default(),
            );
        }
    }

    pub(super) fn trip(&mut self, until: Instant, cause: Cow<'static, str>) {
        self.open = Some(Open {
            until,
            cause,
            successes: 0,
            probe: None,
        });
        self.epoch += 1;
    }

    pub(super) fn close(&mut self) {
        *self = Self {
            epoch: self.epoch + 1,
            ..Self::default()
        };
    }
}
