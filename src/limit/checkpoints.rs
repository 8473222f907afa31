//! Enforces a configured rate below the limiter, where requests that were spaced may have bunched
//! up again.

use super::settings::LimitValues;
use crate::attempt::pacer::Checkpoint;

/// A request may pass this many seconds early. Timers have millisecond resolution, so one that was
/// admitted on time would otherwise wait again.
const EARLY: f64 = 0.002;

/// A GCRA schedule for each checkpoint. A host with no set rate has none.
#[derive(Default)]
pub(super) struct Checkpoints(Option<Box<[Schedule; Checkpoint::COUNT]>>);

#[derive(Default)]
struct Schedule {
    /// When the next request is due, if there were no burst.
    due: f64,
    /// The ticket of the latest reservation, and `due` before it.
    latest: Option<(u64, f64)>,
}

impl Checkpoints {
    /// Reserves the next send time for the holder of `ticket`. Returns its time, or `None` if that
    /// is now.
    pub(super) fn book(
        &mut self,
        checkpoint: Checkpoint,
        ticket: u64,
        limit: &LimitValues,
        now: f64,
    ) -> Option<f64> {
        if limit.rate.is_infinite() {
            return None;
        }
        let schedules = self.0.get_or_insert_default();
        let schedule = schedules.get_mut(usize::from(checkpoint.index()))?;
        let interval = limit.rate.recip();
        let turn = schedule.due - f64::from(limit.burst - 1) * interval;
        schedule.latest = Some((ticket, schedule.due));
        schedule.due = schedule.due.max(now) + interval;
        (turn > now + EARLY).then_some(turn)
    }

    /// Cancels the reservations of a request that was not sent, at each checkpoint where it is
    /// still the latest.
    pub(super) fn refund(&mut self, ticket: u64) {
        for schedule in self.0.iter_mut().flat_map(|all| all.iter_mut()) {
            if let Some((_, due)) = schedule.latest.take_if(|(holder, _)| *holder == ticket) {
                schedule.due = due;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Checkpoints;
    use crate::{Limit, attempt::pacer::Checkpoint, settings::Settings};

    #[test]
    fn a_bunch_is_spaced_after_its_burst_and_only_the_latest_turn_is_refunded() {
        let limit = Limit::new().rate(1.0).burst(2).resolve().unwrap();
        let mut checkpoints = Checkpoints::default();
        let turns = [1, 2, 3, 4].map(|n| checkpoints.book(Checkpoint::FIRST, n, &limit, 10.0));
        assert_eq!(turns, [None, None, Some(11.0), Some(12.0)]);
        checkpoints.refund(3);
        assert_eq!(
            checkpoints.book(Checkpoint::FIRST, 5, &limit, 10.0),
            Some(13.0)
        );
        checkpoints.refund(5);
        assert_eq!(
            checkpoints.book(Checkpoint::FIRST, 6, &limit, 10.0),
            Some(13.0)
        );
    }
}
