//! Tells a sticky exit that is blocked from one that is refused because of the pace.
//!
//! A refusal that is put down to the pace retires no session. If all were, a session whose exit is
//! really blocked would never be replaced.

use super::observation::Observation;

/// An exit is a suspect after this many refusals in a row, or of one request.
const RUN: u32 = 3;

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Suspects {
    /// The exit that was refused last, and how many times in a row.
    session: Option<u64>,
    run: u32,
    /// The exit that has been blamed since the last step.
    blamed: Option<u64>,
}

impl Suspects {
    pub(super) fn answer(&mut self, seen: &Observation) {
        if seen.session == self.session {
            self.run = 0;
        }
    }

    /// Counts a refusal. Returns whether its exit takes the blame, which one may for each step.
    pub(super) fn blames(&mut self, seen: &Observation) -> bool {
        if seen.session != self.session {
            self.session = seen.session;
            self.run = 0;
        }
        self.run = self.run.saturating_add(1);
        let is_suspect = self.run.max(seen.retries.saturating_add(1)) >= RUN;
        if is_suspect && self.blamed.is_none() {
            self.blamed = seen.session;
        }
        is_suspect && self.blamed == seen.session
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
}
