//! Holds a doubted page while other exits are asked about it.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::Response;

use super::progress::Progress;
use crate::{
    Verdict,
    lookalike::{Answer, Inquiry, Sighting, Step},
};

pub(super) struct Doubt<B>(Option<Box<Held<B>>>);

struct Held<B> {
    /// Its body is in memory, so it has no slot or connection.
    response: Response<B>,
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

impl<B> Doubt<B> {
    /// Returns the response if nothing is in doubt. Otherwise, [`poll`](Self::poll) says what follows.
    pub(super) fn take_answer(
        &mut self,
        mut response: Response<B>,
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
            inquiry,
            latest_answer: None,
        }));
        None
    }

    pub(super) fn poll(&mut self, progress: &mut Progress, cx: &mut Context<'_>) -> Poll<Next<B>> {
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
        self.0 = None;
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

fn marked<B>(mut response: Response<B>, is_lookalike: bool) -> Response<B> {
    if let Some(verdict) = response.extensions_mut().get_mut::<Verdict>() {
        verdict.is_lookalike = is_lookalike;
    }
    response
}
