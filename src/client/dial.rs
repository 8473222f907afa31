//! Ties a dial to the attempt that waits for it.
//!
//! A connector is given only a URI, but hyper polls a dial inside the future of the request that
//! started it. So the attempt is kept in a task-local value for the length of each poll. If the
//! request gets another connection first, hyper finishes the dial in the background, with no attempt.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::Poll,
};

use super::{
    connections::{Lead, Opening},
    spares::Order,
};
use crate::{
    Attempt, Error, ErrorKind,
    attempt::{Phase, stall::Stall},
    gateway::{account::Slot, pass::Pass},
};

tokio::task_local! {
    static ERRAND: Errand;
}

/// What a connector needs to know of the request that it dials for.
pub(super) struct Errand {
    pub(super) attempt: Attempt,
    pub(super) pass: Pass,
    /// The tunnel that was ordered while the request was queued.
    pub(super) order: Cell<Option<Arc<Order>>>,
    /// Other requests wait for this one's connection.
    pub(super) lead: RefCell<Option<Lead>>,
}

impl Errand {
    /// Runs a client's response future.
    pub(super) fn run<F: Future>(self, future: F) -> impl Future<Output = F::Output> {
        ERRAND.scope(self, future)
    }

    /// Returns `None` if no request is waiting for the current dial.
    pub(super) fn with<R>(act: impl FnOnce(&Self) -> R) -> Option<R> {
        ERRAND.try_with(act).ok()
    }

    pub(super) fn take_order(&self) -> Option<Arc<Order>> {
        self.order.take()
    }

    /// Notes that the request has a connection, whose bytes are now charged to it.
    #[cfg(feature = "rustls")]
    pub(super) fn take_over(&self, payer: &super::stream::Payer) {
        payer.set(self.attempt.observers());
        self.attempt.mark_sent();
        self.lead(None);
    }

    pub(super) fn is_leading(&self) -> bool {
        self.lead.borrow().is_some()
    }

    pub(super) fn lead(&self, lead: Option<Lead>) {
        self.lead.replace(lead);
    }

    fn tell_followers_of_stall(&self) {
        if let Some(lead) = &*self.lead.borrow() {
            lead.mark_stalled();
        }
    }
}

/// Waits until the gateway has room for a connection.
pub(super) async fn slot(pass: &Pass, plain: bool) -> Result<Arc<Slot>, Error> {
    let attempt = Errand::with(|errand| errand.attempt.clone());
    let mut slot = pin!(queue(pass.slot(plain, attempt)));
    let slot = poll_fn(|cx| {
        let polled = slot.as_mut().poll(cx);
        if polled.is_pending() {
            Errand::with(Errand::tell_followers_of_stall);
        }
        polled
    });
    slot.await
}

/// Waits for the request that is opening the session's connection. Once that one has left its host's
/// slot to wait for the gateway, this one must too, or it could hold the slot that the leader needs.
pub(super) async fn await_leader(mut opening: Opening, attempt: &Attempt) {
    let is_open = opening.wait_for(|is_stalled| *is_stalled).await.is_err();
    if is_open {
        return;
    }
    let mut opened = pin!(opening.changed());
    let opened = poll_fn(|cx| {
        let polled = opened.as_mut().poll(cx);
        if polled.is_pending() {
            attempt.stall(Stall::new(cx.waker(), None));
        }
        polled
    });
    opened.await.ok();
}

/// Waits for a slot, but gives up if the request is sent on another connection meanwhile.
pub(super) async fn queue<T>(slot: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let has_request = || Errand::with(|_| ()).is_some();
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
        if polled.is_pending() && Errand::with(|it| it.attempt.phase()) == Some(Phase::Sent) {
            report(phase);
        }
        polled
    });
    output.await
}

pub(super) fn report(phase: Phase) {
    Errand::with(|errand| errand.attempt.set_phase(phase));
}
