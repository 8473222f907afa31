//! How many connections the gateway allows.
//!
//! A run of refusals lowers the limit to the number of open connections. After a hold, the limit
//! rises in steps that double with each round of successful dials, until the next run. A real limit
//! is hit at the same level each time, which doubles the hold. Random refusals are not, so the
//! limit grows past them.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

const MIN_HOLD: Duration = Duration::from_secs(1);
const MAX_HOLD: Duration = Duration::from_secs(30);
/// The least time between two rises, so that any refusals of the first have arrived.
const MIN_ROUND: Duration = Duration::from_millis(250);
/// A limit is dropped once it has been free to grow for this long, and was not hit again.
const FORGET_AFTER: Duration = Duration::from_secs(60);
/// The gateway notices a close later than we do, so its place is not reused for this long.
const LINGER: Duration = Duration::from_millis(20);
/// A limit that is hit again is measured slightly high, since some refusals are still in flight. A
/// level within this many connections, plus a quarter, counts as the same level.
const SAME_LEVEL: usize = 4;

/// How many refusals at the limit lower it, if no dial has succeeded at their load meanwhile.
const REFUSALS_AT_LIMIT: u32 = 4;

pub(super) struct Capacity {
    stated: usize,
    learned: Option<Learned>,
    /// The learned limit, once a dial has succeeded under it.
    confirmed: Option<usize>,
    /// The latest refusals at the limit: how many there were, and the lowest of their loads.
    refused_at_limit: Option<(u32, usize)>,
    /// When each connection that has just closed stops counting, the earliest first.
    lingering: VecDeque<Instant>,
}

struct Learned {
    limit: usize,
    /// The limit after the last cut.
    level: usize,
    /// The limit at the start of the hold.
    first_level: usize,
    hold: Duration,
    hold_ends: Instant,
    /// The number of the first dial that began after the cut.
    next_dial: u64,
    /// No dial has succeeded since the last cut.
    is_new: bool,
    /// The next rise. The first round only tries the one connection more that follows a hold.
    step: usize,
    /// The number of the first dial that began after the last rise.
    next_round: u64,
    next_rise: Instant,
}

impl Capacity {
    pub(super) fn new(stated: usize) -> Self {
        Self {
            stated,
            learned: None,
            confirmed: None,
            refused_at_limit: None,
            lingering: VecDeque::new(),
        }
    }

    /// Advances the state to the current time.
    pub(super) fn advance(&mut self, now: Instant) {
        while self.lingering.front().is_some_and(|ends| *ends <= now) {
            self.lingering.pop_front();
        }
        let is_stale = |learned: &mut Learned| now >= learned.hold_ends + FORGET_AFTER;
        if self.learned.take_if(is_stale).is_some() {
            self.confirmed = None;
        }
    }

    pub(super) fn is_limited(&self) -> bool {
        self.learned.is_some()
    }

    pub(super) fn confirmed(&self) -> Option<usize> {
        self.confirmed
    }

    /// The limit to report: the lower of the stated one and the confirmed one.
    pub(super) fn reported(&self) -> Option<usize> {
        let limit = self.confirmed.unwrap_or(usize::MAX).min(self.stated);
        (limit < usize::MAX).then_some(limit)
    }

    /// How many places are about to be free.
    pub(super) fn lingering(&self) -> usize {
        self.lingering.len()
    }

    pub(super) fn is_under_stated(&self, held: usize) -> bool {
        held < self.stated
    }

    pub(super) fn has_room(&self, held: usize, now: Instant) -> bool {
        let Some(learned) = &self.learned else {
            return self.is_under_stated(held);
        };
        // One more is tried after the hold, even if no connection ever closes.
        let limit = learned.limit + usize::from(now >= learned.hold_ends);
        held + self.lingering.len() < limit.min(self.stated)
    }

    /// When there may be room, although no connection has closed.
    pub(super) fn next_change(&self, now: Instant) -> Option<Instant> {
        let learned = self.learned.as_ref()?;
        let times = [learned.hold_ends, learned.hold_ends + FORGET_AFTER];
        let times = times.into_iter().chain(self.lingering.front().copied());
        times.filter(|time| *time > now).min()
    }

    pub(super) fn on_close(&mut self, now: Instant) {
        if self.is_limited() {
            self.advance(now);
            self.lingering.push_back(now + LINGER);
        }
    }

    /// Lowers the limit to `level`, because dials were refused.
    pub(super) fn cut(&mut self, level: usize, next_dial: u64, now: Instant) {
        let level = level.max(1);
        let hold = match &mut self.learned {
            Some(learned) if now < learned.hold_ends => {
                if level + SAME_LEVEL < learned.first_level - learned.first_level / 4 {
                    // Refusals far under the limit put it in doubt, so it is tested soon.
                    learned.hold = MIN_HOLD;
                    learned.hold_ends = learned.hold_ends.min(now + MIN_HOLD);
                    learned.next_rise = learned.hold_ends;
                }
                learned.limit = learned.limit.min(level);
                learned.level = learned.limit;
                learned.is_new = true;
                return;
            }
            Some(learned) if level <= learned.level + learned.level / 4 + SAME_LEVEL => {
                (learned.hold * 2).min(MAX_HOLD)
            }
            _ => MIN_HOLD,
        };
        self.learned = Some(Learned {
            limit: level,
            level,
            first_level: level,
            hold,
            hold_ends: now + hold,
            next_dial,
            is_new: true,
            step: 0,
            next_round: next_dial,
            next_rise: now + hold,
        });
    }

    /// Counts the refusal of a dial that made `load` connections.
    ///
    /// A limit that is a little too high causes no run of refusals, since other dials succeed in
    /// between.
    pub(super) fn on_refused(&mut self, load: usize, next_dial: u64, now: Instant) {
        if self.learned.as_ref().is_none_or(|it| load < it.level) {
            return;
        }
        let (count, lowest) = self.refused_at_limit.take().unwrap_or((0, load));
        let lowest = lowest.min(load);
        if count + 1 < REFUSALS_AT_LIMIT {
            self.refused_at_limit = Some((count + 1, lowest));
        } else {
            self.cut(lowest - 1, next_dial, now);
        }
    }

    /// Notes that a dial which made `load` connections has succeeded.
    pub(super) fn on_load_accepted(&mut self, load: usize) {
        self.refused_at_limit.take_if(|(_, lowest)| load >= *lowest);
    }

    /// Undoes the cuts that no success has confirmed, since the load was not the cause.
    pub(super) fn undo_cuts(&mut self) {
        match (&mut self.learned, self.confirmed) {
            (Some(learned), Some(confirmed)) => {
                learned.limit = confirmed;
                learned.level = confirmed;
            }
            _ => self.learned = None,
        }
    }

    /// Counts the success of dial number `dial`, while `demand` connections are held or wanted.
    /// Returns the limit that it confirms, if it is the first success after a cut.
    pub(super) fn on_accepted(
        &mut self,
        dial: u64,
        next_dial: u64,
        demand: usize,
        now: Instant,
    ) -> Option<usize> {
        let learned = self.learned.as_mut().filter(|it| dial >= it.next_dial)?;
        let is_binding = demand + self.lingering.len() > learned.limit;
        if is_binding && now >= learned.next_rise && dial >= learned.next_round {
            learned.limit += learned.step;
            learned.step = (learned.step * 2).max(1);
            learned.next_round = next_dial;
            learned.next_rise = now + MIN_ROUND;
        }
        self.confirmed = Some(learned.level);
        std::mem::take(&mut learned.is_new).then_some(learned.level)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::Instant;

    use super::{Capacity, FORGET_AFTER, LINGER, MIN_HOLD, MIN_ROUND};

    fn limit(capacity: &Capacity, now: Instant) -> Option<usize> {
        (0..1000).find(|held| !capacity.has_room(*held, now))
    }

    fn cut_to(level: usize, now: Instant) -> Capacity {
        let mut capacity = Capacity::new(usize::MAX);
        capacity.cut(level, 1, now);
        capacity
    }

    #[test]
    fn a_limit_holds_then_grows_with_each_round_and_is_forgotten() {
        let now = Instant::now();
        let mut capacity = cut_to(40, now);
        capacity.on_accepted(1, 2, 99, now);
        assert_eq!(limit(&capacity, now), Some(40));

        let mut later = now + MIN_HOLD;
        // The first has no demand behind it, and the third began before the second ended.
        let dials = [
            (2, 3, 10),
            (3, 5, 99),
            (4, 5, 99),
            (5, 6, 99),
            (6, 7, 99),
            (7, 8, 99),
        ];
        let limits = dials.map(|(dial, next_dial, demand)| {
            later += MIN_ROUND;
            capacity.on_accepted(dial, next_dial, demand, later);
            limit(&capacity, later)
        });
        assert_eq!(limits, [41, 41, 41, 42, 44, 48].map(Some));

        capacity.advance(later + FORGET_AFTER);
        assert_eq!((limit(&capacity, later), capacity.reported()), (None, None));
    }

    #[test]
    fn the_hold_doubles_only_while_the_limit_is_met_at_the_same_level() {
        let mut now = Instant::now();
        let mut capacity = cut_to(40, now);
        let holds = [41, 40, 42, 90].map(|level| {
            now = capacity.next_change(now).unwrap_or(now);
            capacity.cut(level, 1, now);
            capacity.next_change(now).map(|ends| ends - now)
        });
        assert_eq!(holds, [2, 4, 8, 1].map(Duration::from_secs).map(Some));
    }

    #[test]
    fn only_a_later_dial_confirms_a_cut() {
        let now = Instant::now();
        let mut capacity = cut_to(40, now);
        capacity.on_accepted(0, 2, 40, now);
        assert_eq!(capacity.confirmed(), None);
        capacity.on_accepted(1, 2, 40, now);
        capacity.cut(1, 3, now);
        capacity.undo_cuts();
        assert_eq!(limit(&capacity, now), Some(40));
    }

    #[test]
    fn refusals_at_the_limit_lower_it_unless_that_load_is_also_accepted() {
        for (accepted, expected) in [(40, 40), (41, 41)] {
            let now = Instant::now();
            let mut capacity = cut_to(41, now);
            for _ in 0..10 {
                capacity.on_refused(41, 1, now);
                capacity.on_load_accepted(accepted);
            }
            assert_eq!(limit(&capacity, now), Some(expected));
        }
    }

    #[test]
    fn a_closed_connection_counts_for_a_moment_longer() {
        let now = Instant::now();
        let mut capacity = cut_to(5, now);
        capacity.on_close(now);
        assert_eq!(limit(&capacity, now), Some(4));
        capacity.advance(now + LINGER);
        assert_eq!(limit(&capacity, now + LINGER), Some(5));
    }

    #[test]
    fn a_stated_limit_is_never_exceeded() {
        let now = Instant::now();
        let mut capacity = Capacity::new(5);
        capacity.cut(5, 1, now);
        capacity.on_accepted(1, 2, 9, now + MIN_HOLD);
        assert_eq!(limit(&capacity, now + MIN_HOLD), Some(5));
    }

    #[test]
    fn only_a_cut_far_under_the_limit_shortens_the_hold() {
        for (level, expected) in [(26, 2 * MIN_HOLD), (25, MIN_HOLD)] {
            let mut capacity = cut_to(40, Instant::now());
            let now = Instant::now() + MIN_HOLD;
            capacity.cut(40, 1, now);
            capacity.cut(level, 1, now);
            assert_eq!(capacity.next_change(now), Some(now + expected));
            assert_eq!(limit(&capacity, now), Some(level));
        }
    }
}
