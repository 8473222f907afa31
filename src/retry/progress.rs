//! One request's progress through its attempts.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{
    Request, Response, Uri,
    header::{IF_MODIFIED_SINCE, IF_NONE_MATCH},
};
use tokio::time::Instant;

use super::{budgets::Budgets, settings::RetryValues};
use crate::{
    Attempt, Bill, Class, Credentials, Error, ErrorKind, Lease, Party, Reason, Verdict,
    attempt::{
        Exit, Facts, Phase, Stage,
        marks::{Applied, CanaryMark, Deadline},
        repeat::{is_idempotent, is_repeatable},
    },
    identity::{chain::Chain, flow_run::FlowRun, session::Retirement},
    lookalike::Question,
    util::{host::Host, time::later},
    verdict::{Defect, Disposition},
};

pub(super) struct Progress {
    pub(super) budgets: Arc<Budgets>,
    /// The request keeps the settings that it started with, even after a reload.
    pub(super) settings: Arc<RetryValues>,
    pub(super) host: Host,
    pub(super) repeatable: bool,
    /// A restart builds the request again, perhaps with another `Idempotency-Key`, so a key alone
    /// does not make this true.
    restartable: bool,
    pub(super) canary: bool,

    /// It follows a redirect, which may itself have been a block. The redirect layer can start the
    /// request again.
    pub(super) can_restart: bool,
    pub(super) run: Option<Arc<FlowRun>>,
    began: Instant,
    /// When the first hop arrived, if this is a later one.
    first_hop: Option<Instant>,
    pub(super) deadline: Option<Instant>,
    /// When an open route first refused it.
    pub(super) refused_by_route_at: Option<Instant>,
    /// The verdict of each attempt that has failed.
    pub(super) failures: Vec<Verdict>,
    /// When the first of them failed, and the last.
    failed_at: Option<(Instant, Instant)>,
    /// How many times the gateway could not take the request.
    pub(super) requeues: u32,
    /// How many times the site did not process it.
    pub(super) resends: u32,
    /// What its attempts ask, while a doubted page is held.
    pub(super) question: Option<Question>,
    /// It has been answered with a page that was doubted.
    pub(super) was_doubted: bool,
    /// A layer has told it to wait for its turn.
    pub(super) was_deferred: bool,
    turn: u64,
    pub(super) uri: Uri,
    /// An attempt has received a reply that could not be read.
    met_unreadable: bool,
    /// It is the first step since its flow restarted, so its first attempt is a retry.
    restarts_flow: bool,
    bill: Bill,
}

impl Progress {
    pub(super) fn new<B>(budgets: Arc<Budgets>, request: &mut Request<B>) -> Result<Self, Error> {
        if Credentials::are_on(request) {
            return Err(Error::config(
                "GatewayAuthLayer must be directly above the transport: below it, \
                 IdentityRetryLayer could not change a request's exit",
            ));
        }
        let began = Instant::now();
        let (host, settings) = {
            let all = budgets.settings.read();
            let host = all.host_of(request);
            let settings = all.get(host.as_str())?.clone();
            (host, settings)
        };
        let bill = Attempt::bill_of(request);
        let extensions = request.extensions();
        let run = (extensions.get::<Lease>()).and_then(|lease| lease.run.clone());
        let applied = extensions.get().is_some_and(Applied::is_set);
        let chain = Chain::of(request);
        let first_hop = chain.and_then(|chain| chain.arrive(began));
        let can_restart = |chain: &Chain| chain.can_restart() && chain.hop().is_redirected();

        let allowed = Some(settings.deadline).filter(|allowed| *allowed != Duration::MAX);
        let own_deadline = allowed.map(|allowed| later(chain.map_or(began, Chain::began), allowed));
        let callers_deadline = extensions.get().map(Deadline::enforce);
        let deadline = own_deadline.into_iter().chain(callers_deadline).min();
        Ok(Self {
            budgets,
            settings,
            host,
            repeatable: is_repeatable(request),
            restartable: is_idempotent(request),
            canary: CanaryMark::is_on(request),
            can_restart: run.is_none() && !applied && chain.is_some_and(can_restart),
            restarts_flow: run.as_ref().is_some_and(|run| run.flow.take_restart()),
            run,
            began,
            first_hop,
            deadline: chain.map_or(deadline, |chain| chain.share_deadline(deadline)),
            refused_by_route_at: None,
            failures: chain.map(Chain::failures).unwrap_or_default(),
            failed_at: None,
            requeues: 0,
            resends: 0,
            question: None,
            was_doubted: false,
            was_deferred: false,
            turn: fastrand::u32(..).into(),
            uri: request.uri().clone(),
            met_unreadable: false,
            bill,
        })
    }

    /// How many of its failures count towards `max_attempts`.
    pub(super) fn counted_failures(&self) -> u32 {
        self.failures.iter().filter(|it| !it.is_excused()).count() as u32
    }

    /// Makes `request` the next attempt. `has_copy` says whether it could be sent again.
    pub(super) fn start<B>(&mut self, request: &mut Request<B>, has_copy: bool) -> Attempt {
        self.turn += 1;
        let settings = &self.settings;
        let mut retirement = Retirement {
            blocks: settings.blocks_to_retire,
            failures: settings.failures_to_retire,
        };
        let mut arrival = self.first_hop.unwrap_or(self.began);
        let mut resumed = !self.failures.is_empty()
            || self.requeues > 0
            || self.resends > 0
            || self.was_doubted
            || self.was_deferred
            || self.refused_by_route_at.is_some()
            || self.first_hop.is_some();
        let bad_certificates = self.failures.iter().filter(|it| it.has_bad_certificate());
        let mut bad_certificates = bad_certificates.count() as u32;
        if let Some(run) = &self.run {
            bad_certificates = run.flow.bad_certificates.load(Relaxed);
            resumed = resumed || run.flow.arrival.get().is_some();
            arrival = *run.flow.arrival.get_or_init(|| self.began);
            // Any block restarts a flow, and that needs a new exit.
            retirement.blocks = 1;
            if !self.restartable {
                run.flow.unsafe_steps.fetch_add(1, Relaxed);
            }
        }
        let restart = self.restarts_flow.then_some(Class::Identity);
        let facts = Facts {
            retries: self.failures.len() as u32,
            failed_dials: self.requeues,
            resends: self.resends,
            bad_certificates,
            unfinished: self.failures.iter().rev().find_map(|it| it.unfinished()),
            arrival: Some(arrival),
            resumed,
            previous: self.failures.last().cloned(),
            failed_at: self.failed_at,
            cause: self.failures.last().map(Verdict::class).or(restart),
            time_allowed: self.deadline.map(|end| self.began..end),
            can_be_retried: true,
            can_be_repeated: has_copy
                && self.repeatable
                && !self.canary
                && self.run.is_none()
                && settings.max_attempts > 1,
            is_question: self.question.is_some(),
            lowest_tier: (self.failures.iter().filter_map(|it| it.left_tier).max())
                .map_or(0, |left| left + 1),
            turn: Some(self.turn),
            retirement,
            bill: Some(self.bill.clone()),
        };
        if self.question.is_some() {
            // A 304 would have no page to compare.
            request.headers_mut().remove(IF_NONE_MATCH);
            request.headers_mut().remove(IF_MODIFIED_SINCE);
        }
        if let Some(Question::Control(uri)) = &self.question {
            request.uri_mut().clone_from(uri);
        }
        let attempt = Attempt::start(request, facts);
        attempt.note_secrets(request.headers());
        attempt
    }

    /// Records how an attempt ended, and returns its verdict.
    pub(super) fn record<B>(
        &mut self,
        attempt: &Attempt,
        result: &mut Result<Response<B>, Error>,
    ) -> Verdict {
        if let Err(error) = result
            && own_reply_is_unreadable(error.verdict(), attempt)
        {
            self.judge_unreadable(attempt, error);
        }
        let verdict = attempt.label(result);
        if let Ok(response) = result {
            response.extensions_mut().insert(verdict.clone());
        }
        attempt.pass_up(Stage::Retry, result);
        if let Some(run) = &self.run
            && !self.restartable
            && !verdict.may_have_been_applied()
        {
            run.flow.unsafe_steps.fetch_sub(1, Relaxed);
        }
        if let Some(run) = &self.run
            && verdict.has_bad_certificate()
        {
            run.flow.bad_certificates.fetch_add(1, Relaxed);
        }
        // A layer's refusal does not count as an attempt, but a failure to open a socket does.
        if !verdict.is_attempt() {
            return verdict;
        }
        if self.failures.is_empty() && !self.was_doubted {
            self.budgets.earn(&self.host, &self.settings, self.began);
        }
        if verdict.class != Class::Ok {
            self.add_failure(&verdict);
        }
        verdict
    }

    fn add_failure(&mut self, verdict: &Verdict) {
        self.failures.push(verdict.clone());
        let now = Instant::now();
        self.failed_at = Some((self.failed_at.map_or(now, |(first, _)| first), now));
        if let Some(run) = &self.run {
            run.flow.failures.lock().push(verdict.clone());
        }
    }

    fn judge_unreadable(&mut self, attempt: &Attempt, error: &mut Error) {
        if note_unreadable(&mut self.met_unreadable, self.run.as_deref()) {
            blame_site(error);
            return;
        }
        // An exit is retired only if another attempt will follow.
        let is_safe = self.repeatable || !error.verdict().may_have_been_applied();
        if is_safe && !self.canary && self.counted_failures() + 1 < self.settings.max_attempts {
            try_another_exit(error, attempt);
        }
    }

    /// Whether a response with this verdict is returned to the caller as a response.
    pub(super) fn accepts(&self, verdict: &Verdict) -> bool {
        if verdict.class == Class::Ok {
            return true;
        }
        // A 2xx that a validator refused is never returned.
        let terminal_status = verdict.class == Class::Terminal
            && verdict.party == Party::Site
            && verdict.status.is_some_and(|status| status.as_u16() >= 400);
        terminal_status && self.settings.terminal_as_response
    }

    /// The error that ends the request. With a reason, its kind becomes `Exhausted`.
    pub(super) fn give_up(self, mut error: Error, reason: Option<Reason>) -> Error {
        error.set_attempts(match &self.run {
            // A flow's steps and restarts share `max_attempts`.
            Some(run) => run.flow.failures.lock().clone(),
            None => self.failures,
        });
        error.set_bill(self.bill);
        error.set_uri(self.uri);

        let kind = reason.map_or(error.kind(), |_| ErrorKind::Exhausted);
        tracing::debug!(target: "tower_egress", host = %self.host, %kind, ?reason, "giving up");
        match reason {
            Some(reason) => error.exhausted(reason),
            None => error,
        }
    }

    /// The error for a deadline that passes during an attempt, or before it could start.
    pub(super) fn out_of_time(mut self, attempt: Option<&Attempt>) -> Error {
        let sent = attempt.is_some_and(|attempt| attempt.phase() == Phase::Sent);
        let why = if sent {
            "the attempt was cut short"
        } else {
            "the request had not left yet"
        };
        let exit = attempt.and_then(Attempt::exit);
        let verdict = Verdict {
            sent,
            attempt: self.failures.len() as u32 + 1,
            session: exit.as_ref().and_then(Exit::session),
            is_labelled: true,
            ..Verdict::new(Class::Transient, Party::Local, why)
        };
        if sent {
            self.add_failure(&verdict);
        }
        self.give_up(Error::judged(verdict), Some(Reason::Deadline))
    }
}

/// Whether this request's own reply could not be read.
fn own_reply_is_unreadable(verdict: &Verdict, attempt: &Attempt) -> bool {
    match verdict.defect {
        Some(Defect::UnreadableReply) => true,
        // A rotating request has its connection to itself.
        Some(Defect::UnreadableConnection) => {
            attempt.exit().is_some_and(|it| it.session().is_none())
        }
        _ => false,
    }
}

/// Counts an unreadable reply, and returns whether the request, or its flow, has had one before.
fn note_unreadable(seen: &mut bool, run: Option<&FlowRun>) -> bool {
    let in_flow = run.is_some_and(|run| run.flow.met_unreadable.swap(true, Relaxed));
    std::mem::replace(seen, true) || in_flow
}

/// Makes the error Terminal. An exit can garble a reply, but if a second exit's is unreadable too,
/// the site is the cause.
fn blame_site(error: &mut Error) {
    tracing::debug!(target: "tower_egress", "a reply was unreadable twice");
    error.verdict_mut().class = Class::Terminal;
    error.set_kind(ErrorKind::Terminal);
}

/// Makes the next attempt use another exit, with no backoff or budget.
fn try_another_exit(error: &mut Error, attempt: &Attempt) {
    tracing::debug!(target: "tower_egress", "an unreadable reply is tried on another exit");
    error.verdict_mut().disposition = Disposition::Cured;
    if let Some(exit) = attempt.exit() {
        exit.retire("its reply could not be read");
    }
}
