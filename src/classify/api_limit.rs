//! Recognizes an API's rate limit that has another status than 429.

use http::{header::RETRY_AFTER, response::Parts};

use super::signature::holds;
use crate::text::charset::media_type;

pub(super) const RULE: &str = "api-rate-limit";

/// An error is short. A longer document may only quote one.
const MAX_LENGTH: usize = 2048;
/// In these two lists, a body is in lower case, and has only its letters.
const ERROR_STARTS: [&str; 4] = [
    "error",
    "datanullerror",
    "okfalseerror",
    "successfalseerror",
];
const WORDS: [&str; 4] = ["ratelimit", "toomanyrequests", "throttled", "maxlag"];

/// Whether the body is a JSON error that speaks of a rate limit, or that comes with a wait.
pub(super) fn is_api_limit(head: &Parts, body: &[u8]) -> bool {
    let is_json = || media_type(&head.headers).is_some_and(|name| name.contains("json"));
    if body.len() > MAX_LENGTH || !is_json() {
        return false;
    }
    let letters = body.iter().filter(|byte| byte.is_ascii_alphabetic());
    let letters: Vec<u8> = letters.map(u8::to_ascii_lowercase).collect();
    let names_a_limit = WORDS.iter().any(|word| holds(&letters, word));
    match head.status.as_u16() {
        400 | 403 | 503 => names_a_limit,
        200 => {
            is_error(&letters)
                && (names_a_limit || head.headers.contains_key(RETRY_AFTER))
                && has_error_value(body)
        }
        _ => false,
    }
}

fn is_error(letters: &[u8]) -> bool {
    ERROR_STARTS
        .iter()
        .any(|start| letters.starts_with(start.as_bytes()))
}

/// Many APIs send `"error": null` or `"errors": []` with their data.
fn has_error_value(body: &[u8]) -> bool {
    let compact: Vec<u8> = body
        .iter()
        .copied()
        .filter(|it| !it.is_ascii_whitespace())
        .collect();
    let errors = [r#""error":{""#, r#""errors":[{"#, r#""errors":[""#];
    let has_message = holds(&compact, r#""error":""#) && !holds(&compact, r#""error":"""#);
    has_message || errors.iter().any(|error| holds(&compact, error))
}
