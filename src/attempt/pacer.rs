//! The last check of a host's rate and pause, for a request that was admitted earlier.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::time::Instant;

use super::phase::Phase;
use crate::{
    Error, Verdict,
    util::{BoxFuture, time::Timer},
};

/// A handle that the limiter attaches to an attempt, for the layers below it.
pub(crate) trait Pacer: Send + Sync {
    /// Reserves a time for the request to pass `checkpoint`.
    fn book(&self, checkpoint: Checkpoint) -> Result<Turn, Error>;

    /// Checks a reserved time that is now due against any pause that began since it was reserved.
    fn confirm(&self) -> Result<Turn, Error>;

    /// Counts a failure. If the host's pace may explain it, its scope becomes `Scope::Pace`.
    fn review(&self, verdict: &mut Verdict);

    /// Whether a failure that has been reviewed is evidence of a limit that is just being found.
    /// In a fleet, this waits for the other workers' evidence.
    fn suspects_limit(&self, verdict: &Verdict) -> BoxFuture<bool>;
}

/// When a request may proceed.
pub(crate) enum Turn {
    Now,
    Booked(Instant),
    /// The host is paused. Nothing was reserved.
    PausedUntil(Instant),
}

/// A point in the stack at which requests are spaced.
///
/// Each checkpoint has its own schedule. With one for all, a request that is checked twice would
/// take two turns, and halve the rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Checkpoint(u8);

impl Checkpoint {
    /// Two each for the layers that queue, for the one that authorizes, and for the transport.
    pub(crate) const COUNT: usize = 6;
    pub(crate) const FIRST: Self = Self(0);

    /// The first checkpoint of `phase` that does not come before the index `unpassed`.
    pub(super) fn next(phase: Phase, unpassed: u8) -> Self {
        let first = match phase {
            Phase::Queued => 0,
            Phase::Authorizing => 2,
            Phase::Connecting | Phase::Tunneling | Phase::Sent => 4,
        };
        Self(unpassed.clamp(first, Self::COUNT as u8 - 1))
    }

    pub(crate) fn index(self) -> u8 {
        self.0
    }
}

/// One request's progress through one checkpoint.
pub(crate) struct SendCheck {
    pacer: Option<Arc<dyn Pacer>>,
    checkpoint: Checkpoint,
    /// The pacer's latest answer.
    turn: Option<Turn>,
    timer: Timer,
}

impl SendCheck {
    pub(super) fn new(pacer: Option<Arc<dyn Pacer>>, checkpoint: Checkpoint) -> Self {
        Self {
            pacer,
            checkpoint,
            turn: None,
            timer: Timer::default(),
        }
    }

    /// A check that always passes.
    pub(crate) fn none() -> Self {
        Self::new(None, Checkpoint::FIRST)
    }

    /// Follows the attempt to its current pacer. It gets a new one if it leaves its slot and returns.
    pub(super) fn renew(&mut self, current: impl FnOnce() -> Option<Arc<dyn Pacer>>) {
        if self.pacer.is_some() {
            self.pacer = current();
        }
    }

    /// Returns whether the request may be sent now. If not, wait on [`Self::poll_wait`] and ask
    /// again.
    pub(crate) fn try_pass(&mut self) -> Result<bool, Error> {
        let Some(pacer) = &self.pacer else {
            return Ok(true);
        };
        let turn = match self.turn {
            Some(Turn::Booked(_)) => pacer.confirm()?,
            _ => pacer.book(self.checkpoint)?,
        };
        let passes = matches!(turn, Turn::Now);
        self.turn = Some(turn);
        Ok(passes)
    }

    /// Waits for the reserved time, or for the end of the pause.
    pub(crate) fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(Turn::Booked(at) | Turn::PausedUntil(at)) = self.turn {
            ready!(self.timer.poll_until(at, cx));
        }
        Poll::Ready(())
    }

    /// Whether the host was paused when it was last asked.
    pub(crate) fn is_paused(&self) -> bool {
        matches!(self.turn, Some(Turn::PausedUntil(_)))
    }

    /// Forfeits a reserved time that is due but cannot be used immediately.
    pub(crate) fn forfeit(&mut self) {
        self.turn = None;
    }
}
