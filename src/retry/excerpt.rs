//! Keeps the start of a refused response's body, for its error.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use http_body::Body;
use tokio::time::Instant;

use crate::util::time::Timer;

/// Enough to see what kind of page it was.
const MAX_LENGTH: usize = 2048;
/// The excerpt is only an aid, so it must not hold up the retry for long.
const MAX_WAIT: Duration = Duration::from_millis(250);

pub(super) struct Excerpt<B> {
    body: Pin<Box<B>>,
    until: Instant,
    timer: Timer,
}

impl<B: Body> Excerpt<B> {
    pub(super) fn new(body: B) -> Self {
        Self {
            body: Box::pin(body),
            until: Instant::now() + MAX_WAIT,
            timer: Timer::default(),
        }
    }

    /// Returns the start of the body's first chunk, or nothing if that is late.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Bytes> {
        let Poll::Ready(frame) = self.body.as_mut().poll_frame(cx) else {
            ready!(self.timer.poll_until(self.until, cx));
            return Poll::Ready(Bytes::new());
        };
        let data = frame.and_then(|frame| frame.ok()?.into_data().ok());
        let chunk = data.as_ref().map_or(&[][..], Buf::chunk);
        let length = chunk.len().min(MAX_LENGTH);
        Poll::Ready(Bytes::copy_from_slice(&chunk[..length]))
    }
}
