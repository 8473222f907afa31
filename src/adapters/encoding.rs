//! Spellings of `Content-Encoding`.

use http::{HeaderValue, Response, header::CONTENT_ENCODING};

/// Rewrites a `Content-Encoding` such as `GZIP` or `x-gzip` to the spelling that tower-http's
/// `DecompressionLayer` knows.
///
/// `GatewayClient` does this already. Around another transport, put
/// `.map_response(normalize_encoding)`.
pub fn normalize_encoding<B>(mut response: Response<B>) -> Response<B> {
    if let Some(value) = response.headers_mut().get_mut(CONTENT_ENCODING) {
        let names = value.to_str().unwrap_or_default().split(',').map(str::trim);
        let mut names = names.filter(|name| !name.eq_ignore_ascii_case("identity"));
        let known = [
            ("x-gzip", "gzip"),
            ("gzip", "gzip"),
            ("deflate", "deflate"),
            ("br", "br"),
            ("zstd", "zstd"),
        ];
        if let (Some(name), None) = (names.next(), names.next())
            && let Some((_, normal)) = known
                .iter()
                .find(|(alias, _)| name.eq_ignore_ascii_case(alias))
        {
            *value = HeaderValue::from_static(normal);
        }
    }
    response
}
