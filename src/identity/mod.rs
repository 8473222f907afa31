//! Which exit a request is sent from: leases, sessions, credentials and flows.

pub(crate) mod credentials;
pub(crate) mod flow;
pub(crate) mod lease;
pub(crate) mod session;
