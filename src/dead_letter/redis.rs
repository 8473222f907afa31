//! A dead-letter queue on a Redis stream.

use std::time::{Duration, UNIX_EPOCH};

use tokio::{sync::Semaphore, time::Instant};

use super::{
    Letter,
    ledger::Cursor,
    letter::{Record, StoredLine},
};
use crate::{
    Redis,
    store::{Call, KeyType, Reply, Script},
};

static QUEUE: Script = Script::new(
    &[
        ("claims", KeyType::SortedSet),
        ("stream", KeyType::Durable),
        ("index", KeyType::Durable),
        ("holders", KeyType::Durable),
    ],
    include_str!("queue.lua"),
);

/// Ten thousand calls at once would time each other out.
const AT_ONCE: usize = 32;
/// A letter counts as one more call per this many bytes, which bounds the bytes that the layers'
/// calls wait behind.
const BYTES_PER_TURN: usize = 32 << 10;
/// In seconds since 1970. A later due time might not fit the system's clock.
const LATEST_DUE: f64 = 1e11;
/// The throughput, in bytes per second, that any link is assumed to have. Letters share the layers'
/// connection, so one that outlasted the timeout would be taken for an outage, each time that it
/// was sent or read.
const THROUGHPUT: f64 = (2 << 20) as f64;
/// How long parking is tried again after its first failure.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct RedisQueue {
    redis: Redis,
    tag: String,
    calls: Semaphore,
}

impl RedisQueue {
    pub(super) fn new(redis: &Redis, name: &str) -> Self {
        Self {
            redis: redis.clone(),
            tag: format!("letters:{name}"),
            calls: Semaphore::new(AT_ONCE),
        }
    }

    fn call(&self, operation: &str) -> Call {
        QUEUE.call(&self.tag).arg("operation", operation)
    }

    async fn run(&self, call: Call) -> Result<Reply, String> {
        let _turn = self.calls.acquire().await;
        self.redis.run_aside(call).await.map_err(unavailable)
    }

    pub(super) async fn park(&self, record: Record) -> Result<(), String> {
        let wait = record.due.duration_since(record.parked).unwrap_or_default();
        let call = self
            .call("park")
            .arg("key", &record.key)
            .arg("token", fastrand::u64(..))
            .flag("applied", record.applied)
            .arg("wait", wait.as_secs_f64());
        let json = record.to_json()?;
        let largest = (self.redis.timeout().as_secs_f64() * THROUGHPUT) as usize;
        if json.len() > largest {
            return Err(format!(
                "its letter has {} bytes, and the Redis `timeout` allows for {largest}",
                json.len()
            ));
        }
        let turns = (1 + json.len() / BYTES_PER_TURN).min(AT_ONCE);
        let call = call.arg("letter", json);
        self.deliver(&call, turns as u32).await.map_err(unavailable)
    }

    /// Runs an idempotent call until it succeeds, or has failed for [`PATIENCE`].
    ///
    /// In an outage each try fails at once, so no caller waits for another's timeout.
    async fn deliver(&self, call: &Call, turns: u32) -> Result<(), String> {
        let mut first_failure = None;
        loop {
            let permit = self.calls.acquire_many(turns).await;
            let Err(cause) = self.redis.try_run(call).await else {
                return Ok(());
            };
            drop(permit);
            if first_failure.get_or_insert_with(Instant::now).elapsed() >= PATIENCE {
                return Err(cause);
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    pub(super) async fn ack(&self, key: &str, count: u32) -> Result<(), String> {
        self.run(self.call("ack").arg("key", key).arg("count", count))
            .await
            .map(drop)
    }

    pub(super) async fn len(&self) -> Result<usize, String> {
        Ok(self.run(self.call("len")).await?.number("len") as usize)
    }

    pub(super) async fn claim(&self, cursor: &mut Cursor) -> Result<Option<Letter>, String> {
        loop {
            let call = self.call("claim");
            let held = self.redis.hold(&call);
            let call = call
                .arg("holder", held.id())
                .arg("after", &cursor.ids.0)
                .arg("last", &cursor.ids.1)
                .flag("include_applied", cursor.include_applied)
                .flag("include_early", cursor.include_early);
            let reply = self.run(call).await?;
            cursor.ids.0 = reply.text("after").to_owned();
            cursor.ids.1 = reply.text("last").to_owned();
            match reply.text("status") {
                "letter" => {
                    if let Some(record) = read(&reply) {
                        return Letter::new(record, held).map(Some);
                    }
                }
                "more" => held.forget(),
                _ => {
                    held.forget();
                    return Ok(None);
                }
            }
        }
    }
}

/// The record in a claim's reply, unless it is damaged.
fn read(reply: &Reply) -> Option<Record> {
    let mut record = match StoredLine::parse(reply.bytes("letter").unwrap_or_default()) {
        Ok(StoredLine::Letter(record)) => *record,
        unreadable => {
            tracing::error!(
                target: "tower_egress",
                event = "dead_letter_damaged",
                entry = reply.text("after"),
                cause = unreadable.err(),
                "kept an entry that cannot be read"
            );
            return None;
        }
    };
    // The entry's own fields are kept by Redis, on Redis's clock.
    record.count = reply.number("count") as u32;
    record.applied = reply.text("applied") == "true";
    let due_ms = reply.number("due").min(LATEST_DUE) * 1000.0;
    record.due = UNIX_EPOCH + Duration::from_millis(due_ms as u64);
    Some(record)
}

fn unavailable(cause: String) -> String {
    format!("the dead-letter queue's Redis is unavailable: {cause}")
}
