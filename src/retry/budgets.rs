//! The table of each host's retry budgets.

use std::{sync::Arc, time::Duration};

use parking_lot::RwLock;
use tokio::time::Instant;

use super::{
    budget::{Budget, Event},
    settings::{Retries, RetryValues},
};
use crate::{
    Class,
    settings::{HostSettings, LayerConfig, LayerState, PerHost, Sibling},
    store::{
        Call, Entry, Fleet, KeyType, Retention, Script, Table,
        replica::{self, Replica, Shared, Urgency},
    },
    util::{host::Host, time::Clock},
};

/// How long an unused budget is remembered.
const MEMORY: Duration = Duration::from_secs(600);

static BUDGET: Script = Script::new(&[("budget", KeyType::State)], replica::OFFER);

pub(crate) struct Budgets {
    pub(crate) settings: RwLock<PerHost<RetryValues>>,
    table: Arc<Table<HostBudget>>,
    clock: Clock,
    fleet: Option<Fleet>,
}

crate::util::opaque_debug!(Budgets);

struct HostBudget {
    budget: Replica<Budget>,
    used: Instant,
}

impl Entry for HostBudget {
    fn retention(&self, now: Instant) -> Retention {
        if self.budget.is_busy() {
            return Retention::Pinned;
        }
        if now - self.used >= MEMORY {
            return Retention::Expired;
        }
        Retention::Evictable {
            troubled: self.budget.state().has_used_reserve(),
            used: self.used,
        }
    }
}

impl From<&LayerConfig<HostSettings<Retries>>> for Budgets {
    fn from(config: &LayerConfig<HostSettings<Retries>>) -> Self {
        Self {
            settings: RwLock::new(config.resolve(&config.settings)),
            table: Arc::default(),
            clock: Clock::starting_at(Instant::now()),
            fleet: config.fleet.clone(),
        }
    }
}

impl LayerState<HostSettings<Retries>> for Budgets {
    fn shared_with(
        sibling: Sibling<'_, HostSettings<Retries>, Self>,
        config: &LayerConfig<HostSettings<Retries>>,
    ) -> Result<Option<Arc<Self>>, &'static str> {
        Ok(Some(Arc::new(Self {
            table: sibling.state.table.clone(),
            clock: sibling.state.clock,
            ..Self::from(config)
        })))
    }
}

impl Budgets {
    /// Credits the first attempt of a request that arrived at `began`.
    pub(super) fn earn(self: &Arc<Self>, host: &Host, settings: &RetryValues, began: Instant) {
        let fleet = self.fleet.as_ref();
        self.with_at(host, began, |budget| {
            budget.apply(Event::FirstAttempt, settings, fleet);
        });
        if fleet.is_some() {
            replica::share(&self.shared(host), Urgency::Later);
        }
    }

    /// Takes one retry of `class` from the budget, if it has one.
    pub(super) async fn spend(
        self: &Arc<Self>,
        host: &Host,
        settings: &RetryValues,
        class: Class,
    ) -> bool {
        let fleet = self.fleet.as_ref();
        let shared = self.shared(host);
        // If Redis is unavailable, this worker's copy decides.
        replica::refresh(&shared).await;
        let at = fleet.map_or_else(|| self.clock.read(Instant::now()), Fleet::now);
        let allowed = self.with(host, |budget| {
            let allowed = budget.state().allows(class, settings, at);
            if allowed {
                budget.apply(Event::Retry { class, at }, settings, fleet);
            }
            allowed
        });
        if allowed {
            replica::share(&shared, Urgency::Now);
        } else {
            tracing::debug!(target: "tower_egress", %host, %class, "the retry budget is spent");
        }
        allowed
    }

    fn with<R>(self: &Arc<Self>, host: &Host, act: impl FnOnce(&mut Replica<Budget>) -> R) -> R {
        self.with_at(host, Instant::now(), act)
    }

    fn with_at<R>(
        self: &Arc<Self>,
        host: &Host,
        now: Instant,
        act: impl FnOnce(&mut Replica<Budget>) -> R,
    ) -> R {
        let fresh = || HostBudget {
            budget: Replica::default(),
            used: now,
        };
        self.table.with(host.as_str(), now, fresh, |entry| {
            if now >= entry.used + MEMORY {
                entry.budget.reset();
            }
            entry.used = entry.used.max(now);
            act(&mut entry.budget)
        })
    }

    fn shared(self: &Arc<Self>, host: &Host) -> SharedBudget {
        SharedBudget {
            budgets: self.clone(),
            host: host.clone(),
        }
    }
}

#[derive(Clone)]
struct SharedBudget {
    budgets: Arc<Budgets>,
    host: Host,
}

impl Shared for SharedBudget {
    type Machine = Budget;

    fn fleet(&self) -> Option<&Fleet> {
        self.budgets.fleet.as_ref()
    }

    fn with_replica<R>(
        &self,
        act: impl FnOnce(&mut Replica<Budget>, &RetryValues) -> R,
    ) -> Option<R> {
        let settings = self
            .budgets
            .settings
            .read()
            .get(self.host.as_str())
            .cloned()
            .ok()?;
        Some(
            self.budgets
                .with(&self.host, |budget| act(budget, &settings)),
        )
    }

    fn offer(&self, _: &Budget, _: &Fleet) -> Call {
        BUDGET
            .call(self.host.as_str())
            .arg("lifetime", MEMORY.as_secs())
    }
}
