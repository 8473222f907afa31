//! Interprets an error as evidence about the gateway.

use http::StatusCode;

use super::{address::Gateway, answer, cause::Cause};
use crate::{Credentials, Error, Party, Scope, Verdict, verdict::failure};

/// Adds the gateway's reason to the verdict on its response, and blames it for a failed dial.
pub(crate) fn explain(
    mut error: Error,
    gateway: &Gateway,
    credentials: &Credentials,
    password: &str,
) -> Error {
    let verdict = error.verdict();
    let is_failed_dial = !verdict.sent && failure::is_failed_dial(&error);
    if verdict.is_unexplained() && is_failed_dial && !gateway.is_direct() {
        let why = format!("cannot connect to the gateway: {}", verdict.rule);
        return error.rejudged(Verdict::unreachable(why));
    }
    let Some(status) = gateways_status(&error) else {
        return error;
    };
    let phrase = error.take_reason_phrase();
    if let Some(reason) = answer::reason(status, phrase, error.headers(), gateway) {
        error.verdict_mut().rule = answer::sanitize(reason, credentials, password).into();
    }
    error
}

/// The status of the gateway's answer to this very request.
pub(crate) fn gateways_status(error: &Error) -> Option<StatusCode> {
    let verdict = error.verdict();
    (verdict.status).filter(|_| verdict.party == Party::Gateway && verdict.is_attempt())
}

pub(crate) fn cause_of(error: &Error, gateway: &Gateway) -> Option<Cause> {
    if let Some(status) = gateways_status(error) {
        return Some(Cause::of_status(status, gateway.meaning_of(status)));
    }
    if error.verdict().scope == Scope::Gateway {
        return Some(Cause::Unreachable);
    }
    let is_local = error.verdict().is_local_refusal();
    let out_of_sockets = is_local && failure::chain(error).any(failure::is_out_of_sockets);
    out_of_sockets.then_some(Cause::OutOfSockets)
}

/// Reports to the account the failure of a dial whose request has another.
#[cfg(feature = "hyper")]
pub(crate) fn report(error: Error, pass: &super::pass::Pass, credentials: &Credentials) {
    use secrecy::ExposeSecret;

    let gateway = &pass.account().gateway;
    let password = gateway.password.known();
    let secret = password.as_ref().map_or("", |it| it.expose_secret());
    let error = explain(error, gateway, credentials, secret);
    tracing::debug!(target: "tower_egress", host = pass.host(), %error, "one of a request's dials failed");
    // A refused password may have changed since. A request finds that out, by reading its source.
    let can_change = gateway.password.fixed().is_none();
    if let Some(cause) = cause_of(&error, gateway)
        && !(can_change && cause.is_refusal())
    {
        pass.failed(cause, error.verdict(), None);
    }
}
