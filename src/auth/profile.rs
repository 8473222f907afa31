//! The settings of `GatewayAuthLayer` for one host.

use http::{HeaderMap, HeaderName, HeaderValue, header};

use super::set_up::Step;
use crate::{
    Lease,
    settings::{Settings, ensure},
    util::secret::is_credential,
};

/// These describe one message or one connection, or hold the gateway's password.
const RESERVED: [HeaderName; 6] = [
    header::HOST,
    header::CONNECTION,
    header::CONTENT_LENGTH,
    header::RANGE,
    header::TRANSFER_ENCODING,
    header::PROXY_AUTHORIZATION,
];

/// How [`GatewayAuthLayer`](crate::GatewayAuthLayer) sends a host's requests: their headers, cookies,
/// lease and tier.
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
    pub(crate) lease: Lease,
    pub(crate) via: Option<String>,
    pub(crate) set_up: Option<Step>,
    /// What a setter has found wrong.
    pub(crate) problem: Option<&'static str>,
    headers: HeaderMap,
    /// Those that are for every host. Their credentials follow no redirect to another origin.
    default_headers: HeaderMap,
}

#[derive(Debug)]
pub(crate) struct ProfileValues {
    pub(super) cookies: bool,
    pub(super) lease: Lease,
    pub(super) via: Option<String>,
    pub(super) set_up: Option<Step>,
    pub(super) headers: HeaderMap,
    pub(super) default_headers: HeaderMap,
}

impl Profile {
    /// Creates empty settings, so that every value is inherited.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether each sticky or pooled exit keeps the cookies that it receives, for as long as it
    /// lasts. Off by default, and cookies then last for one request's redirects.
    ///
    /// A request with no lease of its own then gets a sticky session, unless the default lease has
    /// a session or a pool. This needs the `cookies` feature.
    pub fn cookies(mut self, cookies: bool) -> Self {
        self.cookies = Some(cookies);
        self
    }

    /// The host's lease. It supplies what a request's own does not say, and inherits the rest from the
    /// [default lease](crate::GatewayAuthLayer::default_lease).
    pub fn lease(mut self, lease: Lease) -> Self {
        self.lease = lease;
        self
    }

    /// Sends the host's requests through the [tier](crate::GatewayAuthLayer::tier) of this name alone, or
    /// through the dearest with `"gateway"`. By default, the cheapest that works is found.
    pub fn via(mut self, tier: impl Into<String>) -> Self {
        self.via = Some(tier.into());
        self
    }

    /// Adds a header to the requests that have none of this name. A host's headers are added to
    /// the default ones.
    ///
    /// A credential, such as `Authorization` or `X-Api-Key`, among the defaults goes only to the
    /// origin that a request asks for. One of a host's own goes to that host after a redirect too,
    /// but not over `http://`.
    pub fn header(mut self, name: HeaderName, mut value: HeaderValue) -> Self {
        if is_credential(&name, &value) {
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
        self.lease = self.lease.inheriting(&base.lease);
        self.via = self.via.or_else(|| base.via.clone());
        self.set_up = self.set_up.or_else(|| base.set_up.clone());
        self.problem = self.problem.or(base.problem);
        add_missing(&mut self.headers, &base.headers);
        add_missing(&mut self.default_headers, &base.default_headers);
        self
    }

    fn into_defaults(self) -> Self {
        Self {
            headers: HeaderMap::new(),
            default_headers: self.headers,
            ..self
        }
    }

    fn resolve(self) -> Result<ProfileValues, String> {
        if let Some(problem) = self.problem {
            return Err(problem.to_owned());
        }
        let cookies = self.set_up.is_some() || self.cookies == Some(true);
        ensure(
            !cookies || cfg!(feature = "cookies"),
            "`cookies` needs the crate's `cookies` feature",
        )?;
        let is_set = |name: &&HeaderName| {
            self.headers.contains_key(*name) || self.default_headers.contains_key(*name)
        };
        if let Some(name) = RESERVED.iter().find(is_set) {
            return Err(format!("`headers` cannot set `{name}`"));
        }
        Ok(ProfileValues {
            cookies,
            lease: self.lease,
            via: self.via,
            set_up: self.set_up,
            headers: self.headers,
            default_headers: self.default_headers,
        })
    }
}

/// Adds the headers of `extra` whose names `headers` lacks.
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
