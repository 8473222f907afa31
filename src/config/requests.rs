//! The `[lease]`, `[redirect]`, `[trace]` and `[transport]` tables.

use std::time::Duration;

use super::table::{Table, Value};
use crate::{
    Lease,
    gateway::login::Login,
    settings::{TransportSettings, ensure},
};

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
