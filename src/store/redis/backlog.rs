//! Times calls, without counting the time that they spend in this process's own queue.

use std::{
    pin::pin,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// A timeout is split into this many slices. While this process is too busy to read its socket,
/// only one of them elapses.
const SLICES: u32 = 5;

/// Counts the calls on one connection, which Redis answers in order.
#[derive(Default)]
pub(super) struct Backlog {
    waiting: AtomicU64,
    answered: AtomicU64,
}

struct Waiting<'a>(&'a Backlog);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Relaxed);
    }
}

impl Backlog {
    /// Returns `None` if `limit` passes with no answer to this call, or to one that was ahead of it.
    pub(super) async fn timeout<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = T>,
    ) -> Option<T> {
        let mut ahead = self.waiting.fetch_add(1, Relaxed);
        let _waiting = Waiting(self);
        let mut answered = self.answered.load(Relaxed);
        let mut call = pin!(call);
        let mut silent_slices = 0;
        while silent_slices < SLICES {
            if let Ok(answer) = tokio::time::timeout(limit / SLICES, call.as_mut()).await {
                self.answered.fetch_add(1, Relaxed);
                return Some(answer);
            }
            let before = std::mem::replace(&mut answered, self.answered.load(Relaxed));
            let progress = answered - before;
            // In a cluster, replies from other nodes must not extend a dead node's timeout forever.
            if progress > 0 && ahead > 0 {
                ahead = ahead.saturating_sub(progress);
                silent_slices = 0;
            } else {
                silent_slices += 1;
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::Backlog;

    const LIMIT: Duration = Duration::from_millis(250);

    #[tokio::test(start_paused = true)]
    async fn a_queue_that_moves_is_no_timeout() {
        let backlog = Backlog::default();
        let calls = (1..=50).map(|place| backlog.timeout(LIMIT, sleep(LIMIT / 2 * place)));
        assert!(join_all(calls).await.iter().all(Option::is_some));
    }

    #[tokio::test(start_paused = true)]
    async fn answers_to_later_calls_excuse_nothing() {
        let backlog = Backlog::default();
        let others = async {
            for _ in 0..100 {
                backlog.timeout(LIMIT, sleep(LIMIT / 10)).await;
            }
        };
        let (dead, ()) = tokio::join!(backlog.timeout(LIMIT, sleep(2 * LIMIT)), others);
        assert_eq!(dead, None);
    }
}
