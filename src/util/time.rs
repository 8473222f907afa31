//! Time arithmetic that cannot overflow, and a timer that costs nothing until it is needed.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, Sleep};

/// Longer than any process lives, and short enough to add to any clock.
pub(crate) const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 3600);

/// `now + span`, for any span.
pub(crate) fn later(now: Instant, span: Duration) -> Instant {
    now + span.min(FOREVER)
}

/// A span from any number of seconds. Negative numbers and NaN become zero.
pub(crate) fn seconds(value: f64) -> Duration {
    Duration::try_from_secs_f64(value.clamp(0.0, FOREVER.as_secs_f64())).unwrap_or_default()
}

/// Counts seconds from its own start, for the state machines that take the time as a number.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock(Instant);

impl Clock {
    /// The first reading. It is above zero, so that a timestamp which defaults to zero is in the
    /// past.
    const START: f64 = 1.0;

    pub(crate) fn starting_at(now: Instant) -> Self {
        Self(now)
    }

    pub(crate) fn read(self, now: Instant) -> f64 {
        Self::START + now.saturating_duration_since(self.0).as_secs_f64()
    }

    /// The instant at which the clock shows `reading`.
    pub(crate) fn instant(self, reading: f64) -> Instant {
        later(self.0, seconds(reading - Self::START))
    }
}

/// A timer that is allocated when it is first polled.
#[derive(Debug, Default)]
pub(crate) struct Timer(Option<Pin<Box<Sleep>>>);

impl Timer {
    pub(crate) fn poll_until(&mut self, deadline: Instant, cx: &mut Context<'_>) -> Poll<()> {
        let sleep = self
            .0
            .get_or_insert_with(|| Box::pin(tokio::time::sleep_until(deadline)));
        if sleep.deadline() != deadline {
            sleep.as_mut().reset(deadline);
        }
        sleep.as_mut().poll(cx)
    }
}
