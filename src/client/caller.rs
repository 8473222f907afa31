//! Ties a dial to the request that waits for it.
//!
//! A connector is given only a URI, but hyper polls a dial inside the future of the request that
//! started it. So the request is kept in a task-local value for the length of each poll. If the
//! request gets another connection first, hyper moves the dial to a task of its own, which has none.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    pin::pin,
    task::Poll,
};

use tokio::time::Instant;

use super::state::Lead;
use crate::{Attempt, Error, ErrorKind, attempt::Phase, gateway::pass::Pass};

tokio::task_local! {
    static CALLER: Caller;
}

/// What a connector needs to know of the request that it dials for.
pub(super) struct Caller {
    pub(super) attempt: Attempt,
    pub(super) pass: Pass,
    /// Other requests wait for this one's connection.
    lead: RefCell<Option<Lead>>,
    /// The client's connector has given it a connection.
    pub(super) has_tunnel: Cell<bool>,
}

impl Caller {
    pub(super) fn new(attempt: Attempt, pass: Pass, lead: Option<Lead>) -> Self {
        Self {
            attempt,
            pass,
            lead: RefCell::new(lead),
            has_tunnel: Cell::new(false),
        }
    }

    /// Runs a client's response future.
    pub(super) fn run<F: Future>(self, future: F) -> impl Future<Output = F::Output> {
        CALLER.scope(self, future)
    }

    /// Returns `None` if no request is waiting for the current dial.
    pub(super) fn with<R>(act: impl FnOnce(&Self) -> R) -> Option<R> {
        CALLER.try_with(act).ok()
    }

    pub(super) fn exists() -> bool {
        Self::with(|_| ()).is_some()
    }

    pub(super) fn is_leading(&self) -> bool {
        self.lead.borrow().is_some()
    }

    pub(super) fn lead(&self, lead: Option<Lead>) {
        self.lead.replace(lead);
    }

    /// Notes that the client is given a connection, on which it may write at once.
    pub(super) fn on_tunnel(&self) {
        self.has_tunnel.set(true);
        self.attempt.set_phase(Phase::Sent);
        (self.attempt).timing(|timing| timing.sent_at = Some(Instant::now()));
    }
}

/// Runs a part of a dial, but gives up if its request is sent on another connection meanwhile.
pub(super) async fn while_needed<T, E: From<Error>>(
    step: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let had_caller = Caller::exists();
    let mut step = pin!(step);
    let output = poll_fn(|cx| {
        if had_caller && !Caller::exists() {
            let why = "the connection is no longer needed";
            return Poll::Ready(Err(Error::local(ErrorKind::Transport, why).into()));
        }
        step.as_mut().poll(cx)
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
        if polled.is_pending() && Caller::with(|it| it.attempt.phase()) == Some(Phase::Sent) {
            report(phase);
        }
        polled
    });
    output.await
}

pub(super) fn report(phase: Phase) {
    Caller::with(|caller| caller.attempt.set_phase(phase));
}
