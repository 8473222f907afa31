//! What happens after an attempt.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::Request;
use tokio::time::{Instant, sleep};

use super::{budget::Budgets, settings::RetryValues, wait};
use crate::{
    Class, Error, ErrorKind, Lease, Party, Reason, Verdict,
    attempt::repeat::{is_idempotent, is_repeatable},
    attempt::trail::{Answered, Attempt, CanaryMark, Trail},
    identity::flow::{End, Run},
    util::Handle,
    util::host::{Host, is_plain},
    util::time::later,
    verdict::Blame,
};

/// One request's way through its attempts.
pub(super) struct RetryState {
    budgets: Handle<Budgets>,
    host: Host,
    pub(super) plain: bool,
    repeatable: bool,
    /// A restart makes the request anew, perhaps with another `Idempotency-Key`, so a key alone
    /// does not make this true.
    restartable: bool,
    canary: bool,
    /// It is a later hop of a request that the site has acted on.
    answered: bool,
    run: Option<Arc<Run>>,
    began: Instant,
    pub(super) deadline: Option<Instant>,
    /// When it stops waiting for an open route. Set at the first refusal.
    held_until: Option<Instant>,
    pub(super) attempts: Vec<Verdict>,
}

/// What follows a failure, if the budget allows it.
enum Plan {
    Retry(Duration),
    Restart(Arc<Run>),
    WaitForRoute(Instant),
}

impl RetryState {
    #[inline]
    pub(super) fn new<B>(budgets: Handle<Budgets>, request: &Request<B>) -> Result<Self, Error> {
        let (host, began) = (Host::of(request), Instant::now());
        let deadline = budgets.settings.get(host.as_str())?.deadline;
        Ok(Self {
            budgets,
            host,
            plain: is_plain(request),
            repeatable: is_repeatable(request),
            restartable: is_idempotent(request),
            canary: CanaryMark::is_on(request),
            answered: request
                .extensions()
                .get()
                .is_some_and(|Answered(flag)| flag.get()),
            run: request
                .extensions()
                .get::<Lease>()
                .and_then(|lease| lease.run.clone()),
            began,
            deadline: (deadline != Duration::MAX).then(|| later(began, deadline)),
            held_until: None,
            attempts: Vec::new(),
        })
    }

    pub(super) fn settings(&self) -> Result<&RetryValues, Error> {
        self.budgets.settings.get(self.host.as_str())
    }

    /// Marks a request as this journey's next attempt.
    pub(super) fn start<B>(&self, request: &mut Request<B>) -> Result<Arc<Trail>, Error> {
        let settings = self.settings()?;
        let mut attempt = Attempt {
            arrival: self.began,
            resumed: !self.attempts.is_empty() || self.held_until.is_some(),
            cause: self.attempts.last().map(Verdict::class),
            deadline: self.deadline.map(|end| self.began..end),
            number: self.attempts.len() as u32 + 1,
            blocks_to_retire: settings.blocks_to_retire,
            failures_to_retire: settings.failures_to_retire,
        };
        if let Some(Run { flow, .. }) = self.run.as_deref() {
            attempt.resumed |= flow.arrival.get().is_some();
            attempt.arrival = *flow.arrival.get_or_init(|| self.began);
            attempt.blocks_to_retire = 1;
            flow.unsafe_steps
                .fetch_add(u32::from(!self.restartable), Relaxed);
        }
        Ok(Trail::start(request, self.host.clone(), Some(attempt)))
    }

    /// Takes note of an attempt's verdict.
    pub(super) fn note(&mut self, trail: &Trail, verdict: &mut Verdict) -> Result<(), Error> {
        trail.sign(verdict);
        trail.charge_session(verdict);
        if let Some(run) = self.run.as_ref().filter(|_| !self.restartable) {
            run.flow
                .unsafe_steps
                .fetch_sub(u32::from(!verdict.may_have_been_applied()), Relaxed);
        }
        // A layer's refusal is no attempt; a failure to open a socket is one.
        if verdict.refused {
            return Ok(());
        }
        if self.attempts.is_empty() {
            let now = if verdict.class == Class::Ok {
                self.began
            } else {
                Instant::now()
            };
            self.budgets.earn(&self.host, self.settings()?, now);
        }
        if verdict.class != Class::Ok {
            self.attempts.push(verdict.clone());
        }
        Ok(())
    }

    /// Waits for the next attempt, or gives the error that ends the request.
    pub(super) async fn recover(
        mut self,
        error: Error,
        rotates: bool,
        copied: bool,
    ) -> Result<Self, Error> {
        let settings = self.settings()?.clone();
        let verdict = error.verdict();
        let ending = match self.plan(&error, &settings, rotates, copied) {
            Err(reason) => reason,
            Ok(Plan::WaitForRoute(until)) if wait::for_route(&error, until).await => {
                return Ok(self);
            }
            Ok(Plan::WaitForRoute(_)) => None,
            Ok(Plan::Restart(run)) => return Err(self.restart(&run, error, &settings).await),
            Ok(Plan::Retry(wait)) => {
                let free = verdict.class == Class::Rate || verdict.blame == Blame::StalePassword;
                if free
                    || self
                        .budgets
                        .spend(&self.host, &settings, verdict.class)
                        .await
                {
                    self.announce("retry", verdict, wait);
                    sleep(wait).await;
                    return Ok(self);
                }
                Some(Reason::Budget)
            }
        };
        Err(self.give_up(error, ending))
    }

    /// The error is a reason to give up, or `None` if the failure stands as it is.
    fn plan(
        &mut self,
        error: &Error,
        settings: &RetryValues,
        rotates: bool,
        copied: bool,
    ) -> Result<Plan, Option<Reason>> {
        let (verdict, now) = (error.verdict(), Instant::now());
        let blocked = verdict.class == Class::Identity;
        match (error.kind(), &self.run) {
            _ if self.canary => return Err(None),
            (ErrorKind::RouteUnavailable, _) if copied => {
                let until = *self
                    .held_until
                    .get_or_insert(later(now, settings.wait_when_open));
                return Ok(Plan::WaitForRoute(
                    self.deadline.map_or(until, |end| end.min(until)),
                ));
            }
            (ErrorKind::SessionRetired, Some(run)) => {
                // A retry that was refused before it left gives its place to the restart.
                if verdict.refused && !self.attempts.is_empty() {
                    run.flow.retries.fetch_sub(1, Relaxed);
                }
                return Ok(Plan::Restart(run.clone()));
            }
            (ErrorKind::Transport, _) if self.deadline.is_some_and(|end| now >= end) => {
                return Err(Some(Reason::Deadline));
            }
            (ErrorKind::Transport, _) => {}
            _ => return Err(None),
        }
        let check = |holds: bool, reason| if holds { Ok(()) } else { Err(Some(reason)) };
        check(
            !blocked || rotates || settings.inner_rotates,
            Reason::FixedIdentity,
        )?;
        if let Some(run) = self.run.as_ref().filter(|_| blocked) {
            return Ok(Plan::Restart(run.clone()));
        }
        check(
            self.repeatable || !verdict.may_have_been_applied(),
            Reason::UnsafeToRepeat,
        )?;
        check(
            verdict
                .wait
                .is_none_or(|wait| wait <= settings.max_retry_after),
            Reason::WaitTooLong,
        )?;
        let retry = self.take_retry(settings).ok_or(Reason::Attempts)?;
        check(copied, Reason::BodyNotCopied)?;
        let wait = match verdict.blame {
            Blame::StalePassword => Duration::ZERO,
            _ => wait::before_retry(settings, verdict, retry),
        };
        check(
            self.deadline.is_none_or(|end| later(now, wait) < end),
            Reason::Deadline,
        )?;
        Ok(Plan::Retry(wait))
    }

    /// The number of the next retry, from 0, if the cap allows one. A flow's steps share the cap.
    fn take_retry(&self, settings: &RetryValues) -> Option<u32> {
        let made = match &self.run {
            Some(run) => run.flow.retries.fetch_add(1, Relaxed),
            None => self.attempts.len().saturating_sub(1) as u32,
        };
        (made < settings.max_attempts - 1).then_some(made)
    }

    /// Decides whether the flow starts again. Of the steps that fail together, the first decides.
    async fn restart(self, run: &Run, mut error: Error, settings: &RetryValues) -> Error {
        let decided = {
            let mut end = run.end.lock();
            let decided = match *end {
                End::RestartAt(_) => Ok(None),
                End::GivenUp(reason) => Err(reason),
                End::Undecided if !run.flow.is_safe_to_restart() => Err(Reason::UnsafeToRepeat),
                End::Undecided => self.take_retry(settings).map(Some).ok_or(Reason::Attempts),
            };
            let wait = |retry| wait::before_retry(settings, error.verdict(), retry);
            let decided = decided.map(|retry| retry.map(wait));
            if let Ok(Some(wait)) = decided {
                *end = End::RestartAt(later(Instant::now(), wait));
            }
            decided
        };
        let ending = match decided {
            Ok(None) => None,
            Ok(Some(wait))
                if self
                    .budgets
                    .spend(&self.host, settings, Class::Identity)
                    .await =>
            {
                self.announce("flow_restart", error.verdict(), wait);
                None
            }
            Ok(Some(_)) => Some(Reason::Budget),
            Err(reason) => Some(reason),
        };
        if let Some(reason) = ending {
            *run.end.lock() = End::GivenUp(reason);
        }
        error.0.kind = ErrorKind::SessionRetired;
        self.give_up(error, ending)
    }

    pub(super) fn give_up(self, mut error: Error, reason: Option<Reason>) -> Error {
        error.0.attempts = self.attempts;
        error.0.verdict.sent |= self.answered;
        reason.into_iter().fold(error, Error::exhausted)
    }

    /// The error for a deadline that passes during an attempt.
    pub(super) fn out_of_time(mut self, trail: Option<&Trail>) -> Error {
        let sent = trail.is_some_and(|trail| !trail.queued.get() && !trail.held_up.get());
        let why = if sent {
            "the attempt was cut short"
        } else {
            "the request had not left yet"
        };
        let mut verdict = Verdict {
            sent,
            ..Verdict::new(Class::Transient, Party::Local, why)
        };
        verdict.attempt = self.attempts.len() as u32 + 1;
        verdict.session = trail.and_then(Trail::session);
        self.attempts.extend(sent.then(|| verdict.clone()));
        self.give_up(Error::judged(verdict), Some(Reason::Deadline))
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
