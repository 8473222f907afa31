//! The table of routes, and a handle to one of them.

use std::sync::Arc;

use http::Request;
use smol_str::SmolStr;
use tokio::{sync::Semaphore, time::Instant};

use super::{
    entry::{MEMORY, Moment, RouteEntry},
    health::Health,
    settings::{Breaker, BreakerValues},
};
use crate::{
    Error, ErrorKind, Lease, RouteState,
    attempt::{Observer, Observers},
    error::Outage,
    settings::{HostSettings, LayerConfig, LayerState, PerHost, Sibling},
    store::{
        Call, Fleet,
        KeyType::{SortedSet, State},
        Script, Table,
        replica::{self, Replica, Shared, Urgency},
    },
    util::{
        host::Host,
        opaque_debug,
        time::{Clock, later, seconds},
    },
};

pub(crate) struct Routes {
    pub(super) rules: PerHost<BreakerValues>,
    table: Arc<Table<RouteEntry>>,
    clock: Clock,
    pub(super) fleet: Option<Fleet>,
}

opaque_debug!(Routes);

impl Routes {
    /// The time in seconds, on the fleet's clock if there is one.
    fn now(&self, instant: Instant) -> f64 {
        let fleet = self.fleet.as_ref();
        fleet.map_or_else(|| self.clock.read(instant), Fleet::now)
    }
}

impl From<&LayerConfig<HostSettings<Breaker>>> for Routes {
    fn from(config: &LayerConfig<HostSettings<Breaker>>) -> Self {
        Self {
            rules: config.resolve(&config.settings),
            table: Arc::default(),
            clock: Clock::starting_at(Instant::now()),
            fleet: config.fleet.clone(),
        }
    }
}

impl LayerState<HostSettings<Breaker>> for Routes {
    fn shared_with(
        sibling: Sibling<'_, HostSettings<Breaker>, Self>,
        config: &LayerConfig<HostSettings<Breaker>>,
    ) -> Result<Option<Arc<Self>>, &'static str> {
        Ok(Some(Arc::new(Self {
            table: sibling.state.table.clone(),
            clock: sibling.state.clock,
            ..Self::from(config)
        })))
    }
}

#[derive(Clone)]
pub(super) struct Route {
    pub(super) routes: Arc<Routes>,
    pub(super) host: Host,
    /// Empty if the route is the whole host.
    pub(super) country: SmolStr,
}

/// What must be done once an entry's lock is released.
#[derive(Default)]
struct FollowUp {
    state: RouteState,
    /// The state before, if it has changed, and why the route is open.
    change: Option<(RouteState, Option<String>)>,
    observers: Observers,
    to_close: [Option<Arc<Semaphore>>; 3],
    opened: bool,
}

impl Route {
    pub(super) fn of<B>(routes: &Arc<Routes>, request: &Request<B>) -> Result<Self, Error> {
        let host = routes.rules.host_of(request);
        let per_country = routes.rules.get(host.as_str())?.per_country;
        let lease = request.extensions().get::<Lease>().filter(|_| per_country);
        let country = lease.and_then(Lease::get_country);
        Ok(Self {
            routes: routes.clone(),
            host,
            country: country.map(SmolStr::new).unwrap_or_default(),
        })
    }

    pub(super) fn rules(&self) -> Result<&BreakerValues, Error> {
        Ok(self.routes.rules.get(self.host.as_str())?)
    }

    /// Acts on the route's entry, and reports any change of state. `observers` are told of the
    /// state in any case.
    pub(super) fn with<R>(
        &self,
        observers: Option<Observers>,
        act: impl FnOnce(&mut RouteEntry, Moment<'_>) -> R,
    ) -> Result<R, Error> {
        let instant = Instant::now();
        let fleet = self.routes.fleet.as_ref();
        let moment = Moment {
            rules: self.rules()?,
            fleet: fleet.filter(|fleet| fleet.is_connected()),
            now: self.routes.now(instant),
        };
        let make = || RouteEntry::new(instant);
        let (result, follow_up) = self.routes.table.with(&self.key(), instant, make, |entry| {
            if instant.saturating_duration_since(entry.needed_until) >= MEMORY {
                entry.health.reset();
            }
            let opened_before = entry.open_if_heard(moment);
            let result = act(entry, moment);
            let opened = entry.open_if_heard(moment) || opened_before;
            let mut follow_up = refresh_entry(entry, observers, moment.now, instant);
            follow_up.opened = opened;
            (result, follow_up)
        });
        self.follow_up(follow_up);
        Ok(result)
    }

    /// The error for a request that may retry in `wait` seconds.
    pub(super) fn refusal(&self, wait: f64, is_retry: bool) -> Error {
        let instant = Instant::now();
        let now = self.routes.now(instant);
        let found = self.routes.table.get(&self.key(), |entry| {
            let health = entry.health.state();
            let cause = health.cause()?.to_owned();
            let turns = &mut entry.turns[usize::from(is_retry)];
            let turns = turns.get_or_insert_with(|| Arc::new(Semaphore::new(1)));
            let outage = Outage {
                turns: turns.clone(),
                lasted: seconds(now - health.down_since()?),
            };
            Some((cause, outage))
        });
        let (cause, outage) = found.flatten().unzip();
        let Self { host, country, .. } = self;
        let from = if country.is_empty() { "" } else { " from " };
        let why = format!(
            "the route to {host}{from}{country} is open; its commonest failure: {}",
            cause.unwrap_or_default()
        );
        tracing::trace!(target: "tower_egress", wait, "{why}");
        let error = Error::local(ErrorKind::RouteUnavailable, why).come_back_in(seconds(wait));
        match outage {
            Some(outage) => error.with_outage(outage),
            None => error,
        }
    }

    fn key(&self) -> String {
        format!("{}/{}", self.host, self.country)
    }

    fn follow_up(&self, follow_up: FollowUp) {
        for semaphore in follow_up.to_close.into_iter().flatten() {
            semaphore.close();
        }
        if follow_up.opened {
            replica::share(self, Urgency::Now);
        }
        if let Some((before, cause)) = follow_up.change {
            self.announce(before, follow_up.state, cause.as_deref());
        }
        self.tell(&follow_up.observers, follow_up.state);
    }

    fn tell(&self, observers: &Observers, mut state: RouteState) {
        // Another thread may have reported a newer state first, so check again after each report.
        loop {
            observers.on_route_state(state);
            match self.routes.table.get(&self.key(), |entry| entry.announced) {
                Some(current) if current != state => state = current,
                _ => return,
            }
        }
    }

    fn announce(&self, from: RouteState, state: RouteState, cause: Option<&str>) {
        let event = "route_changed";
        let host = &self.host;
        let country = self.country.as_str();
        if state == RouteState::Healthy {
            tracing::info!(target: "tower_egress", event, %host, country, %from, %state, "route healthy");
        } else {
            tracing::warn!(target: "tower_egress", event, %host, country, %from, %state, cause, "route {state}");
        }
    }
}

/// Brings an entry up to date with its health, and says what is left to do.
fn refresh_entry(
    entry: &mut RouteEntry,
    observers: Option<Observers>,
    now: f64,
    instant: Instant,
) -> FollowUp {
    let health = entry.health.state();
    let state = health.state();
    entry.needed_until = match health.open_until() {
        Some(until) => later(instant, seconds(until - now)),
        None => instant,
    };
    let mut follow_up = FollowUp {
        state,
        ..FollowUp::default()
    };
    let before = std::mem::replace(&mut entry.announced, state);
    if state != before {
        follow_up.change = Some((before, health.cause().map(str::to_owned)));
    }
    // The state of a failing or shared route can change when none of its requests is running.
    let may_change_unseen = health.has_failures() || entry.health.is_shared();
    follow_up.observers = match observers {
        Some(observers) if may_change_unseen => {
            entry.observers = observers.downgrade();
            observers
        }
        Some(observers) => observers,
        None if state != before => entry.observers.upgrade(),
        None => Observers::default(),
    };
    let turns = entry.turns.each_mut();
    let [first_attempts, retries] = turns.map(|it| it.take_if(|_| state != before));
    follow_up.to_close = [first_attempts, retries, entry.end_hearing(now)];
    follow_up
}

impl Shared for Route {
    type Machine = Health;

    fn fleet(&self) -> Option<&Fleet> {
        self.routes.fleet.as_ref()
    }

    fn with_replica<R>(
        &self,
        act: impl FnOnce(&mut Replica<Health>, &BreakerValues) -> R,
    ) -> Option<R> {
        let rules = self.rules().ok()?;
        let table = &self.routes.table;
        table.get(&self.key(), |entry| act(&mut entry.health, rules))
    }

    fn offer(&self, health: &Health, fleet: &Fleet) -> Call {
        offer_call(&self.host, &self.country, health, fleet.now())
    }

    fn synced(&self) {
        self.with(None, |_, _| {}).ok();
    }
}

static HEALTH: Script = Script::new(&[("health:", State)], replica::OFFER);
static PROBE: Script = Script::new(
    &[("probe:", SortedSet), ("health:", State)],
    include_str!("probe.lua"),
);

fn offer_call(host: &Host, country: &str, health: &Health, now: f64) -> Call {
    let cooldown = health.open_until().map_or(0.0, |until| until - now);
    HEALTH
        .call(host.as_str())
        .qualified(country)
        .arg("lifetime", cooldown.max(0.0) + MEMORY.as_secs_f64())
}

/// Asks to send a route's one probe. The caller adds its lease's `id`, and the `timeout`.
pub(super) fn probe_call(host: &Host, country: &str) -> Call {
    PROBE
        .call(host.as_str())
        .qualified(country)
        .arg("lifetime", MEMORY.as_secs())
}
