//! Slows a host for a limit that broken URLs mask.

use super::{Context, Experiment, FALL};
use crate::{
    attempt::Refusal,
    limit::pace::{calibration::Calibration, observation::Signal},
};

/// A refusal that comes within this many seconds of a step may be of a request from before it.
const LATE_REFUSAL: f64 = 1.0;

impl Experiment {
    /// Counts a fresh answer towards the cures. Returns the refusal that the host is slowed for now, if
    /// any.
    pub(super) fn step_for_cures(&mut self, context: &mut Context<'_>) -> Option<Refusal> {
        let seen = context.seen;
        if seen.retried.is_some() && seen.retried_at < self.changed_at + LATE_REFUSAL {
            return None;
        }
        let is_calibrating = self.calibration.is_some();
        let cured = seen.retried.map(|it| Self::index_of(Signal::of(it)));
        for (index, watch) in self.watches.iter_mut().enumerate() {
            (watch.cures).count(cured == Some(index), is_calibrating, seen.ticket.into());
        }

        let refusal = seen.retried.filter(|_| !is_calibrating)?;
        let watch = self.watch(Signal::of(refusal));
        if !watch.noise.broken_urls.do_most_retries_fail() {
            watch.cures.clear();
            return None;
        }
        let latest = context.traffic.latest();
        let measure = watch.cures.alarm(latest)?;
        // The cures have come back at a lower rate, so they may come at any.
        if (context.search.tolerance()).is_some_and(|before| measure.rate < FALL * before) {
            self.watch(Signal::of(refusal)).cures.begin_calibration();
            self.calibration = Some(Calibration::thorough(measure.rate, seen.now));
        }
        self.step(measure, latest, context);
        self.slowed(refusal, seen.now);
        Some(refusal)
    }
}
