//! The keys of `[defaults]`, the hosts' tables, `[lease]`, `[redirect]`, `[trace]` and `[transport]`.

use std::{mem::take, time::Duration};

use super::table::{Table, Value};
use crate::{
    Breaker, Lease, Limit, Profile, Retries, Rules,
    gateway::login::Login,
    settings::{Settings, TransportSettings, ensure, optional::HostOptions},
};

/// One table, grouped by the layer that each key is for.
#[derive(Clone, Debug, Default)]
pub(crate) struct Section {
    pub(crate) limit: Limit,
    pub(crate) rules: Rules,
    pub(crate) retries: Retries,
    pub(crate) breaker: Breaker,
    pub(crate) profile: Profile,
    pub(crate) options: HostOptions,
    #[cfg(feature = "dead-letter")]
    pub(crate) parking: crate::dead_letter::Parking,
}

/// Implements `Table`. Each key calls the setter of the same name, and the result
/// is validated at once, so that an error can point at the key's line.
macro_rules! keys {
    ($($(#[$gate:meta])* $part:ident { $($key:ident)* })*) => {
        impl Table for Section {
            const KEYS: &[&str] = &["require", "reject", "gone", "limited", "logged_out", "also", "block_redirect", "status", "path", "except_path", "content_type", "headers", "group", "via", "session", "pool", "max_uses", "ttl", "country", "region", "city", "asn", "strict", $($(stringify!($key),)*)*];

            fn is_reloadable(key: &str) -> bool {
                $(if [$(stringify!($key)),*].contains(&key) {
                    return matches!(stringify!($part), "limit" | "rules" | "retries");
                })*
                !matches!(key, "headers" | "via") && !LeaseTable::KEYS.contains(&key)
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
                    "group" => self.set_group(value),
                    "via" => self.set_via(value),
                    _ if LeaseTable::KEYS.contains(&key) => self.set_lease(key, value),
                    _ => self.set_list(key, value),
                }
            }
        }
    };
}

keys! {
    limit { concurrency rate burst adaptive follow_quota max_pause max_queue max_wait dial_ahead grace }
    rules { timeout body_timeout body_limit max_response head_only signatures lookalikes trust_eof min_length }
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
    options { robots max_age }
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

    fn set_via(&mut self, value: Value) -> Result<(), String> {
        self.profile.via = Some(value.text()?);
        Ok(())
    }

    fn set_lease(&mut self, key: &str, value: Value) -> Result<(), String> {
        let mut table = LeaseTable(take(&mut self.profile.lease));
        table.set(key, value)?;
        self.profile.lease = table.0;
        Ok(())
    }

    fn set_group(&mut self, value: Value) -> Result<(), String> {
        let Value::Text(name) = value else {
            return Err("expected a name in quotes".to_owned());
        };
        self.limit = take(&mut self.limit).group(name);
        self.limit.clone().resolve().map(drop)
    }

    fn set_list(&mut self, key: &str, value: Value) -> Result<(), String> {
        let rules = take(&mut self.rules).cleared(key);
        self.rules = match key {
            "require" => value.texts()?.into_iter().fold(rules, Rules::require),
            "reject" => value.texts()?.into_iter().fold(rules, Rules::reject),
            "gone" => value.texts()?.into_iter().fold(rules, Rules::gone),
            "limited" => value.texts()?.into_iter().fold(rules, Rules::limited),
            "logged_out" => value.texts()?.into_iter().fold(rules, Rules::logged_out),
            "also" => further_sets(value)?.into_iter().fold(rules, Rules::also),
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

/// The keys of a table in `also`.
const RULE_KEYS: [&str; 11] = [
    "path",
    "except_path",
    "content_type",
    "require",
    "reject",
    "gone",
    "limited",
    "logged_out",
    "min_length",
    "block_redirect",
    "status",
];

fn further_sets(value: Value) -> Result<Vec<Rules>, String> {
    let mut sets = Vec::new();
    for table in value.tables()? {
        let mut section = Section::default();
        for (key, value) in table {
            if !RULE_KEYS.contains(&key.as_str()) {
                return Err(format!(
                    "unknown key `{key}`. The keys are: {}",
                    RULE_KEYS.join(", ")
                ));
            }
            section
                .set(&key, value)
                .map_err(|why| format!("`also`, at `{key}`: {why}"))?;
        }
        sets.push(section.rules);
    }
    Ok(sets)
}

#[derive(Clone, Debug, Default)]
pub(crate) struct LeaseTable(pub(crate) Lease);

impl Table for LeaseTable {
    const KEYS: &[&str] = &[
        "session", "pool", "max_uses", "ttl", "country", "region", "city", "asn", "strict",
    ];

    fn set(&mut self, key: &str, value: Value) -> Result<(), String> {
        let lease = self.0.clone();
        self.0 = match key {
            "session" | "pool" if lease.get_ttl().is_some() => {
                return Err("set `session` or `pool`, not both".to_owned());
            }
            "session" => lease.named(&value.text()?),
            "pool" => lease.pool(value.text()?),
            "max_uses" => {
                let count = value.try_into()?;
                ensure(count > 0, "`max_uses` must be at least 1")?;
                lease.max_uses(count)
            }
            "ttl" => {
                let ttl: Duration = value.try_into()?;
                ensure(!ttl.is_zero(), "`ttl` must be above zero")?;
                lease.ttl(ttl)
            }
            "country" => lease.country(value.text()?),
            "region" => lease.region(value.text()?),
            "city" => lease.city(value.text()?),
            "asn" => lease.asn(value.try_into()?),
            _ => lease.strict(value.try_into()?),
        };
        Login::new("", "", &self.0).map(drop)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct RedirectTable {
    pub(crate) max_hops: Option<u32>,
}

impl Table for RedirectTable {
    const KEYS: &[&str] = &["max_hops"];

    fn set(&mut self, _: &str, value: Value) -> Result<(), String> {
        self.max_hops = Some(value.try_into()?);
        Ok(())
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct TraceTable {
    pub(super) enabled: Option<bool>,
    pub(super) show_query: Vec<String>,
}

impl Table for TraceTable {
    const KEYS: &[&str] = &["enabled", "show_query"];

    fn set(&mut self, key: &str, value: Value) -> Result<(), String> {
        match key {
            "enabled" => self.enabled = Some(value.try_into()?),
            _ => self.show_query = value.texts()?,
        }
        Ok(())
    }
}

impl Table for TransportSettings {
    const KEYS: &[&str] = &[
        "connect_timeout",
        "max_cached",
        "idle_timeout",
        "max_spare",
        "race_budget",
    ];

    fn set(&mut self, key: &str, value: Value) -> Result<(), String> {
        match key {
            "connect_timeout" => self.connect_timeout = Some(value.try_into()?),
            "max_cached" => self.max_cached = Some(value.try_into()?),
            "max_spare" => self.max_spare = Some(value.try_into()?),
            "race_budget" => {
                let share = value.try_into()?;
                ensure(
                    (0.0..=1.0).contains(&share),
                    "`race_budget` must be from 0 to 1",
                )?;
                self.race_budget = Some(share);
            }
            _ => self.idle_timeout = Some(value.try_into()?),
        }
        ensure(
            self.connect_timeout != Some(Duration::ZERO),
            "`connect_timeout` must be above zero",
        )
    }
}
