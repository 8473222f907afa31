//! Runs a host's set-up step on each new exit, and bounds its failures.
#![cfg_attr(
    not(feature = "tower-http"),
    allow(dead_code, reason = "no step can be set")
)]

use std::{any::Any, sync::Arc, time::Duration};

use http::Extensions;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{chooser::Choice, tiers::Chosen};
use crate::{
    Attempt, BoxError, Class, Error, ErrorKind, Lease, Priority, Reason, Verdict,
    attempt::marks::SetUpMark,
    identity::readiness::Readiness,
    store::{Entry, Retention},
    util::{BoxFuture, host::Host, opaque_debug, time::later},
    verdict::Defect,
};

/// A blocked exit can fail the step too, so it takes this many failures in a row to suspend it.
const MAX_FAILURES: u32 = 4;
const FIRST_SUSPENSION: Duration = Duration::from_secs(60);
const LONGEST_SUSPENSION: Duration = Duration::from_secs(3600);

/// After `MAX_FAILURES` requests in a row that a new login has not helped, an exit keeps its login for this
/// long. The step may be failing unnoticed, while public pages pass.
const LEAST_LOGIN_AGE: Duration = Duration::from_secs(60);

type Start = dyn Fn(Caller, OnExit) -> Option<BoxFuture<Result<(), BoxError>>> + Send + Sync;

/// The user's step. It returns `None` if it cannot send through that caller.
#[derive(Clone)]
pub(crate) struct Step(pub(crate) Arc<Start>);

opaque_debug!(Step);

impl PartialEq for Step {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// A request extension: the client at the top of the stack, through which a step sends.
#[derive(Clone)]
pub(crate) struct Caller(pub(crate) Arc<dyn Any + Send + Sync>);

/// A request extension: the exit that a step's request must be sent from.
#[derive(Clone)]
pub(crate) struct OnExit {
    pub(super) tier: Chosen,
    pub(super) choice: Choice,
    lease: Lease,
}

impl OnExit {
    /// Makes a request one of the step's. Others wait for it, so it goes first.
    pub(crate) fn pin(&self, extensions: &mut Extensions) {
        extensions.insert(self.clone());
        extensions.insert(self.lease.clone());
        extensions.insert(SetUpMark);
        extensions.insert(Priority::FIRST);
    }

    pub(super) fn choice(&self) -> Result<Choice, Error> {
        let lost = |_| Error::local(ErrorKind::Transport, "the exit was lost during its set-up");
        self.choice.exit.check_unchanged().map_err(lost)?;
        Ok(self.choice.clone())
    }
}

/// How one host's step has fared.
#[derive(Default)]
pub(super) struct Record {
    state: Mutex<State>,
    /// Until a step has led to a page, one runs at a time.
    turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    is_proven: bool,
    failures: u32,
    futile_logins: u32,
    suspension: Option<Suspension>,
}

struct Suspension {
    length: Duration,
    until: Instant,
    cause: String,
}

/// What one request needs of its host's step.
pub(super) struct SetUp {
    pub(super) step: Step,
    pub(super) caller: Option<Caller>,
    pub(super) host: Host,
    pub(super) record: Arc<Record>,
}

impl SetUp {
    /// Returns true once the exit is set up, or false if another must be tried.
    pub(super) async fn prepare(
        &self,
        tier: &Chosen,
        choice: &Choice,
        lease: &Lease,
        attempt: &Attempt,
    ) -> Result<bool, Error> {
        let Some(readiness) = choice.state.as_ref().map(|it| it.readiness(&self.host)) else {
            return Ok(true);
        };
        // A request that was logged out needs a login that is newer than that.
        let previous = attempt.facts().previous.as_ref();
        let logged_out_at = previous.and_then(Verdict::logged_out_at);
        let since = logged_out_at.filter(|_| !self.record.keeps_login(&readiness));
        if !readiness.is_ready(since) {
            attempt.leave_slot();
            let _one_for_the_exit = readiness.turn.lock().await;
            let exit = OnExit {
                tier: tier.clone(),
                choice: choice.clone(),
                lease: lease.without_flow(),
            };
            if !readiness.is_ready(since) {
                if !self.run(exit).await? {
                    return Ok(false);
                }
                readiness.mark_ready();
            }
        }
        self.watch(readiness, attempt, logged_out_at.is_some());
        Ok(true)
    }

    async fn run(&self, exit: OnExit) -> Result<bool, Error> {
        let is_proven = self.record.state.lock().is_proven;
        let _one_for_the_host = match is_proven {
            true => None,
            false => Some(self.record.turn.lock().await),
        };
        self.record.check()?;
        let Ok(choice) = exit.choice() else {
            return Ok(false);
        };
        let step = self
            .caller
            .clone()
            .and_then(|caller| (self.step.0)(caller, exit));
        let step = step.ok_or_else(|| {
            Error::config(format!(
                "{} has a set-up step, so its requests must come from an `EgressClient`",
                self.host
            ))
        })?;
        tracing::debug!(target: "tower_egress", host = %self.host, exit = ?choice.exit, "setting an exit up");
        let mut unfinished = Unfinished(Some(self));
        let result = step.await;
        unfinished.0 = None;
        let Err(failure) = result else {
            return Ok(true);
        };
        let (cause, is_final) = match failure.downcast::<Error>() {
            Ok(error) if is_not_the_steps(&error) => return Err(error.not_attempted()),
            Ok(error) => (error.to_string(), error.kind() == ErrorKind::Terminal),
            Err(own) => (own.to_string(), true),
        };
        self.record.fail(&self.host, cause, is_final);
        self.record.check().map(|()| false)
    }

    /// A login counts as good once it has brought a page, and as a failure if the first is logged out.
    fn watch(&self, readiness: Arc<Readiness>, attempt: &Attempt, was_logged_out: bool) {
        let login = readiness.login();
        let (record, host) = (self.record.clone(), self.host.clone());
        attempt.on_conclusion(move |verdict| {
            let is_logged_out = matches!(verdict.defect, Some(Defect::LoggedOut(_)));
            let is_page =
                verdict.class == Class::Ok && verdict.status.is_some_and(|it| it.is_success());
            if was_logged_out && (is_logged_out || is_page) {
                let futile = &mut record.state.lock().futile_logins;
                *futile = if is_page { 0 } else { futile.saturating_add(1) };
            }
            if is_logged_out
                && !record.keeps_login(&readiness)
                && readiness.end(login) == Some(false)
            {
                let cause = "the next page was still logged out";
                record.fail(&host, cause.to_owned(), false);
            } else if is_page && readiness.mark_served(login) {
                record.succeed();
            }
        });
    }
}

/// A step that is cancelled may have sent its password, so that counts as a failure.
struct Unfinished<'a>(Option<&'a SetUp>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if let Some(SetUp { record, host, .. }) = self.0 {
            record.fail(host, "its request ended first".to_owned(), false);
        }
    }
}

fn is_not_the_steps(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::Gateway | ErrorKind::Config | ErrorKind::Shutdown
    )
}

impl Record {
    fn keeps_login(&self, readiness: &Readiness) -> bool {
        let is_futile = self.state.lock().futile_logins >= MAX_FAILURES;
        is_futile && readiness.has_served_within(LEAST_LOGIN_AGE)
    }

    fn succeed(&self) {
        let mut state = self.state.lock();
        state.is_proven = true;
        state.failures = 0;
        state.suspension = None;
    }
    fn check(&self) -> Result<(), Error> {
        let now = Instant::now();
        let state = self.state.lock();
        let Some(suspension) = state.suspension.as_ref().filter(|it| now < it.until) else {
            return Ok(());
        };
        let error = Error::local(ErrorKind::Exhausted, suspension.cause.clone());
        Err(error
            .exhausted(Reason::SetUp)
            .come_back_in(suspension.until - now))
    }

    fn fail(&self, host: &Host, cause: String, is_final: bool) {
        let now = Instant::now();
        let mut state = self.state.lock();
        state.is_proven = false;
        state.failures = state.failures.saturating_add(1);
        let is_suspended = state.suspension.as_ref().is_some_and(|it| now < it.until);
        if is_suspended || !(is_final || state.failures >= MAX_FAILURES) {
            return;
        }
        let length = state
            .suspension
            .as_ref()
            .map_or(FIRST_SUSPENSION, |it| LONGEST_SUSPENSION.min(2 * it.length));
        let until = later(now, length);
        state.suspension = Some(Suspension {
            length,
            until,
            cause: cause.clone(),
        });
        drop(state);
        let wait_ms = length.as_millis() as u64;
        tracing::warn!(target: "tower_egress", event = "set_up_failed", %host, cause, wait_ms, "a host's set-up step has failed");
    }
}

impl Entry for Arc<Record> {
    fn retention(&self, now: Instant) -> Retention {
        let state = self.state.lock();
        match &state.suspension {
            Some(suspension) if now < later(suspension.until, LONGEST_SUSPENSION) => {
                Retention::Pinned
            }
            _ if Self::strong_count(self) > 1 => Retention::Pinned,
            _ if state.failures > 0 || state.futile_logins > 0 => Retention::Evictable {
                troubled: true,
                used: now,
            },
            _ => Retention::Expired,
        }
    }
}
