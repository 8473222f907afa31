//! A dead-letter queue on a Redis stream.

use std::time::{Duration, UNIX_EPOCH};

use tokio::sync::Semaphore;

use super::{
    Letter,
    ledger::Cursor,
    record::{Record, StoredLine},
};
use crate::{
    Redis,
    store::{Call, Reply, Script},
};

static QUEUE: Script = Script::new(
    &["claims", "stream", "index", "holders"],
    include_str!("queue.lua"),
);

/// Ten thousand calls at once would time each other out.
const AT_ONCE: usize = 32;
/// Bytes a second that any link is trusted to carry. Letters share the layers' connection, so one
/// that outlasted the timeout would be taken for an outage, each time that it was sent or read.
const THROUGHPUT: f64 = (2 << 20) as f64;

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
        QUEUE.call(&self.tag).arg(operation)
    }

    async fn run(&self, call: Call) -> Result<Reply, String> {
        let _turn = self.calls.acquire().await;
        self.redis.run_aside(call).await.map_err(unavailable)
    }

    pub(super) async fn park(&self, record: Record) -> Result<(), String> {
        let wait = record.due.duration_since(record.parked).unwrap_or_default();
        let call = self
            .call("park")
            .arg(&record.key)
            .arg(record.applied)
            .arg(wait.as_secs_f64());
        let json = record.to_json()?;
        let largest = (self.redis.timeout().as_secs_f64() * THROUGHPUT) as usize;
        if json.len() > largest {
            return Err(format!(
                "its letter has {} bytes, and the Redis `timeout` allows for {largest}",
                json.len()
            ));
        }
        // A large letter takes several turns, which bounds the bytes that other calls wait behind.
        let _turns = self
            .calls
            .acquire_many((1 + json.len() / (32 << 10)).min(AT_ONCE) as u32)
            .await;
        self.redis
            .try_run(call.arg(json))
            .await
            .map(drop)
            .map_err(unavailable)
    }

    pub(super) async fn ack(&self, key: &str, count: u32) -> Result<(), String> {
        self.run(self.call("ack").arg(key).arg(count))
            .await
            .map(drop)
    }

    pub(super) async fn len(&self) -> Result<usize, String> {
        Ok(self.run(self.call("len")).await?.number(0) as usize)
    }

    pub(super) async fn claim(&self, cursor: &mut Cursor) -> Result<Option<Letter>, String> {
        loop {
            let call = self.call("claim");
            let held = self.redis.hold(&call);
            let call = call
                .arg(held.id())
                .arg(&cursor.ids.0)
                .arg(&cursor.ids.1)
                .arg(cursor.include_applied)
                .arg(cursor.include_early);
            let reply = self.run(call).await?;
            cursor.ids = (reply.text(1).to_owned(), reply.text(2).to_owned());
            match (reply.text(0), StoredLine::parse(reply.text(6).as_bytes())) {
                ("letter", Ok(StoredLine::Letter(mut record))) => {
                    // The entry's own fields are kept by Redis, on Redis's clock.
                    (record.count, record.applied) =
                        (reply.number(3) as u32, reply.text(4) == "true");
                    record.due = UNIX_EPOCH
                        + Duration::from_millis((reply.number(5).min(1e11) * 1000.0) as u64);
                    return Letter::new(*record, held).map(Some);
                }
                ("letter", unreadable) => {
                    let (event, cause) = ("dead_letter_damaged", unreadable.err());
                    tracing::error!(target: "tower_egress", event, entry = reply.text(1), cause, "kept an entry that cannot be read");
                }
                ("more", _) => held.forget(),
                _ => {
                    held.forget();
                    return Ok(None);
                }
            }
        }
    }
}

fn unavailable(cause: String) -> String {
    format!("the dead-letter queue's Redis is unavailable: {cause}")
}
