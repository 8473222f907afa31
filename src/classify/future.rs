use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Response, response::Parts};
use http_body::Body;
use pin_project_lite::pin_project;

use super::{
    allowance::Allowance,
    body::{Reader, ResponseBody},
    judge::Judge,
    rules::RuleValues,
    timeout::Timeout,
};
use crate::{
    Bill, BoxError, Class, Error, ErrorKind, Scope, Verdict,
    util::{opaque_debug, polled_after_completion, required},
    verdict::failure::is_undecodable,
};

pin_project! {
    /// The future of [`Classify`](super::Classify).
    pub struct ResponseFuture<F, B> {
        #[pin]
        state: State<F, B>,
        // There is none if the request's rules cannot work.
        judge: Option<Judge>,
        timeout: Timeout,
    }
}

opaque_debug!(ResponseFuture<F, B>);

pin_project! {
    #[project = StateProj]
    enum State<F, B> {
        Called { #[pin] future: F },
        Reading { answer: Option<Box<Answer<B>>> },
        Failed { error: Option<Error> },
    }
}

/// A response whose head has been judged.
struct Answer<B> {
    head: Parts,
    reader: Reader<B>,
    verdict: Verdict,
}

impl<F, B> ResponseFuture<F, B> {
    pub(super) fn new(judge: Judge, future: F) -> Self {
        Self {
            state: State::Called { future },
            judge: Some(judge),
            timeout: Timeout::default(),
        }
    }

    pub(super) fn failed(error: Error) -> Self {
        Self {
            state: State::Failed { error: Some(error) },
            judge: None,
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
        loop {
            let next = match (this.state.as_mut().project(), &*this.judge) {
                (StateProj::Called { future }, Some(judge)) => {
                    let rules = judge.rules()?;
                    let result = match future.poll(cx) {
                        Poll::Ready(result) => result.map_err(Error::new),
                        Poll::Pending => {
                            Err(ready!(this.timeout.poll(&judge.attempt, rules.timeout, cx)))
                        }
                    };
                    match result {
                        Ok(response) => State::Reading {
                            answer: Some(Answer::new(response, judge, rules)),
                        },
                        Err(mut error) => {
                            judge.attempt.conclude_error(&mut error);
                            State::Failed { error: Some(error) }
                        }
                    }
                }
                (StateProj::Reading { answer }, Some(judge)) => {
                    let rules = judge.rules()?;
                    let reading = required(answer.as_mut())?;
                    let judged = ready!(reading.poll_judge_body(judge, rules, this.timeout, cx));
                    let answer = required(answer.take())?;
                    return Poll::Ready(answer.conclude(judged, judge, rules));
                }
                (StateProj::Failed { error }, _) => {
                    return Poll::Ready(Err(error.take().unwrap_or_else(polled_after_completion)));
                }
                (_, None) => return Poll::Ready(Err(polled_after_completion())),
            };
            this.state.set(next);
        }
    }
}

impl<B: Body<Error: Into<BoxError>>> Answer<B> {
    fn new(response: Response<B>, judge: &Judge, rules: &RuleValues) -> Box<Self> {
        let (mut head, body) = response.into_parts();
        let allowance = Allowance::new(&mut head, rules.max_response);
        Box::new(Self {
            verdict: judge.head(rules, &head),
            head,
            reader: Reader::new(body, allowance),
        })
    }

    /// Reads as much of the body as the rules ask for, and judges it.
    fn poll_judge_body(
        &mut self,
        judge: &Judge,
        rules: &RuleValues,
        timeout: &mut Timeout,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        if judge.has_body(&self.head)
            && let Err(error) = self.reader.allowance.check_declared(&self.head)
        {
            return Poll::Ready(Err(self.cut_short(error)));
        }
        if !judge.reads_body(rules, &self.head) {
            return Poll::Ready(Ok(()));
        }
        let read = match self.reader.poll_fill(rules.body_limit, cx) {
            Poll::Ready(read) => read,
            // The host's pause must not wait for a body.
            Poll::Pending if self.verdict.class == Class::Rate => Ok(()),
            Poll::Pending => Err(ready!(timeout.poll(&judge.attempt, rules.timeout, cx))),
        };
        if let Err(error) = read {
            return Poll::Ready(Err(self.cut_short(error)));
        }
        self.verdict.buffered = self.reader.is_whole();
        self.verdict.partial = !self.verdict.buffered;
        let body = self.reader.buffered();
        Poll::Ready(judge.body(rules, &self.head, body, &mut self.verdict))
    }

    /// A refusal is a refusal, however its body ends. And with a head, the request arrived.
    fn cut_short(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::Gateway {
            return error;
        }
        if self.verdict.class != Class::Ok {
            return error.rejudged(self.verdict.clone());
        }
        if error.verdict().scope == Scope::Request {
            let verdict = error.verdict().clone().with_status(self.head.status);
            return error.rejudged(verdict);
        }
        let cause = format!("the body failed: {}", error.verdict().rule());
        let mut verdict = Verdict::transport(cause).with_status(self.head.status);
        if is_undecodable(&error) {
            verdict.scope = Scope::Request;
        }
        error.rejudged(verdict)
    }

    fn conclude(
        mut self: Box<Self>,
        judged: Result<(), Error>,
        judge: &Judge,
        rules: &RuleValues,
    ) -> Result<Response<ResponseBody<B>>, Error> {
        let attempt = &judge.attempt;
        if let Err(mut error) = judged {
            attempt.conclude_response(error.verdict_mut(), &self.head.extensions);
            if let Some(bill) = self.head.extensions.remove::<Bill>() {
                error.set_bill(bill);
            }
            return Err(error.with_headers(self.head.headers));
        }
        attempt.conclude_response(&mut self.verdict, &self.head.extensions);
        tracing::trace!(
            target: "tower_egress",
            class = %self.verdict.class,
            rule = self.verdict.rule(),
            "response judged"
        );
        self.head.extensions.insert(self.verdict);
        let body = self.reader.into_body(rules.timeout);
        Ok(Response::from_parts(self.head, body))
    }
}
