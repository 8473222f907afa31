//! The keys of a config's tables.

use std::{fmt, mem::take};

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeSeed, MapAccess, Visitor},
};

use super::value::Value;
use crate::{Breaker, Limit, Retries, Rules, settings::Settings};

/// One table, grouped by the layer that each key is for.
#[derive(Clone, Debug, Default)]
pub(crate) struct Section {
    pub(crate) limit: Limit,
    pub(crate) rules: Rules,
    pub(crate) retries: Retries,
    pub(crate) breaker: Breaker,
    #[cfg(feature = "dead-letter")]
    pub(crate) parking: crate::dead_letter::Parking,
}

/// Defines `KEYS` and `Section::set`. Each key calls the setter of the same name, and the result
/// is validated at once, so that an error can point at the key's line.
macro_rules! keys {
    ($($(#[$gate:meta])* $part:ident { $($key:ident)* })*) => {
        const KEYS: &[&str] = &["require", "reject", "block_redirect", "status", $($(stringify!($key),)*)*];

        impl Section {
            fn set(&mut self, key: &str, value: Value) -> Result<(), String> {
                match key {
                    $($(#[$gate])* _ if [$(stringify!($key)),*].contains(&key) => {
                        let part = take(&mut self.$part);
                        self.$part = match key {
                            $(stringify!($key) => part.$key(value.try_into()?),)*
                            _ => part,
                        };
                        self.$part.clone().resolve().map(drop)
                    })*
                    _ => self.set_list(key, value),
                }
            }
        }
    };
}

keys! {
    limit { concurrency rate burst adaptive follow_quota max_pause max_queue max_wait grace }
    rules { timeout body_limit head_only signatures min_length }
    retries {
        max_attempts backoff max_backoff max_retry_after deadline wait_when_open transient_budget
        identity_budget budget_window reserve reserve_refill blocks_to_retire failures_to_retire
        inner_rotates terminal_as_response
    }
    breaker {
        per_country health_window degraded_below degraded_min_results open_below
        open_min_results failures_in_a_row open_when_degraded rate_patience cooldown probes
        probe_timeout
    }
    #[cfg(feature = "dead-letter")]
    parking { replay_after sensitive_headers max_body }
}

impl Section {
    fn set_list(&mut self, key: &str, value: Value) -> Result<(), String> {
        let rules = take(&mut self.rules).cleared(key);
        self.rules = match key {
            "require" => value.texts()?.into_iter().fold(rules, Rules::require),
            "reject" => value.texts()?.into_iter().fold(rules, Rules::reject),
            "block_redirect" => value
                .texts()?
                .into_iter()
                .fold(rules, Rules::block_redirect),
            "status" => value
                .statuses()?
                .into_iter()
                .fold(rules, |rules, (status, class)| rules.status(status, class)),
            // A dead-letter key, in a build without that feature.
            _ => rules,
        };
        self.rules.clone().resolve().map(drop)
    }
}

impl<'de> Deserialize<'de> for Section {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Section {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of settings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(Key(key)) = map.next_key()? {
            map.next_value_seed(ValueSeed {
                section: &mut self,
                key: &key,
            })?;
        }
        Ok(self)
    }
}

/// Keys and values are checked while they are read, so that the format can say where they are.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Key(String);

impl TryFrom<String> for Key {
    type Error = String;

    fn try_from(key: String) -> Result<Self, String> {
        if KEYS.contains(&key.as_str()) {
            return Ok(Self(key));
        }
        Err(format!(
            "unknown key `{key}`. A host's name needs quotes, as in [hosts.\"shop.example\"], \
             and the keys are: {}",
            KEYS.join(", ")
        ))
    }
}

/// Reads the value of `key` into `section`.
struct ValueSeed<'a> {
    section: &'a mut Section,
    key: &'a str,
}

impl<'de> DeserializeSeed<'de> for ValueSeed<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        let Self { section, key } = self;
        let result = Value::deserialize(deserializer).map_err(|_| "it cannot be read".to_owned());
        let with_key = |why: String| {
            if why.starts_with('`') {
                why
            } else {
                format!("`{key}`: {why}")
            }
        };
        result
            .and_then(|value| section.set(key, value))
            .map_err(with_key)
            .map_err(de::Error::custom)
    }
}
