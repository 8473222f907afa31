//! Calls of the Lua scripts that make a fleet's decisions.

use std::{fmt::Display, sync::OnceLock, time::Duration};

use crate::util::time::seconds;

/// A script, and the names of its keys. It runs after `prelude.lua`.
pub(crate) struct Script {
    pub(super) keys: &'static [&'static str],
    pub(super) source: &'static str,
    /// The whole text and its SHA-1.
    pub(super) compiled: OnceLock<(String, String)>,
}

impl Script {
    pub(crate) const fn new(keys: &'static [&'static str], source: &'static str) -> Self {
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
            // An empty tag would be no tag.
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
    pub(super) args: Vec<String>,
}

impl Call {
    /// Is appended to each key whose name ends with a colon.
    pub(crate) fn qualified(mut self, qualifier: &str) -> Self {
        qualifier.clone_into(&mut self.qualifier);
        self
    }

    pub(crate) fn arg(mut self, value: impl Display) -> Self {
        self.args.push(value.to_string());
        self
    }

    /// A number, which the script reads as nil if it is absent or infinite.
    pub(crate) fn maybe(self, value: Option<f64>) -> Self {
        match value.filter(|value| value.is_finite()) {
            Some(value) => self.arg(value),
            None => self.arg(""),
        }
    }
}

/// A script's reply: a list of strings.
pub(crate) struct Reply(pub(crate) Vec<String>);

impl Reply {
    pub(crate) fn text(&self, at: usize) -> &str {
        self.0.get(at).map_or("", String::as_str)
    }

    pub(crate) fn number(&self, at: usize) -> f64 {
        self.text(at).parse().unwrap_or(0.0)
    }

    pub(crate) fn span(&self, at: usize) -> Duration {
        seconds(self.number(at))
    }
}
