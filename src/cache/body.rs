//! A body from the store, or one that is read ahead so that it can be stored.

use std::{
    collections::VecDeque,
    fmt,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use http_body::{Body, Frame, SizeHint};
use tower_egress::{BoxError, Error};

/// A longer body is not stored.
const MAX_LENGTH: usize = 4 << 20;

/// The body of a response from [`Cache`](super::Cache).
pub struct ResponseBody<B> {
    read: VecDeque<Frame<Bytes>>,
    rest: Option<Pin<Box<B>>>,
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}

impl<B: Body<Error: Into<BoxError>>> ResponseBody<B> {
    pub(super) fn whole(bytes: Bytes) -> Self {
        let frame = (!bytes.is_empty()).then(|| Frame::data(bytes));
        Self {
            read: frame.into_iter().collect(),
            rest: None,
        }
    }

    pub(super) fn streamed(body: B) -> Self {
        Self {
            read: VecDeque::new(),
            rest: Some(Box::pin(body)),
        }
    }

    /// Returns a copy of all of it, unless it is too long or has trailers. It can still be read.
    pub(super) async fn read_whole(&mut self) -> Result<Option<Bytes>, Error> {
        let mut data = BytesMut::new();
        let mut trailers = None;
        while self.rest.is_some() && data.len() <= MAX_LENGTH {
            match poll_fn(|cx| self.poll_rest(cx))
                .await
                .transpose()?
                .map(Frame::into_data)
            {
                Some(Ok(chunk)) => data.extend_from_slice(&chunk),
                Some(Err(frame)) => trailers = Some(frame),
                None => {}
            }
        }
        let data = data.freeze();
        let is_whole = self.rest.is_none() && trailers.is_none();
        self.read = Self::whole(data.clone()).read;
        self.read.extend(trailers);
        Ok(is_whole.then_some(data))
    }

    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Some(rest) = &mut self.rest else {
            return Poll::Ready(None);
        };
        let Some(frame) = ready!(rest.as_mut().poll_frame(cx)) else {
            self.rest = None;
            return Poll::Ready(None);
        };
        let frame = frame.map_err(Error::new)?;
        Poll::Ready(Some(Ok(
            frame.map_data(|mut data| data.copy_to_bytes(data.remaining()))
        )))
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = self.get_mut();
        match this.read.pop_front() {
            Some(frame) => Poll::Ready(Some(Ok(frame))),
            None => this.poll_rest(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.read.is_empty() && self.rest.as_ref().is_none_or(|rest| rest.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let read = self
            .read
            .iter()
            .filter_map(Frame::data_ref)
            .map(Bytes::len)
            .sum::<usize>();
        let rest = self
            .rest
            .as_ref()
            .map_or(SizeHint::with_exact(0), |rest| rest.size_hint());
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(read as u64));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(read as u64));
        }
        hint
    }
}
