//! A request in flight on the transport, and what its result implies about the gateway.

use std::{sync::Arc, time::Duration};

use http::{Response, StatusCode, header::CONTENT_ENCODING};
use secrecy::ExposeSecret;

use super::{certificates::Certificates, tiers::Tier, visit::Visit};
use crate::{
    Attempt, Class, Credentials, Error, ErrorKind, Gateway, Party, Scope, Verdict,
    attempt::{Exit, Observer, Phase},
    gateway::{
        answer,
        blame::{self, cause_of, gateways_status},
        cause::Cause,
        health::FailureAction,
        meter::{EncodedLength, content_length, head_size, setup_size},
        pass::{BodyMeter, Pass},
        password::{Secret, same},
    },
    identity::{flow_run::FlowRun, pool::Loan},
    verdict::Disposition,
};

/// How many times a request is sent again, at no cost, after unexplained failures.
const MAX_UNEXPLAINED: u32 = 8;
/// How many other addresses it tries, at no cost, after one that cannot be reached.
const MAX_OTHER_ADDRESSES: u64 = 8;
/// A request that is dropped after this long with no connection has timed out, and was not just
/// cancelled.
const UNANSWERED: Duration = Duration::from_secs(2);

const NOT_TAKEN: &str = "GatewayAuthLayer must be directly above GatewayClient, or a transport \
    that calls `Credentials::take`. A client that is already built cannot use the gateway: build \
    it inside `GatewayClient::from_fn(|tunnel| builder.build(tunnel))`";

pub(super) struct Exchange {
    pub(super) tier: Arc<Tier>,
    pub(super) attempt: Attempt,
    pub(super) exit: Exit,
    pub(super) loan: Option<Arc<Loan>>,
    pub(super) run: Option<Arc<FlowRun>>,
    pub(super) visit: Visit,
    pub(super) credentials: Credentials,
    pub(super) pass: Pass,
    /// The gateway forwards it, and so can answer in the site's place.
    pub(super) plain: bool,
    pub(super) canary: bool,
    /// The method is HEAD, so there is no body whatever `Content-Length` says.
    pub(super) head_only: bool,
}

impl Exchange {
    /// Returns the response if it came from the site by way of the gateway, and otherwise an error.
    pub(super) fn screen<B>(
        &self,
        result: Result<Response<B>, Error>,
    ) -> Result<Response<B>, Error> {
        let gateway = &self.tier.gateway;
        if !self.pass.were_credentials_taken() {
            return Err(match result {
                Err(error) if explains_itself(error.verdict()) => error,
                Err(error) => Error::config(NOT_TAKEN).caused_by(error),
                Ok(_) => Error::config(NOT_TAKEN),
            });
        }
        let mut response = result.map_err(|error| self.explain(error, gateway))?;
        self.bill(&mut response);
        if !(self.plain && answer::is_gateways(response.status(), response.headers(), gateway)) {
            return Ok(response);
        }
        // The body is dropped: a proxy's error page can quote the request, credentials and all.
        let (head, _body) = response.into_parts();
        tracing::debug!(target: "tower_egress", status = head.status.as_u16(), "the gateway answered");
        let verdict = Verdict::of_gateway(head.status, &head.headers, true);
        let error = Error::judged(verdict).with_headers(head.headers);
        #[cfg(feature = "hyper")]
        let error = match head.extensions.get::<hyper::ext::ReasonPhrase>() {
            Some(phrase) => error.with_reason_phrase(String::from_utf8_lossy(phrase.as_bytes())),
            None => error,
        };
        Err(self.explain(error, gateway))
    }

    /// Counts a response from the site as a success of the gateway.
    pub(super) fn served<B>(&mut self, response: &mut Response<B>, certificates: &Certificates) {
        self.pass.served();
        if self.visit.is_over_tls() {
            certificates.mark_good(self.pass.host());
        }
        // With no tunnel, a swap shows only once the request has been sent.
        let is_swapped = self.plain && self.credentials.check_exit(response.headers()).is_err();
        if is_swapped {
            self.visit.swapped();
        }
        self.visit.end(response, self.loan.clone());
        if let Some(loan) = &self.loan {
            response.extensions_mut().insert(Arc::downgrade(loan));
        }
        if self.exit.session().is_none() {
            return;
        }
        let status = response.status();
        if self.plain && answer::may_be_a_lost_exit(status) {
            let verdict = Verdict::of_head(status, response.headers());
            self.exit.report(&verdict.with_scope(Scope::Exit));
        }
        response.extensions_mut().insert(self.exit.clone());
    }

    /// Returns the error that a failure ends in. If the password was refused and can change, its
    /// source is read again first.
    pub(super) async fn fail(self, mut error: Error, certificates: Arc<Certificates>) -> Error {
        let gateway = &self.tier.gateway;
        if let Some(run) = self.run.as_ref().filter(|_| !error.verdict().sent) {
            run.unpin();
        }

        if gateway.password.fixed().is_none() && is_refused_login(&error) {
            // The gateway forwarded nothing, so a timeout from here on is the password source's fault.
            self.attempt.set_phase(Phase::Authorizing);
            match gateway.password.load(Some(self.password())).await {
                Ok(password) if same(&password, self.password()) => {}
                Ok(password) => {
                    tracing::debug!(target: "tower_egress", "the refused password has changed");
                    self.pass.account().use_password(&password);
                    return cured(error);
                }
                Err(unreadable) => error = error.caused_by(unreadable),
            }
        }
        let mut error = self.blame(error, gateway, &certificates);
        error.set_bill(self.pass.meter().bill.clone());
        error
    }

    /// Counts a failure against the gateway if the gateway caused it, and returns the resulting
    /// error.
    fn blame(&self, error: Error, gateway: &Gateway, certificates: &Certificates) -> Error {
        if !error.verdict().is_attempt() {
            return error;
        }
        // A connection that the spending cap has closed can fail with any error.
        if let Err(spent) = self.pass.account().spend.check() {
            return spent.in_place_of(error);
        }
        if error.verdict().has_bad_certificate() {
            return self.judge_certificate(error, certificates);
        }
        let verdict = error.verdict();
        if verdict.is_unreadable() && !verdict.sent && certificates.is_good(self.pass.host()) {
            // If handshakes with this site have worked before, this is an outage, which must not be
            // Terminal.
            let mut error = rejudge(error, Class::Transient, Scope::Exit);
            error.verdict_mut().defect = None;
            return error;
        }
        let Some(cause) = cause_of(&error, gateway) else {
            return error;
        };
        if cause == Cause::Unreachable && self.can_try_another_address() {
            let mut error = error;
            error.verdict_mut().disposition = Disposition::Refetch;
            return error;
        }
        let password = gateway.password.fixed().is_none();
        let password = password.then(|| self.password().clone());
        let action = self.pass.failed(cause, error.verdict(), password);
        if self.canary {
            return error;
        }
        let has_failed_too_often = self.attempt.facts().failed_dials >= MAX_UNEXPLAINED;
        match action {
            FailureAction::Stop => self.pass.account().stopped().in_place_of(error),
            FailureAction::Wait => requeue(error, cause),
            FailureAction::Unexplained if !has_failed_too_often => requeue(error, cause),
            FailureAction::Unexplained | FailureAction::Barred if cause.is_refusal() => {
                Error::barred(error.verdict().clone()).in_place_of(error)
            }
            _ if cause == Cause::NoExit => rejudge(error, Class::Transient, Scope::Exit),
            _ if cause == Cause::Busy => rejudge(error, Class::Rate, Scope::Gateway),
            _ => error,
        }
    }

    /// Retires the exit of an address that cannot be reached, if there are others. Only a request that has
    /// tried several counts its failure against the gateway.
    fn can_try_another_address(&self) -> bool {
        let others = self.credentials.endpoint().choices - 1;
        if others > 0 {
            self.exit.retire("its address cannot be reached");
        }
        u64::from(self.attempt.facts().retries) < others.min(MAX_OTHER_ADDRESSES)
    }

    /// The account's password, as it was when the request was sent.
    fn password(&self) -> &Secret {
        self.credentials.account_password()
    }

    fn explain(&self, error: Error, gateway: &Gateway) -> Error {
        let password = self.password().expose_secret();
        blame::explain(error, gateway, &self.credentials, password)
    }

    /// Adds the bill to the response. If the transport counts no bytes, they are estimated.
    fn bill<B>(&self, response: &mut Response<B>) {
        let has_body = !self.head_only && response.status() != StatusCode::NOT_MODIFIED;
        let declared = || content_length(response.headers()).filter(|_| has_body);
        let is_metered = self.attempt.is_metered();
        let mut estimates = false;
        if !is_metered {
            let declared = declared();
            estimates = declared.is_none();
            let overhead =
                setup_size(!self.visit.is_over_tls(), &self.exit) + head_size(response.headers());
            let size = overhead.saturating_add(declared.unwrap_or(0));
            self.pass.meter().on_bytes(size);
        }

        if !self.attempt.facts().is_question {
            self.pass
                .meter()
                .bill
                .set_tier(self.tier.account.tier.clone());
        }
        let is_encoded = response.headers().contains_key(CONTENT_ENCODING);
        let encoded = is_encoded.then(declared).flatten();
        let extensions = response.extensions_mut();
        extensions.insert(self.pass.meter().bill.clone());
        if let Some(length) = encoded {
            extensions.insert(EncodedLength(length));
        }
        if estimates || self.pass.account().spend.is_capped() {
            let meter = BodyMeter::new(self.pass.clone(), estimates);
            extensions.insert(meter);
        }
    }

    /// An exit can intercept TLS, so its certificate is checked against another exit's.
    fn judge_certificate(&self, error: Error, certificates: &Certificates) -> Error {
        self.pass.served();
        let facts = self.attempt.facts();
        let exits = facts.bad_certificates.saturating_add(1);
        let can_try_another = facts.can_be_retried && !self.canary && !self.exit.is_fixed();
        if !can_try_another || certificates.is_sites_fault(self.pass.host(), exits) {
            if certificates.fail_everywhere(self.pass.host()) {
                return stop_for_certificates(error);
            }
            return error;
        }
        tracing::debug!(target: "tower_egress", exits, "a bad certificate is tried on another exit");
        self.exit.retire("it showed a bad certificate");
        let mut error = rejudge(error, Class::Transient, Scope::Request);
        error.verdict_mut().disposition = Disposition::Cured;
        error
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        // A timeout above this layer drops the request, and so can be seen only from here.
        if self.attempt.phase() == Phase::Connecting && self.pass.dialing_for() >= Some(UNANSWERED)
        {
            let verdict = Phase::Connecting.verdict("timed out");
            self.pass.failed(Cause::Unreachable, &verdict, None);
            let status = self.pass.account().status();
            self.pass.meter().observers.on_gateway(&status);
        }
        self.pass.end();
    }
}

fn stop_for_certificates(mut error: Error) -> Error {
    let verdict = error.verdict_mut();
    verdict.rule = format!(
        "host after host has a bad certificate ({}): check the root certificates and the clock, \
         and whether the gateway needs its own CA",
        verdict.rule
    )
    .into();
    verdict.party = Party::Gateway;
    verdict.scope = Scope::Gateway;
    error.with_kind(ErrorKind::Gateway)
}

/// Whether a service below has reported why it rejected the request before taking the credentials.
fn explains_itself(verdict: &Verdict) -> bool {
    !verdict.is_attempt() || verdict.scope == Scope::Gateway
}

/// Whether the gateway's answer may be due to the password. tinyproxy, for one, says 401.
fn is_refused_login(error: &Error) -> bool {
    matches!(gateways_status(error).map(u16::from), Some(401 | 407))
}

/// Reclassifies a failure as transient.
fn rejudge(mut error: Error, class: Class, scope: Scope) -> Error {
    let verdict = error.verdict_mut();
    verdict.class = class;
    verdict.scope = scope;
    error.with_kind(ErrorKind::Transport)
}

/// Reclassifies a failure so that the request is requeued to wait for the gateway.
fn requeue(error: Error, cause: Cause) -> Error {
    let class = match cause {
        Cause::Busy => Class::Rate,
        _ => Class::Transient,
    };
    let mut error = rejudge(error, class, Scope::Gateway);
    let verdict = error.verdict_mut();
    verdict.disposition = Disposition::Requeue;
    error
}

/// Marks a refusal as resolved, because the password has since changed.
fn cured(error: Error) -> Error {
    let mut error = rejudge(error, Class::Transient, Scope::Gateway);
    let verdict = error.verdict_mut();
    verdict.disposition = Disposition::Cured;
    verdict.rule = "the password has changed".into();
    error
}
