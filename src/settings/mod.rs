//! Settings that have defaults and per-host overrides, in the shape that every layer uses.

#[cfg(any(feature = "serde", feature = "tower-http"))]
#[cfg_attr(not(all(feature = "serde", feature = "robots")), allow(dead_code))]
pub(crate) mod optional;
mod state;
#[cfg(any(feature = "hyper", feature = "serde", feature = "tower-http"))]
mod transport;

use std::{collections::HashMap, sync::Arc};

use http::Request;

pub(crate) use self::state::{LayerConfig, LayerState, LazyState, Sibling};
#[cfg(any(feature = "hyper", feature = "serde", feature = "tower-http"))]
pub(crate) use self::transport::TransportSettings;
use crate::{
    Error,
    util::host::{Host, without_www},
};

/// A set of settings, each of which may be unset.
pub(crate) trait Settings: Clone + Default {
    /// The same settings with every gap filled.
    type Values;

    /// Fills the gaps in `self` from `base`.
    fn or(self, base: &Self) -> Self;

    /// Fills the remaining gaps with the crate's defaults, and checks the result.
    fn resolve(self) -> Result<Self::Values, String>;

    /// Marks these as the defaults, for a type that treats those differently from a host's own.
    fn into_defaults(self) -> Self {
        self
    }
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
        self.defaults = settings.into_defaults().or(&self.defaults);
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
    fn merged(&self, key: &str) -> T {
        let bare = without_www(key).filter(|_| !has_own_table(&self.hosts, key));
        let keys = bare.into_iter().flat_map(exact_keys).chain(candidates(key));
        let found = keys.filter_map(|key| self.hosts.get(key));
        found.chain([&self.defaults]).fold(T::default(), T::or)
    }

    /// The keys whose values can differ from those of a less specific key.
    fn keys(&self) -> impl Iterator<Item = String> {
        // `*.shop.example` matches `www.shop.example`, which has the settings of `shop.example` too.
        let has_wildcard =
            |key: &&String| self.hosts.contains_key(&format!(".{}", without_port(key)));
        let with_www = self.hosts.keys().filter(has_wildcard);
        let with_www = with_www.map(|key| format!("www.{key}"));
        self.hosts.keys().cloned().chain(with_www)
    }

    /// Whether every host has the same values under `self` as under `other`.
    pub(crate) fn means_the_same_as(&self, other: &Self) -> bool
    where
        T::Values: PartialEq,
    {
        let mut keys = self.keys().chain(other.keys()).chain([String::new()]);
        self.bad_pattern == other.bad_pattern
            && keys.all(|key| self.merged(&key).resolve() == other.merged(&key).resolve())
    }

    pub(crate) fn resolve(&self) -> PerHost<T::Values> {
        let resolve = || {
            if let Some(problem) = &self.bad_pattern {
                return Err(problem.clone());
            }
            let defaults = Arc::new(self.defaults.clone().resolve()?);
            let hosts = self.keys().map(|key| {
                let star = if key.starts_with('.') { "*" } else { "" };
                let values = self.merged(&key).resolve();
                let values = values.map_err(|why| format!("{why}, for {star}{key}"))?;
                Ok((key, Arc::new(values)))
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

fn without_port(host: &str) -> &str {
    match host.rsplit_once(':') {
        Some((name, port)) if !port.ends_with(']') => name,
        _ => host,
    }
}

/// The keys that name a host itself: with its port, and without.
fn exact_keys(host: &str) -> impl Iterator<Item = &str> {
    let name = without_port(host);
    std::iter::once(host).chain((name != host).then_some(name))
}

/// The keys that apply to a host, the most specific first.
fn candidates(host: &str) -> impl Iterator<Item = &str> {
    let name = without_port(host);
    let suffixes = name.match_indices('.').map(|(at, _)| &name[at..]);
    exact_keys(host).chain(suffixes)
}

fn has_own_table<V>(tables: &HashMap<String, V>, host: &str) -> bool {
    exact_keys(host).any(|key| tables.contains_key(key))
}

/// Checked settings for every host, or the reason why they are invalid.
#[derive(Debug)]
pub(crate) struct PerHost<V>(Result<Resolved<V>, String>);

#[derive(Debug)]
struct Resolved<V> {
    defaults: Arc<V>,
    hosts: HashMap<String, Arc<V>>,
}

impl<V> PerHost<V> {
    /// The host that a request counts under. `www.shop.example` is `shop.example`, unless a pattern
    /// matches it and not `shop.example`.
    pub(crate) fn host_of<B>(&self, request: &Request<B>) -> Host {
        self.host_for(Host::of(request))
    }

    /// As [`host_of`](Self::host_of), for a host that a URL names.
    pub(crate) fn host_for(&self, host: Host) -> Host {
        let (Ok(resolved), Some(bare)) = (&self.0, without_www(host.as_str())) else {
            return host;
        };
        let wildcard = format!(".{}", without_port(bare));
        if has_own_table(&resolved.hosts, host.as_str()) || resolved.hosts.contains_key(&wildcard) {
            return host;
        }
        Host::new(bare)
    }

    /// The values of a host that [`host_of`](Self::host_of) has returned.
    pub(crate) fn get(&self, host: &str) -> Result<&Arc<V>, Error> {
        let resolved = self.0.as_ref();
        let resolved = resolved.map_err(|problem| Error::config(problem.clone()))?;
        let own = candidates(host).find_map(|key| resolved.hosts.get(key));
        Ok(own.unwrap_or(&resolved.defaults))
    }

    /// Makes [`get`](Self::get) find values by the key that `group_of` gives them too. All values with
    /// one such key must be the same.
    pub(crate) fn with_groups(self, group_of: impl Fn(&V) -> Option<String>) -> Self
    where
        V: PartialEq,
    {
        Self(self.0.and_then(|mut resolved| {
            let all = resolved.hosts.values().chain([&resolved.defaults]);
            let grouped = all.filter_map(|values| Some((group_of(values)?, values.clone())));
            for (key, values) in grouped.collect::<Vec<_>>() {
                if resolved.hosts.entry(key.clone()).or_insert(values.clone()) != &values {
                    return Err(format!(
                        "the hosts of {key} have different limits: give them all the same"
                    ));
                }
            }
            Ok(resolved)
        }))
    }

    /// The values for a request, for a layer that keeps no state for its host.
    pub(crate) fn of<B>(&self, request: &Request<B>) -> Result<&Arc<V>, Error> {
        self.get(self.host_of(request).as_str())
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
        /// `shop.example`, `shop.example:8080`, or `*.example` for all subdomains. `shop.example`
        /// matches `www.shop.example` too, unless that has settings of its own.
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
