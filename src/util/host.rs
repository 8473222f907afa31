//! Host names in the one form that every layer compares.

use std::fmt;

use http::{Request, header::HOST, uri::Authority};
use smol_str::SmolStr;

const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;

/// A request's host: lower case, with no user, trailing dot or default port.
///
/// Requests that name no host share the empty one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Host(SmolStr);

impl Host {
    /// `name` must be normalized already.
    pub(crate) fn new(name: &str) -> Self {
        Self(name.into())
    }

    pub(crate) fn of<B>(request: &Request<B>) -> Self {
        let of_header = || Self::parse(request.headers().get(HOST)?.to_str().ok()?);
        let host = Self::of_uri(request.uri()).or_else(of_header);
        host.unwrap_or_else(|| Self::new(""))
    }

    pub(crate) fn of_uri(uri: &http::Uri) -> Option<Self> {
        Some(Self::normalize(uri.authority()?, &[default_port(uri)]))
    }

    /// Parses `name` or `name:port`. There is no scheme, so both 80 and 443 are default ports.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let authority: Authority = text.parse().ok()?;
        // `Authority` reports an unparsable port as no port.
        if authority.port_u16().is_none() && authority.host() != text {
            return None;
        }
        let host = Self::normalize(&authority, &[HTTP_PORT, HTTPS_PORT]);
        (!host.0.is_empty()).then_some(host)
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

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// `shop.example`, for `www.shop.example`.
pub(crate) fn without_www(host: &str) -> Option<&str> {
    host.strip_prefix("www.").filter(|rest| rest.contains('.'))
}

/// The port that the URI's scheme implies.
pub(crate) fn default_port(uri: &http::Uri) -> u16 {
    if is_plain_uri(uri) {
        HTTP_PORT
    } else {
        HTTPS_PORT
    }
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
