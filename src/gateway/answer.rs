//! Distinguishes the gateway's own responses from the site's, and extracts their reason.

use http::{HeaderMap, HeaderValue, StatusCode, header::SERVER};

use crate::{Credentials, Gateway};

/// Headers with which gateways mark an error as their own, and which sites do not use.
const ERROR_HEADERS: [&str; 7] = [
    "x-brd-err-code",
    "x-brd-error",
    "x-luminati-error",
    "x-soax-error",
    "x-squid-error",
    "x-webshare-reason",
    "zyte-error-type",
];

/// Headers that some gateways use in the same way, and so do some sites.
const GENERIC_HEADERS: [&str; 2] = ["x-error-description", "x-error-message"];

/// A site's everyday errors. A generic header does not make one of these the gateway's.
const SITE_STATUSES: [u16; 9] = [400, 401, 403, 404, 405, 409, 410, 422, 429];

/// RFC 9209. Any intermediary can write it, a CDN in front of the site included.
const PROXY_STATUS: &str = "proxy-status";

/// Headers that show that a response has come through a CDN.
const CDN_HEADERS: [&str; 7] = [
    "akamai-grn",
    "cdn-requestid",
    "cf-ray",
    "x-amz-cf-id",
    "x-azure-ref",
    "x-served-by",
    "x-vercel-id",
];

/// Parts of the names that CDNs and sites' own proxies use, in `Proxy-Status` and `Server`.
const CDN_NAMES: [&str; 8] = [
    "akamai",
    "cdn",
    "cloudflare",
    "cloudfront",
    "fastly",
    "netlify",
    "proxygen",
    "vercel",
];

/// The most characters of the gateway's text that an error shows.
const MAX_REASON: usize = 300;

/// Whether an answer to an `http://` request is the gateway's own.
pub(crate) fn is_gateways(status: StatusCode, headers: &HeaderMap, gateway: &Gateway) -> bool {
    if status.as_u16() < 400 {
        return false;
    }
    let has_any = |names: &[&str]| names.iter().any(|name| headers.contains_key(*name));
    let is_vendors_status =
        status.canonical_reason().is_none() && gateway.meaning_of(status).is_some();
    status == StatusCode::PROXY_AUTHENTICATION_REQUIRED
        || is_vendors_status
        || has_any(&ERROR_HEADERS)
        || (gateway.error_headers.iter()).any(|name| headers.contains_key(name))
        || (has_any(&GENERIC_HEADERS) && !SITE_STATUSES.contains(&status.as_u16()))
        || is_gateways_proxy_status(status, headers, gateway)
}

/// Whether an unmarked answer to an `http://` request may still mean that the exit has failed.
pub(crate) fn may_be_a_lost_exit(status: StatusCode) -> bool {
    matches!(status.as_u16(), 502 | 504 | 590..=599)
}

/// Whether the intermediary nearest to us reports an error, and is not the site's CDN.
fn is_gateways_proxy_status(status: StatusCode, headers: &HeaderMap, gateway: &Gateway) -> bool {
    let Some(value) = headers.get_all(PROXY_STATUS).iter().next_back() else {
        return false;
    };
    let value = lower_case(value);
    let nearest = split_unquoted(&value, ',').last().unwrap_or_default();
    let mut parameters = split_unquoted(nearest, ';');
    let name = parameters.next().unwrap_or_default().trim_matches('"');
    if !parameters.any(|parameter| parameter.starts_with("error=")) {
        return false;
    }
    if gateway.endpoints.has_host(name) {
        return true;
    }
    let server = headers.get(SERVER).map(lower_case).unwrap_or_default();
    let is_cdn = CDN_HEADERS.iter().any(|it| headers.contains_key(*it))
        || (CDN_NAMES.iter()).any(|it| name.contains(it) || server.contains(it));
    !is_cdn && status != StatusCode::UNAUTHORIZED
}

fn lower_case(value: &HeaderValue) -> String {
    String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase()
}

/// Splits at each `separator` that is outside quotes, and trims the parts.
fn split_unquoted(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    let mut escaped = false;
    let parts = text.split(move |c| {
        if c == '"' && !escaped {
            quoted = !quoted;
        }
        escaped = c == '\\' && !escaped;
        c == separator && !quoted
    });
    parts.map(str::trim)
}

/// What the gateway says of its answer: its reason phrase, and the text of its error headers.
pub(crate) fn reason(
    status: StatusCode,
    phrase: Option<String>,
    headers: Option<&HeaderMap>,
    gateway: &Gateway,
) -> Option<String> {
    let usual = status.canonical_reason().unwrap_or_default();
    let is_news = |phrase: &String| !phrase.is_empty() && !phrase.eq_ignore_ascii_case(usual);
    let mut texts = Vec::from_iter(phrase.filter(is_news));
    for (name, value) in headers.into_iter().flatten() {
        let known = ERROR_HEADERS.iter().chain(&GENERIC_HEADERS);
        let mut known = known.chain([&PROXY_STATUS]);
        if known.any(|it| name == it) || gateway.error_headers.contains(name) {
            let text = String::from_utf8_lossy(value.as_bytes());
            texts.push(format!("{name}: {text}"));
        }
    }
    (!texts.is_empty()).then(|| texts.join("; "))
}

/// Sanitises the gateway's text for logging. A gateway can quote the login that it refused.
pub(crate) fn sanitize(mut text: String, credentials: &Credentials, password: &str) -> String {
    let header = credentials.proxy_authorization().to_str();
    let token = header.unwrap_or_default().trim_start_matches("Basic ");
    for secret in [
        token.trim_end_matches('='),
        credentials.expose_password(),
        password,
    ] {
        if !secret.is_empty() {
            text = text.replace(secret, "…");
        }
    }
    let printable = text.chars().filter(|c| !c.is_control());
    printable.take(MAX_REASON).collect()
}
