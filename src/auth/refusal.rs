//! Tells the gateway's own answers from the site's.

use http::{Response, StatusCode};

use super::authorizer::Authorized;
use crate::{
    Attempt, Class, Error, ErrorKind, Gateway, Scope, Verdict,
    gateway::password::{Password, Secret, same},
};

/// Headers with which gateways mark an error as their own.
const ERROR_HEADERS: [&str; 7] = [
    "x-brd-err-code",
    "x-brd-error",
    "x-luminati-error",
    "x-error-description",
    "x-error-message",
    "x-webshare-reason",
    "x-squid-error",
];

const NOT_TAKEN: &str = "GatewayAuthLayer must be directly above GatewayClient, or a transport \
    that calls `Credentials::take`. A client that is already built cannot use the gateway: build \
    it inside `GatewayClient::from_fn(|tunnel| builder.build(tunnel))`";

/// Returns the response if it came from the site by way of the gateway, and otherwise an error.
pub(super) fn screen<B>(
    result: Result<Response<B>, Error>,
    gateway: &Gateway,
    attempt: &Attempt,
    authorized: &Authorized,
) -> Result<Response<B>, Error> {
    if !attempt.were_credentials_taken() {
        return Err(match result {
            Err(error) if explains_itself(error.verdict()) => error,
            Err(error) => Error::config(NOT_TAKEN).caused_by(error),
            Ok(_) => Error::config(NOT_TAKEN),
        });
    }
    let response = result?;
    if !(authorized.plain && is_gateways(&response, gateway)) {
        return Ok(response);
    }
    // The body is dropped: a proxy's error page can quote the request, credentials and all.
    let (head, _body) = response.into_parts();
    tracing::debug!(target: "tower_egress", status = head.status.as_u16(), "the gateway answered");
    let verdict = Verdict::of_gateway(head.status, &head.headers, true);
    Err(Error::judged(verdict).with_headers(head.headers))
}

/// Whether a service below says why it stopped the request before it needed the credentials.
fn explains_itself(verdict: &Verdict) -> bool {
    verdict.refused || verdict.scope == Scope::Gateway
}

/// Whether an answer to a plain http request is marked as the gateway's own.
fn is_gateways<B>(response: &Response<B>, gateway: &Gateway) -> bool {
    let headers = response.headers();
    let marked = || {
        ERROR_HEADERS.iter().any(|name| headers.contains_key(*name))
            || (gateway.error_headers.iter()).any(|name| headers.contains_key(name))
    };
    response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED
        || (response.status().as_u16() >= 400 && marked())
}

/// tinyproxy, for one, refuses a login with 401.
pub(super) fn is_refused_login(error: &Error) -> bool {
    let status = error.status().map(u16::from);
    error.kind() == ErrorKind::Gateway && matches!(status, Some(401 | 407))
}

/// Reads the password again. If it has changed, the refusal of the old one becomes Transient.
pub(super) async fn recheck_password(source: Password, used: Secret, mut error: Error) -> Error {
    match source.load(Some(&used)).await {
        Ok(current) if same(&current, &used) => error,
        Ok(_) => {
            tracing::debug!(target: "tower_egress", "the refused password has changed");
            let verdict = error.verdict_mut();
            verdict.class = Class::Transient;
            verdict.cured = true;
            verdict.rule = "the password has changed".into();
            error.with_kind(ErrorKind::Transport)
        }
        Err(unreadable) => error.caused_by(unreadable),
    }
}
