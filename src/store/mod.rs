//! Where the layers keep their state: tables in memory, and a fleet's Redis.

#[cfg(not(feature = "redis"))]
mod alone;
mod census;
#[cfg(feature = "redis")]
pub(crate) mod redis;
pub(crate) mod replica;
#[cfg_attr(not(feature = "redis"), allow(dead_code))]
mod script;
mod table;

#[cfg(not(feature = "redis"))]
pub(crate) use self::alone::{Fleet, Held, Mailbox, Stored};
#[cfg(feature = "redis")]
pub(crate) use self::redis::{Held, Mailbox, Redis as Fleet, Stored};
pub(crate) use self::{
    census::Census,
    script::{Call, KeyType, Reply, Script},
    table::{Entry, Retention, Table},
};

/// A span in which this worker has neither lost Redis nor reset a key. What it stored in an earlier
/// epoch may be gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "redis"), allow(dead_code))]
pub(crate) struct Epoch(u64);
