//! The rules and signatures of one layer, checked and ready to use.

use std::sync::{Arc, atomic::AtomicBool};

use http::Request;
use parking_lot::RwLock;

use super::{
    hosts::Hosts,
    rules::{RuleValues, Rules},
    signature::{Signature, Signatures, built_in},
};
use crate::{
    Error,
    attempt::marks::SetUpMark,
    identity::chain::Chain,
    settings::{HostSettings, LayerConfig, LayerState, PerHost, Settings},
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
    pub(crate) rules: RwLock<PerHost<RuleValues>>,
    pub(super) signatures: Result<Signatures, String>,
    pub(super) warned_of_encoding: AtomicBool,
    pub(super) hosts: Hosts,
}

crate::util::opaque_debug!(Rulebook);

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
            rules: RwLock::new(settings.rules.resolve()),
            signatures: match unknown {
                Some(name) => Err(format!("there is no built-in signature named {name:?}")),
                None => Signatures::new(signatures),
            },
            warned_of_encoding: AtomicBool::new(false),
            hosts: Hosts::default(),
        }
    }
}

impl LayerState<Options> for Rulebook {}

/// What applies to one request.
pub(super) struct ChosenRules {
    pub(super) host: Host,
    /// Its timeouts and bounds. The rules in this may be for another path.
    pub(super) settings: Arc<RuleValues>,
    /// The sets of rules that are for its path: its own, and then its host's.
    pub(super) own: Vec<Arc<RuleValues>>,
    /// Those of the URL that was asked for, if it is a later hop with no rules on its body.
    pub(super) inherited: Vec<Arc<RuleValues>>,
}

impl ChosenRules {
    /// The sets whose rules on the body and on redirects apply.
    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<RuleValues>> {
        self.own.iter().chain(&self.inherited)
    }
}

impl Rulebook {
    pub(super) fn choose<B>(&self, request: &Request<B>) -> Result<ChosenRules, Error> {
        self.signatures
            .as_ref()
            .map_err(|problem| Error::config(problem.clone()))?;
        // A login's pages are not like those that the host's rules describe.
        let of_set_up = SetUpMark::is_on(request).then(|| Rules::none().lookalikes(false));
        let of_request = request.extensions().get::<Rules>();
        let merged = of_set_up.map(|none| of_request.cloned().unwrap_or_default().or(&none));
        let own_rules = merged.as_ref().or(of_request);
        let all = self.rules.read();
        let sets_for = |host: &Host| -> Result<Vec<Arc<RuleValues>>, Error> {
            let hosts = all.get(host.as_str())?;
            let sets = match own_rules {
                Some(rules) => rules.over(hosts),
                None => hosts.sets(),
            };
            sets.map_err(Error::config)
        };

        let host = all.host_of(request);
        let mut own = sets_for(&host)?;
        let settings = own[0].clone();
        own.retain(|rules| rules.cover_path(request.uri().path()));

        let mut inherited = Vec::new();
        if let Some(chain) = Chain::of(request).filter(|chain| chain.hop().is_redirected())
            && let Some(first_host) = Host::of_uri(chain.first_uri())
            && !own.iter().any(|rules| rules.has_body_rules())
        {
            inherited = sets_for(&all.host_for(first_host))?;
            inherited.retain(|rules| rules.cover_path(chain.first_uri().path()));
        }
        Ok(ChosenRules {
            host,
            settings,
            own,
            inherited,
        })
    }
}
