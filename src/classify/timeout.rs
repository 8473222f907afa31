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
    verdict::Defect,
};

/// A body that has grown by this many bytes in one term, and is still growing, gets another.
const STEADY_PROGRESS: u64 = 32 << 10;

/// It starts when the attempt first has to wait, and is paused while the request is queued.
#[derive(Default)]
pub(super) struct Timeout {
    term: Option<Term>,
    /// When the request was last seen to be queued, if it still was at the last poll.
    queued_at: Option<Instant>,
    timer: Timer,
    progress: Progress,
}

/// The bytes of the body that have come: in all, and when the term began.
#[derive(Default)]
struct Progress {
    bytes: u64,
    before_term: u64,
    grew_at: Option<Instant>,
}

impl Progress {
    fn is_steady(&self, timeout: Duration) -> bool {
        let is_growing = self.grew_at.is_some_and(|at| at.elapsed() < timeout / 2);
        is_growing && self.bytes - self.before_term >= STEADY_PROGRESS
    }
}

/// The time that an attempt is allowed.
#[derive(Clone, Copy)]
struct Term {
    starts: Instant,
    ends: Instant,
}

impl Timeout {
    /// Notes that `bytes` of the body have come so far.
    pub(super) fn count_progress(&mut self, bytes: u64) {
        if bytes > self.progress.bytes {
            self.progress.bytes = bytes;
            self.progress.grew_at = Some(Instant::now());
        }
    }
    /// Returns the attempt's error once it has taken `timeout`.
    pub(super) fn poll(
        &mut self,
        attempt: &Attempt,
        timeout: Duration,
        cx: &mut Context<'_>,
    ) -> Poll<Error> {
        let phase = attempt.phase();
        let is_queued = phase == Phase::Queued;
        let term = match self.term {
            Some(term) if !is_queued && self.queued_at.is_none() => term,
            _ => self.update(attempt, timeout, is_queued),
        };
        ready!(self.timer.poll_until(term.ends, cx));
        if is_queued {
            // This is reached only at the deadline, which the retry layer enforces.
            return Poll::Pending;
        }
        if self.progress.is_steady(timeout) {
            self.progress.before_term = self.progress.bytes;
            self.term = None;
            return self.poll(attempt, timeout, cx);
        }
        attempt.timing(|timing| timing.has_timed_out = true);
        let allowed = Duration::from_millis((term.ends - term.starts).as_millis() as u64);
        tracing::debug!(target: "tower_egress", ?phase, ?allowed, "the attempt timed out");
        let mut verdict = phase.verdict(&format!("timed out after {allowed:?}"));
        verdict.defect = (phase == Phase::Sent).then_some(Defect::TimedOut);
        Poll::Ready(Error::judged(verdict))
    }

    /// Starts the term, or moves it by the time that the request has spent queued.
    fn update(&mut self, attempt: &Attempt, timeout: Duration, is_queued: bool) -> Term {
        let now = Instant::now();
        let mut starts = self.term.map_or(now, |term| term.starts);
        if let Some(queued_at) = self.queued_at {
            starts += now - queued_at;
        }
        self.queued_at = is_queued.then_some(now);
        attempt.timing(|timing| timing.timeout = Some(timeout));
        let ends = later(starts, time_allowed(attempt, timeout, starts));
        *self.term.insert(Term { starts, ends })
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
