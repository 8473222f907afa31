//! Classifies Redis's errors.

use std::fmt;

use redis::RedisError;

/// Why a call has no reply.
pub(super) enum Failure {
    /// The script itself failed, which says nothing about other keys.
    Script(String),
    /// The server is unusable for now.
    Server(String),
}

impl From<RedisError> for Failure {
    fn from(error: RedisError) -> Self {
        let text = error.to_string();
        let in_script = text.contains("user_script") || text.contains("WRONGTYPE");
        let forbidden = ["ACL", "NOPERM", "executing the script"]
            .iter()
            .any(|sign| text.contains(sign));
        if in_script && !forbidden && !is_outage(&error) {
            Self::Script(text)
        } else {
            Self::Server(text)
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Script(cause) | Self::Server(cause)) = self;
        f.write_str(cause)
    }
}

/// Whether the failure is temporary, rather than a configuration error.
pub(super) fn is_outage(error: &RedisError) -> bool {
    const CODES: [&str; 7] = [
        "LOADING",
        "BUSY",
        "OOM",
        "READONLY",
        "MISCONF",
        "MASTERDOWN",
        "NOREPLICAS",
    ];
    // Redis 6 wraps a script's error in text of its own, which hides the code.
    const TEXTS: [&str; 6] = [
        "unreachable",
        "No route to host",
        "max number of clients",
        "OOM",
        "READONLY",
        "MISCONF",
    ];
    let text = error.to_string();
    // A TCP proxy with no server behind it accepts a connection, and then drops it.
    error.is_connection_dropped()
        || error.is_connection_refusal()
        || error.is_timeout()
        || error.is_cluster_error()
        || error.code().is_some_and(|code| CODES.contains(&code))
        || TEXTS.iter().any(|cause| text.contains(cause))
}
