use std::{
    pin::Pin,
    task::{Context, Poll},
};

use http::Response;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::signal::{Stage, Subscription};
use crate::{BoxError, Error, ErrorKind, Verdict, attempt::marks::BodyEnd, util::opaque_debug};

pin_project! {
    /// A response body that fails if it is still being streamed when the grace period ends.
    pub struct ResponseBody<B> {
        // `None` once the shutdown has cut it off.
        #[pin]
        inner: Option<B>,
        streaming: Option<Box<Streaming>>,
    }
}

opaque_debug!(ResponseBody<B>);

struct Streaming {
    subscription: Subscription,
    end: Option<BodyEnd>,
}

impl<B: Body> ResponseBody<B> {
    pub(super) fn wrap(
        response: Response<B>,
        subscription: Option<Subscription>,
    ) -> Response<Self> {
        let extensions = response.extensions();
        let is_buffered = || {
            extensions
                .get()
                .is_some_and(|it: &Verdict| it.is_buffered())
        };
        let subscription = subscription.filter(|_| !is_buffered());
        let streaming = subscription.map(|subscription| {
            let end = extensions.get().cloned();
            Box::new(Streaming { subscription, end })
        });
        response.map(|body| Self {
            inner: Some(body),
            streaming,
        })
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = B::Data;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, Error>>> {
        let mut this = self.project();
        let Some(inner) = this.inner.as_mut().as_pin_mut() else {
            return Poll::Ready(None);
        };
        if let Some(streaming) = this.streaming
            && !inner.is_end_stream()
            && streaming.subscription.stage(cx) == Stage::Stopped
        {
            let why = "shutting down: the grace period ended before the body did";
            tracing::debug!(target: "tower_egress", "{why}");
            let mut error = Error::local(ErrorKind::Shutdown, why);
            error.verdict_mut().sent = true;
            if let Some(end) = &streaming.end {
                end.report(Some(&error));
            }
            this.inner.set(None);
            return Poll::Ready(Some(Err(error)));
        }
        inner.poll_frame(cx).map_err(Error::new)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().is_none_or(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let inner = self.inner.as_ref();
        inner.map_or(SizeHint::with_exact(0), B::size_hint)
    }
}
