//! Reads waits from headers.

use std::time::{Duration, SystemTime};

use http::{
    HeaderMap,
    header::{DATE, RETRY_AFTER},
};

use crate::util::time::{FOREVER, seconds};

/// The longest wait that `Retry-After` asks for. Zero, past and unreadable values ask for none.
pub(crate) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let read = |text: &str| match date(text) {
        Some(date) => until(date, headers),
        // An intermediary may have joined repeated headers with commas.
        None => text
            .split(',')
            .map(number)
            .try_fold(0.0, |most, n| Some(n?.max(most)))
            .map(seconds),
    };
    let values = headers.get_all(RETRY_AFTER).iter();
    values
        .filter_map(|value| read(value.to_str().ok()?))
        .filter(|wait| !wait.is_zero())
        .max()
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
