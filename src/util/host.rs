//! Host names in the one form that every layer compares.

use std::fmt;

use http::{Request, header::HOST, uri::Authority};
use smol_str::SmolStr;

use crate::store::Key;

/// A request's host: lower case, with no user, trailing dot or default port.
///
/// Requests that name no host share the empty one.
#[derive(Clone, Debug)]
pub(crate) struct Host {
    name: SmolStr,
    hash: u64,
}

impl Host {
    #[inline]
    fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            hash: Key::new(name).hash,
        }
    }

    pub(crate) fn of<B>(request: &Request<B>) -> Self {
        let default_port = || if is_plain(request) { 80 } else { 443 };
        match request.uri().authority() {
            Some(authority) if is_normal(authority.as_str()) => Self::new(authority.as_str()),
            Some(authority) => Self::normalize(authority, &[default_port()]),
            None => request
                .headers()
                .get(HOST)
                .and_then(|value| Self::parse(value.to_str().ok()?))
                .unwrap_or_else(|| Self::new("")),
        }
    }

    /// Reads `name` or `name:port`. With no scheme to go by, both 80 and 443 are default ports.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let authority: Authority = text.parse().ok()?;
        let whole = authority.port_u16().is_some() || authority.host() == text;
        Some(Self::normalize(&authority, &[80, 443])).filter(|host| whole && !host.name.is_empty())
    }

    fn normalize(authority: &Authority, default_ports: &[u16]) -> Self {
        let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
        match authority.port_u16() {
            Some(port) if !name.is_empty() && !default_ports.contains(&port) => {
                Self::new(&format!("{name}:{port}"))
            }
            _ => Self::new(&name),
        }
    }

    #[inline]
    pub(crate) fn as_str(&self) -> &str {
        &self.name
    }

    #[inline]
    pub(crate) fn key(&self) -> Key<'_> {
        Key {
            hash: self.hash,
            name: &self.name,
            qualifier: "",
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

fn is_normal(name: &str) -> bool {
    let odd = |byte: u8| byte.is_ascii_uppercase() | (byte == b':') | (byte == b'@');
    !name
        .bytes()
        .fold(name.ends_with('.'), |found, byte| found | odd(byte))
}

/// Whether the request is for an `http://` URL, where a proxy can answer in the site's place.
pub(crate) fn is_plain<B>(request: &Request<B>) -> bool {
    is_plain_uri(request.uri())
}

/// Before `http` 1.6, a scheme that was built as "HTTP" is not equal to `Scheme::HTTP`.
pub(crate) fn is_plain_uri(uri: &http::Uri) -> bool {
    uri.scheme_str()
        .is_some_and(|scheme| scheme.eq_ignore_ascii_case("http"))
}
