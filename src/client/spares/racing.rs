//! Decides when a dial is slow enough to be raced, and how early to dial ahead.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::{budget::Budget, times::Times};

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
/// The lead time, as a multiple of the median dial time. The mean is about 1.5 times the median.
const LEAD_MEDIANS: u32 = 2;
const DEFAULT_LEAD_TIME: Duration = Duration::from_secs(1);
/// How long an estimate is used for, and how often a dial that may be slow is checked.
const REFRESH: Duration = Duration::from_millis(100);

pub(super) struct Racing {
    share: f64,
    state: Mutex<State>,
}

struct State {
    times: Times,
    budget: Budget,
    estimate: Option<Estimate>,
}

#[derive(Clone, Copy)]
pub(super) struct Estimate {
    /// A dial that takes longer is slow.
    pub(super) patience: Duration,
    /// The same for a rival. It is shorter, since the request that waits for it is late already.
    rival_patience: Duration,
    pub(super) lead_time: Duration,
    made: Instant,
}

/// A dial that is under way.
pub(super) struct Timing {
    is_timed: bool,
    earns: bool,
}

impl Racing {
    /// `share` is the most rivals for each dial. Nothing is raced unless it is above zero.
    pub(super) fn new(share: f64) -> Self {
        let share = if share > 0.0 { share.min(1.0) } else { 0.0 };
        let state = Mutex::new(State {
            times: Times::default(),
            budget: Budget::new(share),
            estimate: None,
        });
        Self { share, state }
    }

    /// `earns` says whether the dial adds to the budget.
    pub(super) fn begin(&self, earns: bool, now: Instant) -> Timing {
        let mut state = self.state.lock();
        if earns {
            state.budget.on_dial();
        }
        let is_timed = state.times.begin(now);
        Timing { is_timed, earns }
    }

    pub(super) fn end(&self, timing: Timing, began: Instant, has_finished: bool) {
        let mut state = self.state.lock();
        if timing.earns {
            state.budget.on_dial_ended();
        }
        if timing.is_timed {
            state.times.end(began, has_finished, Instant::now());
        }
    }

    pub(super) fn estimate(&self, now: Instant) -> Estimate {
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
            lead_time: median.map_or(DEFAULT_LEAD_TIME, |median| median * LEAD_MEDIANS),
            made: now,
        })
    }

    /// Waits until the dial that started at `began` is slow, the budget allows a rival, and
    /// `start_rival` says that it has started one.
    pub(super) async fn race(
        &self,
        began: Instant,
        is_rival: bool,
        mut start_rival: impl FnMut() -> bool,
    ) {
        if self.share == 0.0 {
            return std::future::pending().await;
        }
        let mut next_look = began + MIN_PATIENCE;
        loop {
            sleep_until(next_look).await;
            let now = Instant::now();
            let estimate = self.estimate(now);
            let patience = match is_rival {
                true => estimate.rival_patience,
                false => estimate.patience,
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
            if start_rival() {
                tracing::debug!(target: "tower_egress", ?age, "a slow dial gets a rival");
                return;
            }
            self.state.lock().budget.refund();
        }
    }
}
