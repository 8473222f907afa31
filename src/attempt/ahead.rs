//! How a limiter has a tunnel dialled for a request that is still in its queue.
//!
//! The limiter cannot call the service below it before the request's turn. So its first requests
//! act as *scouts*: each layer that they pass through registers a [`Planner`], and the transport
//! registers the last. After that, the limiter runs a placeholder (a stand-in) for each queued
//! request through those planners.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use http::{Extensions, Request};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::util::opaque_debug;

/// The longest that an unused tunnel is kept. Gateways and sites close idle connections.
pub(crate) const MAX_IDLE: Duration = Duration::from_secs(10);

/// A layer's part in dialling ahead.
pub(crate) trait Planner: Send + Sync {
    /// Applies this layer's changes to a placeholder request, without waiting or I/O. The
    /// placeholder has the real request's URI and lease. Returns false if nothing should be
    /// dialled.
    fn plan(&self, stand_in: &mut Request<()>) -> bool;
}

/// The transport's part, which dials.
pub(crate) trait Supplier: Planner {
    /// How long before its request's turn a tunnel should be asked for.
    fn lead_time(&self, now: Instant) -> Duration;
}

/// The planners below one limiter's service, from the top.
pub(crate) struct Pipeline {
    layers: Vec<Arc<dyn Planner>>,
    transport: Arc<dyn Supplier>,
}

impl Pipeline {
    pub(crate) fn lead_time(&self, now: Instant) -> Duration {
        self.transport.lead_time(now)
    }

    /// Orders a tunnel, unless a layer vetoes it.
    pub(crate) fn reserve(&self, mut stand_in: Request<()>) -> Option<Reservation> {
        let is_wanted = self.layers.iter().all(|layer| layer.plan(&mut stand_in));
        let is_reserved = is_wanted && self.transport.plan(&mut stand_in);
        is_reserved.then(|| Reservation(stand_in.into_parts().0.extensions))
    }
}

/// A request extension that holds what the planners reserved for the request, as the extensions of
/// its placeholder. Dropping it releases the reservations.
#[derive(Clone)]
#[cfg_attr(not(feature = "hyper"), expect(dead_code, reason = "it is only held"))]
pub(crate) struct Reservation(pub(crate) Extensions);

/// The result of scouting: a pipeline, or that the transport cannot dial ahead.
#[derive(Default)]
pub(crate) struct Survey(OnceLock<Option<Pipeline>>);

opaque_debug!(Survey);

impl Survey {
    pub(crate) fn pipeline(&self) -> Option<&Pipeline> {
        self.0.get()?.as_ref()
    }

    pub(crate) fn is_done(&self) -> bool {
        self.0.get().is_some()
    }
}

/// Collects the planners on one request's way down.
pub(crate) struct Scout {
    survey: Arc<Survey>,
    layers: Mutex<Vec<Arc<dyn Planner>>>,
}

impl Scout {
    pub(crate) fn new(survey: Arc<Survey>) -> Self {
        Self {
            survey,
            layers: Mutex::default(),
        }
    }

    pub(crate) fn add(&self, layer: impl Planner + 'static) {
        self.layers.lock().push(Arc::new(layer));
    }

    #[cfg(feature = "hyper")]
    pub(crate) fn finish(&self, transport: impl Supplier + 'static) {
        let pipeline = Pipeline {
            layers: std::mem::take(&mut self.layers.lock()),
            transport: Arc::new(transport),
        };
        self.survey.0.set(Some(pipeline)).ok();
    }

    /// Called once the request has been sent. If no transport has completed the survey by then,
    /// none will.
    pub(crate) fn give_up(&self) {
        self.survey.0.set(None).ok();
    }
}
