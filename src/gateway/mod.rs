//! The gateway: its address, the account's login, and the account's state.

pub(crate) mod account;
pub(crate) mod address;
pub(crate) mod answer;
pub(crate) mod blame;
mod capacity;
pub(crate) mod cause;
pub(crate) mod endpoints;
pub(crate) mod health;
pub(crate) mod login;
pub(crate) mod meter;
pub(crate) mod parse;
pub(crate) mod pass;
pub(crate) mod password;
pub(crate) mod plan;
mod queue;
pub(crate) mod recent;
pub(crate) mod spend;
pub(crate) mod standing;
pub(crate) mod status;
pub(crate) mod targets;
pub(crate) mod template;
