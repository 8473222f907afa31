//! Judges steps by their retries: undoes those that broken URLs have caused, and takes one for a limit
//! that they mask.

use super::{Context, Experiment, FALL};
use crate::{
    attempt::Refusal,
    limit::pace::{
        calibration::Calibration,
        cures::Stage,
        observation::{Observation, Signal},
        rate::Growth,
        watch::Watch,
    },
};

/// A refusal that comes within this many seconds of a step may be of a request from before it.
const LATE_REFUSAL: f64 = 1.0;

impl Experiment {
    pub(in crate::limit::pace) fn has_broken_urls(&self) -> bool {
        self.watches.iter().any(Watch::is_masked)
    }

    pub(in crate::limit::pace) fn growth(&self) -> Growth {
        let growths = self.watches.iter().map(Watch::growth);
        growths.max().unwrap_or_default()
    }

    /// Counts a fresh result towards the share of broken URLs. It is a refusal if it has a signal.
    pub(super) fn count_for_urls(&mut self, signal: Option<Signal>, context: &mut Context<'_>) {
        let seen = context.seen;
        let is_old = self.retries_old_refusal(seen);
        let cause = self.cause.map(|it| Self::index_of(Signal::of(it)));
        let mut is_explained = false;
        for (index, watch) in self.watches.iter_mut().enumerate() {
            let is_undoable = cause == Some(index) && (self.awaits_cure || !watch.is_masked());
            let is_proof = watch.count_for_urls(signal, seen, is_old, |it| it as usize == index);
            is_explained |= is_proof && is_undoable;
        }
        if let Some(cause) = cause.filter(|_| is_explained) {
            self.undo_steps(self.watches[cause].cures.are_known(), context);
        }
    }

    /// Broken URLs explain the refusals that the steps measured. If a request has been cured since the
    /// last step there may be a limit too, so the pace only grows from where it is.
    fn undo_steps(&mut self, has_had_cures: bool, context: &mut Context<'_>) {
        if !std::mem::take(&mut self.awaits_cure) {
            self.highest_measure = 0.0;
        }
        self.end_calibration(true, context);
        if !has_had_cures && !self.had_pace {
            context.search.lift();
        }
    }

    /// Notes a cure, even one that is stale.
    pub(super) fn note_cure(&mut self, seen: &Observation) {
        let Some(refusal) = seen.retried else {
            return;
        };
        self.watch(Signal::of(refusal)).cures.note();
        self.awaits_cure &= !self.is_slowed_for(Signal::of(refusal));
    }

    /// Whether it retries a refusal that may have come under an earlier allowance.
    fn retries_old_refusal(&self, seen: &Observation) -> bool {
        seen.retried.is_some() && seen.retried_at < self.changed_at + LATE_REFUSAL
    }

    /// Counts a fresh answer towards the cures. Returns the refusal that the host is slowed for now, if
    /// any.
    pub(super) fn step_for_cures(&mut self, context: &mut Context<'_>) -> Option<Refusal> {
        let seen = context.seen;
        if self.retries_old_refusal(seen) {
            return None;
        }
        let is_calibrating = self.calibration.is_some();
        let cured = seen.retried.map(|it| Self::index_of(Signal::of(it)));
        let stage = match &self.calibration {
            Some(_) => Stage::Calibrating,
            _ if context.search.pace().is_some() => Stage::Paced,
            _ => Stage::Unpaced,
        };
        for (index, watch) in self.watches.iter_mut().enumerate() {
            (watch.cures).count(cured == Some(index), stage, seen.ticket.into());
        }

        let refusal = seen.retried.filter(|_| !is_calibrating)?;
        let watch = self.watch(Signal::of(refusal));
        if !watch.is_masked() {
            watch.cures.clear();
            return None;
        }
        let latest = context.traffic.latest();
        let measure = watch.cures.alarm(latest)?;
        // Cures may come at any rate, unless they have begun about where they did before.
        if (context.search.last_measure()).is_none_or(|before| measure.rate < FALL * before) {
            self.calibration = Some(Calibration::thorough(measure.rate, seen.now));
        }
        self.step(Signal::of(refusal), measure, latest, context);
        self.slowed(refusal, seen.now);
        self.awaits_cure = false;
        Some(refusal)
    }
}
