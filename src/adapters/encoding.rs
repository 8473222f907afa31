//! Rewrites a response's head into the forms that tower-http's layers know.

use http::{
    HeaderMap, HeaderValue, Response,
    header::{CONTENT_ENCODING, LOCATION, TRANSFER_ENCODING},
};
use percent_encoding::{CONTROLS, percent_encode};

use crate::util::framing::{codings, ends_chunked, is_chunked, names_codings};

/// Each accepted spelling, compared case-insensitively, and the one that tower-http knows.
const SPELLINGS: [(&str, &str); 5] = [
    ("x-gzip", "gzip"),
    ("gzip", "gzip"),
    ("deflate", "deflate"),
    ("br", "br"),
    ("zstd", "zstd"),
];

/// Rewrites the encodings in a response's head into the forms that tower-http's layers know.
///
/// - `Content-Encoding` becomes one line, with `gzip` for a spelling such as `GZIP` or `x-gzip`.
/// - A compression that `Transfer-Encoding` names moves to `Content-Encoding`.
/// - A redirect's `Location` that is not UTF-8 is percent-encoded, byte for byte.
///
/// `GatewayClient` and `DecodeLayer` do this already. With neither, put
/// `.map_response(normalize_encoding)` around the transport.
pub fn normalize_encoding<B>(mut response: Response<B>) -> Response<B> {
    let is_redirect = response.status().is_redirection();
    let headers = response.headers_mut();
    if names_codings(headers) {
        move_transfer_codings(headers);
        respell_content_codings(headers);
    }
    if is_redirect {
        escape_location(headers);
    }
    response
}

fn usual_spelling(name: &[u8]) -> Option<&'static str> {
    let is_named = |(spelling, _): &&(&str, &str)| name.eq_ignore_ascii_case(spelling.as_bytes());
    SPELLINGS.iter().find(is_named).map(|(_, usual)| *usual)
}

/// A coding that cannot be decoded is left in place, for `ClassifyLayer` to reject.
fn move_transfer_codings(headers: &mut HeaderMap) {
    if codings(headers, TRANSFER_ENCODING).all(is_chunked) {
        return;
    }
    let chunked = ends_chunked(headers);
    let mut names: Vec<_> = codings(headers, TRANSFER_ENCODING).collect();
    if chunked {
        names.pop();
    }
    let Some(moved): Option<Vec<_>> = names.into_iter().map(usual_spelling).collect() else {
        return;
    };
    for coding in moved {
        tracing::debug!(target: "tower_egress", coding, "a transfer coding counts as the content's");
        let coding = HeaderValue::from_static(coding);
        if headers.try_append(CONTENT_ENCODING, coding).is_err() {
            return;
        }
    }
    headers.remove(TRANSFER_ENCODING);
    if chunked {
        let chunked = HeaderValue::from_static("chunked");
        headers.try_insert(TRANSFER_ENCODING, chunked).ok();
    }
}

/// tower-http reads only the first line, and then removes them all.
fn respell_content_codings(headers: &mut HeaderMap) {
    let mut lines = headers.get_all(CONTENT_ENCODING).iter();
    let is_usual = |line: &HeaderValue| SPELLINGS.iter().any(|(_, usual)| line == usual);
    if lines.next().is_none_or(is_usual) && lines.next().is_none() {
        return;
    }
    let names: Vec<_> = codings(headers, CONTENT_ENCODING)
        .map(|name| usual_spelling(name).map_or(name, str::as_bytes))
        .collect();
    if !names.is_empty()
        && let Ok(line) = HeaderValue::from_bytes(&names.join(&b", "[..]))
    {
        tracing::trace!(target: "tower_egress", ?line, "normalized Content-Encoding");
        headers.try_insert(CONTENT_ENCODING, line).ok();
    }
}

fn escape_location(headers: &mut HeaderMap) {
    if let Some(location) = headers.get_mut(LOCATION)
        && str::from_utf8(location.as_bytes()).is_err()
        && let Ok(escaped) = percent_encode(location.as_bytes(), CONTROLS)
            .to_string()
            .try_into()
    {
        tracing::debug!(target: "tower_egress", "escaped a Location that is not UTF-8");
        *location = escaped;
    }
}
