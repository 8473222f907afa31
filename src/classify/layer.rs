use std::sync::{Arc, atomic::AtomicBool};

use http::Request;
use tower_layer::Layer;

use super::{
    Classify, Rules, Signature,
    rules::RuleValues,
    signature::{Signatures, built_in},
};
use crate::{
    Error,
    settings::{HostSettings, LayerConfig, LazyState, PerHost},
    util::host::Host,
};

/// Applies [`Classify`]. See the [module docs](crate::classify).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClassifyLayer {
    setup: LazyState<Options, State>,
}

#[derive(Clone, Debug, Default)]
struct Options {
    rules: HostSettings<Rules>,
    added: Vec<Signature>,
    removed: Vec<String>,
}

impl Options {
    fn defaults(&mut self, rules: Rules) {
        self.rules.defaults(rules);
    }

    fn host(&mut self, pattern: &str, rules: Rules) {
        self.rules.host(pattern, rules);
    }
}

pub(super) struct State {
    rules: PerHost<RuleValues>,
    pub(super) signatures: Result<Signatures, String>,
    pub(super) warned_of_encoding: AtomicBool,
}

impl From<&LayerConfig<Options>> for State {
    fn from(LayerConfig { settings, .. }: &LayerConfig<Options>) -> Self {
        let mut signatures = built_in();
        let unknown = settings
            .removed
            .iter()
            .find(|name| !signatures.iter().any(|s| s.name == **name));
        signatures.retain(|signature| !settings.removed.iter().any(|name| signature.name == *name));
        signatures.extend(settings.added.iter().cloned());
        Self {
            rules: settings.rules.resolve(),
            signatures: match unknown {
                Some(name) => Err(format!("there is no built-in signature named {name:?}")),
                None => Signatures::new(signatures),
            },
            warned_of_encoding: AtomicBool::new(false),
        }
    }
}

/// The rules of one request: its own, or else its host's.
pub(super) struct Chosen {
    pub(super) host: Host,
    own: Option<Arc<RuleValues>>,
}

impl State {
    pub(super) fn choose<B>(&self, request: &Request<B>, host: Host) -> Result<Chosen, Error> {
        self.signatures
            .as_ref()
            .map_err(|problem| Error::config(problem.clone()))?;
        let hosts = self.rules.get(host.as_str())?;
        let own = request
            .extensions()
            .get::<Rules>()
            .map(|rules| rules.replacing(hosts));
        Ok(Chosen {
            host,
            own: own.transpose().map_err(Error::config)?.map(Arc::new),
        })
    }

    pub(super) fn rules<'a>(&'a self, chosen: &'a Chosen) -> Result<&'a RuleValues, Error> {
        chosen
            .own
            .as_deref()
            .map_or_else(|| self.rules.get(chosen.host.as_str()), Ok)
    }
}

impl ClassifyLayer {
    /// Judges by status, headers and the built-in signatures, with no rules.
    pub fn new() -> Self {
        Self::default()
    }

    crate::settings::per_host_methods!(Rules);

    /// Adds a signature, for all hosts.
    pub fn signature(mut self, signature: Signature) -> Self {
        self.setup.edit().settings.added.push(signature);
        self
    }

    /// Turns off the built-in signature with this name. [`Rules::signatures`] turns off all.
    pub fn without_signature(mut self, name: &str) -> Self {
        self.setup.edit().settings.removed.push(name.to_owned());
        self
    }
}

impl<S> Layer<S> for ClassifyLayer {
    type Service = Classify<S>;

    fn layer(&self, inner: S) -> Self::Service {
        Classify {
            inner,
            state: self.setup.state().clone(),
        }
    }
}
