//! Finds runs of failures among dials that end out of order.

use std::collections::BTreeMap;

/// How many failures make a run. If a tenth of dials fail at random, one in 10,000 ends a run.
const RUN: usize = 4;
/// How many dials are remembered.
const KEPT: usize = 64;

/// The latest dials that did not succeed, by number.
#[derive(Default)]
pub(super) struct Runs(BTreeMap<u64, Ending>);

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Failed,
    /// It neither adds to a run nor breaks one.
    Abandoned,
}

impl Runs {
    /// Notes a failure, and returns whether it is part of a run.
    pub(super) fn fail(&mut self, dial: u64) -> bool {
        self.insert(dial, Ending::Failed);
        let before = (0..dial).rev().map_while(|number| self.0.get(&number));
        let from_here = (dial..).map_while(|number| self.0.get(&number));
        let failures = before.chain(from_here).filter(|it| **it == Ending::Failed);
        failures.count() >= RUN
    }

    pub(super) fn skip(&mut self, dial: u64) {
        self.insert(dial, Ending::Abandoned);
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    fn insert(&mut self, dial: u64, ending: Ending) {
        if self.0.len() == KEPT {
            self.0.pop_first();
        }
        self.0.insert(dial, ending);
    }
}

#[cfg(test)]
mod tests {
    use super::Runs;

    #[test]
    fn a_run_goes_by_the_order_in_which_dials_began() {
        let mut runs = Runs::default();
        let found = [1, 3, 5, 7, 9, 2, 4].map(|dial| runs.fail(dial));
        assert_eq!(found, [false, false, false, false, false, false, true]);
    }

    #[test]
    fn an_abandoned_dial_neither_breaks_a_run_nor_adds_to_it() {
        let mut runs = Runs::default();
        runs.skip(2);
        let found = [0, 1, 3, 4].map(|dial| runs.fail(dial));
        assert_eq!(found, [false, false, false, true]);
    }
}
