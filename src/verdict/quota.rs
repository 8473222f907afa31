//! Reads the quota that a site states in its headers.

use std::{
    cmp::Reverse,
    time::{Duration, UNIX_EPOCH},
};

use http::HeaderMap;

use super::wait::{date, number, until};
use crate::util::time::seconds;

/// How many more requests a site will take, and when that starts over.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quota {
    pub(crate) remaining: u32,
    pub(crate) reset: Option<Duration>,
}

impl Quota {
    /// The tightest quota that the headers state.
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        let mut tightest: Option<Self> = None;
        let mut offer = |remaining: Option<&str>, reset: Option<&str>| {
            // Some sites write -1 for "no limit".
            let Some(remaining) = remaining.and_then(number).filter(|n| *n >= 0.0) else {
                return;
            };
            let reset = reset.and_then(|text| read_reset(text, headers));
            let quota = Self {
                remaining: remaining as u32,
                reset,
            };
            let both = tightest.into_iter().chain([quota]);
            tightest = both.min_by_key(|quota| (quota.remaining, Reverse(quota.reset)));
        };
        // One pass over the names is cheaper than looking each of these up.
        for (name, value) in headers {
            let reset = match name.as_str() {
                "ratelimit-remaining" => "ratelimit-reset",
                "x-ratelimit-remaining" => "x-ratelimit-reset",
                "x-rate-limit-remaining" => "x-rate-limit-reset",
                "ratelimit" => {
                    let text = value.to_str().unwrap_or_default();
                    offer(
                        field(text, ',', &["remaining"]),
                        field(text, ',', &["reset"]),
                    );
                    for policy in text.split(',') {
                        offer(
                            field(policy, ';', &["r", "a"]),
                            field(policy, ';', &["t", "w"]),
                        );
                    }
                    continue;
                }
                _ => continue,
            };
            offer(
                value.to_str().ok(),
                headers.get(reset).and_then(|value| value.to_str().ok()),
            );
        }
        tightest
    }

    /// The time until a spent quota resets.
    pub(super) fn wait_after_refusal(headers: &HeaderMap) -> Option<Duration> {
        Self::of(headers).filter(|quota| quota.is_spent())?.reset
    }

    pub(crate) fn is_spent(self) -> bool {
        self.remaining == 0
    }
}

fn field<'a>(text: &'a str, separator: char, names: &[&str]) -> Option<&'a str> {
    let mut pairs = text
        .split(separator)
        .filter_map(|pair| pair.split_once('='));
    pairs
        .find(|(name, _)| names.contains(&name.trim()))
        .map(|(_, value)| value)
}

/// Seconds to wait, epoch seconds, epoch milliseconds or a date; told apart by size.
fn read_reset(text: &str, headers: &HeaderMap) -> Option<Duration> {
    let epoch =
        |time: f64| UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(time.min(1e11)).ok()?);
    let wait = match number(text) {
        Some(time) if time >= 1e12 => until(epoch(time / 1000.0)?, headers)?,
        Some(time) if time >= 1e9 => until(epoch(time)?, headers)?,
        Some(wait) => seconds(wait),
        None => until(date(text)?, headers)?,
    };
    Some(wait).filter(|wait| !wait.is_zero())
}
