//! The table of hosts.

use std::sync::{Arc, atomic::AtomicUsize};

use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::{
    host::HostState,
    settings::{Limit, LimitValues},
};
use crate::{
    Error,
    attempt::ahead::Survey,
    settings::{HostSettings, LayerConfig, PerHost},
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
            limits: RwLock::new(config.settings.resolve()),
            settings: Mutex::new(config.settings.clone()),
            table: Table::default(),
            fleet: config.fleet.clone(),
            workers: AtomicUsize::new(1),
        }
    }
}

impl Hosts {
    /// Acts on a host's state, which is made if it is missing.
    #[inline]
    pub(super) fn with<R>(
        &self,
        host: &Host,
        now: Instant,
        act: impl FnOnce(&mut HostState) -> R,
    ) -> Result<R, Error> {
        let make = || {
            let limit = self.limits.read().get(host.as_str())?.clone();
            Ok(HostState::new(limit, now))
        };
        self.table.try_with(host.key(), now, make, act)
    }

    /// Changes a host's state, and then wakes the next request in its queue.
    pub(super) fn change<R>(
        &self,
        host: &Host,
        act: impl FnOnce(&mut HostState) -> R,
    ) -> Option<R> {
        let (result, next) = self.table.get(host.key(), |state| {
            let result = act(state);
            (result, state.next_waker())
        })?;
        if let Some(next) = next {
            next.wake();
        }
        Some(result)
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
                state.set_limit(limit.clone());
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
