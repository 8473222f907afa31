//! Where the layers keep their state: tables in memory, and scripts on a fleet's Redis.

#[cfg(not(feature = "redis"))]
mod alone;
#[cfg(feature = "redis")]
pub(crate) mod redis;
#[cfg_attr(not(feature = "redis"), allow(dead_code))]
mod script;
mod table;

#[cfg(not(feature = "redis"))]
pub(crate) use self::alone::{Fleet, Held};
#[cfg(feature = "redis")]
pub(crate) use self::redis::{Held, Redis as Fleet};
pub(crate) use self::{
    script::{Call, Reply, Script},
    table::{Entry, Key, Retention, Table},
};
