//! A config value, and what it can be read as.

use std::{collections::BTreeMap, time::Duration};

use http::StatusCode;
use serde::Deserialize;

use crate::Class;

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Value {
    Flag(bool),
    Whole(i64),
    Number(f64),
    Text(String),
    Texts(Vec<String>),
    Table(BTreeMap<String, String>),
}

impl Value {
    pub(super) fn texts(self) -> Result<Vec<String>, String> {
        match self {
            Self::Text(text) => Ok(vec![text]),
            Self::Texts(texts) => Ok(texts),
            _ => Err("expected a list of text, such as [\"<article\"]".to_owned()),
        }
    }

    pub(super) fn statuses(self) -> Result<Vec<(StatusCode, Class)>, String> {
        let expected =
            || "expected statuses and their classes, such as { 404 = \"identity\" }".to_owned();
        let Self::Table(table) = self else {
            return Err(expected());
        };
        let pair = |(status, name): (String, String)| {
            Some((
                status.parse().ok()?,
                Class::ALL
                    .into_iter()
                    .find(|class| class.as_str() == name)?,
            ))
        };
        table
            .into_iter()
            .map(pair)
            .collect::<Option<_>>()
            .ok_or_else(expected)
    }

    fn whole<T: TryFrom<i64>>(self) -> Result<T, String> {
        let whole = if let Self::Whole(whole) = self {
            T::try_from(whole).ok()
        } else {
            None
        };
        whole.ok_or_else(|| {
            "expected a whole number that is not negative or huge, without quotes".to_owned()
        })
    }
}

impl TryFrom<Value> for bool {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        if let Value::Flag(flag) = value {
            Ok(flag)
        } else {
            Err("expected true or false".to_owned())
        }
    }
}

impl TryFrom<Value> for u32 {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        value.whole()
    }
}

impl TryFrom<Value> for usize {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        value.whole()
    }
}

impl TryFrom<Value> for f64 {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value {
            Value::Whole(whole) => Ok(whole as f64),
            Value::Number(number) => Ok(number),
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
            // To humantime this is months, which no one who writes "5M" here means.
            Value::Text(text) if text.trim_end().ends_with('M') => Err(expected.to_owned()),
            Value::Text(text) => {
                humantime::parse_duration(text.trim()).map_err(|why| format!("{expected} ({why})"))
            }
            _ => Err(expected.to_owned()),
        }
    }
}
