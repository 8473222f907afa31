//! How long to wait before the next attempt.

use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};

use super::settings::RetryValues;
use crate::{Class, Error, Verdict, util::time::seconds};

/// The least time between two looks at an open route, however many requests wait for it.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

/// The wait before retry number `retry`, from 0.
pub(super) fn before_retry(settings: &RetryValues, verdict: &Verdict, retry: u32) -> Duration {
    let (dice, doubled) = (fastrand::f64(), u32::from(verdict.class == Class::Rate));
    seconds(match verdict.wait.map(|wait| wait.as_secs_f64()) {
        // Upward only: coming back early would be refused again.
        Some(asked) => asked + dice * (asked / 10.0).min(1.0),
        None => {
            let ceiling =
                settings.backoff.as_secs_f64() * 2_f64.powi((retry.min(99) + doubled) as i32);
            dice * ceiling.min(settings.max_backoff.as_secs_f64())
        }
    })
}

/// Waits until the route that gave `refusal` is worth another look. Gives false at `until`.
///
/// The waiters of one route take turns to look, and all go when it closes.
pub(super) async fn for_route(refusal: &Error, until: Instant) -> bool {
    let come_back = refusal.0.retry_at.unwrap_or_else(Instant::now);
    let wait = async {
        let _turn = match &refusal.0.turns {
            Some(turns) => Some(turns.acquire().await.ok()?),
            None => None,
        };
        sleep_until(come_back.max(Instant::now() + LOOK_INTERVAL)).await;
        Some(())
    };
    come_back <= until && Instant::now() < until && timeout_at(until, wait).await.is_ok()
}
