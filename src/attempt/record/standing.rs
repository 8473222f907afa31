//! A request's state across all of its attempts, for layers above the retry layer.

use std::sync::atomic::Ordering::Relaxed;

use super::Attempt;
use crate::{Class, Verdict, attempt::Phase};

// The bits of `Record::conclusion`.
const CONCLUDED: u8 = 1;
/// The result needs no retry, so it is on its way to the caller, unless it is a redirect.
const FINAL: u8 = 1 << 1;
const MAY_HAVE_BEEN_APPLIED: u8 = 1 << 2;

impl Attempt {
    pub(super) fn mark_concluded(&self, verdict: &Verdict) {
        let mut bits = CONCLUDED;
        if matches!(verdict.class, Class::Ok | Class::Terminal) {
            bits |= FINAL;
        }
        if verdict.may_have_been_applied() {
            bits |= MAY_HAVE_BEEN_APPLIED;
        }
        self.0.conclusion.store(bits, Relaxed);
    }

    /// Whether the request is queued, dialling or backing off, and so is not awaiting a response.
    pub(crate) fn is_waiting(&self) -> bool {
        !self.any(&Self::is_unanswered) && !self.is_latest_final()
    }

    /// Whether the site may have acted on any attempt at the request.
    pub(crate) fn may_have_been_applied(&self) -> bool {
        self.any(&|it| it.is_unanswered() || it.has(MAY_HAVE_BEEN_APPLIED))
    }

    /// Returns the pooled sessions of finished forks to their pool. This attempt would otherwise
    /// keep them.
    pub(super) fn release_ended_forks(&self) {
        for fork in self.forks().iter().filter(|fork| fork.has(CONCLUDED)) {
            let loan = fork.0.links.lock().loan.take();
            drop(loan);
        }
    }

    fn is_unanswered(&self) -> bool {
        // If only its forks have been through a layer, the attempt itself was never sent.
        let is_only_a_parent = self.0.stages.load(Relaxed) == 0 && !self.forks().is_empty();
        !is_only_a_parent && !self.has(CONCLUDED) && self.own_phase() == Phase::Sent
    }

    fn is_latest_final(&self) -> bool {
        match self.forks().last() {
            Some(latest) => latest.is_latest_final(),
            None => self.has(FINAL),
        }
    }

    fn any(&self, holds: &impl Fn(&Self) -> bool) -> bool {
        holds(self) || self.forks().iter().any(|fork| fork.any(holds))
    }

    fn has(&self, bit: u8) -> bool {
        self.0.conclusion.load(Relaxed) & bit != 0
    }

    fn forks(&self) -> Vec<Self> {
        self.0.links.lock().forks.clone()
    }
}
