//! What a message's head says of how its body is coded, and of where it ends.

use http::{
    HeaderMap, HeaderName, HeaderValue, Version,
    header::{
        ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, RANGE, TRANSFER_ENCODING,
    },
    response::Parts,
};

/// What `DecodeLayer` asks for, as tower-http's `DecompressionLayer` does.
pub(crate) const ALL_CODINGS: HeaderValue = HeaderValue::from_static("zstd,gzip,deflate,br");

/// The codings that a header lists, over all of its lines. `identity` is skipped.
pub(crate) fn codings(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    let names = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    names
        .map(<[u8]>::trim_ascii)
        .filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case(b"identity"))
}

/// Whether a name in `Content-Encoding` is a server's mistake that leaves the body as it is, such as
/// a charset or a type. Any other unknown name may be a compression.
pub(crate) fn names_no_coding(name: &str) -> bool {
    const MISTAKES: [&str; 11] = [
        "", "identity", "none", "null", "plain", "text", "raw", "binary", "7bit", "8bit", "chunked",
    ];
    MISTAKES.iter().any(|it| name.eq_ignore_ascii_case(it))
        || name.contains(['/', '='])
        || encoding_rs::Encoding::for_label(name.as_bytes()).is_some()
}

/// Whether a message has either of the headers that name codings.
pub(crate) fn names_codings(headers: &HeaderMap) -> bool {
    let is_about_codings =
        |name: &HeaderName| name == CONTENT_ENCODING || name == TRANSFER_ENCODING;
    headers.keys().any(is_about_codings)
}

pub(crate) fn is_chunked(coding: &[u8]) -> bool {
    coding.eq_ignore_ascii_case(b"chunked")
}

/// Whether `chunked` is the last transfer coding, which is when an HTTP client undoes it.
pub(crate) fn ends_chunked(headers: &HeaderMap) -> bool {
    let line = headers.get_all(TRANSFER_ENCODING).iter().next_back();
    let last = line.and_then(|line| line.as_bytes().rsplit(|byte| *byte == b',').next());
    last.is_some_and(|name| is_chunked(name.trim_ascii()))
}

/// Fails if the body still has a transfer coding, which no caller would know to undo.
pub(crate) fn check_transfer_coding(headers: &HeaderMap) -> Result<(), String> {
    for coding in codings(headers, TRANSFER_ENCODING) {
        if !is_chunked(coding) {
            let coding = String::from_utf8_lossy(coding);
            return Err(format!("its Transfer-Encoding {coding:?} was not decoded"));
        }
        if !ends_chunked(headers) {
            return Err("`chunked` is not the last of its Transfer-Encoding".to_owned());
        }
    }
    Ok(())
}

/// Whether only the end of the connection marks the end of the body.
pub(crate) fn ends_with_connection(head: &Parts) -> bool {
    head.version <= Version::HTTP_11
        && !head.headers.contains_key(CONTENT_LENGTH)
        && !ends_chunked(&head.headers)
}

/// Makes a request with `Range` ask for no coding, unless it names one: a part of a compressed
/// stream cannot be decoded. Returns whether the request has `Range`.
pub(crate) fn ask_for_plain_range(headers: &mut HeaderMap) -> bool {
    let has_range = headers.contains_key(RANGE);
    if has_range && !headers.contains_key(ACCEPT_ENCODING) {
        tracing::trace!(target: "tower_egress", "a range is asked for with no coding");
        let identity = HeaderValue::from_static("identity");
        headers.try_insert(ACCEPT_ENCODING, identity).ok();
    }
    has_range
}

/// Whether a response holds all of its resource, if its `Content-Range` says.
pub(crate) fn is_whole_range(headers: &HeaderMap) -> Option<bool> {
    let value = headers.get(CONTENT_RANGE)?.to_str().ok()?;
    let (range, length) = value.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let number = |text: &str| text.trim().parse::<u64>().ok();
    Some(number(first)? == 0 && number(last)?.checked_add(1) == number(length))
}

/// Adds `Content-Length: 0` to an empty POST, PUT or PATCH. hyper sends none, and many servers
/// answer 411.
#[cfg(any(feature = "reqwest", feature = "rustls", feature = "tower-http"))]
pub(crate) fn declare_empty_body<B: http_body::Body>(request: &mut http::Request<B>) {
    use http::Method;

    let expects_body = matches!(
        *request.method(),
        Method::POST | Method::PUT | Method::PATCH
    );
    if expects_body && request.body().is_end_stream() {
        let headers = request.headers_mut();
        headers.remove(TRANSFER_ENCODING);
        headers.try_insert(CONTENT_LENGTH, 0.into()).ok();
    }
}
