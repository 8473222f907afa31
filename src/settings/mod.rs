//! Settings that have defaults and per-host overrides, in the shape that every layer uses.

mod reloadable;

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, OnceLock},
};

pub(crate) use self::reloadable::{Reloadable, Version};
use crate::{Error, store::Fleet, util::Handle, util::host::Host};

/// A set of settings, each of which may be unset.
pub(crate) trait Settings: Clone + Default {
    /// The same settings with every gap filled.
    type Values;

    /// Fills the gaps in `self` from `base`.
    fn or(self, base: &Self) -> Self;

    /// Fills the remaining gaps with the crate's defaults, and checks the result.
    fn resolve(self) -> Result<Self::Values, String>;
}

/// Declares a public settings type with one setter a field, and a private type for its values.
///
/// The private type needs a `check` method. Fields under `manual` get no setter.
macro_rules! settings {
    (
        $(#[$meta:meta])*
        pub struct $name:ident => $(#[$values_meta:meta])* $values:ident {
            $($(#[$doc:meta])* $field:ident: $type:ty = $default:expr,)*
        }
        $(manual { $($manual:ident: $manual_type:ty,)* })?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default)]
        #[must_use]
        pub struct $name {
            $($field: Option<$type>,)*
            $($($manual: Option<$manual_type>,)*)?
        }

        #[derive(Clone, Debug)]
        $(#[$values_meta])*
        pub(crate) struct $values {
            $(pub(crate) $field: $type,)*
            $($(pub(crate) $manual: $manual_type,)*)?
        }

        impl $name {
            /// Creates empty settings, so that every value is inherited.
            pub fn new() -> Self {
                Self::default()
            }

            $(
                $(#[$doc])*
                pub fn $field(mut self, $field: $type) -> Self {
                    self.$field = Some($field);
                    self
                }
            )*
        }

        impl $crate::settings::Settings for $name {
            type Values = $values;

            fn or(self, base: &Self) -> Self {
                Self {
                    $($field: self.$field.or(base.$field),)*
                    $($($manual: self.$manual.or_else(|| base.$manual.clone()),)*)?
                }
            }

            fn resolve(self) -> Result<$values, String> {
                let values = $values {
                    $($field: self.$field.unwrap_or($default),)*
                    $($($manual: self.$manual.unwrap_or_default(),)*)?
                };
                values.check().map(|()| values)
            }
        }
    };
}
pub(crate) use settings;

/// One line of a `check` method.
pub(crate) fn ensure(holds: bool, problem: &str) -> Result<(), String> {
    if holds {
        Ok(())
    } else {
        Err(problem.to_owned())
    }
}

/// Settings as the user set them.
#[derive(Clone, Debug, Default)]
pub(crate) struct HostSettings<T> {
    defaults: T,
    hosts: HashMap<String, T>,
    bad_pattern: Option<String>,
    /// The same without what any `Config` has set, if one has. A reload starts from these.
    in_code: Option<Box<Self>>,
}

impl<T: Settings> HostSettings<T> {
    pub(crate) fn defaults(&mut self, settings: T) {
        if let Some(in_code) = &mut self.in_code {
            in_code.defaults(settings.clone());
        }
        self.defaults = settings.or(&self.defaults);
    }

    pub(crate) fn host(&mut self, pattern: &str, settings: T) {
        if let Some(in_code) = &mut self.in_code {
            in_code.host(pattern, settings.clone());
        }
        match pattern_key(pattern) {
            Ok(key) => {
                let entry = self.hosts.entry(key).or_default();
                *entry = settings.or(entry);
            }
            Err(problem) => self.bad_pattern = Some(problem),
        }
    }

    /// Makes the edits of a `Config`, which [`in_code`](Self::in_code) can undo.
    #[cfg(feature = "serde")]
    pub(crate) fn configure(&mut self, edit: impl FnOnce(&mut Self)) {
        let in_code = self.in_code();
        self.in_code = None;
        edit(self);
        self.in_code = Some(Box::new(in_code));
    }

    /// Returns the settings without what any `Config` has set.
    #[cfg(feature = "serde")]
    pub(crate) fn in_code(&self) -> Self {
        self.in_code.as_deref().unwrap_or(self).clone()
    }

    /// All that is set for a host or pattern key, the most specific setting first.
    pub(crate) fn merged(&self, key: &str) -> T {
        let found = candidates(key).filter_map(|key| self.hosts.get(key));
        found.chain([&self.defaults]).fold(T::default(), T::or)
    }

    /// Whether every host has the same values under `self` as under `other`.
    #[cfg(all(feature = "serde", feature = "tower-http"))]
    fn means_the_same_as(&self, other: &Self) -> bool
    where
        T::Values: PartialEq,
    {
        let hosts = self.hosts.keys().chain(other.hosts.keys());
        let mut keys = hosts.map(String::as_str).chain([""]);
        self.bad_pattern == other.bad_pattern
            && keys.all(|key| self.merged(key).resolve() == other.merged(key).resolve())
    }

    pub(crate) fn resolve(&self) -> PerHost<T::Values> {
        let resolve = || {
            if let Some(problem) = &self.bad_pattern {
                return Err(problem.clone());
            }
            let defaults = self.defaults.clone().resolve()?;
            let hosts = self.hosts.keys().map(|key| {
                let star = if key.starts_with('.') { "*" } else { "" };
                let values = self.merged(key).resolve();
                Ok((
                    key.clone(),
                    values.map_err(|why| format!("{why}, for {star}{key}"))?,
                ))
            });
            Ok(Resolved {
                defaults,
                hosts: hosts.collect::<Result<_, String>>()?,
            })
        };
        PerHost(resolve())
    }
}

/// The key that a pattern is stored under: a host's name, or `.suffix` for `*.suffix`.
pub(crate) fn pattern_key(pattern: &str) -> Result<String, String> {
    let (dot, name) = pattern
        .strip_prefix("*.")
        .map_or(("", pattern), |name| (".", name));
    let clean = !name.contains(['*', '@', ',', ';'])
        && !name.starts_with('.')
        && (dot.is_empty() || !name.contains(':'));
    match Host::parse(name).filter(|_| clean) {
        Some(host) => Ok(format!("{dot}{host}")),
        None => Err(format!(
            "{pattern:?} is not a host pattern: write `shop.example`, `shop.example:8080` or \
             `*.example`, in ASCII, with no scheme or path"
        )),
    }
}

/// The keys that apply to a host, the most specific first.
fn candidates(host: &str) -> impl Iterator<Item = &str> {
    let name = match host.rsplit_once(':') {
        Some((name, port)) if !port.ends_with(']') => name,
        _ => host,
    };
    let bare = (name.len() < host.len()).then_some(name);
    let suffixes = name.match_indices('.').map(|(at, _)| &name[at..]);
    std::iter::once(host).chain(bare).chain(suffixes)
}

/// Checked settings for every host, or the reason why they are invalid.
#[derive(Debug)]
pub(crate) struct PerHost<V>(Result<Resolved<V>, String>);

#[derive(Debug)]
struct Resolved<V> {
    defaults: V,
    hosts: HashMap<String, V, foldhash::fast::RandomState>,
}

impl<V> PerHost<V> {
    #[inline]
    pub(crate) fn get(&self, host: &str) -> Result<&V, Error> {
        match &self.0 {
            Ok(resolved) if resolved.hosts.is_empty() => Ok(&resolved.defaults),
            _ => self.find(host),
        }
    }

    fn find(&self, host: &str) -> Result<&V, Error> {
        let resolved = self
            .0
            .as_ref()
            .map_err(|problem| Error::config(problem.clone()))?;
        Ok(candidates(host)
            .find_map(|key| resolved.hosts.get(key))
            .unwrap_or(&resolved.defaults))
    }
}

/// A layer's configuration, and the state that all of its services share.
///
/// The state is built on first use. Changing the config starts a separate one.
pub(crate) struct LazyState<T, State> {
    config: LayerConfig<T>,
    state: Arc<OnceLock<Handle<State>>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct LayerConfig<T> {
    pub(crate) settings: T,
    pub(crate) fleet: Option<Fleet>,
}

impl<T, State> LazyState<T, State> {
    pub(crate) fn new(settings: T) -> Self {
        Self {
            config: LayerConfig {
                settings,
                fleet: None,
            },
            state: Arc::default(),
        }
    }

    #[cfg(feature = "serde")]
    pub(crate) fn settings(&self) -> &T {
        &self.config.settings
    }

    pub(crate) fn edit(&mut self) -> &mut LayerConfig<T> {
        self.state = Arc::default();
        &mut self.config
    }

    #[cfg(all(feature = "redis", feature = "tower-http"))]
    pub(crate) fn share_if_alone(&mut self, fleet: &Fleet) {
        if self.config.fleet.is_none() {
            self.edit().fleet = Some(fleet.clone());
        }
    }

    pub(crate) fn state(&self) -> &Handle<State>
    where
        State: for<'a> From<&'a LayerConfig<T>>,
    {
        self.state
            .get_or_init(|| Handle::new(State::from(&self.config)))
    }
}

#[cfg(all(feature = "serde", feature = "tower-http"))]
impl<T: Settings<Values: PartialEq>, State> LazyState<HostSettings<T>, State> {
    /// Replaces `self` with `edited`, unless the edit changed no value. The state then stays
    /// shared.
    pub(crate) fn replace_if_changed(&mut self, edited: Self) {
        let settings = &self.config.settings;
        if !settings.means_the_same_as(&edited.config.settings) {
            *self = edited;
        }
    }
}

impl<T: Default, State> Default for LazyState<T, State> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: Clone, State> Clone for LazyState<T, State> {
    fn clone(&self) -> Self {
        Self {
            config: self.config.clone(),
            state: self.state.clone(),
        }
    }
}

impl<T: fmt::Debug, State> fmt::Debug for LazyState<T, State> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.config.fmt(f)
    }
}

/// Writes the `defaults` and `host` methods of a layer that has a `setup` field.
macro_rules! per_host_methods {
    ($settings:ty) => {
        /// Applies these settings to every host.
        pub fn defaults(mut self, settings: $settings) -> Self {
            self.setup.edit().settings.defaults(settings);
            self
        }

        /// Overrides the defaults, setting by setting, for the hosts that match `pattern`:
        /// `shop.example`, `shop.example:8080`, or `*.example` for all subdomains.
        ///
        /// An invalid pattern or setting fails every request with
        /// [`ErrorKind::Config`](crate::ErrorKind::Config).
        pub fn host(mut self, pattern: &str, settings: $settings) -> Self {
            self.setup.edit().settings.host(pattern, settings);
            self
        }
    };
}
pub(crate) use per_host_methods;
