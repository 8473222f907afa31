//! How many dials may be raced: a token bucket that dials fill.

/// The most tokens that can be saved up. Slow dials come in clusters.
const CAPACITY: f64 = 30.0;
/// The tokens at the start.
const INITIAL: f64 = 10.0;
/// Tokens that are reserved for dials that have stalled, rather than those that are just slow.
const RESERVE: f64 = 5.0;

pub(super) struct Budget {
    share: f64,
    tokens: f64,
    /// The dials that have not ended. A burst may spend all that it earns.
    under_way: usize,
}

impl Budget {
    /// Creates a budget that earns `share` of a token for each dial.
    pub(super) fn new(share: f64) -> Self {
        Self {
            share,
            tokens: INITIAL,
            under_way: 0,
        }
    }

    pub(super) fn on_dial(&mut self) {
        self.under_way += 1;
        let capacity = CAPACITY + self.share * self.under_way as f64;
        self.tokens = capacity.min(self.tokens + self.share);
    }

    pub(super) fn on_dial_ended(&mut self) {
        self.under_way = self.under_way.saturating_sub(1);
    }

    pub(super) fn try_spend(&mut self, has_stalled: bool) -> bool {
        let floor = if has_stalled { 0.0 } else { RESERVE };
        let can_afford = self.tokens - 1.0 >= floor;
        if can_afford {
            self.tokens -= 1.0;
        }
        can_afford
    }

    /// Refunds a token that was not used.
    pub(super) fn refund(&mut self) {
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
