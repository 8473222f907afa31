//! A route's health, as a pure function of events and of time in seconds.
//!
//! The field names are those of the `health` key on Redis, so renaming one loses stored state.

mod doubts;

use std::collections::VecDeque;

use self::doubts::Doubts;
use super::{
    evidence::{Evidence, Failure},
    settings::BreakerValues,
    window::{Window, commonest_cause},
};
use crate::{RouteState, store::replica::Machine};

/// A degraded route is healthy again this far above the bar, so that one near it logs few changes.
const RECOVERY_MARGIN: f64 = 0.1;

/// Allows for rounding between seconds and instants.
const ROUNDING: f64 = 1e-6;
/// A limit is recognised within about this many seconds of its first refusals, even by a fleet.
pub(super) const RECOGNITION: f64 = 1.0;
/// Most sites count requests over this many seconds or fewer.
const LONGEST_WINDOW: f64 = 60.0;
/// Seconds until the first probe of a route that has opened.
const FIRST_COOLDOWN: f64 = 2.0;
/// By default, the requests that wait for an open route fail a minute after this many seconds.
const LAST_PROBES: f64 = 240.0;

const ONLY_RATE: &str = "nothing but rate limits";

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Health {
    window: Window,
    /// The failures in the window, oldest first.
    failures: VecDeque<Failure>,
    /// Failures since the last success.
    streak: u32,
    /// Failures since then that were put down to the pace instead, and when the first came.
    paced_streak: u32,
    paced_since: f64,
    /// When the latest failure of the streak came.
    failed_at: f64,
    degraded: bool,
    /// When the results first met the condition for opening.
    failing_since: Option<f64>,
    /// 0 if the last answer was not Rate.
    only_rate_since: f64,
    open: bool,
    open_until: f64,
    /// When it opened, or when a probe last succeeded.
    down_since: Option<f64>,
    cause: String,
    /// How many probes have succeeded.
    successes: u32,
    doubts: Doubts,
    /// The id of the probe in flight, or empty, and when that probe times out.
    probe: String,
    probe_until: f64,
    /// When the route last opened or closed. Results of earlier requests are ignored.
    changed: f64,
}

pub(super) enum Event {
    Result(Outcome),
    /// The route is failing, and the requests that were in flight did not change that.
    Open {
        at: f64,
    },
    Probe {
        id: String,
        at: f64,
    },
}

pub(super) struct Outcome {
    pub(super) evidence: Evidence,
    pub(super) admitted: f64,
    pub(super) at: f64,
    /// The request's id as a probe, if it was one.
    pub(super) probe: Option<String>,
}

/// What a route does with a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Status {
    Closed,
    /// The route will open, unless the requests in flight succeed.
    Failing {
        since: f64,
    },
    CoolingDown {
        until: f64,
    },
    /// Half-open, with a probe in flight.
    Probing,
    /// Half-open, with no probe in flight.
    AwaitingProbe,
}

impl Health {
    pub(super) fn state(&self) -> RouteState {
        match (self.open, self.degraded) {
            (true, _) => RouteState::Open,
            (false, true) => RouteState::Degraded,
            (false, false) => RouteState::Healthy,
        }
    }

    pub(super) fn status(&self, now: f64) -> Status {
        if !self.open {
            let failing = self.failing_since.map(|since| Status::Failing { since });
            return failing.unwrap_or(Status::Closed);
        }
        if now + ROUNDING < self.open_until {
            let until = self.open_until;
            return Status::CoolingDown { until };
        }
        if !self.probe.is_empty() && now < self.probe_until {
            return Status::Probing;
        }
        Status::AwaitingProbe
    }

    /// When its cooldown ends, or ended, if it is open.
    pub(super) fn open_until(&self) -> Option<f64> {
        self.open.then_some(self.open_until)
    }

    /// Since when nothing has passed, if it is open.
    pub(super) fn down_since(&self) -> Option<f64> {
        self.open.then(|| self.down_since.unwrap_or(self.changed))
    }

    /// Why it is open, if it is.
    pub(super) fn cause(&self) -> Option<&str> {
        self.open.then_some(&self.cause)
    }

    pub(super) fn has_failures(&self) -> bool {
        self.window.has_failure() || self.only_rate_since > 0.0
    }

    /// Whether it is failing by a run of failures, and not only by their share.
    pub(super) fn has_long_run(&self, rules: &BreakerValues) -> bool {
        self.streak >= rules.failures_in_a_row
    }

    /// Whether the failures at a lower pace have outlasted any limit, and so complete a long run.
    fn is_down_at_any_pace(&self, rules: &BreakerValues, now: f64) -> bool {
        let run = self.streak.saturating_add(self.paced_streak);
        let has_lasted = self.paced_streak > 0 && now - self.paced_since >= LONGEST_WINDOW;
        run >= rules.failures_in_a_row && has_lasted
    }

    pub(super) fn has_worked(&self) -> bool {
        self.window.has_success()
    }

    /// Whether the limiter has attributed any of its failures to the pace.
    pub(super) fn may_be_limited(&self) -> bool {
        self.failures.iter().any(|failure| failure.is_pace)
    }

    pub(super) fn failed_in_crowd(&self) -> bool {
        self.failures.iter().any(|failure| failure.in_crowd)
    }

    fn record(&mut self, outcome: &Outcome, rules: &BreakerValues) {
        let is_the_probe = outcome.probe.as_deref() == Some(&self.probe);
        let counts = if self.open {
            is_the_probe
        } else {
            outcome.probe.is_none() && outcome.admitted >= self.changed
        };
        if !counts {
            return;
        }
        self.probe.clear();
        let now = outcome.at;
        match &outcome.evidence {
            Evidence::Nothing => return,
            Evidence::Rate => return self.count_rate(rules, now),
            Evidence::Neutral => {}
            Evidence::Success if self.open => self.count_good_probe(rules, now),
            Evidence::Success => self.count_success(outcome.admitted, rules),
            Evidence::Failure(failure) if self.open => self.count_bad_probe(failure, rules, now),
            Evidence::Failure(failure) => self.count_failure(failure, outcome, rules),
        }
        self.only_rate_since = 0.0;
    }

    fn count_rate(&mut self, rules: &BreakerValues, now: f64) {
        if self.only_rate_since == 0.0 {
            self.only_rate_since = now;
        }
        if now - self.only_rate_since >= rules.rate_patience.as_secs_f64() {
            self.trip(ONLY_RATE.to_owned(), rules, now);
        }
    }

    fn count_good_probe(&mut self, rules: &BreakerValues, now: f64) {
        self.successes = self.successes.saturating_add(1);
        self.down_since = Some(now);
        self.doubts = Doubts::default();
        if self.successes >= rules.probes {
            *self = Self {
                changed: now,
                ..Self::default()
            };
        }
    }

    /// A probe's URL may be broken. If its status suggests so, or a mistake would fail all the waiting
    /// work, the next request probes at once.
    fn count_bad_probe(&mut self, failure: &Failure, rules: &BreakerValues, now: f64) {
        let is_last = now + ROUNDING >= self.down_since().unwrap_or(now) + LAST_PROBES;
        let is_doubted = failure.has_status && (is_last || failure.cause != self.cause);
        if !(is_doubted && self.doubts.admit(failure, is_last)) {
            self.trip(self.cause.clone(), rules, now);
        }
    }

    fn count_success(&mut self, admitted: f64, rules: &BreakerValues) {
        if let Some(latest) = self.failures.back_mut() {
            latest.in_crowd |= admitted < self.failed_at;
        }
        // A short window has too few successes to outweigh a run of later requests that failed
        // before this one finished.
        let was_overtaken = admitted < self.failed_at
            && self.streak >= rules.failures_in_a_row / 2
            && self.window.len() < rules.health_window;
        if was_overtaken || self.streak >= rules.failures_in_a_row {
            self.count_run_once();
        }
        // A request that was sent after a pause has succeeded, so the earlier failures came from a
        // limit.
        if let Some(since) = self.failing_since
            && admitted >= since + RECOGNITION
        {
            self.forgive_since(since - RECOGNITION);
        }
        self.streak = 0;
        self.paced_streak = 0;
        self.window.push(false, rules.health_window);
        self.review(rules, None);
    }

    fn count_failure(&mut self, failure: &Failure, outcome: &Outcome, rules: &BreakerValues) {
        // A failure that is attributed to the pace is ignored only if the route has worked before.
        if failure.is_pace && self.window.has_success() {
            // A failing route holds requests back, which delays the recognition.
            let since = self.failing_since.unwrap_or(outcome.at);
            let streak = self.streak;
            self.forgive_since(since - RECOGNITION);
            self.count_run_once();
            if self.paced_streak == 0 {
                self.paced_since = outcome.at;
            }
            let excused = streak - self.streak + 1;
            self.paced_streak = self.paced_streak.saturating_add(excused);
            return self.review(rules, None);
        }
        let mut latest_first = self.failures.iter().rev().zip(0..);
        let is_repeat = latest_first
            .any(|(earlier, age)| failure.repeats(earlier, outcome.admitted, age >= self.streak));
        if (is_repeat || failure.is_retry) && !self.is_down_at_any_pace(rules, outcome.at) {
            return;
        }
        let mut failure = failure.clone();
        // The crowd may be other workers' requests.
        failure.in_crowd |= outcome.admitted < self.failed_at;
        self.streak = self.streak.saturating_add(1);
        self.failed_at = outcome.at;
        self.failures.push_back(failure);
        self.window.push(true, rules.health_window);
        self.review(rules, Some(outcome.at));
    }

    /// Counts a run of failures as one, since they had a single cause other than the route, such as
    /// one broken section or a limit.
    fn count_run_once(&mut self) {
        for _ in 1..self.streak.min(self.window.len()) {
            self.window.pop_failure();
            self.failures.pop_back();
        }
        self.streak = self.streak.min(1);
    }

    fn forgive_since(&mut self, start: f64) {
        while self.failures.back().is_some_and(|last| last.at >= start) {
            self.failures.pop_back();
            self.window.pop_failure();
            self.streak = self.streak.saturating_sub(1);
        }
    }

    /// Applies the rules to the window. Only a failure, at `failed_at`, can start a route failing.
    fn review(&mut self, rules: &BreakerValues, failed_at: Option<f64>) {
        self.forget_old_failures();
        let results = self.window.len();
        let share = f64::from(results - self.window.failures()) / f64::from(results.max(1));
        let is_under =
            |bar: f64, least: u32| results >= least.min(rules.health_window) && share < bar;
        let is_low = is_under(rules.degraded_below, rules.degraded_min_results);
        let recovers_at = (rules.degraded_below + RECOVERY_MARGIN).min(1.0);
        self.degraded =
            is_low || (self.degraded && is_under(recovers_at, rules.degraded_min_results));
        let is_failing = self.streak >= rules.failures_in_a_row
            || failed_at.is_some_and(|now| self.is_down_at_any_pace(rules, now))
            || is_under(rules.open_below, rules.open_min_results)
            || (is_low && rules.open_when_degraded);
        self.failing_since = self.failing_since.or(failed_at).filter(|_| is_failing);
    }

    fn forget_old_failures(&mut self) {
        if self.failures.is_empty() {
            return;
        }
        let kept = self.window.failures() as usize;
        self.failures
            .drain(..self.failures.len().saturating_sub(kept));
    }

    /// Failures from before a long run may be of broken URLs.
    fn cause_of_opening(&self, rules: &BreakerValues, now: f64) -> String {
        let is_run = self.has_long_run(rules) || self.is_down_at_any_pace(rules, now);
        let earlier = match is_run {
            true => self.failures.len().saturating_sub(self.streak as usize),
            false => 0,
        };
        commonest_cause(self.failures.range(earlier..))
    }

    fn trip(&mut self, cause: String, rules: &BreakerValues, now: f64) {
        let down_since = self.down_since().unwrap_or(now);
        // Each wait is as long as all those before it and the first, so the waits double.
        let cooldown = FIRST_COOLDOWN + (now - down_since);
        self.open = true;
        self.down_since = Some(down_since);
        self.open_until = now + cooldown.min(rules.cooldown.as_secs_f64());
        let last_probes_at = down_since + LAST_PROBES;
        if now + ROUNDING < last_probes_at {
            self.open_until = self.open_until.min(last_probes_at);
        }
        self.cause = cause;
        self.failing_since = None;
        self.successes = 0;
        self.changed = now;
    }
}

impl Machine for Health {
    type Event = Event;
    type Settings = BreakerValues;
    type Effect = ();

    fn apply(&mut self, event: &Event, rules: &BreakerValues) {
        match event {
            Event::Result(outcome) => self.record(outcome, rules),
            Event::Open { at } if !self.open && self.failing_since.is_some() => {
                self.trip(self.cause_of_opening(rules, *at), rules, *at);
            }
            Event::Probe { id, at } if self.status(*at) == Status::AwaitingProbe => {
                self.probe.clone_from(id);
                self.probe_until = at + rules.probe_timeout.as_secs_f64();
            }
            // Another worker has changed the route first.
            Event::Open { .. } | Event::Probe { .. } => {}
        }
    }
}

#[cfg(test)]
mod tests;
