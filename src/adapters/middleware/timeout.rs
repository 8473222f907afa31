//! A request's `timeout`, which ends in an error that reqwest's `is_timeout` recognises.

use std::{
    io,
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http::Response;
use http_body::{Body, Frame, SizeHint};
use tokio::time::{Instant, Sleep, sleep_until, timeout_at};

use crate::{BoxError, Error, Reason, Verdict, attempt::marks::Deadline};

/// Waits for a response until the deadline, and applies the same deadline to its body.
pub(super) async fn enforce<B>(
    deadline: &Deadline,
    response: impl Future<Output = Result<Response<B>, Error>>,
) -> reqwest_middleware::Result<Response<reqwest::Body>>
where
    B: Body<Data: Into<Bytes>, Error: Into<BoxError>> + Send + Sync + 'static,
{
    let at = deadline.at();
    let error = match wait(deadline, response).await {
        Ok(response) => {
            let timer = sleep_until(at);
            return Ok(response.map(|inner| reqwest::Body::wrap(TimedBody { inner, timer })));
        }
        Err(error) => error,
    };
    if Instant::now() >= at {
        return Err(as_reqwest_timeout(error));
    }
    Err(convert(error))
}

/// Wraps the stack's error. If the `deadline` of its retries has passed, that is a timeout too.
pub(super) fn convert(error: Error) -> reqwest_middleware::Error {
    if error.reason() == Some(Reason::Deadline) {
        return as_reqwest_timeout(error);
    }
    reqwest_middleware::Error::middleware(error)
}

async fn wait<T>(
    deadline: &Deadline,
    response: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let mut response = pin!(response);
    match timeout_at(deadline.at(), response.as_mut()).await {
        Ok(result) => result,
        // The retry layer has ended the request, which may be on its way to a dead-letter queue.
        Err(_elapsed) if deadline.is_enforced() => response.await,
        Err(_elapsed) => Err(timed_out("the request timed out")),
    }
}

fn timed_out(why: &'static str) -> Error {
    tracing::debug!(target: "tower_egress", "{why}");
    Error::judged(Verdict::transport(why.to_owned()))
}

/// reqwest's error has no constructor. The only way to make one with a cause of our own is to have
/// a `reqwest::Body` fail with that cause.
fn as_reqwest_timeout(error: Error) -> reqwest_middleware::Error {
    let cause = io::Error::new(io::ErrorKind::TimedOut, error);
    let body = pin!(reqwest::Body::wrap(FailingBody(Some(cause))));
    match body.poll_frame(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Some(Err(error))) => error.into(),
        _ => reqwest_middleware::Error::middleware(timed_out("the request timed out")),
    }
}

struct FailingBody(Option<io::Error>);

impl Body for FailingBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        Poll::Ready(self.0.take().map(Err))
    }
}

pin_project_lite::pin_project! {
    /// A body that fails if it has not been read by the deadline.
    struct TimedBody<B> {
        #[pin]
        inner: B,
        #[pin]
        timer: Sleep,
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for TimedBody<B> {
    type Data = B::Data;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, BoxError>>> {
        let this = self.project();
        if this.timer.poll(cx).is_ready() {
            let error = timed_out("the request timed out while its body was read");
            let error = io::Error::new(io::ErrorKind::TimedOut, error);
            return Poll::Ready(Some(Err(error.into())));
        }
        this.inner.poll_frame(cx).map_err(Into::into)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
