//! Stands in for the Redis handle without the `redis` feature.
//!
//! These types are uninhabited, so the compiler removes every path that would use one.

use std::{convert::Infallible, time::Duration};

use tokio::{sync::Notify, time::Instant};

use super::{Call, Epoch, Reply};
use crate::Error;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Fleet(Infallible);

impl Fleet {
    pub(crate) fn is_connected(&self) -> bool {
        match self.0 {}
    }

    pub(crate) fn now(&self) -> f64 {
        match self.0 {}
    }

    pub(crate) fn epoch(&self) -> Epoch {
        match self.0 {}
    }

    pub(crate) fn note_eviction(&self) {
        match self.0 {}
    }

    pub(crate) fn holds(&self, _: &str) -> bool {
        match self.0 {}
    }

    pub(crate) fn allow_fallback(&self) -> Result<(), Error> {
        match self.0 {}
    }

    pub(crate) async fn run(&self, _: Call) -> Option<Reply> {
        match self.0 {}
    }

    pub(crate) fn post(&self, _: Call, _: Option<Held>, _: impl FnOnce(Reply)) {
        match self.0 {}
    }

    pub(crate) fn background(&self, _: impl Future<Output = ()>) {
        match self.0 {}
    }

    pub(crate) async fn collect_batch(&self, _: Duration, _: &Notify) {
        match self.0 {}
    }

    pub(crate) fn hold(&self, _: &Call) -> Held {
        match self.0 {}
    }
}

pub(crate) struct Held(Infallible);

impl Held {
    pub(crate) fn id(&self) -> &str {
        match self.0 {}
    }

    pub(crate) fn mailbox(&self) -> Mailbox {
        match self.0 {}
    }

    pub(crate) async fn woken(&self, _: Duration) {
        match self.0 {}
    }

    pub(crate) fn forget(self) {
        match self.0 {}
    }
}

pub(crate) struct Mailbox(Infallible);

impl Mailbox {
    pub(crate) fn take_pause(&self) -> Option<Instant> {
        match self.0 {}
    }
}

/// With no fleet, nothing is stored, so no type needs serde.
pub(crate) trait Stored: Sized {
    fn encode(&self) -> Vec<u8> {
        Vec::new()
    }

    fn decode(_: &[u8]) -> Result<Self, String> {
        Err("the `redis` feature is off".to_owned())
    }
}

impl<T> Stored for T {}
