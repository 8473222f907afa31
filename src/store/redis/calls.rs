//! Runs and times scripts, for a request or in the background.

use std::{
    pin::pin,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    task::{Context, Waker},
    time::{Duration, UNIX_EPOCH},
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use tracing::Instrument;

use super::{
    Held, Redis,
    connection::{Connection, Failure},
};
use crate::store::{Call, KeyType, Reply, Script};

/// It names a key that it does not use, since ElastiCache Serverless refuses a script with none.
static CLOCK: Script = Script::new(
    &[("alive", KeyType::SortedSet)],
    "reply('now', NOW) return REPLY",
);
/// It is given the keys of the call that failed.
static REPAIR: Script = Script::new(&[], include_str!("repair.lua"));

impl Redis {
    /// Runs a script. Returns `None` if it fails, and at once while state is not shared.
    pub(crate) async fn run(&self, call: Call) -> Option<Reply> {
        if !self.is_connected() {
            return None;
        }
        self.try_run(&call).await.ok()
    }

    /// Runs a script, even on a server that has evicted keys. In an outage, it fails at once.
    pub(crate) async fn try_run(&self, call: &Call) -> Result<Reply, String> {
        self.run_on(&self.keys(call), call).await
    }

    /// Runs a script that no request waits for, even on a server that the layers treat as
    /// unavailable. A queue on a server that is out of memory can still be drained.
    #[cfg(feature = "dead-letter")]
    pub(crate) async fn run_aside(&self, call: Call) -> Result<Reply, String> {
        let reply = self.eval(&self.keys(&call), &call).await;
        reply.map_err(|failure| failure.to_string())
    }

    /// How long a call may take.
    #[cfg(feature = "dead-letter")]
    pub(crate) fn timeout(&self) -> Duration {
        self.0.timeout
    }

    /// Runs a script off the request's path. `ends` is a lease that the script releases.
    pub(crate) fn post(
        &self,
        call: Call,
        ends: Option<Held>,
        then: impl FnOnce(Reply) + Send + 'static,
    ) {
        let redis = self.clone();
        let ended = ends.and_then(Held::into_claim);
        self.background(async move {
            match redis.run(call).await {
                Some(reply) => then(reply),
                None => redis.0.orphans.lock().extend(ended),
            }
        });
    }

    /// Starts work that [`flush`](Self::flush) waits for. Hold no lock: it is polled at once.
    pub(crate) fn background(&self, work: impl Future<Output = ()> + Send + 'static) {
        let _runtime = self.0.runtime.enter();
        let posted = self.0.posted.subscribe();
        let mut work = Box::pin(async move {
            work.await;
            drop(posted);
        });
        // The first poll queues the command, so a slot is freed before the next one is asked for.
        let first_poll = work.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        if first_poll.is_pending() {
            self.0.runtime.spawn(work.in_current_span());
        }
    }

    /// Waits for `time`, or less if `hurry` is notified or the handle is being flushed.
    pub(crate) async fn collect_batch(&self, time: Duration, hurry: &Notify) {
        let mut flushes = self.0.flushes.subscribe();
        tokio::select! {
            // `hurry` comes first, so that its notification is used up by this batch.
            biased;
            () = hurry.notified() => {}
            _ = flushes.wait_for(|count| *count > 0) => {}
            () = tokio::time::sleep(time) => {}
        }
    }

    pub(super) async fn run_on(&self, keys: &[String], call: &Call) -> Result<Reply, String> {
        if let Some(cause) = self.0.link.outage() {
            return Err(cause);
        }
        let mut reply = self.eval(keys, call).await;
        if let Err(Failure::Script(cause)) = &reply
            && self.repair(keys, call, cause).await
        {
            reply = self.eval(keys, call).await;
        }
        reply.map_err(|failure| {
            match &failure {
                Failure::Server(cause) => self.0.lost(cause),
                Failure::Script(cause) => {
                    tracing::debug!(target: "tower_egress", cause, "a script failed");
                }
            }
            failure.to_string()
        })
    }

    /// Resets whichever of a failed call's keys are damaged. Returns whether to try it again.
    async fn repair(&self, keys: &[String], failed: &Call, cause: &str) -> bool {
        let types = failed.script.keys.iter().map(|(_, kind)| kind.name());
        let Some(types) = types.collect::<Option<Vec<_>>>() else {
            return false;
        };
        // The epoch ends first, so that no concurrent call takes the reset for an eviction.
        self.0.link.end_epoch();
        let call = REPAIR.call("").arg("types", types.join(" "));
        let Ok(reply) = self.eval(keys, &call).await else {
            return false;
        };
        for key in reply.texts("reset") {
            let event = "store_key_reset";
            tracing::warn!(target: "tower_egress", event, key, cause, "reset a damaged key");
        }
        true
    }

    pub(super) async fn eval(&self, keys: &[String], call: &Call) -> Result<Reply, Failure> {
        let mut connection = self.connection()?;
        self.in_time(connection.eval(&self.0.worker, keys, call))
            .await
    }

    /// Keeps this worker's reading of Redis's clock from drifting.
    pub(super) async fn read_clock(&self) {
        let asked = Instant::now();
        if let Some(reply) = self.run(CLOCK.call(&self.0.worker.tag())).await {
            self.0.clock.set(reply.number("now"), asked);
        }
    }

    pub(super) async fn ping(&self) -> Result<(), Failure> {
        self.in_time(self.connection()?.ping()).await
    }

    fn connection(&self) -> Result<Connection, Failure> {
        let connection = self.0.connection.read().clone();
        connection.ok_or_else(|| Failure::Server(self.0.link.outage().unwrap_or_default()))
    }

    async fn in_time<T>(
        &self,
        query: impl Future<Output = redis::RedisResult<T>>,
    ) -> Result<T, Failure> {
        let timeout = self.0.timeout;
        match self.0.backlog.timeout(timeout, query).await {
            Some(result) => Ok(result?),
            None => Err(Failure::Server(format!("no answer within {timeout:?}"))),
        }
    }

    pub(super) fn keys(&self, call: &Call) -> Vec<String> {
        let key = |&(name, _): &(&str, _)| {
            let qualifier = if name.ends_with(':') {
                &call.qualifier
            } else {
                ""
            };
            format!("{}:{{{}}}:{name}{qualifier}", self.0.prefix, call.tag)
        };
        call.script.keys.iter().map(key).collect()
    }
}

/// A timeout is split into this many slices. While this process is too busy to read its socket,
/// only one of them elapses.
const SLICES: u32 = 5;

/// Times calls, without counting the time that they spend in this process's own queue. It counts
/// the calls on one connection, which Redis answers in order.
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

/// This worker's reading of Redis's clock, which times everything that a fleet shares.
///
/// It holds an instant here, and the seconds on Redis's clock at that instant.
pub(super) struct ServerClock(Mutex<(Instant, f64)>);

impl ServerClock {
    /// Until Redis has answered, this machine's clock is the best guess.
    pub(super) fn new() -> Self {
        let wall = UNIX_EPOCH.elapsed().unwrap_or_default();
        Self(Mutex::new((Instant::now(), wall.as_secs_f64())))
    }

    pub(super) fn now(&self) -> f64 {
        let (instant, seconds) = *self.0.lock();
        seconds + instant.elapsed().as_secs_f64()
    }

    /// Updates the clock from the reply, just received, to a call that was made at `asked`.
    pub(super) fn set(&self, seconds: f64, asked: Instant) {
        let round_trip = asked.elapsed().as_secs_f64();
        let estimate = seconds + round_trip / 2.0;
        // A smaller difference is within the error of the reading.
        if (estimate - self.now()).abs() > round_trip / 2.0 {
            *self.0.lock() = (Instant::now(), estimate);
        }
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
