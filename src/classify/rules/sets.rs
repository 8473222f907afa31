//! Which sets of rules apply to a request.

use std::sync::Arc;

use super::{RuleValues, Rules};
use crate::settings::{Settings, ensure};

impl RuleValues {
    /// This set, and then those that it has `also`.
    pub(in crate::classify) fn sets(self: &Arc<Self>) -> Result<Vec<Arc<Self>>, String> {
        let others = self
            .also
            .iter()
            .map(|rules| rules.clone().resolve().map(Arc::new));
        [Ok(self.clone())].into_iter().chain(others).collect()
    }
}

impl Rules {
    /// Resolves a request's own rules against its host's. The first set is its own, with the settings.
    /// The host's follow, each without what the request overrides.
    pub(in crate::classify) fn over(
        &self,
        host: &Arc<RuleValues>,
    ) -> Result<Vec<Arc<RuleValues>>, String> {
        let settings = Self::new()
            .timeout(host.timeout)
            .body_timeout(host.body_timeout)
            .body_limit(host.body_limit)
            .max_response(host.max_response)
            .head_only(host.head_only)
            .signatures(host.signatures)
            .lookalikes(host.lookalikes)
            .trust_eof(host.trust_eof);
        let mut sets = Arc::new(self.clone().or(&settings).resolve()?).sets()?;
        let inherited = match self.also {
            Some(_) => vec![host.clone()],
            None => host.sets()?,
        };
        sets.extend(inherited.iter().map(|set| Arc::new(self.leave_of(set))));
        Ok(sets)
    }

    /// What these rules do not override of one of the host's sets.
    fn leave_of(&self, host: &RuleValues) -> RuleValues {
        fn unless<T: Clone + Default>(own: &Option<T>, hosts: &T) -> T {
            if own.is_some() {
                T::default()
            } else {
                hosts.clone()
            }
        }
        let scope =
            |own: &Option<Vec<String>>, hosts: &Vec<String>| own.as_ref().unwrap_or(hosts).clone();
        RuleValues {
            min_length: unless(&self.min_length, &host.min_length),
            require: unless(&self.require, &host.require),
            reject: unless(&self.reject, &host.reject),
            gone: unless(&self.gone, &host.gone),
            limited: unless(&self.limited, &host.limited),
            logged_out: unless(&self.logged_out, &host.logged_out),
            block_redirect: unless(&self.block_redirect, &host.block_redirect),
            status: unless(&self.status, &host.status),
            validate: unless(&self.validate, &host.validate),
            path: scope(&self.path, &host.path),
            except_path: scope(&self.except_path, &host.except_path),
            content_type: scope(&self.content_type, &host.content_type),
            ..host.clone()
        }
    }

    /// Checks a set that another has `also`.
    pub(super) fn check_as_further_set(&self) -> Result<(), String> {
        let switches = [
            self.head_only,
            self.signatures,
            self.lookalikes,
            self.trust_eof,
        ];
        let has_setting = switches.iter().any(Option::is_some)
            || self.timeout.or(self.body_timeout).is_some()
            || self.body_limit.is_some()
            || self.max_response.is_some();
        let is_nested = self.also.as_ref().is_some_and(|sets| !sets.is_empty());
        ensure(
            !has_setting && !is_nested,
            "`also` takes only rules and their paths: no timeout, bound, switch or `also`",
        )?;
        self.clone().resolve().map(drop)
    }
}
