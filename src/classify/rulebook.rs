//! The rules and signatures of one layer, checked and ready to use.

use std::sync::{Arc, atomic::AtomicBool};

use http::Request;

use super::{
    rules::{RuleValues, Rules},
    signature::{Signature, Signatures},
    vendors::built_in,
};
use crate::{
    Error,
    settings::{HostSettings, LayerConfig, PerHost, Reloadable, Version},
    util::host::Host,
};

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) rules: HostSettings<Rules>,
    pub(super) added: Vec<Signature>,
    pub(super) removed: Vec<String>,
}

impl Options {
    pub(super) fn defaults(&mut self, rules: Rules) {
        self.rules.defaults(rules);
    }

    pub(super) fn host(&mut self, pattern: &str, rules: Rules) {
        self.rules.host(pattern, rules);
    }
}

/// The state that the services of one layer share.
pub(crate) struct Rulebook {
    pub(crate) rules: Reloadable<PerHost<RuleValues>>,
    pub(super) signatures: Result<Signatures, String>,
    pub(super) warned_of_encoding: AtomicBool,
}

impl From<&LayerConfig<Options>> for Rulebook {
    fn from(LayerConfig { settings, .. }: &LayerConfig<Options>) -> Self {
        let mut signatures = built_in();
        let unknown = settings
            .removed
            .iter()
            .find(|name| !signatures.iter().any(|s| s.name == **name));
        signatures.retain(|signature| !settings.removed.iter().any(|name| signature.name == *name));
        signatures.extend(settings.added.iter().cloned());
        Self {
            rules: Reloadable::new(settings.rules.resolve()),
            signatures: match unknown {
                Some(name) => Err(format!("there is no built-in signature named {name:?}")),
                None => Signatures::new(signatures),
            },
            warned_of_encoding: AtomicBool::new(false),
        }
    }
}

/// The rules of one request: its own, or else its host's.
pub(super) struct ChosenRules {
    pub(super) host: Host,
    own: Option<Arc<RuleValues>>,
    version: Version<PerHost<RuleValues>>,
    /// Whether the rules are for the request's path. Settings and signatures apply either way.
    pub(super) cover_path: bool,
}

impl Rulebook {
    #[inline]
    pub(super) fn choose<B>(&self, request: &Request<B>, host: Host) -> Result<ChosenRules, Error> {
        self.signatures
            .as_ref()
            .map_err(|problem| Error::config(problem.clone()))?;
        let version = self.rules.version();
        let hosts = self.rules.at(&version).get(host.as_str())?;
        let own = request
            .extensions()
            .get::<Rules>()
            .map(|rules| rules.replacing(hosts));
        let own = own.transpose().map_err(Error::config)?.map(Arc::new);
        let cover_path = own
            .as_deref()
            .unwrap_or(hosts)
            .cover_path(request.uri().path());
        Ok(ChosenRules {
            host,
            own,
            version,
            cover_path,
        })
    }

    #[inline]
    pub(super) fn rules<'a>(&'a self, chosen: &'a ChosenRules) -> Result<&'a RuleValues, Error> {
        chosen.own.as_deref().map_or_else(
            || self.rules.at(&chosen.version).get(chosen.host.as_str()),
            Ok,
        )
    }
}
