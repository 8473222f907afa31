//! What the layers know about one attempt.

pub(crate) mod repeat;
pub(crate) mod trail;
