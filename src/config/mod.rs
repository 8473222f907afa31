//! The layers' settings, from a file.

mod keys;
mod value;

use std::{collections::HashSet, fmt, fs, path::Path};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor},
};

use self::keys::Section;
use crate::{
    CircuitBreakerLayer, ClassifyLayer, Error, HostLimitLayer, IdentityRetryLayer,
    settings::pattern_key, util::text,
};

/// The settings of the layers, from TOML or any other self-describing serde format.
///
/// ```
/// let config = tower_egress::Config::from_toml(
///     r#"
///     [defaults]
///     timeout = "20s"
///
///     [hosts."shop.example"]
///     concurrency = 4
///     require = ["<article"]
///     "#,
/// )?;
/// let limits = config.limit_layer();
/// # Ok::<(), tower_egress::Error>(())
/// ```
///
/// A host's table overrides `[defaults]` key by key. Each key is the setter of that name on
/// [`Limit`](crate::Limit), [`Rules`](crate::Rules), [`Retries`](crate::Retries),
/// [`Breaker`](crate::Breaker) or `Parking`. An unknown key or a bad value is an error that names
/// the key.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub(crate) defaults: Section,
    pub(crate) hosts: Vec<(String, Section)>,
}

/// Applies one field of every section to a layer, as its defaults and per-host settings.
macro_rules! configured {
    ($config:ident, $layer:expr, $part:ident) => {
        $config.hosts.iter().fold(
            $layer.defaults($config.defaults.$part.clone()),
            |layer, (pattern, section)| layer.host(pattern, section.$part.clone()),
        )
    };
}
#[cfg(feature = "tower-http")]
pub(crate) use configured;

impl Config {
    /// Reads TOML.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), with the line and the cause.
    pub fn from_toml(text: &str) -> Result<Self, Error> {
        Self::parse(text).map_err(Error::config)
    }

    /// Reads a TOML file. This blocks.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), with the file, the line and the cause.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let config =
            Self::read(path).map_err(|why| Error::config(format!("{}: {why}", path.display())))?;
        tracing::debug!(target: "tower_egress", path = %path.display(), hosts = config.hosts.len(), "read a config file");
        Ok(config)
    }

    fn read(path: &Path) -> Result<Self, String> {
        let bytes = fs::read(path).map_err(|error| error.to_string())?;
        Self::parse(text::decode(&bytes)?)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}');
        toml::from_str(text).map_err(|error| error.to_string().trim_end().to_owned())
    }

    /// Returns a [`ClassifyLayer`] with these settings.
    pub fn classify_layer(&self) -> ClassifyLayer {
        configured!(self, ClassifyLayer::new(), rules)
    }

    /// Returns an [`IdentityRetryLayer`] with these settings.
    pub fn retry_layer(&self) -> IdentityRetryLayer {
        configured!(self, IdentityRetryLayer::new(), retries)
    }

    /// Returns a [`HostLimitLayer`] with these settings.
    pub fn limit_layer(&self) -> HostLimitLayer {
        configured!(self, HostLimitLayer::new(), limit)
    }

    /// Returns a [`CircuitBreakerLayer`] with these settings.
    pub fn breaker_layer(&self) -> CircuitBreakerLayer {
        configured!(self, CircuitBreakerLayer::new(), breaker)
    }

    /// Returns a [`DeadLetterLayer`](crate::DeadLetterLayer) with these settings.
    #[cfg(feature = "dead-letter")]
    pub fn dead_letter_layer(&self, queue: &crate::DeadLetterQueue) -> crate::DeadLetterLayer {
        configured!(self, crate::DeadLetterLayer::new(queue), parking)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tables {
    #[serde(default)]
    defaults: Section,
    #[serde(default)]
    hosts: Hosts,
}

impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Tables { defaults, hosts } = Tables::deserialize(deserializer)?;
        Ok(Self {
            defaults,
            hosts: hosts.0,
        })
    }
}

#[derive(Default)]
struct Hosts(Vec<(String, Section)>);

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Pattern {
    /// As written in the file.
    pattern: String,
    /// Normalized, to detect two spellings of one host.
    key: String,
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(pattern: String) -> Result<Self, String> {
        let key = pattern_key(&pattern)?;
        Ok(Self { pattern, key })
    }
}

impl<'de> Deserialize<'de> for Hosts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Hosts {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table for each host, as in [hosts.\"shop.example\"]")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut seen = HashSet::new();
        while let Some(Pattern { pattern, key }) = map.next_key()? {
            if !seen.insert(key) {
                return Err(de::Error::custom(format!(
                    "the host {pattern:?} has two tables"
                )));
            }
            self.0.push((pattern, map.next_value()?));
        }
        Ok(self)
    }
}
