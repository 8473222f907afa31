//! The table of routes, and a request's permit to use one.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Semaphore, time::Instant};

use super::{
    Breaker,
    fleet::{self, Pass},
    health::{Health, Sign},
    settings::BreakerValues,
};
use crate::{
    Attempt, Error, ErrorKind, Lease, RouteState, Verdict,
    attempt::{Observer, Observers, WeakObservers},
    settings::{HostSettings, LayerConfig, PerHost},
    store::{Entry, Fleet, Key, Retention, Table},
    util::Handle,
    util::host::Host,
    util::time::later,
};

/// How long a route is remembered after its last use, or after its cooldown if it is open.
pub(super) const MEMORY: Duration = Duration::from_secs(600);

pub(crate) struct Routes {
    pub(super) rules: PerHost<BreakerValues>,
    table: Table<RouteEntry>,
    pub(super) fleet: Option<Fleet>,
}

impl From<&LayerConfig<HostSettings<Breaker>>> for Routes {
    fn from(config: &LayerConfig<HostSettings<Breaker>>) -> Self {
        Self {
            rules: config.settings.resolve(),
            table: Table::default(),
            fleet: config.fleet.clone(),
        }
    }
}

struct RouteEntry {
    health: Health,
    used: Instant,
    /// Handed to refused requests, so that those which wait can take turns.
    turns: Option<Arc<Semaphore>>,
    observers: WeakObservers,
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
    pub(super) fn with<R>(
        &self,
        observers: Option<Observers>,
        act: impl FnOnce(&mut Health, Instant) -> R,
    ) -> R {
        let now = Instant::now();
        let make = || RouteEntry {
            health: Health::default(),
            used: now,
            turns: None,
            observers: WeakObservers::default(),
        };
        let key = self.key();
        let (result, mut state, change, observers) =
            self.routes.table.with(key, now, make, |entry| {
                let before = entry.health.state();
                if entry.retention(now) == Retention::Expired {
                    entry.health.close();
                }
                entry.used = now;
                let result = act(&mut entry.health, now);
                let state = entry.health.state();
                let observers = match observers {
                    Some(observers) => {
                        if state != RouteState::Healthy {
                            entry.observers = observers.downgrade();
                        }
                        observers
                    }
                    None if state != before => entry.observers.upgrade(),
                    None => Observers::default(),
                };
                let change = (state != before).then(|| {
                    let cause = entry.health.open.as_ref().map(|open| open.cause.clone());
                    (before, cause, entry.turns.take())
                });
                (result, state, change, observers)
            });
        if let Some((before, cause, turns)) = change {
            if let Some(turns) = turns {
                turns.close();
            }
            self.announce(before, state, cause.as_deref());
        }
        while !observers.is_empty() {
            observers.on_route_state(state);
            match self.routes.table.get(key, |entry| entry.health.state()) {
                Some(current) if current != state => state = current,
                _ => break,
            }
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
        let error = Error::local(ErrorKind::RouteUnavailable, why);
        let error = error.come_back_in(come_back - Instant::now());
        turns.into_iter().fold(error, Error::with_turns)
    }

    /// Decides by what this process knows.
    pub(super) fn admit(self) -> Result<Permit, Error> {
        let rules = self.rules()?;
        let epoch = self.with(None, |health, now| health.admit(rules, now));
        let ticket = Ticket::Local(epoch.map_err(|come_back| self.refusal(come_back))?);
        Ok(Permit {
            route: self,
            ticket: Some(ticket),
        })
    }
}

/// Leave to send one request. If it is dropped with no result, a probe's place is freed.
pub(super) struct Permit {
    pub(super) route: Route,
    pub(super) ticket: Option<Ticket>,
}

pub(super) enum Ticket {
    Local(u64),
    Fleet(Box<Pass>),
}

impl Permit {
    pub(super) fn record(mut self, verdict: &Verdict, attempt: &Attempt) {
        self.end(
            Sign::of(verdict, verdict.session),
            Some(attempt.observers()),
        );
    }

    fn end(&mut self, sign: Sign, observers: Option<Observers>) {
        let Some(ticket) = self.ticket.take() else {
            return;
        };
        let Ok(rules) = self.route.rules() else {
            return;
        };
        match ticket {
            Ticket::Local(epoch) => {
                self.route.with(observers, |health, now| {
                    health.record(rules, epoch, sign, now)
                });
            }
            Ticket::Fleet(pass) => fleet::record(&self.route, rules, observers, *pass, sign),
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.end(Sign::Nothing, None);
    }
}
