//! Enforces a set rate below the limiter, where requests that were spaced may have bunched up again.

use super::settings::LimitValues;
use crate::attempt::gate::{Checker, Checkpoint};

/// A request may pass this many seconds early. Timers have millisecond resolution, so one that was
/// admitted on time would otherwise wait again.
const EARLY: f64 = 0.002;

#[derive(Default)]
pub(super) struct Checkpoints {
    layers: Schedule,
    transport: Schedule,
}

/// A GCRA schedule. Times are in seconds.
#[derive(Default)]
struct Schedule {
    /// When the next request is due, if there were no burst.
    due: f64,
    /// The ticket and the attempt that passed last, and `due` before that.
    latest: Option<(u64, usize, f64)>,
}

impl Checkpoints {
    /// Lets the holder of `ticket` pass, or returns when it should ask again.
    pub(super) fn pass(
        &mut self,
        Checkpoint { by, sender }: Checkpoint,
        ticket: u64,
        limit: &LimitValues,
        now: f64,
    ) -> Result<(), f64> {
        let schedule = match by {
            Checker::Layer => &mut self.layers,
            Checker::Transport => &mut self.transport,
        };
        let due = match schedule.latest {
            Some((holder, attempt, before)) if (holder, attempt) == (ticket, sender) => before,
            _ => schedule.due,
        };
        let interval = limit.rate.recip();
        let turn = due - f64::from(limit.burst - 1) * interval;
        if turn > now + EARLY {
            return Err(turn);
        }
        schedule.latest = Some((ticket, sender, due));
        schedule.due = due.max(now) + interval;
        Ok(())
    }

    /// Gives back the turns of a request that was not sent, where it is still the latest.
    pub(super) fn refund(&mut self, ticket: u64) {
        for schedule in [&mut self.layers, &mut self.transport] {
            if let Some((.., due)) = schedule.latest.take_if(|(holder, ..)| *holder == ticket) {
                schedule.due = due;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Limit, settings::Settings};

    fn pass(checkpoints: &mut Checkpoints, ticket: u64) -> Result<(), f64> {
        let limit = Limit::new().rate(1.0).burst(2).resolve().unwrap();
        let by = Checker::Transport;
        checkpoints.pass(Checkpoint { by, sender: 0 }, ticket, &limit, 10.0)
    }

    #[test]
    fn a_bunch_is_spaced_after_its_burst() {
        let checkpoints = &mut Checkpoints::default();
        let turns = [1, 2, 3].map(|ticket| pass(checkpoints, ticket));
        assert_eq!(turns, [Ok(()), Ok(()), Err(11.0)]);
    }

    #[test]
    fn a_request_that_passes_twice_in_a_row_takes_one_turn() {
        let checkpoints = &mut Checkpoints::default();
        assert_eq!([1, 1, 1, 2].map(|it| pass(checkpoints, it)), [Ok(()); 4]);
    }

    #[test]
    fn only_the_latest_turn_is_refunded() {
        let checkpoints = &mut Checkpoints::default();
        assert_eq!([1, 2].map(|it| pass(checkpoints, it)), [Ok(()); 2]);
        checkpoints.refund(1);
        assert_eq!(pass(checkpoints, 3), Err(11.0));
        checkpoints.refund(2);
        assert_eq!(pass(checkpoints, 3), Ok(()));
    }
}
