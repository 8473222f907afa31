//! The pace controller: takes each result, and maintains the host's allowance.

use super::{
    experiment::{Context, Experiment},
    finding::{Finding, Mode},
    long_wait::{LongWait, PAUSE_BEFORE_PROBE},
    observation::{Observation, Outcome, Signal},
    overload::Overload,
    quota_window::QuotaWindow,
    rate::RateSearch,
    stated::Stated,
    traffic::Traffic,
};
use crate::{
    attempt::{LearnedLimit, Refusal},
    limit::{
        gate::{Allowance, Ticket},
        settings::LimitValues,
    },
    store::replica::Machine,
    verdict::NoiseOdds,
};

/// A measured rate is reported as the site's limit once this many requests have succeeded under it.
const CONFIRMING_ANSWERS: f64 = 15.0;
/// Refusals come in clusters. A third attempt waits for this many answers in a row...
const CALM_ANSWERS: u32 = 15;
/// ...and a later one, which is the last by default, for this many.
const LONG_CALM_ANSWERS: u32 = 60;
/// A host is hopeless once it has answered nothing but Rate for this many times `max_pause`.
const HOPELESS_PAUSES: f64 = 2.0;

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(in crate::limit) struct Controller {
    traffic: Traffic,
    search: RateSearch,
    stated: Stated,
    /// `None` until the first refusal that does not say 429.
    experiment: Option<Box<Experiment>>,
    overload: Overload,
    long_wait: LongWait,
    quota_window: QuotaWindow,
    has_answered: bool,
    /// Answers since the last refusal that did not say 429.
    answers_since_refusal: u32,
    only_rate_since: Option<f64>,
    /// What the host was last slowed for.
    cause: Option<Refusal>,
    /// The tolerance that has been confirmed, in requests a second.
    confirmed_rate: Option<f64>,
}

/// The effect of a result.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::limit) struct Effect {
    /// It was a refusal, and is attributed to the pace.
    pub(in crate::limit) blames_pace: bool,
    /// Whether it may be noise even so.
    pub(in crate::limit) noise: NoiseOdds,
    /// It slowed the host, for this refusal.
    pub(in crate::limit) slowed_for: Option<Refusal>,
    /// The wait that it asked for may be only its exit's, so the host is paused for these seconds
    /// instead.
    pub(in crate::limit) shorter_wait: Option<f64>,
    /// Any request would have failed: the host's quota is spent, or too many were sent at once.
    pub(in crate::limit) is_excused: bool,
    /// The host has answered nothing but Rate for too long.
    pub(in crate::limit) is_hopeless: bool,
}

impl Controller {
    pub(in crate::limit) fn allowance(&self) -> Allowance {
        let rate = self.search.pace();
        let allowance = match &self.experiment {
            Some(experiment) => experiment.allowance(rate),
            None => Allowance { rate, slots: None },
        };
        let probe = self.long_wait.is_probing().then_some(1);
        let slots = [allowance.slots, self.overload.slots(), probe];
        Allowance {
            slots: slots.into_iter().flatten().min(),
            ..allowance
        }
    }

    /// What the user can do about a quota that is spent.
    pub(in crate::limit) fn advice(&self, now: f64) -> Option<String> {
        self.quota_window.advice(self.only_rate_since?, now)
    }

    /// The limit that the site has been found to have.
    pub(in crate::limit) fn learned(&self) -> Option<LearnedLimit> {
        let refused_above = self.experiment.as_ref().and_then(|it| it.concurrency());
        let limits = [refused_above, self.overload.concurrency()];
        let limit = LearnedLimit {
            rate: self.confirmed_rate,
            concurrency: limits.into_iter().flatten().min(),
            refusal: self.cause?,
        };
        (limit.rate.is_some() || limit.concurrency.is_some()).then_some(limit)
    }

    pub(in crate::limit) fn mode(&self) -> Mode {
        let experiment = self.experiment.as_deref();
        experiment.map(Experiment::mode).unwrap_or_default()
    }

    /// The most failures that a request may have had, and still be sent now. Requests with more
    /// wait while others are sent.
    pub(in crate::limit) fn most_retries(&self) -> Option<u32> {
        self.search.pace()?;
        // A retry may be of a broken URL, and so is a poor probe.
        if matches!(self.mode(), Mode::Silence | Mode::Outage) {
            return Some(0);
        }
        let is_proven = self.search.is_safe() && self.search.answers() >= CONFIRMING_ANSWERS;
        if !is_proven {
            return Some(1);
        }
        let is_quiet = self.experiment.as_ref().is_some_and(|it| !it.is_noisy());
        match self.answers_since_refusal {
            ..CALM_ANSWERS if is_quiet => Some(1),
            ..LONG_CALM_ANSWERS if is_quiet => Some(2),
            _ => None,
        }
    }

    /// Whether the refusal of `ticket`, which has been applied, points to a limit by what is known
    /// now.
    pub(in crate::limit) fn suspects_limit(&self, refusal: Refusal, ticket: Ticket) -> bool {
        let Some(experiment) = &self.experiment else {
            return false;
        };
        experiment.suspects_limit(Signal::of(refusal), ticket, &self.search, &self.traffic)
    }

    /// Whether an attempt that gets `refusal` is to be retried, even if the budget is spent.
    pub(in crate::limit) fn needs_retry(&self, refusal: Refusal, is_first: bool) -> bool {
        (self.experiment.as_ref()).is_some_and(|it| it.needs_retry(Signal::of(refusal), is_first))
    }

    /// Whether many requests are known to be refused at any pace.
    pub(in crate::limit) fn is_noisy(&self) -> bool {
        self.experiment.as_ref().is_some_and(|it| it.is_noisy())
    }

    /// Whether many URLs are known to be refused on every attempt.
    pub(in crate::limit) fn has_broken_urls(&self) -> bool {
        (self.experiment.as_ref()).is_some_and(|it| it.has_broken_urls())
    }

    pub(in crate::limit) fn has_answered(&self) -> bool {
        self.has_answered
    }

    /// Resumes from a pace that was found elsewhere.
    pub(in crate::limit) fn resume_at(&mut self, pace: f64, now: f64) {
        self.search.resume_at(pace, now);
    }

    /// Takes over the gate's pace, if this is the first result and there is no pace of its own. A
    /// fleet's gate can be stored with no controller beside it.
    fn adopt_pace_of(&mut self, ticket: Ticket) {
        if let Some(pace) = ticket.allowance.rate
            && self.traffic.is_empty()
            && self.search.pace().is_none()
        {
            self.resume_at(pace, ticket.at);
        }
    }

    /// Forgets all that it has learned of the pace.
    fn reset(&mut self) {
        *self = Self {
            has_answered: self.has_answered,
            only_rate_since: self.only_rate_since,
            quota_window: self.quota_window,
            ..Self::default()
        };
    }

    fn answer(&mut self, seen: &Observation, limit: &LimitValues) -> Effect {
        self.long_wait.answer(seen);
        let mut effect = self.count_delay(seen, limit);
        if let Some(experiment) = &mut self.experiment {
            let was_holding = experiment.is_holding();
            let context = Context {
                seen,
                search: &mut self.search,
                traffic: &self.traffic,
            };
            effect.slowed_for =
                (experiment.answer(context, limit.concurrency)).or(effect.slowed_for);
            if was_holding {
                return effect;
            }
        }
        if self.search.is_stale(seen.ticket) {
            self.search.count_late_answer(seen.ticket);
        } else {
            self.stated.answer(seen, &self.search);
            let growth = self.experiment.as_ref().map(|it| it.growth());
            (self.search).grow(&self.traffic, growth.unwrap_or_default(), seen.now);
        }
        effect
    }

    fn count_delay(&mut self, seen: &Observation, limit: &LimitValues) -> Effect {
        let was_cut = self.overload.count(seen, limit.concurrency);
        let is_overload = seen.outcome == Outcome::TimedOut && self.overload.explains(seen);
        Effect {
            blames_pace: is_overload,
            is_excused: is_overload,
            slowed_for: was_cut.then_some(Refusal::Timeout),
            ..Effect::default()
        }
    }

    fn slow_down(&mut self, seen: &Observation, status: u16, wait: f64, max_pause: f64) -> Effect {
        if self.long_wait.doubts(seen, wait) {
            return Effect {
                shorter_wait: Some(PAUSE_BEFORE_PROBE),
                ..Effect::default()
            };
        }
        let wait = wait.min(max_pause);
        let stepped = (self.stated).refusal(seen, wait, &mut self.search, &self.traffic);
        if let Some(experiment) = self.experiment.as_mut().filter(|_| stepped) {
            experiment.note_stated_limit();
        }
        // The host was refusing everything when the request was sent, and has done so since.
        let is_spent = |since: f64| since < seen.ticket.at && seen.now - since < max_pause;
        Effect {
            blames_pace: true,
            slowed_for: stepped.then_some(Refusal::Rate(status)),
            is_excused: wait == 0.0
                && self.has_answered
                && self.only_rate_since.is_some_and(is_spent),
            ..Effect::default()
        }
    }

    fn refusal(&mut self, seen: &Observation, refusal: Refusal) -> Effect {
        let experiment = self.experiment.get_or_insert_with(|| {
            Box::new(if self.has_answered {
                Experiment::warm()
            } else {
                Experiment::cold(seen)
            })
        });
        let was_sent_since_step = !self.search.is_stale(seen.ticket);
        let context = Context {
            seen,
            search: &mut self.search,
            traffic: &self.traffic,
        };
        let finding = experiment.refusal(refusal, context);
        let noise = match finding {
            _ if experiment.is_futile(seen, Signal::of(refusal)) => NoiseOdds::Likely,
            Finding::Pace if was_sent_since_step => experiment.noise_odds(&self.search),
            _ => NoiseOdds::Unlikely,
        };
        Effect {
            noise,
            blames_pace: finding != Finding::Unrelated,
            slowed_for: (finding == Finding::Step).then_some(refusal),
            ..Effect::default()
        }
    }

    fn failed_trial(&mut self, seen: &Observation) -> Effect {
        self.search.count_refusal(Signal::Block);
        if let Some(experiment) = &mut self.experiment {
            experiment.leave_out(Signal::Block, seen);
        }
        Effect::default()
    }

    /// Keeps what [`learned`](Self::learned) reports up to date.
    fn conclude(&mut self, effect: Effect) {
        self.cause = effect.slowed_for.or(self.cause);
        let limits_slots = self.allowance().slots.is_some();
        match self.search.tolerance() {
            Some(rate) if self.search.answers() >= CONFIRMING_ANSWERS => {
                self.confirmed_rate = Some(rate);
            }
            None if limits_slots || self.search.pace().is_none() => self.confirmed_rate = None,
            _ => {}
        }
    }
}

impl Machine for Controller {
    type Event = Observation;
    type Settings = LimitValues;
    type Effect = Effect;

    fn apply(&mut self, seen: &Observation, limit: &LimitValues) -> Effect {
        let max_pause = limit.max_pause.as_secs_f64();
        let is_rate = matches!(seen.outcome, Outcome::SlowDown { .. });
        self.quota_window.count(seen, self.only_rate_since);
        self.only_rate_since = is_rate.then(|| self.only_rate_since.unwrap_or(seen.now));
        self.has_answered |= seen.outcome == Outcome::Answered;
        self.answers_since_refusal = match seen.outcome {
            Outcome::Answered => self.answers_since_refusal.saturating_add(1),
            Outcome::SlowDown { .. } | Outcome::TimedOut | Outcome::FailedTrial => {
                self.answers_since_refusal
            }
            Outcome::Refused(_) => 0,
        };

        let mut effect = Effect::default();
        self.adopt_pace_of(seen.ticket);
        if !limit.adaptive || self.traffic.is_renumbered(seen.ticket) {
            self.reset();
        }
        if limit.adaptive {
            self.traffic.record(seen.ticket);
            self.search.follow(seen.ticket);
            effect = match seen.outcome {
                Outcome::Answered => self.answer(seen, limit),
                Outcome::SlowDown { status, wait } => self.slow_down(seen, status, wait, max_pause),
                Outcome::TimedOut => self.count_delay(seen, limit),
                Outcome::FailedTrial => self.failed_trial(seen),
                Outcome::Refused(refusal) => self.refusal(seen, refusal),
            };
            self.conclude(effect);
        }
        effect.is_hopeless = (self.only_rate_since)
            .is_some_and(|since| seen.now - since >= HOPELESS_PAUSES * max_pause);
        effect
    }
}

#[cfg(test)]
mod tests;
