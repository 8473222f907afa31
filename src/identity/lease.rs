//! What a request asks of the gateway.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use smol_str::{SmolStr, format_smolstr};

use super::flow_run::FlowRun;
use crate::util::text::slug;

/// How long the gateway is asked to keep a sticky exit, unless the lease says otherwise.
pub(crate) const DEFAULT_TTL: Duration = Duration::from_secs(600);
/// Sites tend to block an address after a few dozen pages, and by then the cost of its handshake is
/// amortised.
pub(crate) const DEFAULT_MAX_USES: u32 = 50;

/// Which exit a request should be sent from. It travels in the request's extensions.
///
/// ```
/// use tower_egress::Lease;
///
/// let lease = Lease::sticky("job-42").country("br").city("São Paulo");
/// let request = http::Request::get("https://shop.example/").extension(lease).body(())?;
/// # Ok::<(), http::Error>(())
/// ```
///
/// What a request's lease does not say comes from the [default
/// lease](crate::GatewayAuthLayer::default_lease). So `Lease::sticky("job-42")` keeps the default's
/// country, and `Lease::default().country("br")` its session or pool.
///
/// A lease is checked when it is sent: a place that the gateway could not be asked for fails the
/// request with [`ErrorKind::Config`](crate::ErrorKind::Config), before any I/O. Clones are cheap.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Lease {
    options: Arc<Options>,
    pub(crate) run: Option<Arc<FlowRun>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Options {
    kind: Option<Kind>,
    max_uses: Option<u32>,
    ttl: Option<Duration>,
    country: Option<Box<str>>,
    region: Option<Box<str>>,
    city: Option<Box<str>>,
    asn: Option<u32>,
    strict: Option<bool>,
    /// No part of the place is inherited.
    anywhere: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Rotating,
    Sticky(Box<str>),
    Pooled(Box<str>),
}

impl Lease {
    /// A new exit for every request. This is what a request gets if no lease says otherwise.
    pub fn rotating() -> Self {
        Self::default().with(|options| options.kind = Some(Kind::Rotating))
    }

    /// One exit for all requests that use this name, until it is blocked or its ttl expires.
    ///
    /// Any name works: the gateway sees only a [`SessionId`](crate::SessionId) derived from it. One
    /// name used with two locations is two sessions.
    pub fn sticky(name: impl AsRef<str>) -> Self {
        Self::default().named(name.as_ref())
    }

    pub(crate) fn named(self, name: &str) -> Self {
        self.with(|options| options.kind = Some(Kind::Sticky(name.into())))
    }

    /// Any good exit, for pages that do not depend on each other.
    ///
    /// Each request borrows a sticky session from the pool of this name, for its host and place. A
    /// session has one request at a time, and those that have served a page are lent first. One is
    /// replaced when it is blocked, fails, expires or reaches [`max_uses`](Self::max_uses). The pool
    /// grows with demand, and is never shared with another process.
    pub fn pooled(name: impl AsRef<str>) -> Self {
        Self::default().pool(name)
    }

    /// Makes this lease [`pooled`](Self::pooled) under `name`, in the same place.
    pub fn pool(self, name: impl AsRef<str>) -> Self {
        self.with(|options| options.kind = Some(Kind::Pooled(name.as_ref().into())))
    }

    /// How many requests a pooled session sends before it is replaced. The default is 50.
    pub fn max_uses(self, count: u32) -> Self {
        self.with(|options| options.max_uses = Some(count))
    }

    /// Makes this lease [`sticky`](Self::sticky) under `name`, in the same place.
    pub fn session(self, name: impl AsRef<str>) -> Self {
        self.named(name.as_ref())
    }

    /// Removes the country, region, city and ASN, and inherits none of the default lease's.
    pub fn anywhere(self) -> Self {
        self.with(|options| {
            options.country = None;
            options.region = None;
            options.city = None;
            options.asn = None;
            options.anywhere = true;
        })
    }

    /// How long the gateway should keep a sticky or pooled exit, rounded up to whole seconds.
    /// The default is 600 s.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.with(|options| options.ttl = Some(ttl))
    }

    /// The exit's country, as an ISO 3166-1 alpha-2 code in either case.
    pub fn country(self, code: impl AsRef<str>) -> Self {
        self.with(|options| options.country = Some(code.as_ref().to_ascii_lowercase().into()))
    }

    /// The exit's region or state, such as `Île-de-France`.
    pub fn region(self, name: impl AsRef<str>) -> Self {
        self.with(|options| options.region = Some(name.as_ref().into()))
    }

    /// The exit's city, such as `São Paulo`.
    pub fn city(self, name: impl AsRef<str>) -> Self {
        self.with(|options| options.city = Some(name.as_ref().into()))
    }

    /// The exit's autonomous system number.
    pub fn asn(self, asn: u32) -> Self {
        self.with(|options| options.asn = Some(asn))
    }

    /// Whether the gateway must fail rather than fall back to a wider area. Off by default.
    pub fn strict(self, strict: bool) -> Self {
        self.with(|options| options.strict = Some(strict))
    }

    /// The session's name, if the lease is sticky.
    pub fn get_session(&self) -> Option<&str> {
        match &self.options.kind {
            Some(Kind::Sticky(name)) => Some(name),
            _ => None,
        }
    }

    /// The pool's name, if the lease is pooled.
    pub fn get_pool(&self) -> Option<&str> {
        match &self.options.kind {
            Some(Kind::Pooled(name)) => Some(name),
            _ => None,
        }
    }

    /// How many requests a session sends, if the lease is pooled.
    pub fn get_max_uses(&self) -> Option<u32> {
        self.get_pool()?;
        Some(self.options.max_uses.unwrap_or(DEFAULT_MAX_USES))
    }

    /// The session's ttl, if the lease is sticky or pooled.
    pub fn get_ttl(&self) -> Option<Duration> {
        self.get_session().or(self.get_pool())?;
        Some(self.options.ttl.unwrap_or(DEFAULT_TTL))
    }

    /// The country, in lower case.
    pub fn get_country(&self) -> Option<&str> {
        self.options.country.as_deref()
    }

    /// The region, as it was given.
    pub fn get_region(&self) -> Option<&str> {
        self.options.region.as_deref()
    }

    /// The city, as it was given.
    pub fn get_city(&self) -> Option<&str> {
        self.options.city.as_deref()
    }

    /// The autonomous system number.
    pub fn get_asn(&self) -> Option<u32> {
        self.options.asn
    }

    /// Whether the place is strict.
    pub fn is_strict(&self) -> bool {
        self.options.strict.unwrap_or(false)
    }

    /// The country that a request names, or the empty string.
    pub(crate) fn country_of<B>(request: &http::Request<B>) -> &str {
        request
            .extensions()
            .get()
            .and_then(Self::get_country)
            .unwrap_or_default()
    }

    /// Whether it says that it is rotating, sticky or pooled.
    pub(crate) fn names_a_kind(&self) -> bool {
        self.options.kind.is_some()
    }

    /// Fills the gaps from `default`. No part of a place is inherited if it could lie outside what
    /// this lease names.
    pub(crate) fn inheriting(&self, default: &Self) -> Self {
        let default = &*default.options;
        self.clone().with(|own| {
            own.kind = own.kind.take().or_else(|| default.kind.clone());
            own.max_uses = own.max_uses.or(default.max_uses);
            own.ttl = own.ttl.or(default.ttl);
            if own.anywhere {
                return;
            }
            own.anywhere = default.anywhere;
            own.strict = own.strict.or(default.strict);
            if own.country.is_some() && own.country != default.country {
                return;
            }
            own.country.clone_from(&default.country);
            own.asn = own.asn.or(default.asn);
            if own.region.is_none() && own.city.is_none() {
                own.region.clone_from(&default.region);
                own.city.clone_from(&default.city);
            }
        })
    }

    /// What it sets, of the keys whose getters cannot tell that from a default.
    #[cfg(feature = "dead-letter")]
    pub(crate) fn explicit(&self) -> Explicit {
        Explicit {
            max_uses: self.options.max_uses,
            ttl: self.options.ttl,
            strict: self.options.strict,
            anywhere: self.options.anywhere,
        }
    }

    pub(crate) fn names_a_place(&self) -> bool {
        let options = &*self.options;
        options.country.is_some()
            || options.region.is_some()
            || options.city.is_some()
            || options.asn.is_some()
    }

    /// A copy that may outlive the flow that this lease is part of.
    pub(crate) fn without_flow(&self) -> Self {
        Self {
            options: self.options.clone(),
            run: None,
        }
    }

    fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(Arc::make_mut(&mut self.options));
        self
    }
}

#[cfg(feature = "dead-letter")]
pub(crate) struct Explicit {
    pub(crate) max_uses: Option<u32>,
    pub(crate) ttl: Option<Duration>,
    pub(crate) strict: Option<bool>,
    pub(crate) anywhere: bool,
}

impl PartialEq for Lease {
    fn eq(&self, other: &Self) -> bool {
        self.options == other.options
    }
}

impl Eq for Lease {}

impl Hash for Lease {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.options.hash(state);
    }
}

const ANYWHERE: SmolStr = SmolStr::new_inline("///");

/// The same for all leases that ask the gateway for the same place, in every process.
pub(crate) fn place_of(lease: &Lease) -> SmolStr {
    if !lease.names_a_place() {
        return ANYWHERE;
    }
    let spell = |name: Option<&str>| {
        // A name that has no slug fails its request later.
        name.and_then(|name| slug("place", name).ok())
            .unwrap_or_default()
    };
    let country = lease.get_country().unwrap_or_default();
    let region = spell(lease.get_region());
    let city = spell(lease.get_city());
    match lease.get_asn() {
        Some(asn) => format_smolstr!("{country}/{region}/{city}/{asn}"),
        None => format_smolstr!("{country}/{region}/{city}/"),
    }
}
