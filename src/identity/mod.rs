//! Which exit a request is sent from: leases, sessions, credentials and flows.

pub(crate) mod credentials;
pub(crate) mod exit;
pub(crate) mod flow;
pub(crate) mod flow_run;
pub(crate) mod lease;
pub(crate) mod session;
pub(crate) mod session_id;
pub(crate) mod strikes;
