//! Each host's retry budgets. `budget.lua` is their twin for a fleet.

use std::time::Duration;

use tokio::time::Instant;

use super::{Retries, settings::RetryValues};
use crate::{
    Class,
    settings::{HostSettings, LayerConfig, PerHost},
    store::{Call, Entry, Fleet, Retention, Script, Table},
    util::host::Host,
};

/// How long an unused budget is remembered.
const MEMORY: Duration = Duration::from_secs(600);
/// The fleet hears of first attempts in batches of this many, and before each retry.
const BATCH: u32 = 16;

static BUDGET: Script = Script::new(&["budget"], include_str!("budget.lua"));

pub(crate) struct Budgets {
    pub(super) settings: PerHost<RetryValues>,
    table: Table<Budget>,
    fleet: Option<Fleet>,
}

struct Budget {
    transient: Account,
    identity: Account,
    /// First attempts that the fleet has not heard of.
    unreported: u32,
    used: Instant,
}

#[derive(Default)]
struct Account {
    credit: f64,
    /// How much of the reserve is gone, and as of when.
    drawn: Option<(f64, Instant)>,
}

impl Account {
    fn spend(&mut self, settings: &RetryValues, now: Instant) -> bool {
        // Ten tenths fall just short of one.
        if self.credit >= 1.0 - 1e-9 {
            self.credit -= 1.0;
            return true;
        }
        let refilled = |(drawn, at): (f64, Instant)| {
            drawn - (now - at).as_secs_f64() * settings.reserve_refill
        };
        let drawn = self.drawn.map_or(0.0, refilled).max(0.0) + 1.0;
        let allowed = drawn <= f64::from(settings.reserve) + 1e-9;
        if allowed {
            self.drawn = Some((drawn, now));
        }
        allowed
    }
}

impl Entry for Budget {
    fn retention(&self, now: Instant) -> Retention {
        if now - self.used >= MEMORY {
            return Retention::Expired;
        }
        let troubled = self.transient.drawn.is_some() || self.identity.drawn.is_some();
        Retention::Evictable {
            troubled,
            used: self.used,
        }
    }
}

impl From<&LayerConfig<HostSettings<Retries>>> for Budgets {
    fn from(config: &LayerConfig<HostSettings<Retries>>) -> Self {
        Self {
            settings: config.settings.resolve(),
            table: Table::default(),
            fleet: config.fleet.clone(),
        }
    }
}

impl Budgets {
    fn with<R>(&self, host: &Host, now: Instant, act: impl FnOnce(&mut Budget) -> R) -> R {
        let fresh = || {
            let (transient, identity) = Default::default();
            Budget {
                transient,
                identity,
                unreported: 0,
                used: now,
            }
        };
        self.table.with(host.key(), now, fresh, |budget| {
            if budget.retention(now) == Retention::Expired {
                *budget = fresh();
            }
            budget.used = budget.used.max(now);
            act(budget)
        })
    }

    /// Credits one first attempt.
    pub(super) fn earn(&self, host: &Host, settings: &RetryValues) {
        let now = Instant::now();
        let batch = self.with(host, now, |budget| {
            let add = |account: &mut Account, share: f64| {
                account.credit =
                    (account.credit + share).min(share * f64::from(settings.budget_window));
            };
            add(&mut budget.transient, settings.transient_budget);
            add(&mut budget.identity, settings.identity_budget);
            budget.unreported = (budget.unreported + 1) % BATCH;
            budget.unreported == 0
        });
        if let Some(fleet) = self.fleet.as_ref().filter(|_| batch) {
            fleet.post(call(host, settings, BATCH, ""), None, drop);
        }
    }

    /// Takes one retry of `class` from the budget, if it has one.
    pub(super) async fn spend(&self, host: &Host, settings: &RetryValues, class: Class) -> bool {
        let now = Instant::now();
        // The local budget is kept up in a fleet too, for when Redis is unavailable.
        let (allowed, earned) = self.with(host, now, |budget| {
            let account = if class == Class::Identity {
                &mut budget.identity
            } else {
                &mut budget.transient
            };
            (
                account.spend(settings, now),
                std::mem::take(&mut budget.unreported),
            )
        });
        let Some(fleet) = &self.fleet else {
            return allowed;
        };
        let reply = fleet
            .run(call(host, settings, earned, class.as_str()))
            .await;
        reply.map_or(allowed, |reply| reply.text(0) == "yes")
    }
}

fn call(host: &Host, settings: &RetryValues, earned: u32, spend: &str) -> Call {
    BUDGET
        .call(host.as_str())
        .arg(earned)
        .arg(spend)
        .arg(settings.transient_budget)
        .arg(settings.identity_budget)
        .arg(settings.budget_window)
        .arg(settings.reserve)
        .arg(settings.reserve_refill)
        .arg(MEMORY.as_secs_f64())
}
