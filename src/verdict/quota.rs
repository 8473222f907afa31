//! The waits and quotas that a response's headers state.

use std::{
    cmp::Reverse,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use http::{
    HeaderMap,
    header::{AGE, DATE, RETRY_AFTER},
};
use jiff::{SignedDuration, Timestamp};

use crate::util::time::{FOREVER, seconds};

/// A reset from this number up is in seconds since 1970, and not seconds to wait.
const EPOCH_SECONDS: f64 = 1e9;
/// From this number up, it is in milliseconds since 1970.
const EPOCH_MILLISECONDS: f64 = 1e12;
/// In seconds since 1970. A later time might not fit the system's clock.
const LATEST: f64 = 1e11;
/// What can follow `reset` in a header's name, the most exact first.
const RESET_SUFFIXES: [&str; 4] = ["-after-ms", "-ms", "-after", ""];

/// How many more requests a site will take, and when that starts over.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quota {
    pub(crate) remaining: u32,
    pub(crate) reset: Option<Duration>,
}

impl Quota {
    /// The tightest quota that the headers state.
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        let mut quotas = Vec::new();
        for (name, value) in rate_limit_headers(headers) {
            if name == "ratelimit" {
                quotas.extend(Self::in_fields(value, headers));
            } else if name.contains("remaining") {
                let reset = name.replace("remaining", "reset");
                let mut names = RESET_SUFFIXES
                    .iter()
                    .map(|suffix| format!("{reset}{suffix}"));
                let reset =
                    names.find_map(|name| reset_header(&name, text(headers, &name)?, headers));
                quotas.extend(Self::read(Some(value), reset));
            }
        }
        let tightness = |quota: &Self| (quota.remaining, Reverse(quota.reset));
        quotas.into_iter().min_by_key(tightness)
    }

    /// The wait that a refusal implies: until a spent quota resets, or until the latest reset if
    /// the site does not say what remains.
    pub(super) fn wait_after_refusal(headers: &HeaderMap) -> Option<Duration> {
        if let Some(quota) = Self::of(headers) {
            return quota.reset.filter(|_| quota.is_spent());
        }
        let resets = rate_limit_headers(headers).filter_map(|(name, value)| match name {
            "ratelimit" => {
                let reset = field(value, ',', &["reset"]).or(field(value, ';', &["t"]));
                read_reset(reset?, headers)
            }
            _ if name.contains("reset") => reset_header(name, value, headers),
            _ => None,
        });
        resets.max()
    }

    pub(crate) fn is_spent(self) -> bool {
        self.remaining == 0
    }

    /// The quotas in a `RateLimit` header, whose form has changed from draft to draft.
    fn in_fields(value: &str, headers: &HeaderMap) -> impl Iterator<Item = Self> {
        let remaining = field(value, ',', &["remaining"]);
        let reset = |text: Option<&str>| read_reset(text?, headers);
        let whole = Self::read(remaining, reset(field(value, ',', &["reset"])));
        let policies = value.split(',').filter_map(move |policy| {
            let remaining = field(policy, ';', &["r", "a"]);
            Self::read(remaining, reset(field(policy, ';', &["t", "w"])))
        });
        whole.into_iter().chain(policies)
    }

    fn read(remaining: Option<&str>, reset: Option<Duration>) -> Option<Self> {
        // Some sites write -1 for "no limit".
        let remaining = number(remaining?).filter(|remaining| *remaining >= 0.0)?;
        Some(Self {
            remaining: remaining as u32,
            reset,
        })
    }
}

/// The headers that are about a rate limit. A cached response has none: they describe an earlier
/// time, and perhaps another client.
fn rate_limit_headers(headers: &HeaderMap) -> impl Iterator<Item = (&str, &str)> {
    let is_cached = || text(headers, AGE.as_str()).and_then(number) > Some(0.0);
    headers.iter().filter_map(move |(name, value)| {
        let name = name.as_str();
        if !is_about_rate_limit(name) || is_cached() {
            return None;
        }
        Some((name, value.to_str().ok()?))
    })
}

fn is_about_rate_limit(name: &str) -> bool {
    // `str::contains` takes longer to set up than this takes to rule out most names.
    let may_be = name.as_bytes().windows(4).any(|part| part == b"rate");
    may_be && (name.contains("ratelimit") || name.contains("rate-limit"))
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn field<'a>(text: &'a str, separator: char, names: &[&str]) -> Option<&'a str> {
    let mut pairs = text
        .split(separator)
        .filter_map(|pair| pair.split_once('='));
    pairs
        .find(|(name, _)| names.contains(&name.trim()))
        .map(|(_, value)| value)
}

/// As [`read_reset`], where a name that ends in `-ms` counts in milliseconds.
fn reset_header(name: &str, value: &str, headers: &HeaderMap) -> Option<Duration> {
    match number(value) {
        Some(wait) if name.ends_with("-ms") && wait < EPOCH_MILLISECONDS => {
            Some(seconds(wait / 1000.0)).filter(|wait| !wait.is_zero())
        }
        _ => read_reset(value, headers),
    }
}

/// Seconds to wait, epoch seconds or milliseconds, a duration such as `6m0s`, or a date.
fn read_reset(text: &str, headers: &HeaderMap) -> Option<Duration> {
    let text = text.trim();
    let wait = match number(text) {
        Some(time) if time >= EPOCH_MILLISECONDS => until(since_1970(time / 1000.0)?, headers)?,
        Some(time) if time >= EPOCH_SECONDS => until(since_1970(time)?, headers)?,
        Some(wait) => seconds(wait),
        None => match text.parse::<SignedDuration>() {
            Ok(wait) => seconds(wait.as_secs_f64()),
            Err(_) => until(date(text).or_else(|| iso_8601(text))?, headers)?,
        },
    };
    Some(wait).filter(|wait| !wait.is_zero())
}

fn iso_8601(text: &str) -> Option<SystemTime> {
    let time: Timestamp = text.parse().ok()?;
    since_1970(time.as_duration().as_secs_f64())
}

fn since_1970(time: f64) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(time.min(LATEST)).ok()?)
}

/// A header whose name ends in this states a wait in milliseconds. It is finer than a `Retry-After`
/// beside it.
const IN_MILLISECONDS: &str = "retry-after-ms";

/// Whether the headers have a `Retry-After`, or state a quota that is spent.
pub(crate) fn asks_to_wait(headers: &HeaderMap) -> bool {
    headers.contains_key(RETRY_AFTER) || Quota::of(headers).is_some_and(Quota::is_spent)
}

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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use http::{HeaderMap, HeaderValue};

    use super::Quota;

    #[test]
    fn a_ratelimit_header_with_only_a_reset_is_a_wait() {
        for value in ["limit=9, reset=7", "\"default\";t=7"] {
            let mut headers = HeaderMap::new();
            headers.insert("ratelimit", HeaderValue::from_static(value));
            assert_eq!(
                Quota::wait_after_refusal(&headers),
                Some(Duration::from_secs(7))
            );
        }
    }
}
