//! The table of routes, and a request's permit to use one.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{sync::Semaphore, time::Instant};

use super::{
    Breaker,
    fleet::{self, Pass},
    health::{Health, Sign},
    settings::BreakerValues,
};
use crate::{
    Error, ErrorKind, Lease, RouteState,
    attempt::trail::{Trail, Watch},
    settings::{HostSettings, LayerConfig, PerHost},
    store::{Entry, Fleet, Key, Retention, Table},
    util::Handle,
    util::host::Host,
    util::time::{Now, later},
};

/// How long a route is remembered after its last use, or after its cooldown if it is open.
pub(super) const MEMORY: Duration = Duration::from_secs(600);

pub(crate) struct Routes {
    pub(super) rules: PerHost<BreakerValues>,
    table: Table<RouteEntry>,
    /// Each open route holds a clone, so the count says whether there is any.
    open: Arc<()>,
    /// How often any route has opened or closed.
    flips: AtomicU64,
    pub(super) fleet: Option<Fleet>,
}

impl From<&LayerConfig<HostSettings<Breaker>>> for Routes {
    fn from(config: &LayerConfig<HostSettings<Breaker>>) -> Self {
        Self {
            rules: config.settings.resolve(),
            table: Table::default(),
            open: Arc::default(),
            flips: AtomicU64::default(),
            fleet: config.fleet.clone(),
        }
    }
}

struct RouteEntry {
    health: Health,
    used: Instant,
    open: Option<Arc<()>>,
    /// Handed to refused requests, so that those which wait can take turns.
    turns: Option<Arc<Semaphore>>,
    watch: Option<Weak<dyn Watch>>,
}

impl Entry for RouteEntry {
    fn retention(&self, now: Instant) -> Retention {
        let open = self.health.open.as_ref();
        let idle_since = open.map_or(self.used, |open| open.until.max(self.used));
        match open {
            _ if now >= later(idle_since, MEMORY) => Retention::Expired,
            Some(_) => Retention::Pinned,
            None => Retention::Evictable {
                troubled: self.health.has_failures(),
                used: self.used,
            },
        }
    }
}

/// One route of a layer.
#[derive(Clone)]
pub(super) struct Route {
    pub(super) routes: Handle<Routes>,
    pub(super) host: Host,
    /// The lease, if its country is part of the route.
    pub(super) lease: Option<Lease>,
}

impl Route {
    pub(super) fn country(&self) -> &str {
        self.lease
            .as_ref()
            .and_then(Lease::get_country)
            .unwrap_or_default()
    }

    fn key(&self) -> Key<'_> {
        self.host.key().qualified(self.country())
    }

    pub(super) fn rules(&self) -> Result<&BreakerValues, Error> {
        self.routes.rules.get(self.host.as_str())
    }

    /// Acts on the route's health, and makes any change of state known.
    pub(super) fn with<R>(&self, trail: &Trail, act: impl FnOnce(&mut Health, &Now) -> R) -> R {
        let now = trail.lately();
        let make = || RouteEntry {
            health: Health::default(),
            used: now,
            open: None,
            turns: None,
            watch: None,
        };
        let key = self.key();
        let (result, state, change) = self.routes.table.with(key, now, make, |entry| {
            let before = entry.health.state();
            if now > entry.used {
                if entry.retention(now) == Retention::Expired {
                    entry.health.close();
                }
                entry.used = now;
            }
            let result = act(&mut entry.health, &Now::new(Instant::now));
            let state = entry.health.state();
            if let Some(watch) = trail.watch.get() {
                entry.watch = Some(Arc::downgrade(watch));
            }
            let change = (state != before).then(|| {
                if [before, state].contains(&RouteState::Open) {
                    entry.open = (state == RouteState::Open).then(|| self.routes.open.clone());
                    entry.health.flipped = self.routes.flips.fetch_add(1, SeqCst) + 1;
                }
                let cause = entry.health.open.as_ref().map(|open| open.cause.clone());
                (
                    before,
                    cause,
                    entry.watch.as_ref().and_then(Weak::upgrade),
                    entry.turns.take(),
                )
            });
            (result, state, change)
        });
        trail
            .watch
            .get()
            .into_iter()
            .for_each(|watch| watch.route(state));
        if let Some((before, cause, watch, turns)) = change {
            turns.iter().for_each(|turns| turns.close());
            watch.iter().for_each(|watch| watch.route(state));
            self.announce(before, state, cause.as_deref());
        }
        result
    }

    fn announce(&self, from: RouteState, state: RouteState, cause: Option<&str>) {
        let (event, host, country) = ("route_changed", &self.host, self.country());
        if state == RouteState::Healthy {
            tracing::info!(target: "tower_egress", event, %host, country, %from, %state, "route healthy");
        } else {
            tracing::warn!(target: "tower_egress", event, %host, country, %from, %state, cause, "route {state}");
        }
    }

    pub(super) fn refusal(&self, come_back: Instant) -> Error {
        let (cause, turns) = self
            .routes
            .table
            .get(self.key(), |entry| {
                let cause = entry.health.open.as_ref()?.cause.clone();
                Some((
                    cause,
                    entry
                        .turns
                        .get_or_insert_with(|| Arc::new(Semaphore::new(1)))
                        .clone(),
                ))
            })
            .flatten()
            .unzip();
        let from = if self.country().is_empty() {
            ""
        } else {
            " from "
        };
        let why = format!(
            "the route to {}{from}{} is open; its commonest failure: {}",
            self.host,
            self.country(),
            cause.unwrap_or_default()
        );
        let mut error = Error::local(ErrorKind::RouteUnavailable, why);
        (error.0.retry_at, error.0.turns) = (Some(come_back), turns);
        error
    }

    /// Decides by what this process knows.
    #[inline]
    pub(super) fn admit(self, trail: Arc<Trail>) -> Result<Permit, Error> {
        let flips = self.routes.flips.load(SeqCst);
        let ticket = if Arc::strong_count(&self.routes.open) == 1 {
            Ticket::NoneOpen { flips }
        } else {
            let rules = self.rules()?;
            let epoch = self.with(&trail, |health, now| health.admit(rules, now));
            Ticket::Local(epoch.map_err(|come_back| self.refusal(come_back))?)
        };
        Ok(Permit {
            route: self,
            trail,
            ticket: Some(ticket),
        })
    }
}

/// Leave to send one request. If it is dropped with no result, a probe's place is freed.
pub(super) struct Permit {
    pub(super) route: Route,
    pub(super) trail: Arc<Trail>,
    pub(super) ticket: Option<Ticket>,
}

pub(super) enum Ticket {
    /// No route was open, so this one was not looked up.
    NoneOpen {
        flips: u64,
    },
    Local(u64),
    Fleet(Box<Pass>),
}

impl Permit {
    pub(super) fn record(&mut self, sign: Sign) {
        let Ok(rules) = self.route.rules() else {
            return;
        };
        match self.ticket.take() {
            Some(Ticket::NoneOpen { flips }) => self.route.with(&self.trail, |health, now| {
                if health.flipped <= flips && health.open.is_none() {
                    health.record(rules, health.epoch, sign, now);
                }
            }),
            Some(Ticket::Local(epoch)) => {
                self.route.with(&self.trail, |health, now| {
                    health.record(rules, epoch, sign, now)
                });
            }
            Some(Ticket::Fleet(pass)) => {
                fleet::record(&self.route, rules, &self.trail, *pass, sign)
            }
            None => {}
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.ticket.is_some() {
            self.record(Sign::Nothing);
        }
    }
}
