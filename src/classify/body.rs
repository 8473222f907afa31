//! Buffers a response body so that it can be judged, and then replays it.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use http::{HeaderMap, StatusCode, response::Parts};
use http_body::{Body, Frame, SizeHint};
use tokio::time::Instant;

use super::{
    allowance::Allowance,
    ending::{Ending, LOOKS_CUT_SHORT},
    rules::{Rejection, RuleValues, StreamedRules},
};
use crate::{
    Bill, BoxError, Error, Party, Verdict,
    attempt::marks::BodyEnd,
    identity::pool::Loan,
    util::opaque_debug,
    util::time::{Timer, later},
    verdict::Defect,
};

/// How many frames are read before yielding, so that a body that is always ready cannot starve the
/// task's timeout.
const FRAMES_PER_POLL: usize = 256;

/// The body of a judged response: what was read to judge it, and then the rest.
pub struct ResponseBody<B> {
    read: Bytes,
    unread: Option<Box<Unread<B>>>,
}

opaque_debug!(ResponseBody<B>);

/// The part of a body that is still to be streamed, and its timeouts.
struct Unread<B> {
    reader: Reader<B>,
    checks: Checks,
    status: StatusCode,
    bill: Option<Bill>,
    stall_timeout: Duration,
    stalled_since: Option<Instant>,
    body_timeout: Duration,
    /// When `body_timeout` ends, if it is set.
    deadline: Option<Instant>,
    timer: Timer,
    end: BodyEnd,
    /// A pooled session stays borrowed until the body ends.
    loan: Option<Arc<Loan>>,
}

/// What a streamed body must still pass.
#[derive(Default)]
pub(super) struct Checks {
    pub(super) ending: Option<Ending>,
    pub(super) rules: Option<StreamedRules>,
}

/// A body while it is read to be judged.
pub(super) struct Reader<B> {
    read: BytesMut,
    trailers: Option<Box<HeaderMap>>,
    /// Dropped as soon as it ends, which frees its connection.
    rest: Option<Pin<Box<B>>>,
    pub(super) allowance: Allowance,
}

impl<B> Reader<B> {
    pub(super) fn buffered(&self) -> &[u8] {
        &self.read
    }

    pub(super) fn is_whole(&self) -> bool {
        self.rest.is_none()
    }

    pub(super) fn into_body(
        mut self,
        head: &mut Parts,
        rules: &RuleValues,
        checks: Checks,
    ) -> ResponseBody<B> {
        let read = mem::take(&mut self.read).freeze();
        let unread = (self.rest.is_some() || self.trailers.is_some()).then(|| {
            let end = BodyEnd::default();
            head.extensions.insert(end.clone());
            let is_bounded = rules.body_timeout != Duration::MAX && !self.is_whole();
            Box::new(Unread {
                reader: self,
                checks,
                status: head.status,
                bill: head.extensions.get().cloned(),
                stall_timeout: rules.timeout,
                stalled_since: None,
                body_timeout: rules.body_timeout,
                deadline: is_bounded.then(|| later(Instant::now(), rules.body_timeout)),
                timer: Timer::default(),
                end,
                loan: Loan::of(&head.extensions),
            })
        });
        ResponseBody { read, unread }
    }
}

impl<B: Body<Error: Into<BoxError>>> Reader<B> {
    pub(super) fn new(body: B, allowance: Allowance) -> Self {
        Self {
            read: BytesMut::new(),
            trailers: None,
            // One that is empty is read all the same, if its head says that it should not be.
            rest: (!body.is_end_stream() || allowance.check_complete().is_err())
                .then(|| Box::pin(body)),
            allowance,
        }
    }

    /// Reads until the body ends, or more than `limit` bytes are buffered.
    pub(super) fn poll_fill(
        &mut self,
        limit: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        for _ in 0..FRAMES_PER_POLL {
            if self.is_whole() || self.buffered().len() > limit {
                return Poll::Ready(Ok(()));
            }
            let Some(frame) = ready!(self.poll_rest(cx)).transpose()? else {
                continue;
            };
            match frame.into_data() {
                Ok(chunk) => self.read.extend_from_slice(&chunk),
                Err(frame) => self.trailers = frame.into_trailers().ok().map(Box::new),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Some(rest) = &mut self.rest else {
            return Poll::Ready(None);
        };
        let frame = ready!(rest.as_mut().poll_frame(cx));
        let is_last = rest.is_end_stream();
        let mut frame = frame.map(|frame| self.admit(frame, is_last));
        if is_last || !matches!(frame, Some(Ok(_))) {
            self.rest = None;
            if !matches!(frame, Some(Err(_)))
                && let Err(error) = self.allowance.check_complete()
            {
                frame = Some(Err(error));
            }
        }
        Poll::Ready(frame)
    }

    /// Counts a frame against the allowance.
    fn admit(
        &mut self,
        frame: Result<Frame<B::Data>, B::Error>,
        is_last: bool,
    ) -> Result<Frame<Bytes>, Error> {
        let data = frame.as_ref().ok().and_then(Frame::data_ref);
        self.allowance.take(data.map_or(0, Buf::remaining))?;
        // A complete body has already been paid for. One that the cap cut short can fail with any
        // error.
        if !is_last || frame.is_err() {
            self.allowance.check_spend()?;
        }
        let frame = frame.map_err(Error::new)?;
        Ok(frame.map_data(|mut data| data.copy_to_bytes(data.remaining())))
    }
}

impl<B: Body<Error: Into<BoxError>>> Unread<B> {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        if let Some(trailers) = self.reader.trailers.take() {
            return Poll::Ready(Some(Ok(Frame::trailers(*trailers))));
        }
        // This comes first, since an endless body may never be pending.
        if self.is_overdue() {
            return Poll::Ready(Some(Err(self.time_out())));
        }
        if let Poll::Ready(frame) = self.reader.poll_rest(cx) {
            self.stalled_since = None;
            let checked = self.check(frame.transpose());
            if checked.is_err() {
                self.reader.rest = None;
                self.checks = Checks::default();
            }
            return Poll::Ready(checked.transpose());
        }
        let since = *self.stalled_since.get_or_insert_with(Instant::now);
        let stalls = later(since, self.stall_timeout);
        let wake_at = self
            .deadline
            .map_or(stalls, |deadline| deadline.min(stalls));
        ready!(self.timer.poll_until(wake_at, cx));
        Poll::Ready(Some(Err(self.time_out())))
    }

    fn is_overdue(&self) -> bool {
        !self.reader.is_whole() && self.deadline.is_some_and(|at| Instant::now() >= at)
    }

    /// Ends a body that has stalled, or has taken too long in all.
    fn time_out(&mut self) -> Error {
        let is_overdue = self.is_overdue();
        let why = if is_overdue {
            format!(
                "the body took longer than its `body_timeout` of {:?}",
                self.body_timeout
            )
        } else {
            format!("the body stalled for {:?}", self.stall_timeout)
        };
        self.reader.rest = None;
        self.checks = Checks::default();
        tracing::debug!(target: "tower_egress", "{why}");
        Error::judged(Verdict {
            defect: is_overdue.then_some(Defect::TimedOut),
            ..Verdict::transport(why)
        })
    }

    /// Passes a frame on, unless it or the body's end fails a check. An error that only marks the
    /// end of a complete body becomes that end.
    fn check(
        &mut self,
        frame: Result<Option<Frame<Bytes>>, Error>,
    ) -> Result<Option<Frame<Bytes>>, Error> {
        let frame = match (frame, &self.checks.ending) {
            (Err(error), Some(ending)) => ending.excuse(error).map(|()| None)?,
            (frame, _) => frame?,
        };
        let status = self.status;
        let rejected = |Rejection { class, rule }| {
            Error::judged(Verdict::new(class, Party::Site, rule).with_status(status))
        };
        if let Some(data) = frame.as_ref().and_then(Frame::data_ref) {
            if let Some(ending) = &mut self.checks.ending {
                ending.push(data);
            }
            if let Some(rules) = &mut self.checks.rules {
                rules.push(data).map_err(rejected)?;
            }
        }
        if self.reader.is_whole() {
            let Checks { ending, rules } = mem::take(&mut self.checks);
            if ending.is_some_and(|ending| ending.unfinished().is_some()) {
                return Err(Error::judged(Verdict::transport(LOOKS_CUT_SHORT)));
            }
            rules
                .map_or(Ok(()), |rules| rules.finish())
                .map_err(rejected)?;
        }
        Ok(frame)
    }
}

impl<B> Drop for Unread<B> {
    fn drop(&mut self) {
        self.end.report(None);
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Self { read, unread } = self.get_mut();
        if !read.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(mem::take(read)))));
        }
        match unread {
            Some(unread) => {
                let mut frame = unread.poll_frame(cx);
                if let (Poll::Ready(Some(Err(error))), Some(bill)) = (&mut frame, &unread.bill) {
                    error.set_bill(bill.clone());
                }
                if unread.reader.is_whole() {
                    unread.loan = None;
                    unread.end.report(match &frame {
                        Poll::Ready(Some(Err(error))) => Some(error),
                        _ => None,
                    });
                }
                frame
            }
            None => Poll::Ready(None),
        }
    }

    fn is_end_stream(&self) -> bool {
        let reader = self.unread.as_ref().map(|unread| &unread.reader);
        self.read.is_empty() && reader.is_none_or(|r| r.is_whole() && r.trailers.is_none())
    }

    fn size_hint(&self) -> SizeHint {
        let read = self.read.len() as u64;
        let rest = self.unread.as_ref().and_then(|u| u.reader.rest.as_ref());
        let rest = rest.map_or(SizeHint::with_exact(0), |rest| rest.size_hint());
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(read));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(read));
        }
        hint
    }
}
