//! Puts the cache and robots.txt in the stack, where their features are on.

#[cfg(feature = "cache")]
use crate::cache::{Cache, CacheLayer, Store};
#[cfg(feature = "robots")]
use crate::robots::{Robots, RobotsLayer};
use crate::{
    GatewayAuthLayer,
    settings::{HostSettings, optional::HostOptions},
};

#[cfg(feature = "cache")]
pub(super) type Optional<S> = Cache<Checked<S>>;
#[cfg(not(feature = "cache"))]
pub(super) type Optional<S> = Checked<S>;
#[cfg(feature = "robots")]
type Checked<S> = Robots<S>;
#[cfg(not(feature = "robots"))]
type Checked<S> = S;

#[derive(Clone, Debug, Default)]
pub(super) struct OptionalLayers {
    settings: HostSettings<HostOptions>,
    #[cfg(feature = "cache")]
    pub(super) cache: Option<CacheLayer>,
    /// The user's layer, which is on by default.
    #[cfg(feature = "robots")]
    pub(super) robots: Option<RobotsLayer>,
    /// Without one, this serves the hosts that turn it on.
    #[cfg(feature = "robots")]
    default_robots: RobotsLayer,
}

impl OptionalLayers {
    pub(super) fn defaults(mut self, options: HostOptions) -> Self {
        self.settings.defaults(options);
        self
    }

    pub(super) fn host(mut self, pattern: &str, options: HostOptions) -> Self {
        self.settings.host(pattern, options);
        self
    }

    #[cfg_attr(
        not(any(feature = "cache", feature = "robots")),
        allow(unused_variables)
    )]
    pub(super) fn layer<S>(
        &self,
        inner: S,
        auth: &GatewayAuthLayer,
        classify: &crate::ClassifyLayer,
    ) -> Optional<S> {
        #[cfg(feature = "robots")]
        let inner = tower_layer::Layer::layer(&self.robots().previewer(auth.previewer()), inner);
        #[cfg(feature = "cache")]
        let inner = {
            let cache = self.cache().previewer(auth.previewer());
            tower_layer::Layer::layer(&cache.checked_by(classify.clone()), inner)
        };
        inner
    }

    #[cfg(feature = "robots")]
    fn robots(&self) -> RobotsLayer {
        let options = self.by_uri();
        let is_default = self.robots.is_some();
        let layer = self.robots.as_ref().unwrap_or(&self.default_robots).clone();
        layer
            .above_limiter()
            .only_if(move |uri| options(uri).robots.unwrap_or(is_default))
    }

    #[cfg(feature = "cache")]
    fn cache(&self) -> CacheLayer {
        let options = self.by_uri();
        match self.cache.clone() {
            Some(cache) => cache.max_age_by(move |uri| options(uri).max_age),
            None => CacheLayer::new(Store::memory(0)).only_if(|_| false),
        }
    }

    /// The other layers have the same patterns, and report a bad one.
    #[cfg(any(feature = "cache", feature = "robots"))]
    fn by_uri(&self) -> impl Fn(&http::Uri) -> HostOptions + use<> {
        let all = self.settings.resolve();
        move |uri| {
            let host = crate::util::host::Host::of_uri(uri).map(|host| all.host_for(host));
            let options = host.and_then(|host| all.get(host.as_str()).ok());
            options.map(|options| **options).unwrap_or_default()
        }
    }
}
