//! Listeners to an attempt.

use std::{
    any::TypeId,
    sync::{Arc, Weak},
};

use super::report::{DialReport, Pace, RouteState};
use crate::gateway::status::GatewayStatus;

/// Receives events about an attempt from other layers. Add one with
/// [`Attempt::observe`](crate::Attempt::observe).
///
/// A method can be called from any thread, and after the attempt has ended. It must not block.
pub trait Observer: Send + Sync {
    /// Called when the connection to the gateway has carried `count` more bytes, in either
    /// direction.
    fn on_bytes(&self, count: u64) {
        let _ = count;
    }

    /// Called when a dial for the request's route has been used, or has ended unused.
    fn on_dial(&self, dial: &DialReport) {
        let _ = dial;
    }

    /// Called with the pace of the request's host, after its result has been counted.
    fn on_pace(&self, pace: &Pace) {
        let _ = pace;
    }

    /// Called with the state of the request's route.
    fn on_route_state(&self, state: RouteState) {
        let _ = state;
    }

    /// Called with the state of the gateway, after the request's result has been counted.
    fn on_gateway(&self, status: &GatewayStatus) {
        let _ = status;
    }
}

/// An attempt's observers, at most one of each type. Clones are cheap.
#[derive(Clone, Default)]
pub(crate) struct Observers {
    entries: Option<Arc<[Entry]>>,
    /// Observes only bytes. Every attempt through a gateway has one.
    meter: Option<Arc<dyn Observer>>,
}

type Entry = (TypeId, Arc<dyn Observer>);

impl Observers {
    pub(crate) fn insert<O: Observer + 'static>(&mut self, observer: Arc<O>) {
        self.insert_entry((TypeId::of::<O>(), observer));
    }

    /// Adds all of `others`, in place of any of the same type.
    pub(super) fn extend(&mut self, others: &Self) {
        for entry in others.entries() {
            self.insert_entry(entry.clone());
        }
        if let Some(meter) = &others.meter {
            self.set_meter(meter.clone());
        }
    }

    pub(crate) fn set_meter(&mut self, meter: Arc<dyn Observer>) {
        self.meter = Some(meter);
    }

    pub(super) fn without_meter(mut self) -> Self {
        self.meter = None;
        self
    }

    /// Whether there are no observers other than the meter.
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_none()
    }

    pub(crate) fn downgrade(&self) -> WeakObservers {
        let weak = |(kind, observer): &Entry| (*kind, Arc::downgrade(observer));
        WeakObservers(self.entries().iter().map(weak).collect())
    }

    fn insert_entry(&mut self, entry: Entry) {
        if self.is_empty() {
            self.entries = Some(Arc::new([entry]));
            return;
        }
        let kind = entry.0;
        let others = self.entries().iter().filter(|other| other.0 != kind);
        self.entries = Some(others.cloned().chain([entry]).collect());
    }

    fn entries(&self) -> &[Entry] {
        self.entries.as_deref().unwrap_or_default()
    }
}

/// Weak references to observers.
#[derive(Default)]
pub(crate) struct WeakObservers(Vec<(TypeId, Weak<dyn Observer>)>);

impl WeakObservers {
    pub(crate) fn upgrade(&self) -> Observers {
        let mut observers = Observers::default();
        for (kind, observer) in &self.0 {
            if let Some(observer) = observer.upgrade() {
                observers.insert_entry((*kind, observer));
            }
        }
        observers
    }
}

impl Observer for Observers {
    fn on_bytes(&self, count: u64) {
        if let Some(meter) = &self.meter {
            meter.on_bytes(count);
        }
        for (_, observer) in self.entries() {
            observer.on_bytes(count);
        }
    }

    fn on_dial(&self, dial: &DialReport) {
        for (_, observer) in self.entries() {
            observer.on_dial(dial);
        }
    }

    fn on_pace(&self, pace: &Pace) {
        for (_, observer) in self.entries() {
            observer.on_pace(pace);
        }
    }

    fn on_route_state(&self, state: RouteState) {
        for (_, observer) in self.entries() {
            observer.on_route_state(state);
        }
    }

    fn on_gateway(&self, status: &GatewayStatus) {
        for (_, observer) in self.entries() {
            observer.on_gateway(status);
        }
    }
}
