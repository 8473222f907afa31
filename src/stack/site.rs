//! All of one host's settings.

use http::{HeaderValue, header::USER_AGENT};

use super::EgressClient;
use crate::{
    BoxError, Breaker, Lease, Limit, Profile, Retries, Rules,
    settings::{Settings, optional::HostOptions},
};

/// A host's settings for every layer, as one table of a config has them. Give it to
/// [`EgressLayer::host`](super::EgressLayer::host) or [`defaults`](super::EgressLayer::defaults).
///
/// ```
/// use tower_egress::{Lease, Limit, Rules, Site};
///
/// let shop = Site::new()
///     .user_agent("price-watch/1.0 (+https://watch.example)")
///     .lease(Lease::pooled("pages"))
///     .rules(Rules::new().require("<article"))
///     .limit(Limit::new().rate(5.0));
/// ```
///
/// Each setter adds to what is set already.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Site {
    pub(super) profile: Profile,
    pub(super) rules: Rules,
    pub(super) limit: Limit,
    pub(super) retries: Retries,
    pub(super) breaker: Breaker,
    pub(super) options: HostOptions,
}

impl Site {
    /// Creates empty settings, so that every value is inherited.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the crawler to the site. Text that no header can hold fails every request with
    /// [`ErrorKind::Config`](crate::ErrorKind::Config).
    pub fn user_agent(mut self, agent: &str) -> Self {
        match HeaderValue::try_from(agent) {
            Ok(agent) => self.profile = self.profile.header(USER_AGENT, agent),
            Err(_) => {
                self.profile.problem =
                    Some("the user agent has a line break or a control character")
            }
        }
        self
    }

    /// Which exits its requests are sent from. See [`Profile::lease`].
    pub fn lease(self, lease: Lease) -> Self {
        self.profile(Profile::new().lease(lease))
    }

    /// What its real pages look like, and its timeouts.
    pub fn rules(mut self, rules: Rules) -> Self {
        self.rules = rules.or(&self.rules);
        self
    }

    /// How fast it may be crawled.
    pub fn limit(mut self, limit: Limit) -> Self {
        self.limit = limit.or(&self.limit);
        self
    }

    /// How its failures are retried.
    pub fn retries(mut self, retries: Retries) -> Self {
        self.retries = retries.or(&self.retries);
        self
    }

    /// When its routes open.
    pub fn breaker(mut self, breaker: Breaker) -> Self {
        self.breaker = breaker.or(&self.breaker);
        self
    }

    /// Its other headers, its cookies and its tier.
    pub fn profile(mut self, profile: Profile) -> Self {
        self.profile = profile.or(&self.profile);
        self
    }

    /// Runs a step, such as a login, on each new exit. See [`Profile::set_up`].
    pub fn set_up<F>(mut self, step: impl Fn(EgressClient) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        self.profile = self.profile.set_up(step);
        self
    }

    /// Whether its [robots.txt](crate::robots) is obeyed. Off by default.
    #[cfg(feature = "robots")]
    pub fn robots(mut self, robots: bool) -> Self {
        self.options = self.options.robots(robots);
        self
    }

    /// How long its pages are used from the [cache](super::EgressLayer::cache) with nothing sent.
    #[cfg(feature = "cache")]
    pub fn max_age(mut self, age: std::time::Duration) -> Self {
        self.options = self.options.max_age(age);
        self
    }
}
