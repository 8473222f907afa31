//! What the ready-made clients send in a request's head, and accept in a response's.

use http::{
    HeaderMap, HeaderValue,
    header::{ACCEPT, USER_AGENT},
};

/// hyper sets aside 64 bytes for each of these, for every HTTP/1 response. The module docs give users
/// the same number.
#[cfg(any(feature = "reqwest", feature = "rustls"))]
pub(super) const MAX_HEADER_LINES: usize = 4000;

pub(super) const NAME: &str = concat!("tower-egress/", env!("CARGO_PKG_VERSION"));

/// Adds the headers without which many firewalls refuse a request.
pub(super) fn add_defaults(headers: &mut HeaderMap) {
    for (name, value) in [(ACCEPT, "*/*"), (USER_AGENT, NAME)] {
        if !headers.contains_key(&name) {
            // This fails only for a map of some 25,000 headers, which no site accepts.
            headers
                .try_insert(name, HeaderValue::from_static(value))
                .ok();
        }
    }
}
