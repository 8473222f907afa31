//! Stands in for the Redis handle without the `redis` feature.
//!
//! These types have no values, so the compiler removes every path that would use one.

use std::{convert::Infallible, time::Duration};

use super::{Call, Reply};
use crate::Error;

#[derive(Clone, Debug)]
pub(crate) struct Fleet(Infallible);

impl Fleet {
    pub(crate) fn note_open_routes(&self, _: &crate::util::host::Host, _: f64, _: Vec<String>) {
        match self.0 {}
    }

    pub(crate) fn heard_closed(&self, _: &crate::util::host::Host, _: &str) -> Option<f64> {
        match self.0 {}
    }

    pub(crate) fn is_connected(&self) -> bool {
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

    pub(crate) fn hold(&self, _: &Call) -> Held {
        match self.0 {}
    }
}

pub(crate) struct Held(Infallible);

impl Held {
    pub(crate) fn id(&self) -> &str {
        match self.0 {}
    }

    pub(crate) async fn woken(&self, _: Duration) {
        match self.0 {}
    }

    pub(crate) fn forget(self) {
        match self.0 {}
    }
}
