//! Decides what to ask about one doubted page, and what the answers mean.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::Uri;
use tokio::sync::OwnedMutexGuard;

use super::{
    Likeness, RULE, Sighting,
    comparison::{Comparison, Finding},
    memory::Suspect,
};
use crate::{
    attempt::{LookalikeEvent, Observer},
    util::BoxFuture,
};

/// This many other exits must agree on a page that several URLs have, the first time...
const OPINIONS: u32 = 3;
/// ...and at most this many are asked. All must agree if an exit has given another page before.
const MOST_OPINIONS: u32 = 5;
/// This many controls must have turned into the page. One could be a product that has sold out.
const CONTROLS: u32 = 2;

/// A request that is sent from a new exit.
#[derive(Clone)]
pub(crate) enum Question {
    SameUrl,
    /// A URL that has had a page of its own.
    Control(Uri),
}

/// What becomes of the response that is held.
#[derive(Clone)]
pub(crate) enum Step {
    Ask(Question),
    Deliver {
        is_lookalike: bool,
    },
    /// It was a block, and the latest answer is the page.
    Replace,
    /// It was a block, and the request starts again.
    Discard,
}

pub(crate) struct Inquiry {
    doubted: Arc<Sighting>,
    stage: Stage,
    /// It is held until the inquiry is dropped.
    turn: Option<OwnedMutexGuard<()>>,
    questions: u32,
    agreeing: u32,
    turned_controls: u32,
    comparison: Comparison,
}

enum Stage {
    Waiting(BoxFuture<OwnedMutexGuard<()>>),
    Decided(Step),
}

impl Inquiry {
    /// Returns `None` if the page is not in doubt.
    pub(crate) fn open(doubted: Arc<Sighting>) -> Option<Self> {
        let stage = if doubted.needs_comparison {
            doubted.observers.on_lookalike(LookalikeEvent::Asked);
            Stage::Decided(Step::Ask(Question::SameUrl))
        } else if doubted.likeness == Likeness::Distinct {
            return None;
        } else {
            let turn = with_suspect(&doubted, |suspect| suspect.turn.clone());
            Stage::Waiting(Box::pin(turn.lock_owned()))
        };
        Some(Self {
            doubted,
            stage,
            turn: None,
            questions: 0,
            agreeing: 0,
            turned_controls: 0,
            comparison: Comparison::default(),
        })
    }

    /// Returns the next step, once no other request is asking about the same page.
    pub(crate) fn poll_step(&mut self, cx: &mut Context<'_>) -> Poll<Step> {
        let step = match &mut self.stage {
            Stage::Decided(step) => step.clone(),
            Stage::Waiting(turn) => {
                self.turn = Some(ready!(turn.as_mut().poll(cx)));
                self.begin()
            }
        };
        Poll::Ready(step)
    }

    /// Takes the answer to the latest question.
    pub(crate) fn hear(&mut self, question: &Question, answer: Answer<'_>) {
        let step = match question {
            _ if self.doubted.needs_comparison => self.hear_dearest(answer),
            Question::SameUrl => self.hear_opinion(answer),
            Question::Control(_) => self.hear_control(answer),
        };
        self.stage = Stage::Decided(step);
    }

    /// Ends an inquiry whose question has failed. Returns whether the page may be delivered.
    pub(crate) fn abandon(self) -> bool {
        if self.doubted.needs_comparison
            && let Some(tier) = self.doubted.exit.cheap_tier()
        {
            tier.postpone_comparison();
        }
        let is_block = self.is_block();
        if !is_block {
            self.deliver(true);
        }
        !is_block
    }

    fn begin(&mut self) -> Step {
        if self.is_block() {
            return self.refuse(Step::Discard);
        }
        let Sighting { outline, asked, .. } = &*self.doubted;
        let is_worth_asking = self.doubted.memory.lock().is_worth_asking(outline, asked);
        match is_worth_asking {
            true => self.ask(Question::SameUrl),
            false => self.deliver(self.is_shared()),
        }
    }

    fn hear_dearest(&mut self, answer: Answer<'_>) -> Step {
        let (finding, page) = match answer {
            Answer::Page(page) => (
                self.comparison.hear(&self.doubted.outline, &page.outline),
                Some(page),
            ),
            Answer::OtherContent | Answer::NoContent => (Finding::Different, None),
        };
        // Two of the dearest tier's exits can be shown the same notice.
        let may_be_notice =
            page.is_some_and(|page| page.outline.is_thin_beside(&self.doubted.outline));
        match finding {
            Finding::Unsure if self.questions + 1 < OPINIONS => self.ask(Question::SameUrl),
            Finding::Unsure | Finding::Different
                if may_be_notice && self.questions < MOST_OPINIONS =>
            {
                self.ask(Question::SameUrl)
            }
            Finding::Same => {
                self.agreeing += 1;
                self.doubted
                    .exit
                    .cheap_tier()
                    .inspect(|tier| tier.confirm());
                self.deliver(self.is_shared())
            }
            _ if page.is_some() && matches!(finding, Finding::Different) => self.replace(page),
            Finding::Different | Finding::Unsure => self.refuse(Step::Discard),
        }
    }

    fn hear_opinion(&mut self, answer: Answer<'_>) -> Step {
        match answer {
            Answer::Page(page) if self.is_same(page) => self.agreeing += 1,
            Answer::Page(page) if page.likeness < self.doubted.likeness => {
                return self.cure(Some(page));
            }
            Answer::OtherContent => return self.cure(None),
            Answer::Page(_) | Answer::NoContent if self.turned_controls > 0 => return self.clear(),
            Answer::Page(_) | Answer::NoContent => {}
        }
        if self.turned_controls > 0 {
            return self.ask_after_controls();
        }
        let needed = with_suspect(&self.doubted, |suspect| match suspect.has_cure() {
            true => MOST_OPINIONS,
            false if suspect.was_cleared() || !self.is_shared() => 1,
            false => OPINIONS,
        });
        let is_inconclusive = needed == 1 || self.questions >= MOST_OPINIONS;
        match self.agreeing >= needed {
            true if self.is_shared() => self.ask_control(),
            false if !is_inconclusive => self.ask(Question::SameUrl),
            _ => self.deliver(self.is_shared()),
        }
    }

    fn hear_control(&mut self, answer: Answer<'_>) -> Step {
        match answer {
            Answer::Page(page) if self.is_same(page) => self.turned_controls += 1,
            Answer::Page(page) if page.likeness == Likeness::Distinct => {
                (self.doubted.memory.lock()).add_control(&page.outline, &page.asked);
                return self.ask_after_controls();
            }
            _ => {}
        }
        if self.turned_controls < CONTROLS {
            return self.ask_control();
        }
        self.accuse("every exit", Suspect::mark_as_wall);
        self.refuse(Step::Discard)
    }

    /// One control has kept its page. If another has not, that product has sold out, or this is a block
    /// that most exits are shown.
    fn ask_after_controls(&mut self) -> Step {
        match self.turned_controls > 0 && self.agreeing < MOST_OPINIONS {
            true => self.ask(Question::SameUrl),
            false => self.clear(),
        }
    }

    fn ask_control(&mut self) -> Step {
        let control = self.doubted.memory.lock().take_control(&self.doubted.asked);
        match control {
            Some(uri) => self.ask(Question::Control(uri)),
            None => self.clear(),
        }
    }

    fn ask(&mut self, question: Question) -> Step {
        self.questions += 1;
        self.doubted.memory.lock().spend(1.0);
        self.doubted.observers.on_lookalike(LookalikeEvent::Asked);
        Step::Ask(question)
    }

    /// Another exit has given a less doubtful answer.
    fn cure(&self, page: Option<&Sighting>) -> Step {
        if page.is_none_or(|page| page.likeness < Likeness::Shared) {
            let outline = page.map(|page| &page.outline);
            self.accuse("some exits", |suspect| suspect.add_cure(outline));
        }
        self.replace(page)
    }

    fn replace(&self, page: Option<&Sighting>) -> Step {
        if let Some(page) = page {
            (self.doubted.memory.lock()).deliver(&page.outline, &page.asked, true);
            if let Some(bill) = &page.bill {
                bill.set_tier(page.exit.origin().tier.clone());
            }
        }
        self.refuse(Step::Replace)
    }

    fn accuse(&self, shown_to: &'static str, add_evidence: impl FnOnce(&mut Suspect)) {
        let delivered = with_suspect(&self.doubted, |suspect| {
            let was_block = suspect.is_block();
            add_evidence(suspect);
            (suspect.is_block() && !was_block).then(|| suspect.delivered().join(" "))
        });
        if let Some(delivered) = delivered {
            self.doubted.observers.on_lookalike(LookalikeEvent::Learned);
            tracing::warn!(
                target: "tower_egress",
                event = "block_page_learned",
                host = %self.doubted.host,
                shown_to,
                delivered,
                "the site has a block page that no rule names"
            );
        }
    }

    fn refuse(&self, step: Step) -> Step {
        self.doubted.memory.lock().spend(-f64::from(self.questions));
        self.doubted.observers.on_lookalike(LookalikeEvent::Blocked);
        self.doubted.exit.retire(RULE);
        if let Some(tier) = self.doubted.exit.cheap_tier() {
            tier.bar("it was shown another page than the dearest tier");
        }
        step
    }

    fn clear(&self) -> Step {
        with_suspect(&self.doubted, Suspect::clear);
        self.deliver(true)
    }

    fn deliver(&self, is_lookalike: bool) -> Step {
        let Sighting { outline, asked, .. } = &*self.doubted;
        let is_distinct = self.doubted.likeness == Likeness::Distinct;
        self.doubted
            .memory
            .lock()
            .deliver(outline, asked, is_distinct);
        let is_lookalike = is_lookalike || self.agreeing == 0;
        if is_lookalike {
            self.doubted.observers.on_lookalike(LookalikeEvent::Marked);
        }
        Step::Deliver { is_lookalike }
    }

    fn is_block(&self) -> bool {
        self.doubted.likeness != Likeness::Distinct
            && with_suspect(&self.doubted, |suspect| suspect.is_block())
    }

    fn is_shared(&self) -> bool {
        self.doubted.likeness >= Likeness::Shared
    }

    fn is_same(&self, page: &Sighting) -> bool {
        (page.outline.fingerprint).matches(&self.doubted.outline.fingerprint)
    }
}

/// What a question has brought.
#[derive(Clone, Copy)]
pub(crate) enum Answer<'a> {
    Page(&'a Sighting),
    /// A 2xx that cannot be compared, such as an image.
    OtherContent,
    /// A redirect, or a status such as 404.
    NoContent,
}

fn with_suspect<R>(doubted: &Sighting, act: impl FnOnce(&mut Suspect) -> R) -> R {
    act(doubted
        .memory
        .lock()
        .suspect(&doubted.outline, &doubted.asked))
}
