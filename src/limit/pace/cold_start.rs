//! Refusals from a host that has not answered yet.
//!
//! They may have arrived before pages that are still in flight, so the host is slowed until those
//! requests finish. If none of them succeeds, the pace is not the cause. The host may be down for
//! a moment, so it is slowed again if requests begin to use up their attempts.

use super::observation::Observation;

/// The host is slowed after this many refusals. Fewer are common, and cost little.
const REFUSALS: u64 = 3;
/// The requests per second that it is slowed to.
const GENTLE_PACE: f64 = 1.0;
/// The longest that it is slowed for, in seconds.
const PATIENCE: f64 = 5.0;

#[derive(Debug)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct ColdStart {
    began: f64,
    refusals: u64,
    /// The numbers of the first and the last request that are known to have been sent.
    first: u64,
    last: u64,
    is_down: bool,
    /// A retry of one of several requests has been refused, and the patience is not over.
    #[cfg_attr(feature = "redis", serde(default))]
    spares_retries: bool,
}

impl ColdStart {
    pub(super) fn new(seen: &Observation) -> Self {
        let ticket = seen.ticket;
        Self {
            began: seen.now,
            refusals: 0,
            first: ticket.number.saturating_sub(ticket.beside as u64),
            last: ticket.number,
            is_down: false,
            spares_retries: false,
        }
    }

    pub(super) fn refusal(&mut self, seen: &Observation) {
        self.refusals = self.refusals.saturating_add(1);
        self.last = self.last.max(seen.ticket.number);
        let heard_all = seen.under_way == 0 && self.refusals > self.last.saturating_sub(self.first);
        let waited = seen.now >= self.began + PATIENCE;
        self.is_down |= self.refusals >= REFUSALS && (heard_all || waited);
        let is_one_of_several = self.refusals > u64::from(seen.retries) + 1;
        self.spares_retries |= seen.retries > 0 && is_one_of_several;
        self.spares_retries &= !waited;
    }

    /// Whether the host refused a request even when no other was in flight.
    pub(super) fn is_down(&self) -> bool {
        self.is_down
    }

    pub(super) fn pace(&self) -> Option<f64> {
        let is_held = !self.is_down || self.spares_retries;
        (self.refusals >= REFUSALS && is_held).then_some(GENTLE_PACE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limit::pace::observation::Outcome;

    #[test]
    fn the_host_is_held_back_until_every_request_has_been_heard_from() {
        let refusal = |number: u64, under_way| {
            let mut seen = Observation::example(number, 1.0, Outcome::Answered);
            seen.ticket.beside = number as usize - 1;
            seen.under_way = under_way;
            seen
        };
        let mut cold = ColdStart::new(&refusal(5, 4));
        let held = [5, 4, 3, 2, 1].map(|number| {
            cold.refusal(&refusal(number, number as usize - 1));
            cold.pace().is_some()
        });
        assert_eq!(held, [false, false, true, true, false]);
        assert!(cold.is_down());
    }

    #[test]
    fn a_request_that_hangs_holds_the_host_back_for_five_seconds() {
        let refusal = |number, at| Observation {
            under_way: 1,
            ..Observation::example(number, at, Outcome::Answered)
        };
        let mut cold = ColdStart::new(&refusal(1, 10.0));
        let is_down = [(1, 10.0), (2, 10.0), (3, 14.9), (4, 15.0)].map(|(number, at)| {
            cold.refusal(&refusal(number, at));
            cold.is_down()
        });
        assert_eq!(is_down, [false, false, false, true]);
    }

    #[test]
    fn a_host_that_is_down_is_held_back_once_several_requests_are_retried() {
        let held = |retries: [u32; 5]| {
            let mut cold = ColdStart::new(&Observation::example(1, 1.0, Outcome::Answered));
            [1, 2, 3, 4, 5].map(|number| {
                let at = if number < 5 { 1.0 } else { 6.0 };
                let mut seen = Observation::example(number, at, Outcome::Answered);
                seen.retries = retries[number as usize - 1];
                cold.refusal(&seen);
                cold.pace().is_some()
            })
        };
        assert_eq!(held([0, 0, 1, 0, 1]), [false, false, true, true, false]);
        assert_eq!(held([0, 1, 2, 3, 4]), [false; 5]);
        assert_eq!(held([0; 5]), [false; 5]);
    }
}
