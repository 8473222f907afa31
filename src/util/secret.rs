//! Which headers hold credentials. Redirects, dead letters and `Debug` all go by this.

use http::{HeaderName, HeaderValue};

/// A header whose name contains one of these probably holds a credential.
const WORDS: [&str; 12] = [
    "auth",
    "bearer",
    "cookie",
    "credential",
    "csrf",
    "jwt",
    "key",
    "password",
    "secret",
    "session",
    "signature",
    "token",
];

/// These have such a word, and only identify a request.
const EXCEPTIONS: [&str; 3] = ["idempotency-key", "x-idempotency-key", "sec-websocket-key"];

/// Whether a header probably holds a credential: it is [marked as sensitive](HeaderValue::set_sensitive),
/// or its name has a word such as `auth`, `cookie`, `key` or `token`.
pub fn is_credential(name: &HeaderName, value: &HeaderValue) -> bool {
    value.is_sensitive() || names_credential(name.as_str())
}

/// `name` is in lower case.
pub(crate) fn names_credential(name: &str) -> bool {
    WORDS.iter().any(|word| name.contains(word)) && !EXCEPTIONS.contains(&name)
}
