//! A config value, and what it can be read as.

use std::{collections::BTreeMap, time::Duration};

use http::{HeaderName, HeaderValue, StatusCode};
use serde::Deserialize;

use crate::Class;

#[derive(Clone, PartialEq, Deserialize)]
#[serde(untagged)]
pub(super) enum Value {
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    List(Vec<String>),
    Table(BTreeMap<String, String>),
}

impl Value {
    pub(super) fn texts(self) -> Result<Vec<String>, String> {
        match self {
            Self::Text(text) => Ok(vec![text]),
            Self::List(texts) => Ok(texts),
            _ => Err("expected a list of text, such as [\"<article\"]".to_owned()),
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
