//! Which exit a request is sent from: leases, sessions, pools, cookies, credentials and flows.

pub(crate) mod chain;
#[cfg(feature = "cookies")]
mod cookie_date;
pub(crate) mod credentials;
pub(crate) mod exit;
pub(crate) mod exit_state;
pub(crate) mod flow;
pub(crate) mod flow_run;
#[cfg_attr(not(feature = "cookies"), path = "no_jar.rs")]
pub(crate) mod jar;
pub(crate) mod lease;

pub(crate) mod pool;
pub(crate) mod readiness;
pub(crate) mod session;
pub(crate) mod session_id;
