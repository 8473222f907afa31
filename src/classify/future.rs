use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{Response, response::Parts};
use http_body::Body;
use pin_project_lite::pin_project;
use tokio::time::{Sleep, sleep};

use super::{
    allowance::Allowance,
    body::{Checks, Reader, ResponseBody},
    ending::Ending,
    judge::{Judge, is_redirect},
    likeness,
    rules::{RuleValues, StreamedRules},
    slow_body::SlowBody,
    timeout::Timeout,
};
use crate::{
    Bill, BoxError, Class, Error, ErrorKind, Scope, Verdict,
    attempt::{Stage, marks::HasStreamedRules},
    util::{framing::check_transfer_coding, opaque_debug, polled_after_completion, required},
    verdict::{
        BodyRead, Defect,
        failure::{is_undecodable, root_cause},
    },
};

/// A redirect's body is read only so that its connection can carry the next hop. These limit the
/// bytes and time spent on that.
const REDIRECT_BODY_LIMIT: usize = 64 << 10;
const REDIRECT_BODY_WAIT: Duration = Duration::from_millis(250);

pin_project! {
    /// The future of [`Classify`](super::Classify).
    pub struct ResponseFuture<F, B> {
        #[pin]
        state: State<F, B>,
        // `None` if the request's rules are invalid.
        judge: Option<Judge>,
        timeout: Timeout,
    }
}

opaque_debug!(ResponseFuture<F, B>);

pin_project! {
    #[project = StateProj]
    enum State<F, B> {
        Called { #[pin] future: F, slow_body: SlowBody },
        Reading { answer: Option<Box<Answer<B>>> },
        Failed { error: Option<Error> },
    }
}

/// A response whose head has been judged.
struct Answer<B> {
    head: Parts,
    reader: Reader<B>,
    verdict: Verdict,
    /// The body's length is known to whoever made it, so it does not end with a connection.
    is_sized: bool,
    /// The rules that go on matching, if the body is streamed.
    streamed: Option<StreamedRules>,
    redirect_wait: Option<Pin<Box<Sleep>>>,
    slow_body: SlowBody,
    /// A layer of the user's has given the verdict, so no rule applies.
    is_overruled: bool,
}

impl<F, B> ResponseFuture<F, B> {
    pub(super) fn new(judge: Judge, slow_body: SlowBody, future: F) -> Self {
        Self {
            state: State::Called { future, slow_body },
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

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut result = ready!(self.as_mut().poll_judge(cx));
        if let Some(judge) = self.project().judge {
            judge.attempt.pass_up(Stage::Classify, &mut result);
        }
        Poll::Ready(result)
    }
}

impl<F, B, E> ResponseFuture<F, B>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: Body<Error: Into<BoxError>>,
    E: Into<BoxError>,
{
    fn poll_judge(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response<ResponseBody<B>>, Error>> {
        let mut this = self.project();
        loop {
            let next = match (this.state.as_mut().project(), &*this.judge) {
                (StateProj::Called { future, slow_body }, Some(judge)) => {
                    let rules = judge.rules();
                    let result = match future.poll(cx) {
                        Poll::Ready(result) => result.map_err(Error::new),
                        Poll::Pending => match this.timeout.poll(&judge.attempt, rules.timeout, cx)
                        {
                            Poll::Ready(error) => Err(error),
                            Poll::Pending => Err(ready!(slow_body.poll_head(judge, cx))),
                        },
                    };
                    match result {
                        Ok(response) => {
                            let answer =
                                Answer::new(response, std::mem::take(slow_body), judge, rules);
                            State::Reading {
                                answer: Some(Box::new(answer)),
                            }
                        }
                        Err(mut error) => {
                            judge.attempt.label_error(&mut error);
                            State::Failed { error: Some(error) }
                        }
                    }
                }
                (StateProj::Reading { answer }, Some(judge)) => {
                    let rules = judge.rules();
                    let reading = required(answer.as_mut())?;
                    let judged = ready!(reading.poll_judge_body(judge, rules, this.timeout, cx));
                    let answer = required(answer.take())?;
                    return Poll::Ready(answer.finish(judged, judge, rules));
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
    fn new(response: Response<B>, slow_body: SlowBody, judge: &Judge, rules: &RuleValues) -> Self {
        let (mut head, body) = response.into_parts();
        let has_body = judge.has_body(&head);
        let allowance = Allowance::new(&mut head, has_body, rules.max_response);
        let given = head
            .extensions
            .get::<Verdict>()
            .filter(|it| !it.is_labelled);
        Self {
            is_overruled: given.is_some(),
            verdict: given.cloned().unwrap_or_else(|| judge.head(rules, &head)),
            head,
            is_sized: body.size_hint().exact().is_some(),
            streamed: None,
            reader: Reader::new(body, allowance),
            redirect_wait: None,
            slow_body,
        }
    }

    /// Reads as much of the body as the rules ask for, and judges it.
    fn poll_judge_body(
        &mut self,
        judge: &Judge,
        rules: &RuleValues,
        timeout: &mut Timeout,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        if is_redirect(&self.head) {
            if judge.reads_body(rules, &self.head) {
                ready!(self.poll_drain_redirect(cx));
            }
            return Poll::Ready(Ok(()));
        }
        if judge.has_body(&self.head)
            && let Err(error) = self.check_head(judge)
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
            Poll::Pending => Err(ready!(self.poll_give_up(judge, timeout, cx))),
        };
        if let Err(error) = read.or_else(|error| self.check_ending(error, judge)) {
            return Poll::Ready(Err(self.cut_short(error)));
        }
        self.verdict.body = match self.reader.is_whole() {
            true => BodyRead::Whole,
            false => BodyRead::Start,
        };
        if self.verdict.class == Class::Ok && self.reader.is_whole() {
            let received = self.reader.allowance.received();
            self.slow_body.finish(judge, &self.head, received);
        }
        if self.is_overruled {
            return Poll::Ready(Ok(()));
        }
        let body = self.reader.buffered();
        let ending = self.ending(judge);
        self.streamed = judge.body(&self.head, body, ending.as_ref(), &mut self.verdict)?;
        if !judge.is_encoded_or_part(&self.head) {
            likeness::compare(judge, &mut self.head, body, &mut self.verdict);
        }
        Poll::Ready(Ok(()))
    }

    /// Returns an error once the body is no longer worth waiting for.
    fn poll_give_up(
        &mut self,
        judge: &Judge,
        timeout: &mut Timeout,
        cx: &mut Context<'_>,
    ) -> Poll<Error> {
        let bytes = self.reader.allowance.received();
        if self.verdict.class == Class::Ok {
            timeout.count_progress(bytes);
        }
        let timed_out = timeout.poll(&judge.attempt, judge.rules().timeout, cx);
        if timed_out.is_ready() || self.verdict.class != Class::Ok {
            return timed_out;
        }
        self.slow_body.poll_body(judge, &self.head, bytes, cx)
    }

    fn ending(&self, judge: &Judge) -> Option<Ending> {
        let is_plain = judge.is_plain && !self.is_sized;
        let trust_eof = judge.rules().trust_eof;
        Ending::new(&self.head, trust_eof, is_plain, self.reader.buffered())
    }

    fn poll_drain_redirect(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match self.reader.poll_fill(REDIRECT_BODY_LIMIT, cx) {
            Poll::Ready(Ok(())) => {}
            Poll::Ready(Err(error)) => {
                tracing::debug!(target: "tower_egress", %error, "ignoring a redirect's broken body");
            }
            Poll::Pending => {
                let start = || Box::pin(sleep(REDIRECT_BODY_WAIT));
                ready!(
                    self.redirect_wait
                        .get_or_insert_with(start)
                        .as_mut()
                        .poll(cx)
                );
                tracing::debug!(target: "tower_egress", "not waiting for a redirect's body");
            }
        }
        if self.reader.is_whole() {
            self.verdict.body = BodyRead::Whole;
        }
        Poll::Ready(())
    }

    /// Fails if the head shows that the body is too long, or cannot be read.
    fn check_head(&self, judge: &Judge) -> Result<(), Error> {
        self.reader.allowance.check_declared(&self.head)?;
        check_transfer_coding(&self.head.headers)
            .and_then(|()| judge.check_range(&self.head))
            .map_err(|why| Error::new(io::Error::new(io::ErrorKind::InvalidData, why)))
    }

    /// Returns `Ok` for an error that only marks the end of a complete body.
    fn check_ending(&self, error: Error, judge: &Judge) -> Result<(), Error> {
        match self.ending(judge) {
            Some(ending) => ending.excuse(error),
            None => Err(error),
        }
    }

    /// A refusal stays a refusal even if its body is truncated. And since a head arrived, the
    /// request was received.
    fn cut_short(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::Gateway {
            return error;
        }
        if self.verdict.class != Class::Ok {
            return error.rejudged(self.verdict.clone());
        }
        let judged = error.verdict();
        let verdict = if is_undecodable(&error) {
            Verdict::unreadable(&root_cause(&error))
        } else if judged.is_unreadable() {
            // h2 has the same error for a bad head, and for a body that ends early.
            Verdict::transport(format!("the body failed: {}", root_cause(&error)))
        } else if judged.scope == Scope::Request {
            judged.clone()
        } else {
            Verdict {
                defect: judged.defect.filter(|it| *it == Defect::TimedOut),
                ..Verdict::transport(format!("the body failed: {}", judged.rule()))
            }
        };
        error.rejudged(verdict.with_status(self.head.status))
    }

    fn finish(
        mut self,
        judged: Result<(), Error>,
        judge: &Judge,
        rules: &RuleValues,
    ) -> Result<Response<ResponseBody<B>>, Error> {
        let attempt = &judge.attempt;
        if let Err(mut error) = judged {
            attempt.label_response(error.verdict_mut(), &self.head.extensions);
            if let Some(bill) = self.head.extensions.remove::<Bill>() {
                error.set_bill(bill);
            }
            return Err(error.with_headers(self.head.headers));
        }
        attempt.label_response(&mut self.verdict, &self.head.extensions);
        tracing::trace!(
            target: "tower_egress",
            class = %self.verdict.class,
            rule = self.verdict.rule(),
            "response judged"
        );
        let checks = Checks {
            ending: (!self.reader.is_whole())
                .then(|| self.ending(judge))
                .flatten(),
            rules: self.streamed,
        };
        if checks.rules.is_some() {
            self.head.extensions.insert(HasStreamedRules);
        }
        self.head.extensions.insert(self.verdict);
        let body = self.reader.into_body(&mut self.head, rules, checks);
        Ok(Response::from_parts(self.head, body))
    }
}
