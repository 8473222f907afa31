//! Calls of the Lua scripts that run on a fleet's Redis. Arguments and replies are passed by name.

use std::{fmt::Display, sync::OnceLock, time::Duration};

use crate::util::time::seconds;

/// A script, and its keys. It runs after `prelude.lua`.
pub(crate) struct Script {
    pub(super) keys: &'static [(&'static str, KeyType)],
    pub(super) source: &'static str,
    /// The whole text and its SHA-1.
    pub(super) compiled: OnceLock<(String, String)>,
}

/// What a key holds. If a script fails on a key that holds something else, that key is reset.
#[derive(Clone, Copy, Debug)]
pub(crate) enum KeyType {
    /// A table, packed with MessagePack.
    State,
    /// A string that scripts store and compare, but never unpack. So its content cannot fail one.
    Opaque,
    SortedSet,
    /// Data that cannot be learned again, so it is never reset.
    #[cfg_attr(not(feature = "dead-letter"), allow(dead_code))]
    Durable,
}

impl KeyType {
    /// What `repair.lua` calls it.
    pub(super) fn name(self) -> Option<&'static str> {
        match self {
            Self::State => Some("string"),
            Self::Opaque => Some("opaque"),
            Self::SortedSet => Some("zset"),
            Self::Durable => None,
        }
    }
}

impl Script {
    pub(crate) const fn new(
        keys: &'static [(&'static str, KeyType)],
        source: &'static str,
    ) -> Self {
        Self {
            keys,
            source,
            compiled: OnceLock::new(),
        }
    }

    /// Starts a call. All of its keys get `tag` as their hash tag, so one node holds them.
    pub(crate) fn call(&'static self, tag: &str) -> Call {
        Call {
            script: self,
            // Redis ignores an empty hash tag.
            tag: if tag.is_empty() { "-" } else { tag }.to_owned(),
            qualifier: String::new(),
            args: Vec::new(),
        }
    }
}

pub(crate) struct Call {
    pub(super) script: &'static Script,
    pub(super) tag: String,
    pub(super) qualifier: String,
    pub(super) args: Vec<(&'static str, Vec<u8>)>,
}

impl Call {
    /// Is appended to each key whose name ends with a colon.
    pub(crate) fn qualified(mut self, qualifier: &str) -> Self {
        qualifier.clone_into(&mut self.qualifier);
        self
    }

    pub(crate) fn arg(self, name: &'static str, value: impl Display) -> Self {
        self.bytes(name, value.to_string().into_bytes())
    }

    /// An argument that the script reads as nil if it is `None`.
    pub(crate) fn optional(self, name: &'static str, value: Option<impl Display>) -> Self {
        match value {
            Some(value) => self.arg(name, value),
            None => self,
        }
    }

    /// An argument that the script reads as nil unless it is true.
    pub(crate) fn flag(self, name: &'static str, set: bool) -> Self {
        self.optional(name, set.then_some(true))
    }

    pub(crate) fn bytes(mut self, name: &'static str, value: Vec<u8>) -> Self {
        self.args.push((name, value));
        self
    }
}

/// A script's reply: names and values in turn. A name can come more than once.
pub(crate) struct Reply(pub(super) Vec<Vec<u8>>);

impl Reply {
    pub(crate) fn bytes(&self, name: &str) -> Option<&[u8]> {
        self.values(name).next()
    }

    /// Every value of this name that is text.
    pub(crate) fn texts(&self, name: &str) -> impl Iterator<Item = &str> {
        self.values(name)
            .filter_map(|value| str::from_utf8(value).ok())
    }

    /// The field as text. A missing one is empty.
    pub(crate) fn text(&self, name: &str) -> &str {
        self.texts(name).next().unwrap_or_default()
    }

    pub(crate) fn optional_number(&self, name: &str) -> Option<f64> {
        self.text(name).parse().ok()
    }

    /// The field as a number. A missing one is 0.
    pub(crate) fn number(&self, name: &str) -> f64 {
        self.optional_number(name).unwrap_or(0.0)
    }

    /// A field that counts seconds.
    pub(crate) fn span(&self, name: &str) -> Duration {
        seconds(self.number(name))
    }

    fn values(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let (pairs, _) = self.0.as_chunks();
        pairs
            .iter()
            .filter(move |[field, _]| field == name.as_bytes())
            .map(|[_, value]| value.as_slice())
    }
}
