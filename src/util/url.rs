//! The parts of a URL that can be secret: its login and its query.

use std::fmt::{self, Write};

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderValue, Request, Uri, header::AUTHORIZATION};
use percent_encoding::percent_decode_str;

/// OpenTelemetry's word for a value that is left out.
pub(crate) const REDACTED: &str = "REDACTED";

/// Turns `user:password@` in the URL into a sensitive `Authorization` header, unless the request
/// has one. hyper would leave it out of HTTP/1.1, and send it in HTTP/2's `:authority`.
pub(crate) fn move_login_to_header<B>(request: &mut Request<B>) {
    let Some((uri, header)) = split_login(request.uri()) else {
        return;
    };
    tracing::trace!(target: "tower_egress", "moved a URL's login into `Authorization`");
    *request.uri_mut() = uri;
    if let Some(header) = header
        && !request.headers().contains_key(AUTHORIZATION)
    {
        // This fails only for a map of some 25,000 headers, which no site accepts.
        request.headers_mut().try_insert(AUTHORIZATION, header).ok();
    }
}

/// If the URL has an `@`, returns it without its login, and the login as a header's value.
fn split_login(uri: &Uri) -> Option<(Uri, Option<HeaderValue>)> {
    let (login, host) = split_at_last(b'@', uri.authority()?.as_str())?;
    let mut parts = uri.clone().into_parts();
    parts.authority = Some(host.parse().ok()?);
    Some((Uri::from_parts(parts).ok()?, basic_authorization(login)))
}

/// As `str::rsplit_once`, which is several times slower on text as short as a host's name.
fn split_at_last(separator: u8, text: &str) -> Option<(&str, &str)> {
    let index = memchr::memrchr(separator, text.as_bytes())?;
    Some((text.get(..index)?, text.get(index + 1..)?))
}

fn basic_authorization(login: &str) -> Option<HeaderValue> {
    if login.is_empty() {
        return None;
    }
    let mut pair: Vec<u8> = percent_decode_str(login).collect();
    if !login.contains(':') {
        pair.push(b':');
    }
    let mut header = HeaderValue::try_from(format!("Basic {}", STANDARD.encode(pair))).ok()?;
    header.set_sensitive(true);
    Some(header)
}

/// Whether the URL names an invalid port. `Uri` reports that as no port.
pub(crate) fn has_bad_port(uri: &Uri) -> bool {
    let Some(authority) = uri.authority() else {
        return false;
    };
    let after_last_colon = split_at_last(b':', authority.as_str()).map(|(_, rest)| rest);
    // A colon can also be in the login, or in an IPv6 address.
    let port = after_last_colon.filter(|rest| !rest.is_empty() && !rest.contains(['@', ']']));
    port.is_some_and(|port| port.parse::<u16>().is_err())
}

/// Writes a URL without its login, and with only the query values whose names are `shown`.
pub(crate) fn write_redacted(
    out: &mut impl Write,
    url: &str,
    shown: impl Fn(&str) -> bool,
) -> fmt::Result {
    let (mut rest, query) = match url.split_once('?') {
        Some((rest, query)) => (rest, Some(query)),
        None => (url, None),
    };
    if let Some((scheme, after)) = rest.split_once("://") {
        write!(out, "{scheme}://")?;
        rest = after;
    }
    let authority = rest.split('/').next().unwrap_or_default();
    if let Some(at) = authority.rfind('@') {
        write!(out, "{REDACTED}:{REDACTED}")?;
        rest = &rest[at..];
    }
    out.write_str(rest)?;

    let mut separator = '?';
    for pair in query.into_iter().flat_map(|query| query.split('&')) {
        out.write_char(separator)?;
        separator = '&';
        match pair.split_once('=') {
            Some((name, _)) if shown(name) => out.write_str(pair)?,
            None if pair.is_empty() || shown(pair) => out.write_str(pair)?,
            Some((name, value)) if value.contains(|c| c != '=') => {
                write!(out, "{name}={REDACTED}")?;
            }
            // With no value, the name may be a token, and any `=` its base64 padding.
            _ => out.write_str(REDACTED)?,
        }
    }
    Ok(())
}

/// Redacts each URL in a message that another crate wrote.
pub(crate) fn redact_urls(message: String) -> String {
    if !message.contains("://") {
        return message;
    }
    let mut redacted = String::new();
    for word in message.split_inclusive(char::is_whitespace) {
        if !word.contains("://") {
            redacted.push_str(word);
            continue;
        }
        let url = word.trim_end().trim_end_matches([')', '"', '`', ',', ':']);
        // Writing to a `String` cannot fail.
        write_redacted(&mut redacted, url, |_| false).ok();
        redacted.push_str(&word[url.len()..]);
    }
    redacted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_percent_decoded_and_may_lack_a_password() {
        for (url, expected) in [
            ("https://test:123%C2%A3@a.test/x", Some("dGVzdDoxMjPCow==")),
            ("https://token@a.test/x", Some("dG9rZW46")),
            ("https://@a.test/x", None),
        ] {
            let (uri, header) = split_login(&url.parse().unwrap()).unwrap();
            assert_eq!(uri, "https://a.test/x");
            let header = header.as_ref().map(|header| header.to_str().unwrap());
            assert_eq!(header.and_then(|it| it.strip_prefix("Basic ")), expected);
        }
        assert!(split_login(&Uri::from_static("https://a.test/@me?a=@")).is_none());
    }

    #[test]
    fn only_a_port_can_be_a_bad_port() {
        let is_bad = |authority| has_bad_port(&format!("https://{authority}/").parse().unwrap());
        for good in ["a", "a:", "a:65535", "u:p@a", "[::1]", "[::1]:8"] {
            assert!(!is_bad(good), "{good}");
        }
        for bad in ["a:65536", "a:http", "u:p@a:99999", "[::1]:99999"] {
            assert!(is_bad(bad), "{bad}");
        }
    }

    #[test]
    fn urls_in_a_message_lose_their_logins_and_query_values() {
        for (message, expected) in [
            ("no URL? a=b", "no URL? a=b"),
            ("see https://a/@me", "see https://a/@me"),
            (
                "for url (https://u:p@a/x?k=1&&t0ken&dA==): late",
                "for url (https://REDACTED:REDACTED@a/x?k=REDACTED&&REDACTED&REDACTED): late",
            ),
            ("/in?to=https://u:p@a/", "/in?to=REDACTED"),
        ] {
            assert_eq!(redact_urls(message.to_owned()), expected);
        }
    }
}
