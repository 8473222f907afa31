//! The timeout of one attempt.

use std::{
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    Attempt, Error,
    attempt::Phase,
    util::time::{Timer, later},
};

/// It starts when the attempt first has to wait, and is paused while the request is queued.
#[derive(Default)]
pub(super) struct Timeout {
    started: Option<Instant>,
    /// When the request was last seen to be queued, if it still was at the last poll.
    queued_at: Option<Instant>,
    time_queued: Duration,
    timer: Timer,
}

impl Timeout {
    /// Returns the attempt's error once it has taken `timeout`.
    pub(super) fn poll(
        &mut self,
        attempt: &Attempt,
        timeout: Duration,
        cx: &mut Context<'_>,
    ) -> Poll<Error> {
        let now = Instant::now();
        let started = *self.started.get_or_insert(now);
        if let Some(queued_at) = self.queued_at.take() {
            self.time_queued += now - queued_at;
        }
        let phase = attempt.phase();
        if phase == Phase::Queued {
            self.queued_at = Some(now);
        }

        let started = started + self.time_queued;
        let allowed = time_allowed(attempt, timeout, started);
        ready!(self.timer.poll_until(later(started, allowed), cx));
        if phase == Phase::Queued {
            // This is reached only at the deadline, which the retry layer enforces.
            return Poll::Pending;
        }
        attempt.mark_timed_out();
        let allowed = Duration::from_millis(allowed.as_millis() as u64);
        tracing::debug!(target: "tower_egress", ?phase, ?allowed, "the attempt timed out");
        let verdict = phase.verdict(&format!("timed out after {allowed:?}"));
        Poll::Ready(Error::judged(verdict))
    }
}

/// A deadline that comes before the timeout takes its place, for an attempt that has at least half
/// of the request's time. An exit that hangs would otherwise never be blamed.
fn time_allowed(attempt: &Attempt, timeout: Duration, started: Instant) -> Duration {
    match &attempt.facts().time_allowed {
        Some(span) if started - span.start <= span.end - started => timeout.min(span.end - started),
        _ => timeout,
    }
}
