use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::{
    coding::{Coding, invalid},
    decoder::{Output, Pipeline},
};
use crate::{
    BoxError, gateway::meter::EncodedBytes, util::opaque_debug,
    verdict::failure::lacks_close_notify,
};

/// How many steps may write nothing before the task yields. Streams can be empty, and a small body
/// can inflate to millions of them, which must not delay the attempt's timeout.
const STEPS_PER_POLL: usize = 64;

type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

pin_project! {
    /// The body of a response from [`Decode`](super::Decode).
    pub struct ResponseBody<B> {
        #[pin]
        inner: B,
        state: State,
    }
}

opaque_debug!(ResponseBody<B>);

enum State {
    Plain,
    Decoding(Box<Decoding>),
    /// The head shows that the body cannot be decoded, for this reason. That is an error only if
    /// the body is not empty.
    Undecodable(String),
    Ended,
}

struct Decoding {
    pipeline: Pipeline,
    ends_with_connection: bool,
    read: EncodedBytes,
}

impl<B> ResponseBody<B> {
    pub(super) fn plain(inner: B) -> Self {
        let state = State::Plain;
        Self { inner, state }
    }

    pub(super) fn decoding(
        inner: B,
        codings: Vec<Coding>,
        ends_with_connection: bool,
        read: EncodedBytes,
    ) -> Self {
        let state = State::Decoding(Box::new(Decoding {
            pipeline: Pipeline::new(codings),
            ends_with_connection,
            read,
        }));
        Self { inner, state }
    }

    pub(super) fn undecodable(inner: B, why: &io::Error) -> Self {
        let state = State::Undecodable(why.to_string());
        Self { inner, state }
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let this = self.project();
        let frame = match this.state {
            State::Plain => return poll_bytes(this.inner, cx),
            State::Decoding(decoding) => ready!(decoding.poll_frame(this.inner, cx)),
            State::Undecodable(why) => match ready!(poll_bytes(this.inner, cx)) {
                Some(Ok(frame)) if frame.data_ref().is_some_and(Bytes::has_remaining) => {
                    Some(Err(invalid(why.as_str()).into()))
                }
                other => other,
            },
            State::Ended => None,
        };
        if !matches!(&frame, Some(Ok(frame)) if frame.is_data()) {
            *this.state = State::Ended;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        match self.state {
            State::Plain | State::Undecodable(_) => self.inner.is_end_stream(),
            State::Decoding(_) => false,
            State::Ended => true,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self.state {
            State::Plain => self.inner.size_hint(),
            State::Decoding(_) | State::Undecodable(_) => SizeHint::new(),
            State::Ended => SizeHint::with_exact(0),
        }
    }
}

impl Decoding {
    fn poll_frame<B>(&mut self, mut inner: Pin<&mut B>, cx: &mut Context<'_>) -> Polled
    where
        B: Body<Error: Into<BoxError>>,
    {
        for _ in 0..STEPS_PER_POLL {
            match self.pipeline.step()? {
                Output::Content(content) => return Poll::Ready(Some(Ok(Frame::data(content)))),
                Output::Working => continue,
                Output::NeedsInput => {}
            }
            match ready!(poll_bytes(inner.as_mut(), cx)) {
                Some(Ok(frame)) => match frame.into_data() {
                    Ok(data) => {
                        self.read.add(data.len());
                        self.pipeline.push(&data);
                    }
                    Err(trailers) => {
                        self.finish()?;
                        return Poll::Ready(Some(Ok(trailers)));
                    }
                },
                Some(Err(error)) if self.ends_with_connection && lacks_close_notify(&*error) => {
                    if !self.pipeline.is_complete() {
                        return Poll::Ready(Some(Err(cut_short().into())));
                    }
                    tracing::debug!(target: "tower_egress", "a complete stream needs no close_notify");
                    return Poll::Ready(None);
                }
                Some(Err(error)) => return Poll::Ready(Some(Err(error))),
                None => {
                    self.finish()?;
                    return Poll::Ready(None);
                }
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn finish(&self) -> io::Result<()> {
        match self.pipeline.finish() {
            // The site may have sent all of it, so this is the connection's failure.
            Err(_) if self.ends_with_connection => Err(cut_short()),
            result => result,
        }
    }
}

fn cut_short() -> io::Error {
    let why = "the connection ended before the compressed stream did";
    io::Error::new(io::ErrorKind::ConnectionAborted, why)
}

fn poll_bytes<B: Body<Error: Into<BoxError>>>(body: Pin<&mut B>, cx: &mut Context<'_>) -> Polled {
    body.poll_frame(cx)
        .map_ok(|frame| frame.map_data(|mut data| data.copy_to_bytes(data.remaining())))
        .map_err(Into::into)
}
