//! Recognizes an API's rate limit that has another status than 429.

use http::{header::RETRY_AFTER, response::Parts};

use super::signature::holds;
use crate::text::charset::media_type;

pub(super) const RULE: &str = "api-rate-limit";

/// An error is short. A longer document may only quote one.
const MAX_LENGTH: usize = 2048;
/// How an error starts, in lower case and with only its letters.
const ERROR_STARTS: [&str; 4] = [
    "error",
    "datanullerror",
    "okfalseerror",
    "successfalseerror",
];
/// What its text has, as `words` writes it.
const WORDS: [&str; 6] = [
    " rate limit",
    " ratelimit",
    " too many requests",
    " throttled",
    " maxlag",
    " max lag",
];

/// Whether the body is a JSON error that speaks of a rate limit, or that comes with a wait.
pub(super) fn is_api_limit(head: &Parts, body: &[u8]) -> bool {
    let is_json = || media_type(&head.headers).is_some_and(|name| name.contains("json"));
    if body.len() > MAX_LENGTH || !is_json() {
        return false;
    }
    let letters = body.iter().filter(|byte| byte.is_ascii_alphabetic());
    let letters: Vec<u8> = letters.map(u8::to_ascii_lowercase).collect();
    let text = words(body);
    let names_a_limit = WORDS.iter().any(|word| holds(&text, word));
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

/// The words of a document's string values, in lower case, each after one space. A name such as
/// `rate_limit` only reports a quota.
fn words(body: &[u8]) -> Vec<u8> {
    let mut words = Vec::new();
    let mut parts = body.split(|byte| *byte == b'"').skip(1);
    while let Some((text, after)) = parts.next().zip(parts.next()) {
        if after.trim_ascii_start().starts_with(b":") {
            continue;
        }
        let is_one_word = |one: &u8, next: &u8| {
            one.is_ascii_alphabetic()
                && (next.is_ascii_lowercase()
                    || one.is_ascii_uppercase() && next.is_ascii_uppercase())
        };
        for word in text
            .chunk_by(is_one_word)
            .filter(|it| it[0].is_ascii_alphabetic())
        {
            words.push(b' ');
            words.extend(word.to_ascii_lowercase());
        }
    }
    words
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_words_in_a_value_name_a_limit() {
        let response = http::Response::builder()
            .status(403)
            .header("content-type", "application/json");
        let (head, ()) = response.body(()).unwrap().into_parts();
        for (body, expected) in [
            (r#"{"reason":"userRateLimitExceeded"}"#, true),
            (r#"{"type":"RATE_LIMITED"}"#, true),
            (r#"{"message":"Too Many Requests."}"#, true),
            (r#"{"error":"bitrate limit is 320"}"#, false),
            (
                r#"{"message":"Forbidden","rate_limit":{"remaining":59}}"#,
                false,
            ),
        ] {
            assert_eq!(is_api_limit(&head, body.as_bytes()), expected, "{body}");
        }
    }
}
