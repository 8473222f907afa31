//! Runs scripts, for a request or in the background.

use std::{
    task::{Context, Waker},
    time::Duration,
};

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
