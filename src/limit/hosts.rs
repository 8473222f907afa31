//! The table of hosts.

use std::sync::{Arc, atomic::AtomicUsize};

use http::Request;
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::{
    host::HostState,
    settings::{Limit, LimitValues},
};
use crate::{
    Error,
    attempt::ahead::Survey,
    settings::{HostSettings, LayerConfig, LayerState, PerHost, Sibling},
    store::{Fleet, Table},
    util::{Handle, host::Host},
};

pub(crate) struct Hosts {
    /// Locked for the whole of an update, so that updates apply in order.
    settings: Mutex<HostSettings<Limit>>,
    limits: RwLock<PerHost<LimitValues>>,
    pub(super) table: Table<HostState>,
    pub(super) fleet: Option<Fleet>,
    /// How many workers the latest census found, on any host.
    pub(super) workers: AtomicUsize,
}

/// What one service and its clones share.
pub(super) struct Limiter {
    pub(super) hosts: Handle<Hosts>,
    /// Services that share limits may have different transports, so each has its own.
    pub(super) survey: Arc<Survey>,
}

impl From<&LayerConfig<HostSettings<Limit>>> for Hosts {
    fn from(config: &LayerConfig<HostSettings<Limit>>) -> Self {
        Self {
            limits: RwLock::new(config.resolve(&config.settings)),
            settings: Mutex::new(config.settings.clone()),
            table: Table::default(),
            fleet: config.fleet.clone(),
            workers: AtomicUsize::new(1),
        }
    }
}

impl LayerState<HostSettings<Limit>> for Hosts {
    fn shared_with(
        sibling: Sibling<'_, HostSettings<Limit>, Self>,
        config: &LayerConfig<HostSettings<Limit>>,
    ) -> Result<Option<Handle<Self>>, &'static str> {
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

/// Only the request whose turn is next has a timer, and any change to a host can move the turn: an
/// arrival, a departure or a result. So every change goes through these methods, which wake the
/// request that has gained the turn.
impl Hosts {
    /// Acts on a host's state, which is made if it is missing.
    pub(super) fn with<R>(
        &self,
        host: &Host,
        now: Instant,
        act: impl FnOnce(&mut HostState) -> R,
    ) -> Result<R, Error> {
        let make = || {
            let limit = LimitValues::clone(self.limits.read().get(host.as_str())?);
            Ok(HostState::new(limit, now))
        };
        let (result, next) = self.table.try_with(host.key(), now, make, |state| {
            let result = act(state);
            (result, state.queue.pass_turn(state.room()))
        })?;
        if let Some(next) = next {
            next.wake();
        }
        Ok(result)
    }

    /// Changes a host's state in a way that may let the next request go, and wakes that request
    /// even if it had the turn already.
    pub(super) fn change<R>(
        &self,
        host: &Host,
        act: impl FnOnce(&mut HostState) -> R,
    ) -> Option<R> {
        let (result, next) = self.table.get(host.key(), |state| {
            let result = act(state);
            (result, state.queue.next_waker(state.room()))
        })?;
        if let Some(next) = next {
            next.wake();
        }
        Some(result)
    }

    /// The host under which a request is limited.
    pub(super) fn host_of<B>(&self, request: &Request<B>) -> Host {
        self.limits.read().host_of(request)
    }

    pub(crate) fn update(&self, edit: impl FnOnce(&mut HostSettings<Limit>)) -> Result<(), Error> {
        let mut current = self.settings.lock();
        let mut settings = current.clone();
        edit(&mut settings);
        let limits = settings.resolve();
        limits.get("")?;
        *self.limits.write() = limits;
        *current = settings;

        // Any of them may now have waited too long.
        let mut waiting = Vec::new();
        self.table.for_each(|host, state| {
            if let Ok(limit) = self.limits.read().get(host) {
                state.set_limit(LimitValues::clone(limit));
                waiting.extend(state.queue.wakers());
            }
        });
        drop(current);
        for waker in waiting {
            waker.wake();
        }
        Ok(())
    }
}
