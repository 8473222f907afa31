//! How an attempt's result gets its verdict, and who acts on it.
//!
//! On its way up, a result is *labelled* by each layer, and any of them may change the label. The
//! outermost layer then *concludes* it. Only then does it count against its exit and its route.

use http::{Extensions, Response};

use super::{
    phase::Phase,
    record::{Attempt, Stage},
};
use crate::{Class, Error, Scope, Verdict, identity::exit::Exit, verdict::Disposition};

/// How many times a request that the site did not process is sent again at no cost. A server that
/// closes connections early may reject a request a few times; one that always does is broken.
const MAX_RESENDS: u32 = 32;

impl Attempt {
    /// Returns the verdict on a result, and counts it against the exit that it came through.
    ///
    /// The verdict is the one that a layer below assigned, or else the one that the status and
    /// headers imply. The outermost built-in layer concludes the result that reaches it, so call this
    /// for one that your layer discards. A failure counts once, however often it is concluded.
    pub fn conclude<B>(&self, result: &mut Result<Response<B>, Error>) -> Verdict {
        let verdict = self.label(result);
        let exit = match result {
            Ok(response) => self.exit_of(response.extensions()),
            Err(_) => self.exit(),
        };
        if let Some(exit) = exit {
            exit.report(&verdict);
        }
        verdict
    }

    /// Calls `act` with the final verdict, after the layers above have had their say.
    ///
    /// It is dropped uncalled if the request is cancelled, or if a fork's result may have taken the
    /// place of this attempt's.
    pub fn on_conclusion(&self, act: impl FnOnce(&Verdict) + Send + 'static) {
        self.state().on_conclusion.push(Box::new(act));
    }

    /// A layer's last step with a result. It concludes it, if no layer saw the attempt before `stage`.
    pub(crate) fn pass_up<B>(&self, stage: Stage, result: &mut Result<Response<B>, Error>) {
        if self.state().stages.first() != Some(&stage) {
            return;
        }
        let verdict = self.conclude(result);
        let mut state = self.state();
        let waiting = std::mem::take(&mut state.on_conclusion);
        let is_own_result = state.forks.is_empty();
        drop(state);
        for act in waiting.into_iter().filter(|_| is_own_result) {
            act(&verdict);
        }
    }

    /// Returns the result's verdict as it stands, and gives it one if it has none.
    pub(crate) fn label<B>(&self, result: &mut Result<Response<B>, Error>) -> Verdict {
        let response = match result {
            Ok(response) => response,
            Err(error) => {
                self.label_error(error);
                return error.verdict().clone();
            }
        };
        let given = response.extensions().get::<Verdict>().cloned();
        let was_given = given.is_some();
        let of_head = || Verdict::of_head(response.status(), response.headers());
        let mut verdict = given.unwrap_or_else(of_head);
        self.label_response(&mut verdict, response.extensions());
        // A page that nothing has looked at is not marked as one that has passed.
        if was_given || verdict.class != Class::Ok {
            response.extensions_mut().insert(verdict.clone());
        }
        verdict
    }

    /// Blames a failure with no known cause on the phase in which it came.
    pub(crate) fn label_error(&self, error: &mut Error) {
        let verdict = error.verdict_mut();
        if verdict.is_labelled {
            return;
        }
        let phase = self.phase();
        let is_unprocessed = verdict.disposition == Disposition::Unprocessed;
        if is_unprocessed && self.facts().resends < MAX_RESENDS {
            verdict.scope = Scope::None;
            if self.can_be_retried() {
                verdict.disposition = Disposition::Resend;
            }
        } else if verdict.is_unexplained() && phase != Phase::Sent {
            *verdict = phase.verdict(&verdict.rule);
        }
        self.complete(verdict, self.exit());
    }

    /// `extensions` are those of the response that the verdict is on.
    pub(crate) fn label_response(&self, verdict: &mut Verdict, extensions: &Extensions) {
        if !verdict.is_labelled {
            self.complete(verdict, self.exit_of(extensions));
        }
    }

    /// The exit that a response came through.
    pub(crate) fn exit_of(&self, extensions: &Extensions) -> Option<Exit> {
        // A layer may have rebuilt the response. Without forks, there is only one exit.
        let state = self.state();
        let only_exit = state.exit.as_ref().filter(|_| state.forks.is_empty());
        extensions.get().or(only_exit).cloned()
    }

    /// Adds what only the attempt knows.
    fn complete(&self, verdict: &mut Verdict, exit: Option<Exit>) {
        let is_block = verdict.class == Class::Identity && verdict.scope == Scope::Exit;
        verdict.is_labelled = true;
        verdict.attempt = self.number();
        verdict.session = exit.as_ref().and_then(Exit::session);
        verdict.on_trial = is_block && exit.as_ref().is_some_and(Exit::is_on_trial);
        if let Some(tier) = exit
            .as_ref()
            .and_then(Exit::cheap_tier)
            .filter(|_| self.can_be_retried())
        {
            tier.label(verdict);
        }
        self.state().verdict = Some(verdict.clone());
    }
}

/// A request's state across all of its attempts, for layers above the retry layer.
impl Attempt {
    /// Whether the request is queued, dialling or backing off, and so is not awaiting a response.
    pub(crate) fn is_waiting(&self) -> bool {
        !self.any(&Self::is_unanswered) && !self.is_latest_final()
    }

    /// Whether the site may have acted on any attempt at the request.
    pub(crate) fn may_have_been_applied(&self) -> bool {
        self.any(&|it| it.is_unanswered() || it.has_verdict(Verdict::may_have_been_applied))
    }

    fn is_unanswered(&self) -> bool {
        let phase = self.own_phase();
        let state = self.state();
        // If only its forks have been through a layer, the attempt itself was never sent.
        let is_only_a_parent = state.stages.is_empty() && !state.forks.is_empty();
        !is_only_a_parent && state.verdict.is_none() && phase == Phase::Sent
    }

    /// Whether the latest result needs no retry, and so is on its way to the caller.
    fn is_latest_final(&self) -> bool {
        let latest = self.state().forks.last().cloned();
        match latest {
            Some(latest) => latest.is_latest_final(),
            None => self.has_verdict(|it| matches!(it.class, Class::Ok | Class::Terminal)),
        }
    }

    fn has_verdict(&self, holds: impl FnOnce(&Verdict) -> bool) -> bool {
        self.state().verdict.as_ref().is_some_and(holds)
    }

    fn any(&self, holds: &impl Fn(&Self) -> bool) -> bool {
        let forks = self.state().forks.clone();
        holds(self) || forks.iter().any(|fork| fork.any(holds))
    }
}
