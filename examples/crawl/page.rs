//! How a response's body is written to the output.

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, header::CONTENT_TYPE};
use serde_json::Value;
use tower_egress::text;

/// A content type with one of these in it is text.
const TEXT_TYPES: [&str; 6] = ["text/", "json", "/xml", "+xml", "javascript", "urlencoded"];

/// Adds `body` if the body is text, and `body_base64` if `body` is missing or lossy.
///
/// So a page with bytes that are invalid in its charset has both, and nothing is lost.
pub fn add_body(line: &mut Value, headers: &HeaderMap, body: &[u8]) {
    let is_text_type = headers.get(CONTENT_TYPE).map(|value| {
        let value = String::from_utf8_lossy(value.as_bytes()).to_lowercase();
        TEXT_TYPES.iter().any(|part| value.contains(part))
    });
    let text = text::decode(headers, body);
    // With no type, a charset that was guessed may have been guessed for bytes that are no text.
    let is_guess = is_text_type.is_none() && str::from_utf8(body).is_err();
    let is_clean = !is_guess && !text.contains(['\0', char::REPLACEMENT_CHARACTER]);
    if is_clean || is_text_type.unwrap_or_else(|| !text.contains('\0')) {
        line["body"] = text.into();
    }
    if !is_clean || is_text_type == Some(false) {
        line["body_base64"] = STANDARD.encode(body).into();
    }
}
