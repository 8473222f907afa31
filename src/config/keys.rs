//! The keys of `[defaults]` and of the hosts' tables.

use std::mem::take;

use super::table::{Table, Value};
use crate::{Breaker, Limit, Profile, Retries, Rules, settings::Settings};

/// One table, grouped by the layer that each key is for.
#[derive(Clone, Debug, Default)]
pub(crate) struct Section {
    pub(crate) limit: Limit,
    pub(crate) rules: Rules,
    pub(crate) retries: Retries,
    pub(crate) breaker: Breaker,
    pub(crate) profile: Profile,
    #[cfg(feature = "dead-letter")]
    pub(crate) parking: crate::dead_letter::Parking,
}

/// Implements `Table`. Each key calls the setter of the same name, and the result
/// is validated at once, so that an error can point at the key's line.
macro_rules! keys {
    ($($(#[$gate:meta])* $part:ident { $($key:ident)* })*) => {
        impl Table for Section {
            const KEYS: &[&str] = &["require", "reject", "block_redirect", "status", "path", "except_path", "content_type", "headers", $($(stringify!($key),)*)*];

            fn is_reloadable(key: &str) -> bool {
                $(if [$(stringify!($key)),*].contains(&key) {
                    return matches!(stringify!($part), "limit" | "rules" | "retries");
                })*
                key != "headers"
            }

            fn hint(_: &str) -> &'static str {
                "A host's name needs quotes, as in [hosts.\"shop.example\"]. "
            }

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
                    "headers" => self.set_headers(value),
                    _ => self.set_list(key, value),
                }
            }
        }
    };
}

keys! {
    limit { concurrency rate burst adaptive follow_quota max_pause max_queue max_wait dial_ahead grace }
    rules { timeout body_timeout body_limit max_response head_only signatures trust_eof min_length }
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
    profile { cookies }
    #[cfg(feature = "dead-letter")]
    parking { replay_after sensitive_headers max_body }
}

impl Section {
    fn set_headers(&mut self, value: Value) -> Result<(), String> {
        for (name, value) in value.headers()? {
            self.profile = take(&mut self.profile).header(name, value);
        }
        self.profile.clone().resolve().map(drop)
    }

    fn set_list(&mut self, key: &str, value: Value) -> Result<(), String> {
        let rules = take(&mut self.rules).cleared(key);
        self.rules = match key {
            "require" => value.texts()?.into_iter().fold(rules, Rules::require),
            "reject" => value.texts()?.into_iter().fold(rules, Rules::reject),
            "block_redirect" => value
                .texts()?
                .into_iter()
                .fold(rules, Rules::block_redirect),
            "path" => value.texts()?.into_iter().fold(rules, Rules::path),
            "except_path" => value.texts()?.into_iter().fold(rules, Rules::except_path),
            "content_type" => value.texts()?.into_iter().fold(rules, Rules::content_type),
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
