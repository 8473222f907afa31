//! A request in flight on the transport, and what its result implies about the gateway.

use std::time::Duration;

use http::{Response, StatusCode, header::CONTENT_ENCODING};
use secrecy::ExposeSecret;

use super::{certificates::Certificates, visit::Visit};
use crate::{
    Attempt, Class, Credentials, Error, ErrorKind, Gateway, Party, Scope, Verdict,
    attempt::{Exit, Observer, Phase},
    gateway::{
        answer,
        blame::{self, cause_of, gateways_status},
        body_meter::BodyMeter,
        cause::Cause,
        health::FailureAction,
        meter::{EncodedLength, content_length, head_size, setup_size},
        pass::Pass,
        password::Secret,
    },
};

/// How many times a request is sent again, at no cost, after unexplained failures.
const MAX_UNEXPLAINED: u32 = 8;
/// A request that is dropped after this long with no connection has timed out, and was not just
/// cancelled.
const UNANSWERED: Duration = Duration::from_secs(2);

const NOT_TAKEN: &str = "GatewayAuthLayer must be directly above GatewayClient, or a transport \
    that calls `Credentials::take`. A client that is already built cannot use the gateway: build \
    it inside `GatewayClient::from_fn(|tunnel| builder.build(tunnel))`";

pub(super) struct Exchange {
    pub(super) attempt: Attempt,
    pub(super) exit: Exit,
    pub(super) visit: Box<Visit>,
    pub(super) credentials: Credentials,
    pub(super) pass: Pass,
    /// It is for an `http://` URL, so the gateway can answer in the site's place.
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
        gateway: &Gateway,
    ) -> Result<Response<B>, Error> {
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
        if !self.plain {
            certificates.mark_good(self.pass.host());
        }
        // With no tunnel, a swap shows only once the request has been sent.
        let is_swapped = self.plain && self.credentials.check_exit(response.headers()).is_err();
        if is_swapped {
            self.visit.swapped();
        }
        self.visit.end(response, self.attempt.loan());
        if self.exit.session().is_none() {
            return;
        }
        let status = response.status();
        if self.exit.pooled_name().is_some() && !self.attempt.has_layer_above_auth() {
            self.exit
                .report(&Verdict::of_head(status, response.headers()));
        }
        let may_retire = self.attempt.facts().can_be_retried();
        if self.plain && may_retire && answer::may_be_a_lost_exit(status) {
            let verdict = Verdict::of_head(status, response.headers());
            self.exit.report(&verdict.with_scope(Scope::Exit));
        }
        response.extensions_mut().insert(self.exit.clone());
    }

    /// Counts a failure against the gateway if the gateway caused it, and returns the resulting
    /// error.
    pub(super) fn failed(
        &self,
        error: Error,
        gateway: &Gateway,
        certificates: &Certificates,
    ) -> Error {
        if error.verdict().refused {
            return error;
        }
        // A connection that the spending cap has closed can fail with any error.
        if let Err(spent) = self.pass.account().spend.check() {
            return spent.in_place_of(error);
        }
        if error.verdict().bad_certificate {
            return self.judge_certificate(error, certificates);
        }
        let verdict = error.verdict();
        if verdict.unreadable.is_some() && !verdict.sent && certificates.is_good(self.pass.host()) {
            // If handshakes with this site have worked before, this is an outage, which must not be
            // Terminal.
            let mut error = rejudge(error, Class::Transient, Scope::Exit);
            error.verdict_mut().unreadable = None;
            return error;
        }
        let Some(cause) = cause_of(&error, gateway) else {
            return error;
        };
        let password = gateway.password.fixed().is_none();
        let password = password.then(|| self.password().clone());
        let action = self.pass.failed(cause, error.verdict(), password);
        if self.canary {
            return error;
        }
        let is_out_of_excuses = self.attempt.facts().failed_dials >= MAX_UNEXPLAINED;
        match action {
            FailureAction::Stop => self.pass.account().stopped().in_place_of(error),
            FailureAction::Wait => requeue(error, cause),
            FailureAction::Unexplained if !is_out_of_excuses => requeue(error, cause),
            FailureAction::Unexplained | FailureAction::Barred if cause.is_refusal() => {
                Error::barred(error.verdict().clone()).in_place_of(error)
            }
            _ if cause == Cause::NoExit => rejudge(error, Class::Transient, Scope::Exit),
            _ if cause == Cause::Busy => rejudge(error, Class::Rate, Scope::Gateway),
            _ => error,
        }
    }

    /// The account's password, as it was when the request was sent.
    pub(super) fn password(&self) -> &Secret {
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
            let overhead = setup_size(self.plain, &self.exit) + head_size(response.headers());
            let size = overhead.saturating_add(declared.unwrap_or(0));
            self.pass.meter().on_bytes(size);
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
            self.attempt.set_body_meter(meter);
        }
    }

    /// An exit can intercept TLS, so its certificate is checked against another exit's.
    fn judge_certificate(&self, error: Error, certificates: &Certificates) -> Error {
        self.pass.served();
        let facts = self.attempt.facts();
        let exits = facts.bad_certificates.saturating_add(1);
        let can_try_another = facts.can_be_retried() && !self.canary;
        if !can_try_another || certificates.is_sites_fault(self.pass.host(), exits) {
            if certificates.fail_everywhere(self.pass.host()) {
                return stop_for_certificates(error);
            }
            return error;
        }
        tracing::debug!(target: "tower_egress", exits, "a bad certificate is tried on another exit");
        self.exit.retire("it showed a bad certificate");
        let mut error = rejudge(error, Class::Transient, Scope::Request);
        error.verdict_mut().cured = true;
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
    verdict.refused || verdict.scope == Scope::Gateway
}

/// Whether the gateway's answer may be due to the password. tinyproxy, for one, says 401.
pub(super) fn is_refused_login(error: &Error) -> bool {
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
    verdict.refused = true;
    verdict.requeued = true;
    error
}

/// Marks a refusal as resolved, because the password has since changed.
pub(super) fn cured(error: Error) -> Error {
    let mut error = rejudge(error, Class::Transient, Scope::Gateway);
    let verdict = error.verdict_mut();
    verdict.cured = true;
    verdict.rule = "the password has changed".into();
    error
}
