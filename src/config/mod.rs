//! The layers' settings, from a file.

mod gateway;
mod keys;
mod reload;

mod table;

use std::{collections::HashSet, fmt, fs::File, io::Read as _, path::Path};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor},
};

use self::{
    gateway::{GatewayTable, TierTable},
    keys::{LeaseTable, RedirectTable, Section, TraceTable},
    table::{FixedKeys, Read},
};
#[cfg(feature = "hyper")]
use crate::GatewayClient;
use crate::{
    CircuitBreakerLayer, ClassifyLayer, Error, Gateway, GatewayAuthLayer, HostLimitLayer,
    IdentityRetryLayer, Lease,
    auth::tiers::GATEWAY,
    settings::{TransportSettings, pattern_key},
    util::text,
};
#[cfg(feature = "tower-http")]
use crate::{redirect::RedirectPolicy, trace::Spans};

/// Room for some 200,000 hosts' tables. Parsing takes about a hundred times a file's size in memory.
const MAX_SIZE: usize = 16 << 20;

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
/// [`Breaker`](crate::Breaker), [`Profile`](crate::Profile) or `Parking`. An unknown key or a bad value is an error that names
/// the key.
///
/// In the same way, `[gateway]` and each of `[[tiers]]` have the settings of a [`Gateway`], `[lease]`
/// those of the default
/// [`Lease`], `[redirect]` those of `RedirectPolicy`, `[trace]` those of `trace::Spans`, and
/// `[transport]` those of `GatewayClient`.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub(crate) defaults: Section,
    pub(crate) hosts: Vec<(String, Section)>,
    gateway: Option<GatewayTable>,
    tiers: Vec<TierTable>,
    lease: Option<Lease>,
    #[cfg_attr(not(feature = "tower-http"), allow(dead_code))]
    redirect: RedirectTable,
    #[cfg_attr(not(feature = "tower-http"), allow(dead_code))]
    trace: TraceTable,
    #[cfg_attr(not(feature = "hyper"), allow(dead_code))]
    pub(crate) transport: TransportSettings,
    #[cfg_attr(not(feature = "tower-http"), allow(dead_code))]
    fixed: FixedKeys,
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
        let config = check_size(text.as_bytes()).and_then(|()| Self::parse(text));
        config.map_err(Error::config)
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
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_SIZE as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| error.to_string())?;
        check_size(&bytes)?;
        let mut config = Self::parse(&text::decode(&bytes)?)?;
        let tiers = config.tiers.iter_mut().map(|tier| &mut tier.gateway);
        for (gateway, folder) in tiers
            .chain(&mut config.gateway)
            .zip(path.parent().into_iter().cycle())
        {
            gateway.resolve_paths(folder);
        }
        Ok(config)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}');
        toml::from_str(text).map_err(|error| describe(&error, text))
    }

    /// Returns the gateway of the `[gateway]` table. An address, account or password that the table
    /// omits comes from the environment, as in [`Gateway::from_env`].
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), naming the variable that is missing or wrong.
    pub fn gateway(&self) -> Result<Gateway, Error> {
        self.gateway.clone().unwrap_or_default().build()
    }

    /// Overrides the [`max_bytes`](Gateway::max_bytes) of `[gateway]` and of each tier, as a command-line
    /// flag would.
    #[must_use]
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.gateway.get_or_insert_default().max_bytes = Some(bytes);
        for tier in &mut self.tiers {
            tier.gateway.max_bytes = Some(bytes);
        }
        self
    }

    /// Sends every request [from this machine](Gateway::direct), as a command-line flag would. The gateway's
    /// address and login, the tiers and each `via` are set aside.
    #[must_use]
    pub fn direct(mut self, allow_private: bool) -> Self {
        self.gateway
            .get_or_insert_default()
            .go_direct(allow_private);
        self.tiers.clear();
        let hosts = self.hosts.iter_mut().map(|(_, section)| section);
        for section in hosts.chain([&mut self.defaults]) {
            section.profile.via = None;
        }
        self
    }

    /// Returns the lease of the `[lease]` table, or else a rotating one.
    pub fn lease(&self) -> Lease {
        self.lease.clone().unwrap_or_default()
    }

    /// Returns a [`GatewayAuthLayer`] for [`gateway`](Self::gateway), with the default
    /// [`lease`](Self::lease).
    ///
    /// # Errors
    ///
    /// As [`gateway`](Self::gateway).
    pub fn auth_layer(&self) -> Result<GatewayAuthLayer, Error> {
        let layer = GatewayAuthLayer::new(self.gateway()?).default_lease(self.lease());
        Ok(self.apply_tiers(configured!(self, layer, profile)))
    }

    /// Returns a redirect policy with the settings of the `[redirect]` table.
    #[cfg(feature = "tower-http")]
    pub fn redirect_policy(&self) -> RedirectPolicy {
        self.apply_to_redirects(RedirectPolicy::new())
    }

    /// Returns the settings of the `[trace]` table.
    #[cfg(feature = "tower-http")]
    pub fn spans(&self) -> Spans {
        self.apply_to_spans(Spans::new())
    }

    /// Applies the `[transport]` table to a transport, for a stack of your own. `EgressLayer::config`
    /// does so by itself.
    #[cfg(feature = "hyper")]
    pub fn transport<C>(&self, transport: GatewayClient<C>) -> GatewayClient<C> {
        transport.with_settings(self.transport)
    }

    #[cfg(feature = "tower-http")]
    pub(crate) fn apply_to_redirects(&self, policy: RedirectPolicy) -> RedirectPolicy {
        match self.redirect.max_hops {
            Some(max_hops) => policy.max_hops(max_hops),
            None => policy,
        }
    }

    #[cfg(feature = "tower-http")]
    pub(crate) fn apply_to_spans(&self, mut spans: Spans) -> Spans {
        if let Some(enabled) = self.trace.enabled {
            spans = spans.enabled(enabled);
        }
        self.trace.show_query.iter().fold(spans, Spans::show_query)
    }

    #[cfg(feature = "tower-http")]
    pub(crate) fn apply_to_auth(&self, mut layer: GatewayAuthLayer) -> GatewayAuthLayer {
        if let Some(table) = &self.gateway {
            let options = &mut layer.setup.edit().settings;
            options.gateway = table.apply(options.gateway.clone());
        }
        layer = self.apply_tiers(configured!(self, layer, profile));
        match self.lease.clone() {
            Some(lease) => layer.default_lease(lease),
            None => layer,
        }
    }

    fn apply_tiers(&self, layer: GatewayAuthLayer) -> GatewayAuthLayer {
        (self.tiers.iter()).fold(layer, |layer, tier| layer.tier(&tier.name, tier.build()))
    }

    /// Checks that each tier has a name of its own, and that each `via` names one.
    fn check_tiers(&self) -> Result<(), String> {
        let mut names = vec![GATEWAY];
        for tier in &self.tiers {
            if names.contains(&tier.name.as_str()) {
                return Err(format!("two of [[tiers]] are named {:?}", tier.name));
            }
            names.push(&tier.name);
        }
        let hosts = self
            .hosts
            .iter()
            .map(|(pattern, it)| (format!("hosts.{pattern:?}"), it));
        for (table, section) in hosts.chain([("defaults".to_owned(), &self.defaults)]) {
            if let Some(via) = section
                .profile
                .via
                .as_deref()
                .filter(|via| !names.contains(via))
            {
                let names = names.join(", ");
                return Err(format!(
                    "`via` in [{table}]: no tier is named {via:?}. The tiers are: {names}"
                ));
            }
        }
        Ok(())
    }

    /// Returns a [`ClassifyLayer`] with these settings.
    pub fn classify_layer(&self) -> ClassifyLayer {
        self.apply_to_classify(ClassifyLayer::new())
    }

    /// Returns an [`IdentityRetryLayer`] with these settings.
    pub fn retry_layer(&self) -> IdentityRetryLayer {
        self.apply_to_retry(IdentityRetryLayer::new())
    }

    /// Returns a [`HostLimitLayer`] with these settings.
    pub fn limit_layer(&self) -> HostLimitLayer {
        self.apply_to_limit(HostLimitLayer::new())
    }

    /// Returns a [`CircuitBreakerLayer`] with these settings.
    pub fn breaker_layer(&self) -> CircuitBreakerLayer {
        self.apply_to_breaker(CircuitBreakerLayer::new())
    }

    pub(crate) fn apply_to_breaker(&self, layer: CircuitBreakerLayer) -> CircuitBreakerLayer {
        configured!(self, layer, breaker)
    }

    /// Returns a [`DeadLetterLayer`](crate::DeadLetterLayer) with these settings.
    #[cfg(feature = "dead-letter")]
    pub fn dead_letter_layer(&self, queue: &crate::DeadLetterQueue) -> crate::DeadLetterLayer {
        configured!(self, crate::DeadLetterLayer::new(queue), parking)
    }
}

fn check_size(config: &[u8]) -> Result<(), String> {
    if config.len() > MAX_SIZE {
        return Err(format!("a config can have at most {} MiB", MAX_SIZE >> 20));
    }
    Ok(())
}

/// Describes a mistake. TOML's own message quotes the line, which must not show a password.
fn describe(error: &toml::de::Error, text: &str) -> String {
    let before = error.span().and_then(|span| text.get(..span.start));
    let number = before.unwrap_or_default().matches('\n').count();
    let line = text.lines().nth(number).unwrap_or_default().to_lowercase();
    let marks = ["pass", "pwd", "secret", "token", "@", "address", "account"];

    if marks.iter().any(|mark| line.contains(mark)) {
        return format!(
            "TOML parse error at line {}: {}",
            number + 1,
            error.message()
        );
    }
    error.to_string().trim_end().to_owned()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tables {
    #[serde(default)]
    defaults: Read<Section>,
    #[serde(default)]
    hosts: Hosts,
    gateway: Option<Read<GatewayTable>>,
    #[serde(default)]
    tiers: Vec<Read<TierTable>>,
    lease: Option<Read<LeaseTable>>,
    #[serde(default)]
    redirect: Read<RedirectTable>,
    #[serde(default)]
    trace: Read<TraceTable>,
    #[serde(default)]
    transport: Read<TransportSettings>,
}

impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let tables = Tables::deserialize(deserializer)?;
        let mut fixed = FixedKeys::default();
        let host = |(pattern, table): (Pattern, Read<Section>)| {
            let name = format!("hosts.{:?}", pattern.pattern);
            (pattern.pattern, table.finish(&name, &mut fixed))
        };
        let hosts = tables.hosts.0.into_iter().map(host).collect();
        let tier = |(table, number): (Read<TierTable>, usize)| {
            table.finish(&format!("tiers.{number}"), &mut fixed)
        };
        let config = Self {
            tiers: tables.tiers.into_iter().zip(1..).map(tier).collect(),
            hosts,
            defaults: tables.defaults.finish("defaults", &mut fixed),
            gateway: tables.gateway.map(|it| it.finish("gateway", &mut fixed)),
            lease: tables.lease.map(|it| it.finish("lease", &mut fixed).0),
            redirect: tables.redirect.finish("redirect", &mut fixed),
            trace: tables.trace.finish("trace", &mut fixed),
            transport: tables.transport.finish("transport", &mut fixed),
            fixed,
        };
        config.check_tiers().map_err(de::Error::custom)?;
        Ok(config)
    }
}

#[derive(Default)]
struct Hosts(Vec<(Pattern, Read<Section>)>);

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
        while let Some(pattern) = map.next_key::<Pattern>()? {
            if !seen.insert(pattern.key.clone()) {
                let why = format!("the host {:?} has two tables", pattern.pattern);
                return Err(de::Error::custom(why));
            }
            self.0.push((pattern, map.next_value()?));
        }
        Ok(self)
    }
}
