//! An attempt's observers, and the meters that charge its bytes.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::Attempt;
use crate::{
    attempt::observer::{Observer, Observers},
    gateway::body_meter::BodyMeter,
};

impl Attempt {
    /// Adds an observer, in place of any other of its type.
    pub fn observe<O: Observer + 'static>(&self, observer: Arc<O>) {
        self.0.links.lock().observers.insert(observer);
        self.0.is_observed.store(true, Relaxed);
    }

    /// Reports bytes on the connection to the gateway, in either direction.
    ///
    /// Once a transport has called this, even with 0, the attempt's bytes are no longer estimated.
    pub fn record_bytes(&self, count: u64) {
        self.0.metered.store(true, Relaxed);
        if count > 0 {
            self.observers().on_bytes(count);
        }
    }

    /// Sets the observer that charges the attempt's bytes.
    pub(crate) fn set_meter(&self, meter: Arc<dyn Observer>) {
        self.0.links.lock().observers.set_meter(meter);
    }

    pub(crate) fn set_body_meter(&self, meter: BodyMeter) {
        self.0.links.lock().body_meter = Some(meter);
    }

    /// Takes the meter for the response's body. With forks, it comes from the latest fork that got
    /// a response.
    pub(crate) fn take_body_meter(&self) -> Option<BodyMeter> {
        let mut links = self.0.links.lock();
        let latest = links.forks.iter().rev().find_map(Self::take_body_meter);
        latest.or_else(|| links.body_meter.take())
    }

    /// Whether a transport counts the bytes of this attempt, or of a fork of it.
    pub(crate) fn is_metered(&self) -> bool {
        self.0.metered.load(Relaxed)
            || (self.has_forks() && self.0.links.lock().forks.iter().any(Self::is_metered))
    }

    /// The observers of this attempt and its forks.
    pub(crate) fn observers(&self) -> Observers {
        let links = self.0.links.lock();
        let mut observers = links.observers.clone();
        for fork in &links.forks {
            observers.extend(&fork.observers());
        }
        observers
    }

    /// As [`observers`](Self::observers), for events other than bytes. Most attempts have none.
    pub(crate) fn listeners(&self) -> Option<Observers> {
        let may_have = self.0.is_observed.load(Relaxed) || self.has_forks();
        may_have.then(|| self.observers().without_meter())
    }
}
