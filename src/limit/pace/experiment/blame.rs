//! Judges how likely it is that the pace has caused a refusal. That decides who pays for its retry.

use super::Experiment;
use crate::{
    limit::{
        gate::Ticket,
        pace::{
            observation::{Observation, Signal},
            rate::{RateSearch, SHORTEST_MEASURE},
            traffic::Traffic,
        },
    },
    verdict::NoiseOdds,
};

impl Experiment {
    /// How well noise explains a refusal, although the host is slowed. It is likely if the pace is
    /// too low for any limit, or if a noisy site is under its limit or has none.
    pub(in crate::limit::pace) fn noise_odds(&self, search: &RateSearch) -> NoiseOdds {
        let has_no_limit = search.tolerance().is_none() && self.slots.is_none();
        let was_restored = has_no_limit && self.is_noisy() && self.changed_at == self.calibrated_at;
        let is_under_limit = self.is_noisy() && search.is_safe();
        let is_noise = self.calibration.is_some() || was_restored || is_under_limit;
        if self.silence.is_some() {
            NoiseOdds::Unlikely
        } else if is_noise {
            NoiseOdds::Likely
        } else if search.is_safe() && !self.has_calibrated() {
            NoiseOdds::Even
        } else {
            NoiseOdds::Unlikely
        }
    }

    /// Whether broken URLs use up the budget, and this refusal may not be one of theirs.
    pub(in crate::limit::pace) fn needs_retry(&self, signal: Signal, is_first: bool) -> bool {
        let watch = &self.watches[Self::index_of(signal)];
        if !watch.is_masked() {
            return self.has_broken_urls() && (is_first || !watch.noise.is_high());
        }
        let cures = &watch.cures;
        (is_first && cures.are_known()) || cures.are_recent() || watch.has_many_refusals()
    }

    /// Whether the refusal is likely to be of a broken URL, since no retry passes while other requests do.
    pub(in crate::limit::pace) fn is_futile(&self, seen: &Observation, signal: Signal) -> bool {
        let watch = &self.watches[Self::index_of(signal)];
        let do_none_pass = watch.is_masked() && !watch.cures.are_known();
        (seen.retried.is_some() || self.answered) && self.silence.is_none() && do_none_pass
    }

    /// Whether a refusal has since led to a step, or came during an alarm that will lead to one.
    ///
    /// An alarm waits for a measurement, and a fast site can refuse many requests meanwhile.
    pub(in crate::limit::pace) fn suspects_limit(
        &self,
        signal: Signal,
        ticket: Ticket,
        search: &RateSearch,
        traffic: &Traffic,
    ) -> bool {
        if let Some(cold) = &self.cold {
            return cold.pace().is_some();
        }
        let is_slowed = self.is_slowed_for(signal) && !self.allowance(search.pace()).is_unlimited();
        if is_slowed && self.was_sent_before_step(ticket, search) {
            return true;
        }
        let watch = &self.watches[Self::index_of(signal)];
        let alarm = watch.alarm(self.bar(signal, search), traffic.rate());
        // A broken URL's refusal is not counted, and can come long after an alarm's have stopped.
        let is_current = watch.refusals.any_since(ticket.at - SHORTEST_MEASURE);
        let can_step = !self.is_holding() && !self.awaits_answer(search);
        alarm.is_some() && is_current && can_step
    }
}
