//! Reports changes in a host's pace to logs and observers.

use super::{
    pace::{Controller, Effect, Mode},
    settings::LimitValues,
};
use crate::{
    attempt::{LearnedLimit, Pace, Refusal},
    util::host::Host,
};

/// A learned rate is reported again once it has changed by this factor.
const WORTH_REPORTING: f64 = 1.25;

/// What has been reported about a host so far.
#[derive(Default)]
pub(super) struct Reported {
    mode: Mode,
    learned: Option<LearnedLimit>,
    is_slowed: bool,
}

/// It is gathered under the host's lock, and announced outside it.
pub(super) struct News {
    pub(super) pace: Pace,
    slots: Option<usize>,
    new_mode: Option<Mode>,
    slowed_for: Option<Refusal>,
    found: Option<LearnedLimit>,
    restored: bool,
}

impl Reported {
    pub(super) fn update(
        &mut self,
        controller: &Controller,
        limit: &LimitValues,
        effect: Effect,
    ) -> News {
        let allowance = controller.allowance();
        let learned = controller.learned();
        let rate = allowance.rate_within(limit.rate);
        let mode = controller.mode();
        let news = News {
            pace: Pace {
                rate: rate.is_finite().then_some(rate),
                learned,
            },
            slots: allowance.slots,
            new_mode: (mode != self.mode).then_some(mode),
            slowed_for: effect.slowed_for,
            found: learned.filter(|learned| self.is_new(learned)),
            restored: self.is_slowed && allowance.is_unlimited(),
        };
        self.mode = mode;
        self.learned = news.found.or(self.learned);
        self.is_slowed |= news.slowed_for.is_some() || news.found.is_some();
        if news.restored {
            self.learned = None;
            self.is_slowed = false;
        }
        news
    }

    fn is_new(&self, learned: &LearnedLimit) -> bool {
        let Some(before) = self.learned else {
            return true;
        };
        let same_rate = match (before.rate, learned.rate) {
            (Some(old), Some(new)) => old.max(new) < WORTH_REPORTING * old.min(new),
            (old, new) => old == new,
        };
        !same_rate || before.concurrency != learned.concurrency
    }
}

impl News {
    pub(super) fn announce(&self, host: &Host) {
        let pace = self.pace.rate;
        let slots = self.slots;
        if let Some(mode) = self.new_mode {
            tracing::debug!(target: "tower_egress", %host, ?mode, pace, slots, "pace mode changed");
        }
        if let Some(cause) = self.slowed_for {
            let event = "host_slowed";
            tracing::info!(target: "tower_egress", event, %host, pace, slots, %cause, "host slowed");
        }
        if let Some(limit) = self.found {
            tracing::info!(
                target: "tower_egress",
                event = "host_limit_found",
                %host,
                rate = limit.rate,
                concurrency = limit.concurrency,
                "{limit}"
            );
        }
        if self.restored {
            let event = "host_restored";
            tracing::info!(target: "tower_egress", event, %host, "host no longer slowed");
        }
    }
}

pub(super) fn announce_pause(host: &Host, wait: f64) {
    let wait_ms = (wait * 1000.0) as u64;
    tracing::info!(target: "tower_egress", event = "host_paused", %host, wait_ms, "host paused");
}
