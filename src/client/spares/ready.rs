//! A dial and its resulting connection, tracked until they are used or wasted.

use std::{
    any::Any,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::time::Instant;

use super::racing::{Racing, Timing};
use crate::{
    Bill, BoxError, Error,
    attempt::{DialOutcome, DialReport, Observer, Observers},
    client::opener::{Dial, Opened, Opener, Opening},
    gateway::account::Slot,
    util::{host::is_plain_uri, required},
};

/// A dial that is under way. Any task can finish it.
pub(in crate::client) struct Dialling {
    opening: Opening,
    pub(super) began: Instant,
    pub(super) is_rival: bool,
    /// `None` once it has ended.
    record: Option<Record>,
}

/// A connection that is ready for a request.
pub(in crate::client) struct Ready {
    pub(in crate::client) stream: Box<dyn Opened>,
    pub(in crate::client) since: Instant,
    record: Record,
}

/// Reports a dial's outcome to the observers when it is dropped.
struct Record {
    report: DialReport,
    began: Instant,
    timing: Option<(Arc<Racing>, Timing)>,
    observers: Observers,
    /// What the dial has cost, if no request is paying for it.
    unpaid: Option<Bill>,
}

impl Dialling {
    pub(super) fn new(
        opener: &Opener,
        dial: Dial,
        slot: Arc<Slot>,
        racing: &Arc<Racing>,
        is_rival: bool,
    ) -> Self {
        let began = Instant::now();
        let earns = !is_rival && dial.credentials.session().is_none();
        // For `http://`, no exit is involved until the request is sent.
        let is_tunnel = !is_plain_uri(&dial.target);
        let record = Record {
            report: DialReport {
                outcome: DialOutcome::Wasted,
                setup_time: None,
                is_rival,
            },
            began,
            timing: is_tunnel.then(|| (racing.clone(), racing.begin(earns, began))),
            observers: dial.observers.clone(),
            unpaid: None,
        };
        Self {
            opening: opener.open(dial, slot),
            began,
            is_rival,
            record: Some(record),
        }
    }

    /// Defers the cost on `bill` to whichever request gets the connection.
    pub(super) fn on_credit(mut self, bill: Option<Bill>) -> Self {
        if let Some(record) = &mut self.record {
            record.unpaid = bill;
        }
        self
    }
}

impl Future for Dialling {
    type Output = Result<Ready, BoxError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(self.opening.as_mut().poll(cx));
        let mut record = required(self.record.take())?;
        record.stop_timing(result.is_ok());
        let since = Instant::now();
        match result {
            Ok(_) => record.report.setup_time = Some(since - self.began),
            Err(_) => record.report.outcome = DialOutcome::Failed,
        }
        Poll::Ready(result.map(|stream| Ready {
            stream,
            since,
            record,
        }))
    }
}

impl Ready {
    /// Moves the cost of a spare tunnel to the request that has taken it.
    pub(in crate::client) fn charge_to(&mut self, bill: &Bill) {
        if let Some(unpaid) = self.record.unpaid.take() {
            bill.add(unpaid.bytes());
        }
    }

    pub(in crate::client) fn into_stream<T: Opened>(mut self) -> Result<T, Error> {
        self.record.report.outcome = DialOutcome::Used;
        let stream: Box<dyn Any> = self.stream;
        // A stock's key holds the type of its connections.
        let stream = stream.downcast().ok();
        let stream = stream.ok_or_else(|| Error::config("a tunnel is of another client's type"))?;
        Ok(*stream)
    }
}

impl Record {
    fn stop_timing(&mut self, has_finished: bool) {
        if let Some((racing, timing)) = self.timing.take() {
            racing.end(timing, self.began, has_finished);
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.stop_timing(false);
        self.observers.on_dial(&self.report);
    }
}
