//! Searches for the rate that a site tolerates.
//!
//! Between two bursts of refusals, the requests that were accepted, divided by the time, are the
//! site's tolerance. So a step measures that and sets the pace just under it, whereas halving and
//! climbing back would waste both requests and time. The pace then grows, slowly near the measured
//! rate and quickly past it, as in CUBIC.

use std::ops::RangeInclusive;

use super::{
    observation::Signal,
    traffic::{Mark, Traffic},
};
use crate::limit::gate::Ticket;

/// The pace after a step, as a share of the measured tolerance.
const MARGIN: f64 = 0.95;
/// The lowest tolerance that is accepted, in requests a second.
pub(super) const SLOWEST: f64 = 0.1;
/// A measurement over less than this many seconds is mostly the site's burst.
pub(super) const SHORTEST_MEASURE: f64 = 1.0;
/// While there is no pace, the measurement starts between one and two of these spans ago, in
/// seconds.
const UNPACED_SPAN: f64 = 30.0;
/// This share of a pause is excluded from a measurement, since a site rounds its waits up.
const PAUSE_DISCOUNT: f64 = 0.75;
/// A step keeps at least this share of the rate that was just being accepted. A measurement that
/// includes idle or slow time is too low.
const DEEPEST_STEP: f64 = 0.5;

/// Growth is counted in rounds. A round takes this many answers, and a second or the last pause.
const ANSWERS_PER_ROUND: f64 = 5.0;
/// The share of the measured rate that each round adds. The pace is back at that rate in ten
/// rounds.
const GROWTH_PER_ROUND: f64 = 0.005;
/// After this many rounds, the cubic term alone equals the measured rate.
const ROUNDS_TO_DOUBLE: f64 = 50.0;
/// The requests a second that each answer adds in fast growth, which is 65% a second.
const FAST_GROWTH: f64 = 0.5;
/// An expired measurement may still be right, so an answer adds at most this share of the pace.
const EXPIRED_GROWTH: f64 = 0.25;
/// Slow growth adds this share of the pace for each answer, and at most these requests a second.
const SLOW_GROWTH: f64 = 0.02;
const MOST_SLOW_GROWTH: f64 = 0.1;

/// For how many seconds a measurement is trusted. It doubles each time that a new one agrees.
const FIRST_TRUST: f64 = 60.0;
const LONGEST_TRUST: f64 = 240.0;
/// A pause slows growth, so each of its seconds adds this many to the trust, up to a bound.
const TRUST_PER_PAUSE: f64 = 15.0;
const MOST_TRUST_FOR_PAUSE: f64 = 180.0;
/// Two measurements agree if neither is more than this many times the other.
const AGREEMENT: f64 = 1.4;

/// A pace that has grown to this many times what is sent is lifted...
const UNUSED_FACTOR: f64 = 4.0;
/// ...once this many seconds have passed since its step.
const LIFT_AFTER: f64 = 15.0;
/// A step that measured nothing is lifted after this many answers.
const PROVISIONAL_ANSWERS: f64 = 5.0;
/// Allows for rounding when a ticket's pace is compared with the present one.
const SAME_PACE: f64 = 1.001;

/// How far a measurement can be trusted, which decides how the pace grows from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) enum Confidence {
    /// It ran from one burst of refusals to the next.
    Measured,
    /// It was based on little data.
    #[default]
    Unsure,
    /// It was good, but is too old.
    Expired,
    /// The client was idle, so it shows nothing of what the site tolerates.
    Provisional,
}

/// How an answer may raise the pace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Growth {
    #[default]
    Usual,
    /// Only retries can show a limit, and their results come late.
    Slow,
    /// Some of them have just passed.
    Held,
}

/// A site's tolerance, in requests a second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Measure {
    pub(super) rate: f64,
    pub(super) confidence: Confidence,
}

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct RateSearch {
    /// Requests a second. `None` while the host is not paced.
    pace: Option<f64>,
    /// The tolerance that the last step measured.
    base: f64,
    confidence: Confidence,
    trusted_for: f64,
    stepped_at: f64,
    /// The pause that came with the last step, and when requests resumed.
    pause: f64,
    resumed_at: f64,
    /// Answers to requests that were sent since the last step.
    answers: f64,
    span: Span,
    /// Set if the last step was the first, and the site asked for it.
    opening: Option<Opening>,
}

/// The requests that a first measurement counted.
///
/// It is taken at the first refusal, when others are still in flight. In a fleet, the worker that
/// takes it may not have heard of the earliest requests either.
#[derive(Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
struct Opening {
    counted: RangeInclusive<u64>,
    /// The time that they were divided by.
    seconds: f64,
}

/// The data for the next measurement.
#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
struct Span {
    start: Mark,
    /// While there is no pace, where the span will start next.
    next_start: Mark,
    refusals: [u32; Signal::COUNT],
    /// Seconds for which the site asked for no requests.
    paused: f64,
    /// For a while, nothing succeeded. So the client was not idle, however little was accepted.
    had_silence: bool,
}

impl Span {
    fn starting_at(start: Mark) -> Self {
        Self {
            start,
            next_start: start,
            ..Self::default()
        }
    }
}

impl RateSearch {
    pub(super) fn pace(&self) -> Option<f64> {
        self.pace
    }

    /// The measured tolerance, while the host is paced by one.
    pub(super) fn tolerance(&self) -> Option<f64> {
        let measured = self.pace.is_some() && self.confidence == Confidence::Measured;
        measured.then_some(self.base)
    }

    /// As [`tolerance`](Self::tolerance), even if that has expired.
    pub(super) fn last_measure(&self) -> Option<f64> {
        let measured = matches!(self.confidence, Confidence::Measured | Confidence::Expired);
        (measured && self.pace.is_some()).then_some(self.base)
    }

    /// Whether the pace is under the measured tolerance, where refusals should have stopped.
    pub(super) fn is_safe(&self) -> bool {
        self.tolerance().is_some() && self.pace < Some(self.base)
    }

    /// Whether the span has been free of silences, so that its measurement is not too low.
    pub(super) fn has_steady_span(&self) -> bool {
        self.tolerance().is_some() && !self.span.had_silence
    }

    pub(super) fn answers(&self) -> f64 {
        self.answers
    }

    /// Whether a request was sent before the last step took effect, and so says nothing about it.
    pub(super) fn is_stale(&self, ticket: Ticket) -> bool {
        let Some(pace) = self.pace else {
            return false;
        };
        let sent_at_pace = ticket.allowance.rate.unwrap_or(f64::INFINITY);
        ticket.at <= self.stepped_at || sent_at_pace > pace * SAME_PACE
    }

    /// Keeps the span recent while there is no pace. Call it for every result.
    pub(super) fn follow(&mut self, ticket: Ticket) {
        if self.span.start.at == 0.0 {
            let number = ticket.number.saturating_sub(1 + ticket.beside as u64);
            let at = ticket.at;
            self.span = Span::starting_at(Mark { number, at });
        } else if self.pace.is_none() && ticket.at >= self.span.next_start.at + UNPACED_SPAN {
            self.span = Span::starting_at(self.span.next_start);
            self.span.next_start = ticket.into();
        }
    }

    /// Whether the next measurement counts this request as sent.
    pub(super) fn is_in_span(&self, ticket: Ticket) -> bool {
        ticket.number > self.span.start.number
    }

    pub(super) fn count_refusal(&mut self, signal: Signal) {
        let count = &mut self.span.refusals[signal as usize];
        *count = count.saturating_add(1);
    }

    pub(super) fn count_pause(&mut self, seconds: f64) {
        self.span.paused += seconds;
    }

    /// Notes that a period with no successes has just ended.
    pub(super) fn count_silence(&mut self, now: f64) {
        self.span.had_silence = true;
        self.resumed_at = now;
    }

    /// Confirms the measurement as a real limit, since the refusals stopped at half the pace.
    pub(super) fn confirm(&mut self, ticket: Ticket, now: f64) {
        self.trusted_for = LONGEST_TRUST;
        self.resumed_at = now;
        self.span = Span::starting_at(ticket.into());
    }

    /// Counts an answer to a request that is not stale, and grows the pace.
    pub(super) fn grow(&mut self, traffic: &Traffic, growth: Growth, now: f64) {
        let Some(pace) = self.pace.filter(|_| growth != Growth::Held) else {
            return;
        };
        self.answers += 1.0;
        let running = (now - self.resumed_at).max(0.0);
        let trusted_for =
            self.trusted_for + (TRUST_PER_PAUSE * self.pause).min(MOST_TRUST_FOR_PAUSE);
        if self.confidence == Confidence::Measured && running > trusted_for {
            self.confidence = Confidence::Expired;
        }

        let grown = match self.confidence {
            Confidence::Measured => {
                let rounds = (self.answers / ANSWERS_PER_ROUND).min(running / self.pause.max(1.0));
                let cubic = (rounds / ROUNDS_TO_DOUBLE).powi(3);
                self.base * (MARGIN + GROWTH_PER_ROUND * rounds + cubic)
            }
            Confidence::Expired | Confidence::Unsure if growth == Growth::Slow => {
                pace + MOST_SLOW_GROWTH.min(SLOW_GROWTH * pace)
            }
            Confidence::Expired => pace + FAST_GROWTH.min(EXPIRED_GROWTH * pace),
            Confidence::Unsure | Confidence::Provisional => pace + FAST_GROWTH.min(pace),
        };
        self.pace = Some(pace.max(grown));

        let is_needless = match self.confidence {
            Confidence::Measured => false,
            Confidence::Provisional => self.answers >= PROVISIONAL_ANSWERS,
            Confidence::Unsure | Confidence::Expired => {
                running > LIFT_AFTER && pace > UNUSED_FACTOR * traffic.rate()
            }
        };
        if is_needless {
            self.pace = None;
        }
    }

    /// Measures from the start of the span to `refused`, the request that calls for a step.
    ///
    /// `noise` is the share of requests that get `signal` at any pace.
    pub(super) fn measure(
        &self,
        refused: Ticket,
        signal: Signal,
        noise: f64,
        wait: f64,
        traffic: &Traffic,
    ) -> Measure {
        let span = &self.span;
        let sends = refused.number.saturating_sub(span.start.number) as f64;
        let refusals = f64::from(span.refusals[signal as usize]);
        let accepted = (sends - refusals).max(0.0);
        let time = refused.at - span.start.at;
        let Some(pace) = self.pace else {
            return Measure {
                rate: (accepted + 1.0) / self.unpaced_seconds(refused, wait) / (1.0 - noise),
                confidence: Confidence::Unsure,
            };
        };

        let running = (time - PAUSE_DISCOUNT * span.paused).max(0.0) + pace.recip();
        let mut rate = (accepted + 1.0) / running / (1.0 - noise);
        let mut confidence = if accepted > 0.0 {
            Confidence::Measured
        } else {
            Confidence::Unsure
        };
        // The traffic is known only up to this request, and has grown with the pace since.
        let growth = refused.allowance.rate.map_or(1.0, |then| pace / then);
        let floor = DEEPEST_STEP * pace.min(growth * traffic.rate());
        if accepted == 0.0 || span.had_silence {
            return Measure { rate, confidence };
        }
        if signal == Signal::Rate {
            rate = rate.max(floor);
        } else if accepted > refusals && rate < DEEPEST_STEP * floor {
            // Refusals at a pace that is only a guess must not be taken for noise.
            rate = floor;
            confidence = Confidence::Unsure;
        }
        Measure { rate, confidence }
    }

    /// Sets the pace just under `measure`. The site asked for a pause of `wait` seconds, or 0.
    pub(super) fn step(&mut self, measure: Measure, refused: Mark, wait: f64, now: f64) {
        let base = measure.rate.max(SLOWEST);
        let agrees = base.max(self.base) <= AGREEMENT * base.min(self.base);
        let trusted_for = match self.confidence {
            Confidence::Expired if agrees => (2.0 * self.trusted_for).min(LONGEST_TRUST),
            Confidence::Measured if agrees => self.trusted_for,
            _ => FIRST_TRUST,
        };
        *self = Self {
            pace: Some(MARGIN * base),
            base,
            confidence: measure.confidence,
            trusted_for,
            stepped_at: now,
            pause: wait,
            resumed_at: now + wait,
            answers: 0.0,
            span: Span::starting_at(refused),
            opening: None,
        };
    }

    /// As [`step`](Self::step), for a host that had no pace. Late answers may still raise it.
    pub(super) fn first_step(&mut self, measure: Measure, refused: Ticket, wait: f64, now: f64) {
        let opening = Opening {
            counted: self.span.start.number.saturating_add(1)..=refused.number,
            seconds: self.unpaced_seconds(refused, wait),
        };
        self.step(measure, refused.into(), wait, now);
        self.opening = Some(opening);
    }

    /// Adds an answer to the first measurement, if it is stale and that measurement missed it.
    pub(super) fn count_late_answer(&mut self, ticket: Ticket) {
        if let Some(opening) = &self.opening
            && let Some(pace) = &mut self.pace
            && ticket.allowance.rate.is_none()
            && !opening.counted.contains(&ticket.number)
        {
            *pace += MARGIN / opening.seconds;
        }
    }

    /// The time over which a host with no pace is measured.
    fn unpaced_seconds(&self, refused: Ticket, wait: f64) -> f64 {
        (refused.at - self.span.start.at + wait).max(SHORTEST_MEASURE)
    }

    /// Resumes from a pace that was found elsewhere.
    pub(super) fn resume_at(&mut self, pace: f64, now: f64) {
        let measure = Measure {
            rate: pace / MARGIN,
            confidence: Confidence::Measured,
        };
        self.step(measure, Mark::default(), 0.0, now);
    }

    /// Lets the pace grow fast from where it is, since something else explains the refusals.
    pub(super) fn release(&mut self, ticket: Ticket) {
        self.confidence = Confidence::Unsure;
        self.span = Span::starting_at(ticket.into());
    }

    pub(super) fn lift(&mut self) {
        self.pace = None;
    }

    /// Undoes the steps since the pace was `before`, and lets it grow fast from there.
    pub(super) fn restore(&mut self, before: f64, ticket: Ticket, now: f64) {
        self.pace = self.pace.map(|pace| pace.max(before));
        self.resumed_at = now;
        self.release(ticket);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticket(number: u64, at: f64) -> Ticket {
        Ticket {
            number,
            at,
            ..Ticket::default()
        }
    }

    fn measured(rate: f64) -> RateSearch {
        let mut search = RateSearch::default();
        let confidence = Confidence::Measured;
        search.step(
            Measure { rate, confidence },
            ticket(1, 1.0).into(),
            0.0,
            1.0,
        );
        search
    }

    /// Sends at the pace from `now` until `end`, with every request answered. Returns the pace.
    fn run(search: &mut RateSearch, mut now: f64, end: f64) -> f64 {
        let mut traffic = Traffic::default();
        for number in 2.. {
            now += search.pace().unwrap().recip();
            if now > end {
                break;
            }
            traffic.record(ticket(number, now));
            search.grow(&traffic, Growth::Usual, now);
        }
        search.pace().unwrap()
    }

    #[test]
    fn a_measure_is_the_accepted_rate_with_the_noise_added_back() {
        let mut search = measured(20.0);
        for _ in 0..41 {
            search.count_refusal(Signal::Block);
        }
        let traffic = Traffic::default();
        let measure = search.measure(ticket(201, 11.0), Signal::Block, 0.2, 0.0, &traffic);
        assert!((measure.rate - 20.0).abs() < 0.2, "{measure:?}");
    }

    #[test]
    fn the_pace_stays_near_a_fresh_measure_and_leaves_an_old_one_quickly() {
        assert!((19.9..20.3).contains(&run(&mut measured(20.0), 1.0, 11.0)));
        let mut search = measured(0.2);
        assert!(run(&mut search, 1.0, 60.0) < 0.2);
        assert!(run(&mut search, 60.0, 90.0) > 20.0);
    }

    #[test]
    fn an_old_measure_is_left_slowly_where_broken_urls_mask_the_limit() {
        let percent = |growth| {
            let mut search = measured(2.0);
            let before = search.pace().unwrap();
            search.grow(&Traffic::default(), growth, 99.0);
            (100.0 * search.pace().unwrap() / before).round()
        };
        let growths = [Growth::Usual, Growth::Slow, Growth::Held];
        assert_eq!(growths.map(percent), [125.0, 102.0, 100.0]);
    }

    #[test]
    fn a_request_that_was_sent_at_the_old_pace_is_stale() {
        let search = measured(20.0);
        let mut sent = ticket(2, 2.0);
        assert!(search.is_stale(sent));
        sent.allowance.rate = Some(19.0);
        assert!(!search.is_stale(sent));
    }

    #[test]
    fn a_measure_is_trusted_for_longer_only_if_the_next_agrees() {
        let trust_after = |rate| {
            let mut search = measured(20.0);
            search.confidence = Confidence::Expired;
            let confidence = Confidence::Measured;
            search.step(Measure { rate, confidence }, Mark::default(), 0.0, 99.0);
            search.trusted_for / FIRST_TRUST
        };
        assert_eq!([21.0, 10.0, 40.0].map(trust_after), [2.0, 1.0, 1.0]);
    }
}
