//! Spellings of `Content-Encoding`.

use http::{HeaderValue, Response, header::CONTENT_ENCODING};

/// Each accepted spelling, compared without case, and the one that tower-http knows.
const SPELLINGS: [(&str, &str); 5] = [
    ("x-gzip", "gzip"),
    ("gzip", "gzip"),
    ("deflate", "deflate"),
    ("br", "br"),
    ("zstd", "zstd"),
];

/// Rewrites a `Content-Encoding` such as `GZIP` or `x-gzip` to the spelling that tower-http's
/// `DecompressionLayer` knows.
///
/// `GatewayClient` does this already. Around another transport, put
/// `.map_response(normalize_encoding)`.
pub fn normalize_encoding<B>(mut response: Response<B>) -> Response<B> {
    if let Some(value) = response.headers_mut().get_mut(CONTENT_ENCODING)
        && let Some(encoding) = canonical_name(value)
    {
        tracing::trace!(target: "tower_egress", encoding, "normalized Content-Encoding");
        *value = HeaderValue::from_static(encoding);
    }
    response
}

/// Returns the usual spelling, if the header names exactly one encoding and it is a known one.
fn canonical_name(value: &HeaderValue) -> Option<&'static str> {
    let mut names = value
        .to_str()
        .ok()?
        .split(',')
        .map(str::trim)
        .filter(|name| !name.eq_ignore_ascii_case("identity"));
    let name = names.next()?;
    if names.next().is_some() {
        return None;
    }
    let (_, canonical) = SPELLINGS
        .iter()
        .find(|(spelling, _)| name.eq_ignore_ascii_case(spelling))?;
    Some(canonical)
}
