//! Determines whether refusals other than 429 come from a limit or from noise.
//!
//! Under a limit, the refusals stop when the host is slowed to what it was accepting. Under noise,
//! their share stays constant. So an alarm causes a *step*: a cut in the pace. If another alarm
//! comes at a pace that should be safe, the noise is calibrated. If that finds more noise than
//! expected, the steps are undone.

mod blame;
mod masked;
mod undo;

use super::{
    calibration::Calibration,
    cold_start::ColdStart,
    finding::{Finding, Mode},
    observation::{Observation, Signal},
    rate::{Confidence, Measure, RateSearch, SHORTEST_MEASURE},
    silence::Silence,
    slots::{Levels, SlotSearch},
    suspects::Suspects,
    traffic::{Mark, Traffic},
    watch::{Bar, EXPECTED_ALARM, UNCALIBRATED_ALARM, UNEXPECTED_ALARM, Watch},
};
use crate::{
    attempt::Refusal,
    limit::gate::{Allowance, Ticket},
};

/// How many refusals in a row count as a silence during a calibration, when the noise is unknown.
const CALIBRATION_SILENCE: usize = 6;
/// A measurement counts as falling if it is under this share of the last. Twice in a row suggests
/// unknown noise.
const FALL: f64 = 0.93;
/// A host with no pace may have been idle or down, and one where no retry has passed may be refusing only
/// some URLs. So a step there goes no lower than this rate. If the limit is lower, a later step finds it.
const LEAST_DOUBTED_STEP: f64 = 1.0;
/// Seconds for which a lower concurrency is not tried speculatively, after it has failed to stop
/// refusals.
const SLOTS_DOUBT: f64 = 300.0;

/// The parts of the controller that the experiment borrows for one result.
pub(super) struct Context<'a> {
    pub(super) seen: &'a Observation,
    pub(super) search: &'a mut RateSearch,
    pub(super) traffic: &'a Traffic,
}

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Experiment {
    watches: [Watch; Signal::SILENT],
    cold: Option<ColdStart>,
    silence: Option<Silence>,
    calibration: Option<Calibration>,
    calibrated_at: f64,
    /// The last step measured less than the one before it.
    fell: bool,
    /// The most that a step has measured since the last calibration.
    highest_measure: f64,
    /// No refused request has passed since the last step.
    awaits_cure: bool,
    /// The host has a pace for another cause than that of these steps.
    had_pace: bool,

    /// What the host was last slowed for, while that is in force.
    cause: Option<Refusal>,
    /// Requests that were sent before this time say nothing about the present allowance.
    changed_at: f64,
    /// Whether one that was sent since has been answered.
    answered: bool,
    /// When the latest request that was answered had been sent.
    passed_at: f64,
    levels: Levels,
    slots: Option<SlotSearch>,
    slots_doubted_until: f64,
    suspects: Suspects,
}

impl Experiment {
    /// Starts at the first refusal of a host that has answered.
    pub(super) fn warm() -> Self {
        Self {
            answered: true,
            ..Self::default()
        }
    }

    /// Starts at the first refusal of a host that has never answered.
    pub(super) fn cold(seen: &Observation) -> Self {
        Self {
            cold: Some(ColdStart::new(seen)),
            ..Self::default()
        }
    }

    /// Narrows the pace of the rate search to what the experiment needs.
    pub(super) fn allowance(&self, pace: Option<f64>) -> Allowance {
        let paces = [
            pace,
            self.cold.as_ref().and_then(ColdStart::pace),
            self.silence.as_ref().and_then(Silence::pace),
            self.calibration.as_ref().map(Calibration::pace),
        ];
        let is_outage = self.silence.as_ref().is_some_and(Silence::is_outage);
        let slots = self.slots.as_ref().map(SlotSearch::slots);
        Allowance {
            rate: paces.into_iter().flatten().reduce(f64::min),
            slots: if is_outage { Some(1) } else { slots },
        }
    }

    /// The concurrency that the site is known to tolerate, if it limits it.
    pub(super) fn concurrency(&self) -> Option<usize> {
        let slots = self.slots.as_ref()?;
        slots.is_confirmed().then(|| slots.proven())
    }

    pub(super) fn mode(&self) -> Mode {
        match (&self.cold, &self.silence, &self.calibration) {
            (Some(cold), ..) if cold.pace().is_some() => Mode::AwaitingFirstAnswer,
            (_, Some(silence), _) if silence.is_outage() => Mode::Outage,
            (_, Some(_), _) => Mode::Silence,
            (.., Some(_)) => Mode::Calibrating,
            _ => Mode::Watching,
        }
    }

    /// Whether many requests are refused at any pace.
    pub(super) fn is_noisy(&self) -> bool {
        self.watches.iter().any(|watch| watch.noise.is_high())
    }

    /// Whether the pace is being held constant, so that a result says nothing about the limit.
    pub(super) fn is_holding(&self) -> bool {
        self.silence.is_some() || self.calibration.is_some()
    }

    /// Counts an answer. Returns the refusal that the host is slowed for now, if any.
    pub(super) fn answer(&mut self, mut context: Context<'_>, max_slots: usize) -> Option<Refusal> {
        let seen = context.seen;
        self.suspects.answer(seen);
        self.passed_at = self.passed_at.max(seen.ticket.at);

        if let Some(cold) = self.cold.take() {
            return self.warm_up(&cold, &mut context);
        }
        self.note_cure(seen);
        if self.silence.is_some() {
            self.end_silence(&mut context);
            return None;
        }
        if self.is_stale(&context) {
            return None;
        }
        self.answered = true;
        self.count_for_urls(None, &mut context);
        self.count(None, &mut context);
        if let Some(slots) = &mut self.slots {
            slots.answer(seen.ticket.at, seen.now);
        }
        self.slots.take_if(|slots| slots.proven() >= max_slots);
        if context.search.pace().is_none() && self.slots.is_none() {
            self.cause = None;
        }

        self.recalibrate_if_due(&mut context);
        self.step_for_cures(&mut context)
    }

    pub(super) fn refusal(&mut self, refusal: Refusal, mut context: Context<'_>) -> Finding {
        let seen = context.seen;
        let signal = Signal::of(refusal);
        let by_sticky_exit = signal.may_be_the_exit() && seen.session.is_some();
        if context.search.is_in_span(seen.ticket) {
            context.search.count_refusal(signal);
        }

        if let Some(cold) = &mut self.cold {
            cold.refusal(seen);
            let is_held = cold.pace().is_some() && !cold.is_down();
            self.cause = Some(refusal);
            self.watch(signal).push(seen, by_sticky_exit);
            return Finding::pace_if(is_held);
        }
        let failed_alone = self.failed_alone(seen);
        if let Some(silence) = &mut self.silence {
            if !silence.is_probe(seen.ticket.at) {
                return Finding::Pace;
            }
            silence.probe_refused(failed_alone, seen.now);
            let is_outage = silence.is_outage();
            let exit_is_blamed = by_sticky_exit && self.suspects.blames(seen);
            return Finding::pace_if(!is_outage && !exit_is_blamed);
        }
        if self.is_stale(&context) {
            return Finding::pace_if(self.is_slowed_for(signal));
        }

        self.count_for_urls(Some(signal), &mut context);
        let is_noisy = self.watch(signal).noise.is_high();
        let others_pass = self.answered || failed_alone;
        if self.watch(signal).is_evidence(seen, others_pass) {
            self.watch(signal).push(seen, by_sticky_exit);
            if self.is_silence(signal) {
                self.begin_silence(signal, seen.now);
                return Finding::Pace;
            }
            let was_calibrating = self.calibration.is_some();
            self.count(Some(signal), &mut context);
            if !was_calibrating && self.slow_down_if_due(refusal, &mut context) {
                return Finding::Step;
            }
        }
        // Where exits are known to be blocked, a request that is blocked twice needs a new one.
        let exit_is_blamed =
            by_sticky_exit && (self.suspects.blames(seen) || (is_noisy && seen.retries > 0));
        let is_crowded = by_sticky_exit && self.suspects.is_crowded();
        Finding::pace_if(is_crowded || (self.is_slowed_for(signal) && !exit_is_blamed))
    }

    /// Notes a refusal that is no evidence about the pace. It still counts as a failed probe.
    pub(super) fn leave_out(&mut self, signal: Signal, seen: &Observation) {
        self.watch(signal).leave_out();
        let failed_alone = self.failed_alone(seen);
        if let Some(silence) = &mut self.silence
            && silence.is_probe(seen.ticket.at)
        {
            silence.probe_refused(failed_alone, seen.now);
        }
    }

    /// Whether a later request was answered after this one first failed, so that its URL may be broken.
    fn failed_alone(&self, seen: &Observation) -> bool {
        seen.failing_since < self.passed_at
    }

    /// The first answer has come. If the refusals before it were a surge, takes the first step.
    fn warm_up(&mut self, cold: &ColdStart, context: &mut Context<'_>) -> Option<Refusal> {
        self.answered = true;
        let refusal = self.cause.take()?;
        // An answer on another route does not show that slowing down has cured anything.
        if cold.is_down() || context.seen.others_fail {
            self.change(context.seen.now);
            return None;
        }
        let signal = Signal::of(refusal);
        if !self.watch(signal).is_surge() {
            return None;
        }
        // All that is known is that a few requests succeeded.
        let measure = Measure {
            rate: (1 + context.seen.under_way) as f64 / SHORTEST_MEASURE,
            confidence: Confidence::Unsure,
        };
        let seen = context.seen;
        let latest = context.traffic.latest();
        context.search.step(measure, latest, 0.0, seen.now);
        self.slowed(refusal, seen.now);
        Some(refusal)
    }

    /// Returns whether the host was slowed.
    fn slow_down_if_due(&mut self, refusal: Refusal, context: &mut Context<'_>) -> bool {
        let seen = context.seen;
        let signal = Signal::of(refusal);
        let noise = self.watch(signal).noise.share();
        let is_cause = self.is_slowed_for(signal);
        if is_cause && (self.slots.as_mut()).is_some_and(|slots| slots.refusal(noise, seen.now)) {
            self.slowed(refusal, seen.now);
            return true;
        }
        let Some(measure) = self.alarm(signal, context) else {
            return false;
        };
        match self.fewer_slots(signal, measure, context) {
            Some(slots) => {
                self.slots = Some(SlotSearch::new(slots, seen.now));
                context.search.release(seen.ticket);
            }
            None => self.lower_rate(signal, measure, context),
        }
        self.slowed(refusal, seen.now);
        true
    }

    /// The number of slots to try, if the refusals look like a limit on requests at once.
    fn fewer_slots(
        &mut self,
        signal: Signal,
        measure: Measure,
        context: &Context<'_>,
    ) -> Option<usize> {
        if self.watch(signal).is_masked() {
            return None;
        }
        let is_doubted = context.seen.now < self.slots_doubted_until;
        let noise = &self.watch(signal).noise;
        // The rate to compare against must be a reliable measurement.
        let may_guess = !is_doubted && !noise.is_high() && context.search.has_steady_span();
        let noise = noise.bound();
        let pace = context.seen.ticket.allowance.rate?;
        // The client may not be sending all that the pace allows.
        let pace = pace.min(context.traffic.rate());
        let rate_to_beat = may_guess.then_some(measure.rate);
        let slots = self.levels.limit(noise, pace, rate_to_beat)?;
        let is_fewer = (self.slots.as_ref()).is_none_or(|known| slots < known.proven());
        (is_fewer && self.is_slowed_for(signal)).then_some(slots)
    }

    fn lower_rate(&mut self, signal: Signal, mut measure: Measure, context: &mut Context<'_>) {
        let seen = context.seen;
        let may_be_urls = seen.can_be_retried && !self.watch(signal).cures.are_known();
        let floor = match context.search.pace() {
            None => LEAST_DOUBTED_STEP,
            Some(pace) if may_be_urls => LEAST_DOUBTED_STEP.min(pace),
            Some(_) => 0.0,
        };
        if measure.rate < floor {
            measure = Measure {
                rate: floor,
                confidence: Confidence::Unsure,
            };
        }
        self.doubt_slots(seen.now);
        let before = context.search.tolerance();
        let falls = before.is_some_and(|before| measure.rate < FALL * before);
        if !may_be_urls && (context.search.is_safe() || (falls && self.fell)) {
            self.calibration = Some(match self.watch(signal).is_masked() {
                true => Calibration::thorough(measure.rate, seen.now),
                false => Calibration::new(measure.rate, seen.now),
            });
        }
        self.fell = falls && self.calibration.is_none();
        self.step(signal, measure, seen.ticket.into(), context);
    }

    /// Sets the pace just under `measure`, and notes what is needed to undo that.
    fn step(&mut self, signal: Signal, measure: Measure, from: Mark, context: &mut Context<'_>) {
        if !self.is_slowed_for(signal) {
            self.had_pace = context.search.pace().is_some();
        }
        self.highest_measure = self.highest_measure.max(measure.rate);
        context.search.step(measure, from, 0.0, context.seen.now);
    }

    /// Notes that a lower concurrency, if one was set, did not stop the refusals.
    fn doubt_slots(&mut self, now: f64) {
        if self.slots.is_some() {
            self.slots_doubted_until = now + SLOTS_DOUBT;
        }
        self.slots.take_if(|slots| !slots.is_confirmed());
    }

    /// If the refusals are too many for noise, returns what the site was accepting meanwhile.
    fn alarm(&mut self, signal: Signal, context: &Context<'_>) -> Option<Measure> {
        let search = &*context.search;
        if self.awaits_answer(search) {
            return None;
        }
        let bar = self.bar(signal, search);
        let is_retry_due = self.is_slowed_for(signal) && context.seen.can_be_retried;
        let watch = self.watch(signal);
        let stretch = watch.alarm(bar, context.traffic.rate())?;
        if watch.needs_cure(is_retry_due) && !watch.is_surge() {
            return None;
        }
        watch.measure(
            stretch,
            signal,
            context.seen.ticket,
            search,
            context.traffic,
        )
    }

    /// Whether nothing has been answered since a step. A measurement needs at least one answer.
    fn awaits_answer(&self, search: &RateSearch) -> bool {
        search.pace().is_some() && !self.answered && self.cause.is_some()
    }

    /// The threshold for an alarm, which is lowest above the rate at which these refusals began before.
    fn bar(&self, signal: Signal, search: &RateSearch) -> Bar {
        let is_slowed = search.pace().is_some() && self.is_slowed_for(signal);
        if self.watches[Self::index_of(signal)].is_masked() {
            UNEXPECTED_ALARM
        } else if is_slowed && !search.is_safe() {
            EXPECTED_ALARM
        } else if is_slowed && !self.has_calibrated() {
            UNCALIBRATED_ALARM
        } else {
            UNEXPECTED_ALARM
        }
    }

    fn is_silence(&mut self, signal: Signal) -> bool {
        if self.calibration.is_some() {
            return self.watch(signal).refusals.run() >= CALIBRATION_SILENCE;
        }
        self.is_slowed_for(signal) && !self.answered && self.watch(signal).is_silence()
    }

    fn begin_silence(&mut self, signal: Signal, now: f64) {
        if let Some(calibration) = &mut self.calibration {
            // The last of the run has not been counted.
            calibration.discount(signal, CALIBRATION_SILENCE as u32 - 1);
        }
        self.doubt_slots(now);
        self.silence = Some(Silence::new(now));
        self.suspects.step();
    }

    /// Ends the silence, if the answer is to one of its probes.
    fn end_silence(&mut self, context: &mut Context<'_>) {
        let seen = context.seen;
        let ended = (self.silence).take_if(|silence| silence.is_probe(seen.ticket.at));
        let Some(silence) = ended else {
            return;
        };
        self.change(seen.now);
        if silence.is_outage() {
            // The steps were for an outage, and say nothing about a limit.
            self.calibration = None;
            context.search.release(seen.ticket);
        }
        context.search.count_silence(seen.now);
        self.answered = true;
    }

    fn slowed(&mut self, refusal: Refusal, now: f64) {
        self.cause = Some(refusal);
        self.awaits_cure = true;
        self.change(now);
        self.answered = false;
        self.suspects.step();
    }

    /// Drops the evidence that was gathered under the previous allowance.
    fn change(&mut self, now: f64) {
        self.changed_at = now;
        self.levels = Levels::default();
        for watch in &mut self.watches {
            watch.refusals.clear();
            watch.cures.clear();
            watch.noise.discard_block();
        }
    }

    fn is_stale(&self, context: &Context<'_>) -> bool {
        let ticket = context.seen.ticket;
        let had_more_slots =
            (self.slots.as_ref()).is_some_and(|slots| ticket.beside >= slots.slots());
        had_more_slots || self.was_sent_before_step(ticket, context.search)
    }

    fn was_sent_before_step(&self, ticket: Ticket, search: &RateSearch) -> bool {
        ticket.at < self.changed_at || search.is_stale(ticket)
    }

    fn has_calibrated(&self) -> bool {
        self.calibrated_at > 0.0
    }

    fn is_slowed_for(&self, signal: Signal) -> bool {
        self.cause.map(Signal::of) == Some(signal)
    }

    fn watch(&mut self, signal: Signal) -> &mut Watch {
        &mut self.watches[Self::index_of(signal)]
    }

    fn index_of(signal: Signal) -> usize {
        // A Rate verdict never comes here.
        (signal as usize).min(Signal::SILENT - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{limit::pace::noise::Tally, verdict::NoiseOdds};

    #[test]
    fn a_refusal_is_likely_noise_only_once_much_noise_has_been_found() {
        let search = RateSearch::default();
        let mut experiment = Experiment::default();
        assert_eq!(experiment.noise_odds(&search), NoiseOdds::Unlikely);
        experiment.watches[0].noise.calibrate(Tally {
            results: 60,
            refusals: 15,
        });
        assert_eq!(experiment.noise_odds(&search), NoiseOdds::Likely);
        experiment.change(5.0);
        assert_eq!(experiment.noise_odds(&search), NoiseOdds::Unlikely);
    }
}
