//! What happens after an attempt has failed.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout_at};

use super::{progress::Progress, settings::RetryValues};
use crate::{
    Attempt, Class, Error, ErrorKind, Reason, Scope, Verdict,
    identity::flow_run::{FlowRun, Restart},
    util::time::{later, seconds},
    verdict::{Disposition, NoiseOdds},
};

/// The wait after the gateway could not take a request. It doubles each time, so that a short fault
/// can clear. For a longer one, `GatewayAuthLayer` holds the request.
const REQUEUE_WAIT: Duration = Duration::from_millis(50);
const MAX_REQUEUE_WAIT: Duration = Duration::from_secs(1);

/// By default, requests wait for an open route until nothing has passed on it for this long.
const ROUTE_PATIENCE: Duration = Duration::from_secs(300);

/// A failed attempt.
pub(super) struct Failure {
    pub(super) error: Error,
    pub(super) attempt: Attempt,
    /// There is a copy of the request to send.
    pub(super) has_copy: bool,
}

enum Plan {
    /// Try again after this wait, if the budget allows it.
    Retry(Duration),
    /// Requeue for the gateway after this wait. It costs no attempt and no budget.
    Requeue(Duration),
    /// Send it again at once, since the site did not process it. That costs nothing either.
    Resend,
    RestartFlow(Arc<FlowRun>),
    /// Wait for an open route, until this time at the latest.
    WaitForRoute(Instant),
    GiveUp(Reason),
    /// Return the error as it is.
    Fail,
}

impl Progress {
    /// Waits for the next attempt, or returns the error that ends the request.
    pub(super) async fn recover(mut self, failure: Failure) -> Result<Self, Error> {
        let settings = self.settings.clone();
        let plan = self.plan(&failure, &settings);
        let Failure { error, attempt, .. } = failure;
        match plan {
            Plan::Retry(wait) => {
                let verdict = error.verdict();
                if !self.afford_retry(verdict, &attempt, &settings).await {
                    return Err(self.give_up(error, Some(Reason::Budget)));
                }
                self.announce("retry", verdict, wait);
                sleep(wait).await;
                if self.can_restart && verdict.class == Class::Identity {
                    return Err(self.give_up(error.with_kind(ErrorKind::SessionRetired), None));
                }
                Ok(self)
            }
            Plan::Requeue(wait) => {
                let cause = error.verdict();
                tracing::debug!(target: "tower_egress", host = %self.host, %cause, ?wait, "requeued");
                self.requeues = self.requeues.saturating_add(1);
                sleep(wait).await;
                Ok(self)
            }
            Plan::Resend => {
                let cause = error.verdict();
                tracing::debug!(target: "tower_egress", host = %self.host, %cause, "sent again");
                self.resends += 1;
                Ok(self)
            }
            Plan::RestartFlow(run) => {
                let refused = self
                    .restart_flow(&run, error.verdict(), &attempt, &settings)
                    .await;
                let error = error.with_kind(ErrorKind::SessionRetired);
                Err(self.give_up(error, refused.err()))
            }
            Plan::WaitForRoute(until) if wait_for_route(&error, until).await => Ok(self),
            Plan::GiveUp(reason) => Err(self.give_up(error, Some(reason))),
            Plan::WaitForRoute(_) if error.is_deferred() => {
                Err(self.give_up(error, Some(Reason::Deadline)))
            }
            Plan::WaitForRoute(_) | Plan::Fail => Err(self.give_up(error, None)),
        }
    }

    fn plan(&mut self, failure: &Failure, settings: &RetryValues) -> Plan {
        if self.canary {
            return Plan::Fail;
        }
        let verdict = failure.error.verdict();
        // `Attempt` bounds these.
        if verdict.disposition == Disposition::Resend {
            return match failure.has_copy {
                true => Plan::Resend,
                false => Plan::GiveUp(Reason::BodyNotCopied),
            };
        }
        match (failure.error.kind(), &self.run) {
            (ErrorKind::RouteUnavailable, _) if failure.has_copy => {
                let now = Instant::now();
                let first_refusal = *self.refused_by_route_at.get_or_insert(now);
                let ends = match settings.wait_when_open {
                    Some(wait) => later(first_refusal, wait),
                    None => now + ROUTE_PATIENCE.saturating_sub(failure.error.outage_length()),
                };
                Plan::WaitForRoute(self.deadline.map_or(ends, |deadline| deadline.min(ends)))
            }
            _ if failure.error.is_deferred() && failure.has_copy => {
                self.was_deferred = true;
                Plan::WaitForRoute(
                    self.deadline
                        .unwrap_or_else(|| later(Instant::now(), Duration::MAX)),
                )
            }
            (ErrorKind::SessionRetired, Some(run)) => {
                // A retry that was refused before it was sent is not counted, so that the restart
                // can use its place.
                if !failure.error.verdict().is_attempt() && !self.failures.is_empty() {
                    run.flow.retries.fetch_sub(1, Relaxed);
                }
                Plan::RestartFlow(run.clone())
            }
            // `GatewayAuthLayer` bounds these.
            (ErrorKind::Transport, _)
                if failure.error.verdict().disposition == Disposition::Requeue =>
            {
                self.plan_retry(failure, settings)
            }
            // A layer's refusal does not count as an attempt, so nothing would bound its retries.
            (ErrorKind::Transport, _) if failure.error.verdict().is_attempt() => {
                self.plan_retry(failure, settings)
            }
            _ => Plan::Fail,
        }
    }

    fn plan_retry(&self, failure: &Failure, settings: &RetryValues) -> Plan {
        let verdict = failure.error.verdict();
        let now = Instant::now();
        if self.deadline.is_some_and(|deadline| now >= deadline) {
            return Plan::GiveUp(Reason::Deadline);
        }
        if verdict.class == Class::Identity && verdict.scope != Scope::Pace {
            // With an exit, a layer below can choose another.
            let is_fixed =
                (failure.attempt.exit()).map_or(!settings.inner_rotates, |exit| exit.is_fixed());
            if is_fixed {
                return Plan::GiveUp(Reason::FixedIdentity);
            }
            if let Some(run) = &self.run {
                return Plan::RestartFlow(run.clone());
            }
        }
        if !self.repeatable && verdict.may_have_been_applied() {
            return Plan::GiveUp(Reason::UnsafeToRepeat);
        }
        if verdict.wait > Some(settings.max_retry_after) {
            return Plan::GiveUp(Reason::WaitTooLong);
        }
        let wait = if verdict.disposition == Disposition::Requeue {
            verdict.wait.unwrap_or_else(|| self.requeue_wait())
        } else {
            match self.next_backoff(verdict, settings) {
                Ok(wait) => wait,
                Err(reason) => return Plan::GiveUp(reason),
            }
        };
        if !failure.has_copy {
            return Plan::GiveUp(Reason::BodyNotCopied);
        }
        if self.deadline.is_some_and(|end| later(now, wait) >= end) {
            return Plan::GiveUp(Reason::Deadline);
        }
        if verdict.disposition == Disposition::Requeue {
            return Plan::Requeue(wait);
        }
        Plan::Retry(wait)
    }

    fn requeue_wait(&self) -> Duration {
        let wait = REQUEUE_WAIT.saturating_mul(2_u32.saturating_pow(self.requeues));
        wait.min(MAX_REQUEUE_WAIT)
    }

    /// Counts a retry against `max_attempts`, which a flow's steps share, and returns its wait.
    fn next_backoff(&self, verdict: &Verdict, settings: &RetryValues) -> Result<Duration, Reason> {
        if verdict.is_excused() && settings.max_attempts > 1 {
            return Ok(backoff(settings, verdict, 0, fastrand::f64()));
        }
        let made = match &self.run {
            Some(run) => run.flow.retries.fetch_add(1, Relaxed),
            None => self.counted_failures().saturating_sub(1),
        };
        if made >= settings.max_attempts - 1 {
            return Err(Reason::Attempts);
        }
        Ok(backoff(settings, verdict, made, fastrand::f64()))
    }

    /// Takes a retry from the host's budget, unless this one is free. One that the budget refuses is
    /// made anyway if the limiter suspects a limit.
    async fn afford_retry(
        &self,
        verdict: &Verdict,
        attempt: &Attempt,
        settings: &RetryValues,
    ) -> bool {
        let is_blameless = matches!(verdict.scope, Scope::Pace | Scope::Gateway)
            && verdict.noise == NoiseOdds::Unlikely;
        if verdict.class == Class::Rate
            || is_blameless
            || verdict.needs_no_wait()
            || verdict.on_trial
        {
            return true;
        }
        let is_paid = self
            .budgets
            .spend(&self.host, settings, verdict.class)
            .await;
        is_paid || verdict.noise == NoiseOdds::Even || attempt.suspects_limit(verdict).await
    }

    /// Restarts the flow, or returns why it must not restart.
    async fn restart_flow(
        &self,
        run: &FlowRun,
        verdict: &Verdict,
        attempt: &Attempt,
        settings: &RetryValues,
    ) -> Result<(), Reason> {
        let reason = match run.restart(|| self.next_backoff(verdict, settings)) {
            Restart::AlreadyScheduled => return Ok(()),
            Restart::Scheduled(wait) => {
                let budgets = &self.budgets;
                let is_paid = budgets.spend(&self.host, settings, Class::Identity).await;
                if is_paid || attempt.suspects_limit(verdict).await {
                    self.announce("flow_restart", verdict, wait);
                    return Ok(());
                }
                Reason::Budget
            }
            Restart::Refused(reason) => reason,
        };
        run.give_up(reason);
        Err(reason)
    }

    fn announce(&self, event: &'static str, verdict: &Verdict, wait: Duration) {
        tracing::info!(
            target: "tower_egress",
            event,
            host = %self.host,
            attempt = verdict.attempt,
            class = %verdict.class,
            status = verdict.status.map(|status| status.as_u16()),
            rule = verdict.rule(),
            wait_ms = wait.as_millis() as u64,
            "trying again"
        );
    }
}

/// Waits until the route that returned `refusal` is worth another try. Returns false at `until`.
async fn wait_for_route(refusal: &Error, until: Instant) -> bool {
    if Instant::now() >= until || refusal.retry_at() > Some(until) {
        return false;
    }
    tracing::trace!(target: "tower_egress", "waiting for an open route");
    timeout_at(until, refusal.next_turn()).await.is_ok()
}

/// A wait that was asked for is lengthened by up to this share, so that retries are not
/// synchronised. It is never shortened: an early retry would be refused again.
const JITTER_SHARE: f64 = 0.1;
/// The most seconds that this adds.
const MAX_JITTER: f64 = 1.0;
/// The backoff has reached any `max_backoff` long before this many doublings.
const MAX_DOUBLINGS: u32 = 100;

/// The wait before retry number `retry`, from 0. `random` is uniform between 0 and 1.
fn backoff(settings: &RetryValues, verdict: &Verdict, retry: u32, random: f64) -> Duration {
    if verdict.needs_no_wait() {
        return Duration::ZERO;
    }
    if let Some(asked) = verdict.wait {
        let asked = asked.as_secs_f64();
        let jitter = (asked * JITTER_SHARE).min(MAX_JITTER);
        return seconds(asked + random * jitter);
    }
    let mut doublings = retry.min(MAX_DOUBLINGS);
    let is_pace = verdict.scope == Scope::Pace && verdict.noise == NoiseOdds::Unlikely;
    if verdict.class == Class::Rate || is_pace {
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
        super::backoff(&settings, verdict, retry, 1.0).as_secs_f64()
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
