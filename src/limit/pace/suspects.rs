//! Distinguishes a sticky exit that is blocked from one that is refused because of the pace.
//!
//! A refusal that is attributed to the pace retires no session. If every refusal were, a session
//! whose exit is really blocked would never be replaced.

use super::observation::Observation;

/// An exit is a suspect after this many refusals in a row, or of one request.
const RUN: u32 = 3;
/// Once this many concurrent requests on one exit are refused, a limit is as likely as a block.
const CROWD: u32 = 6;

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Suspects {
    /// The exit that was refused last, and how many times in a row.
    session: Option<u64>,
    run: u32,
    /// How many of its requests that were under way at `crowded_at` have been refused.
    crowd: u32,
    crowded_at: f64,
    /// The exit that has been blamed since the last step.
    blamed: Option<u64>,
}

impl Suspects {
    pub(super) fn answer(&mut self, seen: &Observation) {
        if seen.session == self.session {
            self.run = 0;
        }
    }

    /// Counts a refusal. Returns whether its exit is blamed, which happens to at most one exit per
    /// step.
    pub(super) fn blames(&mut self, seen: &Observation) -> bool {
        if seen.session != self.session {
            self.session = seen.session;
            self.run = 0;
            self.crowd = 0;
        }
        if self.crowd == 0 || seen.ticket.at >= self.crowded_at {
            self.crowd = 0;
            self.crowded_at = seen.now;
        }
        self.crowd = self.crowd.saturating_add(1);
        self.run = self.run.saturating_add(1);
        let is_suspect = self.run.max(seen.retries.saturating_add(1)) >= RUN;
        if is_suspect && self.blamed.is_none() {
            self.blamed = seen.session;
        }
        is_suspect && self.blamed == seen.session
    }

    /// Whether the latest refusal is one of many concurrent ones on its exit. The exit was blamed
    /// for the first few, and the rest must not spend the retry budget before the cause is known.
    pub(super) fn is_crowded(&self) -> bool {
        self.crowd >= CROWD
    }

    pub(super) fn step(&mut self) {
        self.blamed = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limit::pace::observation::Outcome;

    #[test]
    fn a_crowd_is_of_requests_that_were_under_way_together() {
        let is_crowded = |gap: f64| {
            let mut suspects = Suspects::default();
            for number in 0..6 {
                let sent = 1.0 + gap * number as f64;
                let mut seen = Observation::example(number, sent, Outcome::Answered);
                seen.now = sent + 0.5;
                seen.session = Some(1);
                suspects.blames(&seen);
            }
            suspects.is_crowded()
        };
        assert!(is_crowded(0.01));
        assert!(!is_crowded(1.0));
    }

    #[test]
    fn one_exit_is_blamed_for_each_step() {
        let mut suspects = Suspects::default();
        let refuse_thrice = |suspects: &mut Suspects, session| {
            let mut seen = Observation::example(1, 1.0, Outcome::Answered);
            seen.session = Some(session);
            [(); 3].map(|()| suspects.blames(&seen))
        };
        assert_eq!(refuse_thrice(&mut suspects, 1), [false, false, true]);
        assert_eq!(refuse_thrice(&mut suspects, 2), [false; 3]);
        suspects.step();
        assert_eq!(refuse_thrice(&mut suspects, 3), [false, false, true]);
    }

    #[test]
    fn only_an_answer_on_the_same_exit_ends_its_run() {
        for (answered, is_blamed) in [(1, false), (2, true)] {
            let on = |session| Observation {
                session: Some(session),
                ..Observation::example(1, 1.0, Outcome::Answered)
            };
            let mut suspects = Suspects::default();
            suspects.blames(&on(1));
            suspects.blames(&on(1));
            suspects.answer(&on(answered));
            assert_eq!(suspects.blames(&on(1)), is_blamed);
        }
    }
}
