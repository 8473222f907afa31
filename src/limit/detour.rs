//! Takes requests from the back of a queue while those at its front keep failing.
//!
//! URL lists are sorted, and one section of a site can be broken. Retries wait at the front too, so
//! a detour also keeps them from spending their last attempts while refusals are likely.

/// This many failures in a row start a detour. A route opens at twice as many, by default.
const FAILURES: u32 = 5;
/// The front is tried once per this many responses, so that most requests still succeed.
const ANSWERS_PER_TRIAL: u32 = 2;
/// While nothing succeeds, the two ends alternate after this many failures, since the back can be
/// broken too.
const FAILURES_PER_TURN: u32 = 3;

/// Where in a queue a request is taken from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pick {
    Front,
    /// The front, to see whether a detour can end.
    Trial,
    /// The same, but skipping retries.
    FreshTrial,
    Back,
}

#[derive(Debug, Default)]
pub(super) struct Detour {
    is_on: bool,
    /// Failures since the last answer, and those among them that the detour picked.
    failures: u32,
    detour_failures: u32,
    /// Answers from the back that have not yet been spent on a trial.
    answers: u32,
    /// The latest result from the back was an answer.
    back_passes: bool,
    /// While refusals are likely, a request that has failed more often than this waits.
    most_retries: Option<u32>,
}

impl Detour {
    pub(super) fn pick(&self) -> Pick {
        let turn = self.detour_failures / FAILURES_PER_TURN;
        if !self.is_on {
            Pick::Front
        } else if self.answers >= ANSWERS_PER_TRIAL {
            Pick::Trial
        } else if turn % 2 == 1 {
            Pick::FreshTrial
        } else {
            Pick::Back
        }
    }

    /// The most times that the request which is picked may have failed, if there is a choice.
    pub(super) fn most_retries(&self, pick: Pick) -> Option<u32> {
        match pick {
            Pick::FreshTrial | Pick::Back => Some(0),
            _ => self.most_retries,
        }
    }

    pub(super) fn set_most_retries(&mut self, most_retries: Option<u32>) {
        self.most_retries = most_retries;
    }

    /// The request that [`pick`](Self::pick) chose has left the queue.
    pub(super) fn taken(&mut self, pick: Pick) {
        if pick == Pick::Trial {
            self.answers = self.answers.saturating_sub(ANSWERS_PER_TRIAL);
        }
    }

    /// What a request counts as if it finds the queue empty. No back is there to excuse its failure.
    pub(super) fn pick_of_only_request(&self) -> Pick {
        if self.is_on {
            Pick::FreshTrial
        } else {
            Pick::Front
        }
    }

    /// Counts a failure. Returns whether it is specific to the front, because requests from the
    /// back succeed.
    pub(super) fn failure(&mut self, pick: Pick) -> bool {
        if pick == Pick::Trial && self.back_passes {
            return true;
        }
        self.back_passes &= pick != Pick::Back;
        self.failures = self.failures.saturating_add(1);
        if pick != Pick::Front {
            self.detour_failures = self.detour_failures.saturating_add(1);
        }
        self.is_on |= self.failures >= FAILURES;
        false
    }

    pub(super) fn answer(&mut self, pick: Pick) {
        self.failures = 0;
        self.detour_failures = 0;
        if self.is_on && pick == Pick::Back {
            self.answers = self.answers.saturating_add(1);
            self.back_passes = true;
        }
        self.got_through(pick);
    }

    /// A request has ended without failing at the site. If it was a trial, the detour is over.
    pub(super) fn got_through(&mut self, pick: Pick) {
        if matches!(pick, Pick::Trial | Pick::FreshTrial) {
            *self = Self {
                most_retries: self.most_retries,
                ..Self::default()
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first letter of each pick, for requests that go one at a time.
    fn picks(passes: impl Fn(usize, Pick) -> bool) -> String {
        let mut detour = Detour::default();
        let send = |number| {
            let pick = detour.pick();
            detour.taken(pick);
            if passes(number, pick) {
                detour.answer(pick);
            } else {
                detour.failure(pick);
            }
            if pick == Pick::Back { 'b' } else { 'f' }
        };
        (0..16).map(send).collect()
    }

    #[test]
    fn a_broken_front_gets_one_request_in_three_until_it_passes() {
        let picks = picks(|number, pick| pick == Pick::Back || number > 10);
        assert_eq!(picks, "fffffbbfbbfbbfff");
    }

    #[test]
    fn the_ends_take_turns_while_nothing_passes() {
        assert_eq!(picks(|_, _| false), "fffffbbbfffbbbff");
    }

    #[test]
    fn the_failure_of_an_only_request_is_not_excused_by_an_earlier_back() {
        let mut detour = Detour::default();
        assert!((0..FAILURES).all(|_| !detour.failure(Pick::Front)));
        detour.answer(Pick::Back);
        assert!(detour.failure(Pick::Trial));
        assert!(!detour.failure(detour.pick_of_only_request()));
    }
}
