use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Response, response::Parts};
use http_body::Body;
use pin_project_lite::pin_project;
use tokio::time::Instant;

use super::{ResponseBody, body::Reader, judge::Judge, rules::RuleValues};
use crate::{
    BoxError, Class, Error, Verdict,
    util::time::{Timer, later},
    util::{opaque_debug, polled_after_completion},
};

pin_project! {
    /// The future of [`Classify`](super::Classify).
    pub struct ResponseFuture<F, B> {
        #[pin]
        future: Option<F>,
        // BoxFuture, since most bodies that are at hand never need it.
        reading: Option<Box<(Parts, Reader<B>, Verdict)>>,
        judge: Result<Judge, Option<Error>>,
        timeout: Timeout,
    }
}

opaque_debug!(ResponseFuture<F, B>);

/// Runs from the first time that the attempt has to wait.
#[derive(Default)]
struct Timeout {
    started: Option<Instant>,
    timer: Timer,
}

impl Timeout {
    fn poll(&mut self, judge: &Judge, rules: &RuleValues, cx: &mut Context<'_>) -> Poll<Error> {
        let started = *self.started.get_or_insert_with(Instant::now);
        let allowed = judge.time_allowed(rules, started);
        ready!(self.timer.poll_until(later(started, allowed), cx));
        Poll::Ready(Error::judged(judge.timed_out(allowed)))
    }
}

impl<F, B> ResponseFuture<F, B> {
    #[inline]
    pub(super) fn new(judge: Judge, future: F) -> Self {
        Self {
            future: Some(future),
            reading: None,
            judge: Ok(judge),
            timeout: Timeout::default(),
        }
    }

    pub(super) fn failed(error: Error) -> Self {
        Self {
            future: None,
            reading: None,
            judge: Err(Some(error)),
            timeout: Timeout::default(),
        }
    }
}

impl<F, B, E> Future for ResponseFuture<F, B>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: Body<Error: Into<BoxError>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<ResponseBody<B>>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let judge = this
            .judge
            .as_mut()
            .map_err(|e| e.take().unwrap_or_else(polled_after_completion))?;
        let rules = judge.rules()?;
        let signed = |mut error: Error| {
            judge.trail.sign(&mut error.0.verdict);
            Poll::Ready(Err(error))
        };

        let mut reads_body = true;
        let (mut head, mut reader, mut verdict) = match this.future.as_mut().as_pin_mut() {
            None => *this.reading.take().ok_or_else(polled_after_completion)?,
            Some(future) => {
                let result = match future.poll(cx) {
                    Poll::Ready(Ok(response)) => Ok(response.into_parts()),
                    Poll::Ready(Err(error)) => Err(Error::new(error)),
                    Poll::Pending => Err(ready!(this.timeout.poll(judge, rules, cx))),
                };
                this.future.set(None);
                let (head, body) = match result {
                    Ok(parts) => parts,
                    Err(error) => return signed(error),
                };
                let verdict = judge.head(rules, &head);
                reads_body = judge.reads_body(rules, &head);
                (head, Reader::new(body), verdict)
            }
        };
        if reads_body {
            let read = match reader.poll_fill(rules.body_limit, cx) {
                Poll::Ready(read) => read,
                // The host's pause must not wait for a body.
                Poll::Pending if verdict.class == Class::Rate => Ok(()),
                Poll::Pending => match this.timeout.poll(judge, rules, cx) {
                    Poll::Ready(error) => Err(error),
                    Poll::Pending => {
                        *this.reading = Some(Box::new((head, reader, verdict)));
                        return Poll::Pending;
                    }
                },
            };
            if let Err(error) = read {
                return signed(cut_short(verdict, error).with_headers(head.headers));
            }
            verdict.buffered = reader.is_whole();
            verdict.partial = !verdict.buffered;
            if let Err(error) = judge.body(rules, &head, reader.buffered(), &mut verdict) {
                return signed(error);
            }
        }
        head.extensions.insert(verdict);
        Poll::Ready(Ok(Response::from_parts(
            head,
            reader.into_body(rules.timeout),
        )))
    }
}

/// A refusal is a refusal, however its body ends. And with a head, the request arrived.
fn cut_short(mut verdict: Verdict, mut error: Error) -> Error {
    if verdict.class == Class::Ok {
        let cause = format!("the body failed: {}", error.verdict().rule());
        verdict = Verdict {
            status: verdict.status,
            ..Verdict::transport(cause)
        };
    }
    let mut failed = Error::judged(verdict);
    failed.0.source = error.0.source.take();
    failed
}
