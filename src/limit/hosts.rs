//! The table of hosts, each with its queue.

use std::{collections::BTreeMap, task::Waker};

use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::{Limit, checkpoints::Checkpoints, gate::Gate, settings::LimitValues};
use crate::{
    Error,
    settings::{HostSettings, LayerConfig, PerHost},
    store::{Entry, Fleet, Retention, Table},
    util::host::Host,
    util::time::{later, seconds},
};

/// Seconds of disuse after which a host's pace and quota are forgotten.
pub(super) const MEMORY: f64 = 600.0;

pub(crate) struct Hosts {
    /// Locked for the whole of an update, so that updates apply in order.
    settings: Mutex<HostSettings<Limit>>,
    limits: RwLock<PerHost<LimitValues>>,
    pub(super) table: Table<HostState>,
    pub(super) fleet: Option<Fleet>,
}

pub(super) struct HostState {
    pub(super) limit: LimitValues,
    pub(super) gate: Gate,
    pub(super) checkpoints: Checkpoints,
    pub(super) open: usize,
    pub(super) queue: BTreeMap<Place, Waker>,
    pub(super) arrivals: u64,
    /// The gate counts seconds from here.
    epoch: Instant,
    pub(super) used: Instant,
}

/// A place in a queue. Only the first in the queue may leave, or keeps a timer for its turn.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    /// `None` for the one request that is asking the fleet, which nothing may overtake.
    pub(super) arrival: Option<Instant>,
    /// Among equal arrivals, work that was accepted before goes first.
    pub(super) new: bool,
    pub(super) number: u64,
}

impl From<&LayerConfig<HostSettings<Limit>>> for Hosts {
    fn from(config: &LayerConfig<HostSettings<Limit>>) -> Self {
        Self {
            limits: RwLock::new(config.settings.resolve()),
            settings: Mutex::new(config.settings.clone()),
            table: Table::default(),
            fleet: config.fleet.clone(),
        }
    }
}

impl Hosts {
    /// Acts on a host's state, which is made if it is missing.
    pub(super) fn with<R>(
        &self,
        host: &Host,
        now: Instant,
        act: impl FnOnce(&mut HostState) -> R,
    ) -> Result<R, Error> {
        let make = || {
            let limit = self.limits.read().get(host.as_str())?.clone();
            let (gate, queue) = Default::default();
            Ok(HostState {
                limit,
                gate,
                queue,
                checkpoints: Checkpoints::default(),
                open: 0,
                arrivals: 0,
                epoch: now,
                used: now,
            })
        };
        self.table.try_with(host.key(), now, make, act)
    }

    /// Changes a host's state, and then lets the first in its queue look again.
    pub(super) fn change<R>(
        &self,
        host: &Host,
        act: impl FnOnce(&mut HostState) -> R,
    ) -> Option<R> {
        let (result, first) = self
            .table
            .get(host.key(), |state| (act(state), state.first()))?;
        first.into_iter().for_each(Waker::wake);
        Some(result)
    }

    pub(super) fn update(&self, edit: impl FnOnce(&mut HostSettings<Limit>)) -> Result<(), Error> {
        let mut current = self.settings.lock();
        let mut settings = current.clone();
        edit(&mut settings);
        let limits = settings.resolve();
        limits.get("")?;
        *self.limits.write() = limits;
        *current = settings;
        let mut firsts = Vec::new();
        self.table.for_each(|host, state| {
            if let Ok(limit) = self.limits.read().get(host) {
                state
                    .gate
                    .adjust(&state.limit, limit, state.clock(Instant::now()));
                state.limit = limit.clone();
                state.checkpoints = Checkpoints::default();
                firsts.extend(state.queue.values().cloned());
            }
        });
        firsts.into_iter().for_each(Waker::wake);
        Ok(())
    }
}

impl HostState {
    pub(super) fn clock(&self, now: Instant) -> f64 {
        // Starting at 1 keeps the gate's zeros in the past.
        now.saturating_duration_since(self.epoch).as_secs_f64() + 1.0
    }

    pub(super) fn instant(&self, clock: f64) -> Instant {
        later(self.epoch, seconds(clock - 1.0))
    }

    pub(super) fn first(&self) -> Option<Waker> {
        self.queue.first_key_value().map(|(_, waker)| waker.clone())
    }

    /// Requests a second that the host is held to, if any.
    pub(super) fn pace(&self, adaptive: Option<f64>) -> Option<f64> {
        Some(adaptive.unwrap_or(f64::INFINITY).min(self.limit.rate)).filter(|pace| pace.is_finite())
    }

    pub(super) fn is_stale(&self, now: Instant) -> bool {
        self.open == 0
            && self.queue.is_empty()
            && now.saturating_duration_since(self.used).as_secs() >= MEMORY as u64
            && self.clock(now) >= self.gate.binds_until()
    }
}

impl Entry for HostState {
    fn retention(&self, now: Instant) -> Retention {
        if self.open > 0 || !self.queue.is_empty() || self.clock(now) < self.gate.binds_until() {
            Retention::Pinned
        } else if self.is_stale(now) {
            Retention::Expired
        } else {
            Retention::Evictable {
                troubled: self.gate.has_learned(),
                used: self.used,
            }
        }
    }
}
