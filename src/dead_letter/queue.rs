use std::{path::PathBuf, sync::Arc};

use parking_lot::Mutex;

use super::{
    file::FileQueue,
    ledger::{Cursor, Ledger},
    letter::{Letter, Record},
};
use crate::{Error, ErrorKind, util::opaque_debug};

/// The most letters that an in-memory queue holds, so that a long outage cannot exhaust memory.
const MEMORY_CAPACITY: usize = 100_000;

/// A queue of parked requests. Clones are handles to the same queue.
///
/// When the queue's storage fails, its methods return [`ErrorKind::Storage`], with the cause.
#[derive(Clone)]
pub struct DeadLetterQueue(Arc<Backend>);

opaque_debug!(DeadLetterQueue);

enum Backend {
    Memory(Mutex<Ledger<Record>>),
    File(FileQueue),
    #[cfg(feature = "redis")]
    Redis(super::redis::RedisQueue),
}

fn storage_error(why: String) -> Error {
    Error::local(ErrorKind::Storage, why)
}

impl DeadLetterQueue {
    /// A queue that ends with the process. It holds up to 100,000 letters.
    pub fn memory() -> Self {
        Self(Arc::new(Backend::Memory(Mutex::default())))
    }

    /// A queue in a JSON Lines file, which is created if it is missing.
    ///
    /// A torn last line is skipped, with a warning. Any other line that cannot be read is reported
    /// and kept; see [`damaged`](Self::damaged). `PATH.lock` keeps out a second process.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] if the file cannot be opened, or is open already.
    pub async fn file(path: impl Into<PathBuf>) -> Result<Self, Error> {
        let file = FileQueue::open(path.into()).await.map_err(Error::config)?;
        Ok(Self(Arc::new(Backend::File(file))))
    }

    /// The fleet's queue with this `name`, on a Redis stream. Several workers can replay it without
    /// taking the same letter. It is as durable as the server's persistence settings make it.
    ///
    /// A letter can have 2 MiB for each second of the handle's
    /// [`timeout`](crate::RedisBuilder::timeout), so 512 KiB by default. A larger one is not parked.
    #[cfg(feature = "redis")]
    pub fn redis(redis: &crate::Redis, name: &str) -> Self {
        let queue = super::redis::RedisQueue::new(redis, name);
        Self(Arc::new(Backend::Redis(queue)))
    }

    /// Starts a pass over the letters that are due, oldest first.
    pub fn replay(&self) -> Replay {
        Replay {
            queue: self.clone(),
            cursor: Cursor::default(),
        }
    }

    /// Removes a letter whose work is done. If it has been parked again since it was taken, it stays.
    ///
    /// # Errors
    ///
    /// If the storage fails. The letter may then be replayed again.
    pub async fn ack(&self, letter: &Letter) -> Result<(), Error> {
        let key = letter.key().to_owned();
        let count = letter.count();
        tracing::debug!(target: "tower_egress", key, count, "acknowledging a dead letter");
        match &*self.0 {
            Backend::Memory(ledger) => ledger.lock().ack(&key, count),
            Backend::File(file) => file
                .run(move |journal| journal.ack(key, count))
                .await
                .map_err(storage_error)?,
            #[cfg(feature = "redis")]
            Backend::Redis(redis) => redis.ack(&key, count).await.map_err(storage_error)?,
        }
        Ok(())
    }

    /// Returns how many letters there are, due or not.
    ///
    /// # Errors
    ///
    /// If the storage fails.
    #[allow(clippy::len_without_is_empty)]
    pub async fn len(&self) -> Result<usize, Error> {
        match &*self.0 {
            Backend::Memory(ledger) => Ok(ledger.lock().len()),
            Backend::File(file) => file
                .run(|journal| Ok(journal.len()))
                .await
                .map_err(storage_error),
            #[cfg(feature = "redis")]
            Backend::Redis(redis) => redis.len().await.map_err(storage_error),
        }
    }

    /// Returns how many lines of a file could not be read. Other queues return 0.
    ///
    /// # Errors
    ///
    /// If the storage fails.
    pub async fn damaged(&self) -> Result<usize, Error> {
        let Backend::File(file) = &*self.0 else {
            return Ok(0);
        };
        file.run(|journal| Ok(journal.damaged()))
            .await
            .map_err(storage_error)
    }

    pub(super) async fn park(&self, mut record: Record) -> Result<(), String> {
        tracing::debug!(target: "tower_egress", key = record.key, kind = record.kind, "parking a request");
        match &*self.0 {
            Backend::Memory(ledger) => {
                let mut ledger = ledger.lock();
                if ledger.len() >= MEMORY_CAPACITY && !ledger.contains(&record.key) {
                    return Err(format!(
                        "the queue in memory is full, at {MEMORY_CAPACITY} letters"
                    ));
                }
                ledger.carry_over(&mut record);
                ledger.put(&record, record.clone());
                Ok(())
            }
            Backend::File(file) => file.run(|journal| journal.park(record)).await,
            #[cfg(feature = "redis")]
            Backend::Redis(redis) => redis.park(record).await,
        }
    }
}

/// One pass over a queue. It ends with the letters that were there at its first
/// [`next`](Self::next), so a letter that fails again is not returned twice.
#[derive(Debug)]
#[must_use]
pub struct Replay {
    queue: DeadLetterQueue,
    cursor: Cursor,
}

impl Replay {
    /// Whether to take letters that [may have been applied](Letter::may_have_been_applied) too.
    /// Off by default.
    pub fn include_applied(mut self, include: bool) -> Self {
        self.cursor.include_applied = include;
        self
    }

    /// Whether to take letters that are not due yet too, as after fixing a password.
    /// Off by default.
    pub fn include_early(mut self, include: bool) -> Self {
        self.cursor.include_early = include;
        self
    }

    /// Returns the next letter that is due, and that no other replay has taken.
    ///
    /// # Errors
    ///
    /// If the storage fails. The call can be made again.
    pub async fn next(&mut self) -> Result<Option<Letter>, Error> {
        let letter = match &*self.queue.0 {
            Backend::Memory(ledger) => {
                let claimed = ledger
                    .lock()
                    .claim(&mut self.cursor)
                    .map(|(record, claim)| (record.clone(), claim));
                claimed
                    .map(|(record, claim)| Letter::new(record, claim))
                    .transpose()
            }
            Backend::File(file) => {
                let mut cursor = self.cursor.clone();
                let claim = file.run(move |journal| Ok((journal.claim(&mut cursor)?, cursor)));
                let (letter, cursor) = claim.await.map_err(storage_error)?;
                self.cursor = cursor;
                Ok(letter)
            }
            #[cfg(feature = "redis")]
            Backend::Redis(redis) => redis.claim(&mut self.cursor).await,
        };
        let letter = letter.map_err(storage_error)?;
        if let Some(letter) = &letter {
            tracing::debug!(target: "tower_egress", key = letter.key(), "claimed a dead letter for replay");
        }
        Ok(letter)
    }
}
