//! Default headers and cookie settings for a host's requests.

use http::{HeaderMap, HeaderName, HeaderValue, header};

use crate::settings::{Settings, ensure};

/// These describe one message or one connection, or hold the gateway's password.
const RESERVED: [HeaderName; 6] = [
    header::HOST,
    header::CONNECTION,
    header::CONTENT_LENGTH,
    header::RANGE,
    header::TRANSFER_ENCODING,
    header::PROXY_AUTHORIZATION,
];

/// The headers and cookies that [`GatewayAuthLayer`](crate::GatewayAuthLayer) adds to a host's
/// requests.
///
/// ```
/// use http::{HeaderValue, header::USER_AGENT};
/// use tower_egress::{Gateway, GatewayAuthLayer, Profile};
///
/// let name = HeaderValue::from_static("price-watch/1.0 (+https://watch.example)");
/// let layer = GatewayAuthLayer::new(Gateway::new("http://gateway.example:8000", "acme", "secret")?)
///     .defaults(Profile::new().header(USER_AGENT, name))
///     .host("shop.example", Profile::new().cookies(true));
/// # Ok::<(), tower_egress::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Profile {
    cookies: Option<bool>,
    headers: HeaderMap,
}

#[derive(Debug)]
pub(crate) struct ProfileValues {
    pub(super) cookies: bool,
    pub(super) headers: HeaderMap,
}

impl Profile {
    /// Creates empty settings, so that every value is inherited.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether each sticky or pooled exit keeps the cookies that it receives, for as long as it
    /// lasts. Off by default, and cookies then last for one request's redirects.
    ///
    /// This needs the `cookies` feature.
    pub fn cookies(mut self, cookies: bool) -> Self {
        self.cookies = Some(cookies);
        self
    }

    /// Adds a header to the requests that have none of this name. A host's headers are added to
    /// the default ones.
    ///
    /// No `User-Agent` is sent unless you set one, and many sites refuse a request without it.
    pub fn header(mut self, name: HeaderName, mut value: HeaderValue) -> Self {
        if name == header::AUTHORIZATION || name == header::COOKIE {
            value.set_sensitive(true);
        }
        // This fails only past 24,000 names, which no request could carry.
        self.headers.try_insert(name, value).ok();
        self
    }
}

impl Settings for Profile {
    type Values = ProfileValues;

    fn or(mut self, base: &Self) -> Self {
        self.cookies = self.cookies.or(base.cookies);
        add_missing(&mut self.headers, &base.headers);
        self
    }

    fn resolve(self) -> Result<ProfileValues, String> {
        let cookies = self.cookies.unwrap_or(false);
        ensure(
            !cookies || cfg!(feature = "cookies"),
            "`cookies` needs the crate's `cookies` feature",
        )?;
        if let Some(name) = RESERVED.iter().find(|it| self.headers.contains_key(*it)) {
            return Err(format!("`headers` cannot set `{name}`"));
        }
        Ok(ProfileValues {
            cookies,
            headers: self.headers,
        })
    }
}

/// Adds the headers of `extra` whose names `headers` lacks.
#[inline]
pub(super) fn add_missing(headers: &mut HeaderMap, extra: &HeaderMap) {
    for name in extra.keys() {
        if headers.contains_key(name) {
            continue;
        }
        for value in extra.get_all(name) {
            headers.try_append(name, value.clone()).ok();
        }
    }
}
