//! Holds a doubted page while other exits are asked about it.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::Response;
use http_body::Body;

use super::{
    policy::Failure,
    progress::Progress,
    refused::{Hook, RefusedBody},
};
use crate::{
    Attempt, Class, Error, Verdict,
    lookalike::{Answer, Inquiry, RULE, Sighting, Step},
};

pub(super) struct Doubt<B>(Option<Box<Held<B>>>);

struct Held<B> {
    /// Its body is in memory, so it has no slot or connection.
    response: Response<B>,
    attempt: Attempt,
    inquiry: Inquiry,
    latest_answer: Option<Response<B>>,
}

pub(super) enum Next<B> {
    Return(Response<B>),
    Send,
}

impl<B> Default for Doubt<B> {
    fn default() -> Self {
        Self(None)
    }
}

impl<B: Body> Doubt<B> {
    /// Returns the response if nothing is in doubt. Otherwise, [`poll`](Self::poll) says what follows.
    pub(super) fn take_answer(
        &mut self,
        mut response: Response<B>,
        attempt: &Attempt,
        progress: &mut Progress,
    ) -> Option<Response<B>> {
        let sighting = response.extensions_mut().remove::<Arc<Sighting>>();
        if let Some((held, question)) = self.0.as_mut().zip(progress.question.take()) {
            let answer = match &sighting {
                _ if !response.status().is_success() => Answer::NoContent,
                Some(page) => Answer::Page(page),
                None => Answer::OtherContent,
            };
            let verdict = response.extensions().get::<Verdict>();
            let has_passed = verdict.is_none_or(|verdict| progress.accepts(verdict));
            let answer = if has_passed {
                answer
            } else {
                Answer::NoContent
            };
            held.inquiry.hear(&question, answer);
            held.latest_answer = Some(response);
            return None;
        }
        let Some(inquiry) = sighting.and_then(Inquiry::open) else {
            return Some(response);
        };
        progress.was_doubted = true;
        self.0 = Some(Box::new(Held {
            response,
            attempt: attempt.clone(),
            inquiry,
            latest_answer: None,
        }));
        None
    }

    pub(super) fn poll(
        &mut self,
        progress: &mut Progress,
        hook: Option<&Hook>,
        cx: &mut Context<'_>,
    ) -> Poll<Next<B>> {
        let Some(held) = &mut self.0 else {
            return Poll::Ready(Next::Send);
        };
        let step = ready!(held.inquiry.poll_step(cx));
        let latest_answer = held.latest_answer.take();
        let response = match step {
            Step::Ask(question) => {
                progress.question = Some(question);
                return Poll::Ready(Next::Send);
            }
            Step::Deliver { is_lookalike } => {
                self.0.take().map(|it| marked(it.response, is_lookalike))
            }
            Step::Replace => latest_answer,
            Step::Discard => None,
        };
        if let Some((refused, hook)) = self.0.take().zip(hook) {
            hook.call(progress, &refused.into_failure(cx));
        }
        Poll::Ready(response.map_or(Next::Send, Next::Return))
    }

    /// The page that is held, unless it is known to be a block. Doubt alone never fails a request.
    pub(super) fn abandon(&mut self) -> Option<Response<B>> {
        let Held {
            response, inquiry, ..
        } = *self.0.take()?;
        inquiry.abandon().then(|| marked(response, true))
    }
}

impl<B: Body> Held<B> {
    fn into_failure(self, cx: &mut Context<'_>) -> Failure {
        let (mut head, body) = self.response.into_parts();
        let verdict = head.extensions.remove::<Verdict>();
        let mut verdict = verdict.unwrap_or_else(|| Verdict::of_head(head.status, &head.headers));
        verdict.reclass(Class::Identity, RULE, &head.headers);
        let mut error = Error::judged(verdict).with_headers(head.headers);
        if let Poll::Ready(body) = RefusedBody::new(body).poll(cx) {
            error.set_body(body);
        }
        Failure {
            error,
            attempt: self.attempt,
            has_copy: true,
        }
    }
}

fn marked<B>(mut response: Response<B>, is_lookalike: bool) -> Response<B> {
    if let Some(verdict) = response.extensions_mut().get_mut::<Verdict>() {
        verdict.is_lookalike = is_lookalike;
    }
    response
}
