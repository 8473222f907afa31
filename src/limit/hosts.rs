//! The table of hosts.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use http::Request;
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::{
    host::HostState,
    settings::{GROUP_PREFIX, Limit, LimitValues},
};
use crate::{
    Error, ErrorKind, Verdict,
    settings::{HostSettings, LayerConfig, LayerState, PerHost, Sibling},
    store::{Entry, Fleet, Retention, Table},
    util::{host::Host, opaque_debug},
};

pub(crate) struct Hosts {
    /// Locked for the whole of an update, so that updates apply in order.
    settings: Mutex<HostSettings<Limit>>,
    limits: RwLock<PerHost<LimitValues>>,
    table: Table<HostHandle>,
    fleet: Option<Fleet>,
    /// How many workers the latest census found, on any host.
    workers: Arc<AtomicUsize>,
}

opaque_debug!(Hosts);

/// One host. The table keeps it for as long as anything else has a handle.
#[derive(Clone)]
pub(super) struct HostHandle(Arc<Shared>);

struct Shared {
    name: Host,
    fleet: Option<Fleet>,
    workers: Arc<AtomicUsize>,
    state: Mutex<HostState>,
}

impl From<&LayerConfig<HostSettings<Limit>>> for Hosts {
    fn from(config: &LayerConfig<HostSettings<Limit>>) -> Self {
        Self {
            limits: RwLock::new(
                config
                    .resolve(&config.settings)
                    .with_groups(LimitValues::group_key),
            ),
            settings: Mutex::new(config.settings.clone()),
            table: Table::default(),
            fleet: config.fleet.clone(),
            workers: Arc::new(AtomicUsize::new(1)),
        }
    }
}

impl LayerState<HostSettings<Limit>> for Hosts {
    fn shared_with(
        sibling: Sibling<'_, HostSettings<Limit>, Self>,
        config: &LayerConfig<HostSettings<Limit>>,
    ) -> Result<Option<Arc<Self>>, &'static str> {
        let is_same = config.settings.means_the_same_as(&sibling.config.settings)
            || (config.settings).means_the_same_as(&sibling.state.settings.lock());
        if !is_same {
            return Err(
                "a clone of this HostLimitLayer is in use with other limits, and a host can have \
                 only one set: apply all setters and any config before you clone the layer, or \
                 make a new layer for limits of its own",
            );
        }
        Ok(Some(sibling.state.clone()))
    }
}

impl Hosts {
    /// Returns a host, which starts afresh if it has not been used for a long time.
    pub(super) fn get(&self, name: &Host) -> Result<HostHandle, Error> {
        let now = Instant::now();
        let make = || {
            let limit = LimitValues::clone(self.limits.read().get(name.as_str())?);
            Ok(HostHandle(Arc::new(Shared {
                name: name.clone(),
                fleet: self.fleet.clone(),
                workers: self.workers.clone(),
                state: Mutex::new(HostState::new(limit, now)),
            })))
        };
        self.table.try_with(name.as_str(), now, make, |host| {
            if host.retention(now) == Retention::Expired {
                host.read(|state| *state = HostState::new(state.configured(), now));
            }
            host.clone()
        })
    }

    /// The host under which a request is limited, and the key of its group.
    pub(super) fn host_and_group<B>(&self, request: &Request<B>) -> (Host, Option<Host>) {
        let limits = self.limits.read();
        let host = limits.host_of(request);
        let group = limits.get(host.as_str()).ok().and_then(|it| it.group_key());
        (host, group.as_deref().map(Host::new))
    }

    pub(crate) fn update(&self, edit: impl FnOnce(&mut HostSettings<Limit>)) -> Result<(), Error> {
        let mut current = self.settings.lock();
        let mut settings = current.clone();
        edit(&mut settings);
        let limits = settings.resolve().with_groups(LimitValues::group_key);
        limits.get("")?;
        *self.limits.write() = limits;
        *current = settings;

        // Any of them may now have waited too long.
        let mut waiting = Vec::new();
        self.table.for_each(|name, host| {
            let limits = self.limits.read();
            // A group that no longer exists keeps its limits, for the requests that are in its queue.
            let is_current = |limit: &&Arc<LimitValues>| {
                !name.starts_with(GROUP_PREFIX) || limit.group_key().as_deref() == Some(name)
            };
            if let Some(limit) = limits.get(name).ok().filter(is_current) {
                host.read(|state| {
                    state.set_limit(LimitValues::clone(limit));
                    waiting.extend(state.lines.all_wakers());
                });
            }
        });
        drop(current);
        for waker in waiting {
            waker.notify_one();
        }
        Ok(())
    }
}

impl HostHandle {
    pub(super) fn name(&self) -> &Host {
        &self.0.name
    }

    pub(super) fn fleet(&self) -> Option<&Fleet> {
        self.0.fleet.as_ref()
    }

    /// How many workers to assume on a host that has had no census.
    pub(super) fn usual_workers(&self) -> usize {
        self.0.workers.load(Relaxed)
    }

    pub(super) fn set_usual_workers(&self, workers: usize) {
        self.0.workers.store(workers, Relaxed);
    }

    /// Acts on the state, and wakes nobody. So `act` must not let a waiting request go sooner, unless
    /// a [`wake`](Self::wake) follows.
    pub(super) fn read<R>(&self, act: impl FnOnce(&mut HostState) -> R) -> R {
        act(&mut self.0.state.lock())
    }

    pub(super) fn update<R>(&self, act: impl FnOnce(&mut HostState) -> R) -> R {
        let result = self.read(act);
        self.wake();
        result
    }

    /// Wakes the next request in each queue. Any change can move the turn to another: an arrival, a
    /// departure or a result.
    pub(super) fn wake(&self) {
        for waker in self.read(|state| state.lines.next_wakers()) {
            waker.notify_one();
        }
    }

    /// The error for a host that has asked for a longer pause than `max_pause`.
    pub(super) fn refusal(&self, wait: Duration) -> Error {
        let why = format!("{} wants no requests for {} s", self.name(), wait.as_secs());
        Error::local(ErrorKind::Overloaded, why).come_back_in(wait)
    }

    /// Adds to the reason for a refusal what rate would fit, if the host's quota is spent.
    pub(super) fn advise(&self, refusal: &mut Verdict) {
        let fleet_time = self.fleet().filter(|it| it.is_connected()).map(Fleet::now);
        let advice = self.read(|state| {
            let now = fleet_time.unwrap_or_else(|| state.clock.read(Instant::now()));
            state.active_controller().advice(now)
        });
        if let Some(advice) = advice {
            refusal.rule = format!("{}; {advice}", refusal.rule).into();
        }
    }
}

impl Entry for HostHandle {
    fn retention(&self, now: Instant) -> Retention {
        if Arc::strong_count(&self.0) > 1 {
            return Retention::Pinned;
        }
        self.read(|state| state.retention(now))
    }
}
