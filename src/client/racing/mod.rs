//! Decides when a dial is slow enough to be raced, within a budget that dials fill.

mod times;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use self::times::Times;
use crate::util::opaque_debug;

/// No dial is raced sooner. Where nearly all dials are faster, a rival would save too little.
const MIN_PATIENCE: Duration = Duration::from_millis(500);
/// Until enough dials have been timed: twice the 90th percentile of residential exits.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(3);
/// When dial times vary little, even the slowest are about to finish. So no dial counts as slow
/// before this multiple of the median.
const MIN_MEDIANS: f64 = 1.5;
/// Every dial counts as slow after this multiple of the median, even if that exceeds the budget's
/// share.
const MAX_MEDIANS: f64 = 3.0;
/// The part of the budget that is planned for first rivals. The rest covers variance, and rivals
/// that are slow themselves.
const PLANNED_SHARE: f64 = 0.65;
/// A dial has stalled once it has taken this many times as long as a slow one.
const STALL_FACTOR: u32 = 2;
/// How long an estimate is used for, and how often a dial that may be slow is checked.
const REFRESH: Duration = Duration::from_millis(100);

pub(super) struct Racing {
    share: f64,
    state: Mutex<State>,
}

opaque_debug!(Racing);

struct State {
    times: Times,
    budget: Budget,
    estimate: Option<Estimate>,
    /// The latest dial that has ended has opened its tunnel.
    last_worked: bool,
}

#[derive(Clone, Copy)]
struct Estimate {
    /// A dial that takes longer is slow.
    patience: Duration,
    rival_patience: Duration,
    made: Instant,
}

/// How much a slow dial matters.
#[derive(Clone, Copy)]
pub(super) enum Urgency {
    /// No slot waits for it, so it is raced only once it has stalled.
    Low,
    Usual,
    /// It is a rival, so its request is late already.
    High,
}

/// A dial that is under way. Dropping it counts the dial as abandoned.
pub(super) struct Timing {
    racing: Arc<Racing>,
    began: Instant,
    is_timed: bool,
    earns: bool,
    has_opened: bool,
}

impl Timing {
    pub(super) fn end(mut self, has_opened: bool) {
        self.has_opened = has_opened;
        self.racing.state.lock().last_worked = has_opened;
    }
}

impl Drop for Timing {
    fn drop(&mut self) {
        let mut state = self.racing.state.lock();
        if self.earns {
            state.budget.on_dial_ended();
        }
        if self.is_timed {
            state.times.end(self.began, self.has_opened, Instant::now());
        }
    }
}

impl Racing {
    /// `share` is the most rivals for each dial. Nothing is raced unless it is above zero.
    pub(super) fn new(share: f64) -> Arc<Self> {
        let share = if share > 0.0 { share.min(1.0) } else { 0.0 };
        let state = Mutex::new(State {
            times: Times::default(),
            budget: Budget::new(share),
            estimate: None,
            last_worked: false,
        });
        Arc::new(Self { share, state })
    }

    /// `earns` says whether the dial adds to the budget.
    pub(super) fn begin(self: &Arc<Self>, earns: bool) -> Timing {
        let began = Instant::now();
        let mut state = self.state.lock();
        if earns {
            state.budget.on_dial();
        }
        Timing {
            racing: self.clone(),
            began,
            is_timed: state.times.begin(began),
            earns,
            has_opened: false,
        }
    }

    pub(super) fn last_worked(&self) -> bool {
        self.state.lock().last_worked
    }

    fn estimate(&self, now: Instant) -> Estimate {
        let mut state = self.state.lock();
        if let Some(estimate) = state.estimate.filter(|it| now < it.made + REFRESH) {
            return estimate;
        }
        let shares = [0.5, 1.0 - self.share * PLANNED_SHARE];
        let [median, slow] = state.times.quantiles(shares, now);
        let least = median.map(|median| median.mul_f64(MIN_MEDIANS));
        let patience = median.map(|median| {
            let slow = slow.unwrap_or(Duration::MAX);
            slow.clamp(median.mul_f64(MIN_MEDIANS), median.mul_f64(MAX_MEDIANS))
        });
        *state.estimate.insert(Estimate {
            patience: patience.unwrap_or(DEFAULT_PATIENCE).max(MIN_PATIENCE),
            rival_patience: least.unwrap_or(DEFAULT_PATIENCE).max(MIN_PATIENCE),
            made: now,
        })
    }

    /// Waits until the dial that started at `began` is slow, the budget allows a rival, and
    /// `admit` returns a permit for one.
    pub(super) async fn race<T>(
        &self,
        began: Instant,
        urgency: Urgency,
        mut admit: impl FnMut() -> Option<T>,
    ) -> T {
        if self.share == 0.0 {
            return std::future::pending().await;
        }
        let mut next_look = began + MIN_PATIENCE;
        loop {
            sleep_until(next_look).await;
            let now = Instant::now();
            let estimate = self.estimate(now);
            let patience = match urgency {
                Urgency::Low => estimate.patience * STALL_FACTOR,
                Urgency::Usual => estimate.patience,
                Urgency::High => estimate.rival_patience,
            };
            next_look = now + REFRESH;
            let age = now - began;
            if age < patience {
                next_look = next_look.min(began + patience);
                continue;
            }
            let has_stalled = age >= estimate.patience * STALL_FACTOR;
            if !self.state.lock().budget.try_spend(has_stalled) {
                continue;
            }
            if let Some(permit) = admit() {
                tracing::debug!(target: "tower_egress", ?age, "a slow dial gets a rival");
                return permit;
            }
            self.state.lock().budget.refund();
        }
    }
}

/// The most tokens that can be saved up. Slow dials come in clusters.
const CAPACITY: f64 = 30.0;
/// The tokens at the start.
const INITIAL: f64 = 10.0;
/// Tokens that are reserved for dials that have stalled, rather than those that are just slow.
const RESERVE: f64 = 5.0;

struct Budget {
    share: f64,
    tokens: f64,
    /// The dials that have not ended. A burst may spend all that it earns.
    under_way: usize,
}

impl Budget {
    /// Creates a budget that earns `share` of a token for each dial.
    fn new(share: f64) -> Self {
        Self {
            share,
            tokens: INITIAL,
            under_way: 0,
        }
    }

    fn on_dial(&mut self) {
        self.under_way += 1;
        let capacity = CAPACITY + self.share * self.under_way as f64;
        self.tokens = capacity.min(self.tokens + self.share);
    }

    fn on_dial_ended(&mut self) {
        self.under_way = self.under_way.saturating_sub(1);
    }

    fn try_spend(&mut self, has_stalled: bool) -> bool {
        let floor = if has_stalled { 0.0 } else { RESERVE };
        let can_afford = self.tokens - 1.0 >= floor;
        if can_afford {
            self.tokens -= 1.0;
        }
        can_afford
    }

    /// Refunds a token that was not used.
    fn refund(&mut self) {
        self.tokens += 1.0;
    }
}

#[cfg(test)]
mod tests {
    use super::Budget;

    fn drain(budget: &mut Budget, has_stalled: bool) -> usize {
        std::iter::from_fn(|| budget.try_spend(has_stalled).then_some(())).count()
    }

    #[test]
    fn a_burst_earns_its_share_and_the_reserve_is_for_stalls() {
        let mut budget = Budget::new(0.125);
        for _ in 0..800 {
            budget.on_dial();
        }
        assert_eq!([false, true].map(|it| drain(&mut budget, it)), [105, 5]);
    }

    #[test]
    fn a_long_calm_saves_up_little() {
        let mut budget = Budget::new(0.125);
        for _ in 0..800 {
            budget.on_dial();
            budget.on_dial_ended();
        }
        assert_eq!(drain(&mut budget, true), 30);
    }
}
