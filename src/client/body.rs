use std::{
    pin::Pin,
    task::{Context, Poll},
};

use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::state::InUse;
use crate::util::opaque_debug;

pin_project! {
    /// The body of a response from [`GatewayClient`](super::GatewayClient). An HTTP/1 connection gets
    /// its next request once this has ended, failed or been dropped.
    pub struct ResponseBody<B> {
        #[pin]
        inner: B,
        in_use: Option<InUse>,
    }
}

opaque_debug!(ResponseBody<B>);

impl<B: Body> ResponseBody<B> {
    pub(super) fn new(inner: B, in_use: InUse) -> Self {
        let in_use = (!inner.is_end_stream()).then_some(in_use);
        Self { inner, in_use }
    }
}

impl<B: Body> Body for ResponseBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let frame = this.inner.as_mut().poll_frame(cx);
        if matches!(frame, Poll::Ready(None | Some(Err(_)))) || this.inner.is_end_stream() {
            *this.in_use = None;
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
