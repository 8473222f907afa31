//! Reads a table key by key. Each value is checked as it is read, so that the format can say where
//! it is.

use std::{collections::BTreeMap, fmt, marker::PhantomData, time::Duration};

use http::{HeaderName, HeaderValue, StatusCode};
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeSeed, MapAccess, Visitor},
};

use crate::{Class, util::opaque_debug};

/// The settings of one table.
pub(super) trait Table: Default {
    const KEYS: &[&str];

    /// Sets one of the [`KEYS`](Self::KEYS), and checks the result.
    fn set(&mut self, key: &str, value: Value) -> Result<(), String>;

    /// Checks the table once all of its keys are set.
    fn check(&self) -> Result<(), String> {
        Ok(())
    }

    /// Whether a running stack can take a new value for this key.
    fn is_reloadable(_key: &str) -> bool {
        false
    }

    /// A hint to add to the error for this unknown key, or an empty string.
    fn hint(_key: &str) -> &'static str {
        ""
    }
}

/// A table that has been read.
#[derive(Default)]
pub(super) struct Read<T> {
    table: T,
    /// The keys that are not reloadable, as they were written.
    fixed: Vec<(String, Value)>,
}

impl<T> Read<T> {
    /// Returns the settings, and adds those that are not reloadable to `fixed`.
    pub(super) fn finish(self, name: &str, fixed: &mut FixedKeys) -> T {
        let with_table = |(key, value)| (format!("`{key}` in [{name}]"), value);
        fixed.0.extend(self.fixed.into_iter().map(with_table));
        self.table
    }
}

/// The keys of a config that apply only to a new stack. Their values can be secret.
#[derive(Clone, Default)]
pub(super) struct FixedKeys(BTreeMap<String, Value>);

opaque_debug!(FixedKeys);

#[cfg(feature = "tower-http")]
impl FixedKeys {
    /// The keys whose values here differ from those that `applied` have set, one after another.
    pub(super) fn changed_since<'a>(
        &'a self,
        applied: impl Iterator<Item = &'a Self>,
    ) -> Vec<&'a str> {
        let old: BTreeMap<_, _> = applied.flat_map(|keys| &keys.0).collect();
        let removed = old.keys().copied().filter(|key| !self.0.contains_key(*key));
        let changed = self
            .0
            .iter()
            .filter(|(key, value)| old.get(key) != Some(value));
        let keys = changed.map(|(key, _)| key).chain(removed);
        keys.map(String::as_str).collect()
    }
}

impl<'de, T: Table> Deserialize<'de> for Read<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de, T: Table> Visitor<'de> for Read<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of settings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key_seed(KeySeed::<T>(PhantomData))? {
            let value = map.next_value_seed(ValueSeed {
                table: &mut self.table,
                key: &key,
            })?;
            if !T::is_reloadable(&key) {
                self.fixed.push((key, value));
            }
        }
        self.table.check().map_err(de::Error::custom)?;
        Ok(self)
    }
}

/// Reads a key of `T`.
struct KeySeed<T>(PhantomData<T>);

impl<'de, T: Table> DeserializeSeed<'de> for KeySeed<T> {
    type Value = String;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<String, D::Error> {
        let key = String::deserialize(deserializer)?;
        if T::KEYS.contains(&key.as_str()) {
            return Ok(key);
        }
        let hint = T::hint(&key);
        let keys = T::KEYS.join(", ");
        Err(de::Error::custom(format!(
            "unknown key `{key}`. {hint}The keys are: {keys}"
        )))
    }
}

/// Reads the value of `key` into `table`.
struct ValueSeed<'a, T> {
    table: &'a mut T,
    key: &'a str,
}

impl<'de, T: Table> DeserializeSeed<'de> for ValueSeed<'_, T> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        let Self { table, key } = self;
        let result = Value::deserialize(deserializer).map_err(|_| "it cannot be read".to_owned());
        let with_key = |why: String| {
            if why.starts_with('`') {
                why
            } else {
                format!("`{key}`: {why}")
            }
        };
        result
            .and_then(|value| table.set(key, value.clone()).map(|()| value))
            .map_err(with_key)
            .map_err(de::Error::custom)
    }
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(untagged)]
pub(super) enum Value {
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    List(Vec<String>),
    Table(BTreeMap<String, String>),
    Tables(Vec<BTreeMap<String, Value>>),
}

impl Value {
    pub(super) fn texts(self) -> Result<Vec<String>, String> {
        match self {
            Self::Text(text) => Ok(vec![text]),
            Self::List(texts) => Ok(texts),
            _ => Err("expected a list of text, such as [\"<article\"]".to_owned()),
        }
    }

    pub(super) fn tables(self) -> Result<Vec<BTreeMap<String, Self>>, String> {
        match self {
            Self::Tables(tables) => Ok(tables),
            Self::List(texts) if texts.is_empty() => Ok(Vec::new()),
            _ => Err(
                "expected a list of tables, such as [{ path = \"/api/*\", require = \"id\" }]"
                    .to_owned(),
            ),
        }
    }

    pub(super) fn text(self) -> Result<String, String> {
        match self {
            Self::Text(text) if !text.is_empty() => Ok(text),
            _ => Err("expected text in quotes, that is not empty".to_owned()),
        }
    }

    pub(super) fn statuses(self) -> Result<Vec<(StatusCode, Class)>, String> {
        let expected = "expected statuses and their classes, such as { 404 = \"identity\" }";
        let classes = Class::ALL.map(|class| (class.as_str(), class));
        self.by_status(&classes).ok_or_else(|| expected.to_owned())
    }

    /// No error quotes a value, which may be an API key.
    pub(super) fn headers(self) -> Result<Vec<(HeaderName, HeaderValue)>, String> {
        let Self::Table(table) = self else {
            return Err(
                "expected names and values, such as { user-agent = \"my-crawler/1.0\" }".to_owned(),
            );
        };
        let header = |(name, value): (String, String)| {
            let unusable =
                |_| format!("the value of {name:?} has a line break or a control character");
            Ok((header_name(&name)?, value.trim().parse().map_err(unusable)?))
        };
        table.into_iter().map(header).collect()
    }

    /// Reads a table from statuses to the names of `choices`.
    pub(super) fn by_status<T: Copy>(self, choices: &[(&str, T)]) -> Option<Vec<(StatusCode, T)>> {
        let Self::Table(table) = self else {
            return None;
        };
        let entry = |(status, name): (String, String)| {
            let (_, choice) = choices.iter().find(|(known, _)| *known == name)?;
            Some((status.parse().ok()?, *choice))
        };
        table.into_iter().map(entry).collect()
    }

    fn integer<T: TryFrom<i64>>(self) -> Result<T, String> {
        if let Self::Integer(integer) = self
            && let Ok(integer) = T::try_from(integer)
        {
            return Ok(integer);
        }
        Err("expected a whole number that is not negative or huge, without quotes".to_owned())
    }
}

pub(super) fn header_name(name: &str) -> Result<HeaderName, String> {
    HeaderName::try_from(name.trim()).map_err(|_| format!("{name:?} is not a header's name"))
}

impl TryFrom<Value> for bool {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        if let Value::Bool(flag) = value {
            Ok(flag)
        } else {
            Err("expected true or false".to_owned())
        }
    }
}

impl TryFrom<Value> for u32 {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        value.integer()
    }
}

impl TryFrom<Value> for u64 {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        value.integer()
    }
}

impl TryFrom<Value> for usize {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        value.integer()
    }
}

impl TryFrom<Value> for f64 {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value {
            Value::Integer(integer) => Ok(integer as f64),
            Value::Float(number) => Ok(number),
            _ => Err("expected a number, without quotes".to_owned()),
        }
    }
}

impl TryFrom<Value> for Duration {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let expected =
            "expected a duration with its unit, such as \"30s\", \"500ms\" or \"1h 30m\"";
        match value {
            Value::Text(text) if text == "never" => Ok(Self::MAX),
            // humantime reads "5M" as five months, but minutes were almost certainly meant.
            Value::Text(text) if text.trim_end().ends_with('M') => Err(expected.to_owned()),
            Value::Text(text) => {
                humantime::parse_duration(text.trim()).map_err(|why| format!("{expected} ({why})"))
            }
            _ => Err(expected.to_owned()),
        }
    }
}
