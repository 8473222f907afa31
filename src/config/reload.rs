//! Applies a config to the layers that support reloading.

use parking_lot::Mutex;

use super::{Config, keys::Section};
use crate::{
    ClassifyLayer, Error, HostLimitLayer, IdentityRetryLayer, Limit, Retries, Rules,
    settings::{HostSettings, PerHost, Settings},
};

/// The settings that a layer takes from each of a config's tables.
trait Part: Settings {
    fn of(section: &Section) -> &Self;
}

impl Part for Rules {
    fn of(section: &Section) -> &Self {
        &section.rules
    }
}

impl Part for Retries {
    fn of(section: &Section) -> &Self {
        &section.retries
    }
}

impl Part for Limit {
    fn of(section: &Section) -> &Self {
        &section.limit
    }
}

/// Makes reloads apply one after another, so that a stack never ends up with parts of two configs.
static RELOADING: Mutex<()> = Mutex::new(());

impl Config {
    pub(crate) fn apply_to_classify(&self, mut layer: ClassifyLayer) -> ClassifyLayer {
        self.apply(&mut layer.setup.edit().settings.rules);
        layer
    }

    pub(crate) fn apply_to_retry(&self, mut layer: IdentityRetryLayer) -> IdentityRetryLayer {
        self.apply(&mut layer.setup.edit().settings);
        layer
    }

    pub(crate) fn apply_to_limit(&self, mut layer: HostLimitLayer) -> HostLimitLayer {
        self.apply(&mut layer.setup.edit().settings);
        layer
    }

    /// Changes all three layers, or none. `applied` are the configs that the stack was built with.
    #[cfg(feature = "tower-http")]
    pub(crate) fn reload_all(
        &self,
        applied: &[Self],
        classify: &ClassifyLayer,
        retry: &IdentityRetryLayer,
        limit: &HostLimitLayer,
    ) -> Result<(), Error> {
        let changed = self.fixed.changed_since(applied.iter().map(|it| &it.fixed));
        if !changed.is_empty() {
            let keys = changed.join(", ");
            return Err(Error::config(format!(
                "nothing was reloaded, since a change to these keys needs a restart: {keys}"
            )));
        }
        reload("rules, retries and limits", || {
            let rules = self.resolve(&classify.setup.settings().rules)?;
            let retries = self.resolve(retry.setup.settings())?;
            self.reload_limits(limit)?;
            *classify.setup.state().rules.write() = rules;
            *retry.setup.state().settings.write() = retries;
            Ok(())
        })
    }

    fn reload_limits(&self, layer: &HostLimitLayer) -> Result<(), Error> {
        let hosts = layer.setup.running();
        hosts.update(|settings| *settings = self.in_place_of_last(settings))
    }

    fn resolve<T: Part>(&self, settings: &HostSettings<T>) -> Result<PerHost<T::Values>, Error> {
        let values = self.in_place_of_last(settings).resolve();
        values.get("")?;
        Ok(values)
    }

    /// Returns `settings` with this config in place of any earlier one.
    fn in_place_of_last<T: Part>(&self, settings: &HostSettings<T>) -> HostSettings<T> {
        let mut settings = settings.in_code();
        self.apply(&mut settings);
        settings
    }

    fn apply<T: Part>(&self, settings: &mut HostSettings<T>) {
        settings.configure(|settings| {
            settings.defaults(T::of(&self.defaults).clone());
            for (pattern, section) in &self.hosts {
                settings.host(pattern, T::of(section).clone());
            }
        });
    }
}

fn reload(settings: &str, change: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
    let reloading = RELOADING.lock();
    change()?;
    drop(reloading);
    tracing::info!(target: "tower_egress", event = "config_reloaded", settings, "config reloaded");
    Ok(())
}

impl ClassifyLayer {
    /// Applies the rules of `config` to this layer's running services, from their next attempt.
    ///
    /// A key that it omits reverts to its value in code, or to its default.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the result would be invalid. The settings
    /// are then unchanged.
    pub fn reload(&self, config: &Config) -> Result<(), Error> {
        reload("rules", || {
            let rules = config.resolve(&self.setup.settings().rules)?;
            *self.setup.running().rules.write() = rules;
            Ok(())
        })
    }
}

impl<C> IdentityRetryLayer<C> {
    /// Applies the retry settings of `config` to this layer's running services, from their next
    /// request.
    ///
    /// A key that it omits reverts to its value in code, or to its default. Budgets are kept.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the result would be invalid. The settings
    /// are then unchanged.
    pub fn reload(&self, config: &Config) -> Result<(), Error> {
        reload("retries", || {
            let retries = config.resolve(self.setup.settings())?;
            *self.setup.running().settings.write() = retries;
            Ok(())
        })
    }
}

impl HostLimitLayer {
    /// Applies the limits of `config` to this layer's running services, including queued requests.
    ///
    /// A key that it omits reverts to its value in code, or to its default. Learned limits and
    /// pauses are kept.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the result would be invalid. The settings
    /// are then unchanged.
    pub fn reload(&self, config: &Config) -> Result<(), Error> {
        reload("limits", || config.reload_limits(self))
    }
}
