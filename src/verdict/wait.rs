//! Reads waits from headers.

use std::time::{Duration, SystemTime};

use http::{
    HeaderMap,
    header::{DATE, RETRY_AFTER},
};

use crate::util::time::{FOREVER, seconds};

/// A header whose name ends in this states a wait in milliseconds. It is finer than a `Retry-After`
/// beside it.
const IN_MILLISECONDS: &str = "retry-after-ms";

/// The longest wait that the headers ask for. Zero, past and unreadable values ask for none.
pub(crate) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let in_milliseconds = headers
        .iter()
        .filter(|(name, _)| name.as_str().ends_with(IN_MILLISECONDS))
        .filter_map(|(_, value)| Some(seconds(number(value.to_str().ok()?)? / 1000.0)));
    let standard = headers
        .get_all(RETRY_AFTER)
        .iter()
        .filter_map(|value| read_retry_after(value.to_str().ok()?, headers));
    longest(in_milliseconds).or_else(|| longest(standard))
}

fn longest(waits: impl Iterator<Item = Duration>) -> Option<Duration> {
    waits.filter(|wait| !wait.is_zero()).max()
}

fn read_retry_after(text: &str, headers: &HeaderMap) -> Option<Duration> {
    if let Some(date) = date(text) {
        return until(date, headers);
    }
    // An intermediary may have joined repeated headers with commas.
    let waits: Option<Vec<_>> = text.split(',').map(number).collect();
    waits?.into_iter().map(seconds).max()
}

/// A decimal number, which may have a sign, a fraction and an exponent. Never NaN.
pub(super) fn number(text: &str) -> Option<f64> {
    text.trim()
        .parse()
        .ok()
        .filter(|_| text.contains(|c: char| c.is_ascii_digit()))
}

/// Any of HTTP's three date forms, with `UTC` or `+0000` accepted for `GMT`.
pub(super) fn date(text: &str) -> Option<SystemTime> {
    let text = text.trim();
    match text
        .strip_suffix("UTC")
        .or_else(|| text.strip_suffix("+0000"))
    {
        Some(start) => httpdate::parse_http_date(&format!("{start}GMT")).ok(),
        None => httpdate::parse_http_date(text).ok(),
    }
}

/// The time left until `then` on the server's clock, which ours need not agree with.
pub(super) fn until(then: SystemTime, headers: &HeaderMap) -> Option<Duration> {
    let now = headers
        .get(DATE)
        .and_then(|value| date(value.to_str().ok()?));
    then.duration_since(now.unwrap_or_else(SystemTime::now))
        .ok()
        .map(|wait| wait.min(FOREVER))
}
