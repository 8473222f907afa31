//! Ties a dial to the attempt that waits for it.
//!
//! A connector is given only a URI, but hyper polls a dial inside the future of the request that
//! started it. So the attempt is kept in a task-local value for the length of each poll. If the
//! request gets another connection first, hyper finishes the dial in the background, with no attempt.

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

use tokio::time::Instant;

use crate::{Attempt, Error, attempt::Phase};

/// A connection that has waited this long for its request's turn is dialled again, since gateways
/// and sites close connections that stay silent.
const MAX_IDLE: Duration = Duration::from_secs(10);

tokio::task_local! {
    static ATTEMPT: Attempt;
}

/// Runs a client's response future. The request counts as sent unless a dial is holding it up.
pub(super) async fn on_behalf_of<F: Future>(attempt: &Attempt, future: F) -> F::Output {
    let mut future = pin!(ATTEMPT.scope(attempt.clone(), future));
    let output = poll_fn(|cx| {
        attempt.set_phase(Phase::Sent);
        future.as_mut().poll(cx)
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
    let connection = dial().await?;
    let Ok(attempt) = ATTEMPT.try_with(Attempt::clone) else {
        return Ok(connection);
    };
    let opened = Instant::now();
    attempt.set_phase(Phase::Tunneling);
    let mut turn = pin!(attempt.ready_to_send());
    let waited = poll_fn(|cx| match ATTEMPT.try_with(|_| ()) {
        Ok(()) => turn.as_mut().poll(cx),
        // The request has been sent on another connection.
        Err(_) => Poll::Ready(Ok(())),
    });
    waited.await?;
    report(Phase::Sent);
    if opened.elapsed() < MAX_IDLE {
        return Ok(connection);
    }
    tracing::debug!(target: "tower_egress", "a tunnel waited too long, so it is dialled again");
    drop(connection);
    // It does not wait again: under a slow rate, that might never end.
    dial().await
}

fn report(phase: Phase) {
    ATTEMPT.try_with(|attempt| attempt.set_phase(phase)).ok();
}
