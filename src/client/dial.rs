//! Ties a dial to the attempt that waits for it.
//!
//! A connector is given only a URI, but hyper polls a dial inside the future of the request that
//! started it. So the attempt is kept in a task-local value for the length of each poll. If the
//! request gets another connection first, hyper finishes the dial in the background, with no attempt.

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

use http::Uri;
use tokio::time::sleep;
use tower_service::Service;

use crate::{
    Attempt, BoxError, Error, ErrorKind,
    attempt::{Observers, Phase},
    gateway::pass::Pass,
};

/// A connection that has waited this long for its request's turn is closed, and dialled again
/// then. Gateways and sites close connections that stay silent, and other hosts can use its slot.
const MAX_IDLE: Duration = Duration::from_secs(10);

tokio::task_local! {
    static ATTEMPT: Attempt;
    static PASS: Pass;
}

/// Runs a client's response future. The request counts as sent unless a dial is holding it up.
pub(super) async fn on_behalf_of<F: Future>(attempt: &Attempt, pass: Pass, future: F) -> F::Output {
    let mut future = pin!(ATTEMPT.scope(attempt.clone(), PASS.scope(pass, future)));
    let output = poll_fn(|cx| {
        attempt.set_phase(Phase::Sent);
        future.as_mut().poll(cx)
    });
    output.await
}

/// The pass and the observers of the request that is dialling, if a request is.
pub(super) fn current_request() -> Option<(Pass, Observers)> {
    let observers = ATTEMPT.try_with(Attempt::observers).ok()?;
    Some((PASS.try_with(Pass::clone).ok()?, observers))
}

/// Waits for a slot, but gives up if the request is sent on another connection meanwhile.
pub(super) async fn queue<T>(slot: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let has_request = || ATTEMPT.try_with(|_| ()).is_ok();
    let had_request = has_request();
    let mut slot = pin!(in_phase(Phase::Queued, slot));
    let output = poll_fn(|cx| {
        if had_request && !has_request() {
            let why = "the connection is no longer needed";
            return Poll::Ready(Err(Error::local(ErrorKind::Transport, why)));
        }
        slot.as_mut().poll(cx)
    });
    output.await
}

/// Runs a step of a dial. While it is pending, the attempt is in `phase`, unless a step inside this
/// one has reported another.
pub(super) async fn in_phase<F: Future>(phase: Phase, step: F) -> F::Output {
    let mut step = pin!(step);
    let output = poll_fn(|cx| {
        report(Phase::Sent);
        let polled = step.as_mut().poll(cx);
        if polled.is_pending() && ATTEMPT.try_with(Attempt::phase) == Ok(Phase::Sent) {
            report(phase);
        }
        polled
    });
    output.await
}

/// Opens a connection with `dial`, and holds it until the host's rate and pause allow a send.
pub(super) async fn until_ready_to_send<T, E, F>(mut dial: impl FnMut() -> F) -> Result<T, E>
where
    F: Future<Output = Result<T, E>>,
    E: From<Error>,
{
    let mut connection = Some(dial().await?);
    if let Ok(attempt) = ATTEMPT.try_with(Attempt::clone) {
        attempt.set_phase(Phase::Tunneling);
        let mut turn = pin!(attempt.ready_to_send());
        let mut idle = pin!(sleep(MAX_IDLE));
        let waited = poll_fn(|cx| {
            // Without a pass, the request has been sent on another connection.
            let Ok(pass) = PASS.try_with(Pass::clone) else {
                return Poll::Ready(Ok(()));
            };
            let polled = turn.as_mut().poll(cx);
            if polled.is_pending() && connection.is_some() && idle.as_mut().poll(cx).is_ready() {
                tracing::debug!(target: "tower_egress", "a tunnel waited too long, so it is closed");
                connection = None;
                pass.release();
            }
            polled
        });
        waited.await?;
        report(Phase::Sent);
    }
    match connection {
        Some(connection) => Ok(connection),
        // It does not wait again: under a slow rate, that might never end.
        None => dial().await,
    }
}

/// Makes a connector ready, and calls it.
pub(super) async fn reach<C>(connector: &mut C, target: Uri) -> Result<C::Response, BoxError>
where
    C: Service<Uri, Error: Into<BoxError>>,
{
    let ready = poll_fn(|cx| connector.poll_ready(cx).map_err(Into::into));
    ready.await?;
    connector.call(target).await.map_err(Into::into)
}

fn report(phase: Phase) {
    ATTEMPT.try_with(|attempt| attempt.set_phase(phase)).ok();
}
