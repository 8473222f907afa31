//! Where the layers keep their state: tables in memory, and a fleet's Redis.
//!
//! # Where state lives
//!
//! Each decision is a pure function of events and time, with unit tests beside it.
//!
//! | state | source | in a fleet |
//! | --- | --- | --- |
//! | the pace | `limit/pace/` | shared by compare-and-set |
//! | a route's health | `breaker/health/` | the same |
//! | the retry budgets | `retry/budget.rs` | the same |
//! | the gateway's state and connection limit | `gateway/health/`, `gateway/capacity.rs` | each worker has its own |
//! | slots, spacing, pauses and the quota | `limit/gate.rs` | enforced by the Lua in `limit/fleet/` |
//!
//! `store/replica.rs` does the sharing. Only the gate exists twice, since it must be atomic on a
//! request's path, and `limit/fleet/parity.rs` feeds the same random events to both. Without the
//! `redis` feature the handle is an uninhabited type, and the compiler removes those paths.
//!
//! State lives in a `store::Table`, a map that evicts entries as it grows. A closure runs under its
//! lock, so it must not call out of the crate, log, or wake a task. A future that has not been polled
//! holds no slot.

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
