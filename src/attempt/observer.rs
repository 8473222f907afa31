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
pub(crate) struct Observers(Arc<[Entry]>);

type Entry = (TypeId, Arc<dyn Observer>);

impl Observers {
    pub(super) fn insert<O: Observer + 'static>(&mut self, observer: Arc<O>) {
        self.extend(&Self(Arc::new([(TypeId::of::<O>(), observer)])));
    }

    /// Adds all of `others`, in place of any of the same type.
    pub(super) fn extend(&mut self, others: &Self) {
        let is_kept = |(kind, _): &&Entry| others.0.iter().all(|(other, _)| other != kind);
        let kept = self.0.iter().filter(is_kept);
        self.0 = kept.chain(&*others.0).cloned().collect();
    }

    pub(crate) fn downgrade(&self) -> WeakObservers {
        let weak = |(kind, observer): &Entry| (*kind, Arc::downgrade(observer));
        WeakObservers(self.0.iter().map(weak).collect())
    }

    fn each(&self, tell: impl Fn(&dyn Observer)) {
        for (_, observer) in &*self.0 {
            tell(&**observer);
        }
    }
}

/// Weak references to observers.
#[derive(Default)]
pub(crate) struct WeakObservers(Vec<(TypeId, Weak<dyn Observer>)>);

impl WeakObservers {
    pub(crate) fn upgrade(&self) -> Observers {
        let strong = |(kind, observer): &(TypeId, Weak<_>)| Some((*kind, observer.upgrade()?));
        Observers(self.0.iter().filter_map(strong).collect())
    }
}

impl Observer for Observers {
    fn on_bytes(&self, count: u64) {
        self.each(|observer| observer.on_bytes(count));
    }

    fn on_dial(&self, dial: &DialReport) {
        self.each(|observer| observer.on_dial(dial));
    }

    fn on_pace(&self, pace: &Pace) {
        self.each(|observer| observer.on_pace(pace));
    }

    fn on_route_state(&self, state: RouteState) {
        self.each(|observer| observer.on_route_state(state));
    }

    fn on_gateway(&self, status: &GatewayStatus) {
        self.each(|observer| observer.on_gateway(status));
    }
}
