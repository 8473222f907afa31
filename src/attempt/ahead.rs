//! How a limiter has a tunnel dialled for a request that is still in its queue.
//!
//! The limiter cannot call the service below it before the request's turn. So its first requests
//! are *scouts*: each layer that they pass adds a [`Planner`], and the transport adds the last. From
//! then on, the limiter passes a stand-in for a queued request through those planners.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use http::{Extensions, Request};
use parking_lot::Mutex;

use crate::util::opaque_debug;

/// No tunnel is kept waiting for longer. Gateways and sites close connections that stay silent.
pub(crate) const MAX_IDLE: Duration = Duration::from_secs(10);

/// A layer's part in dialling ahead.
pub(crate) trait Planner: Send + Sync {
    /// Does to a stand-in what the layer will do to its request, with no wait and no I/O. The
    /// stand-in has the request's URI and lease. Returns false if nothing should be dialled.
    fn plan(&self, stand_in: &mut Request<()>) -> bool;
}

/// The transport's part, which dials.
pub(crate) trait Supplier: Planner {
    /// How long before its request's turn a tunnel should be asked for.
    fn lead_time(&self) -> Duration;
}

/// The planners below one limiter's service, from the top.
pub(crate) struct Pipeline {
    layers: Vec<Arc<dyn Planner>>,
    transport: Arc<dyn Supplier>,
}

impl Pipeline {
    pub(crate) fn lead_time(&self) -> Duration {
        self.transport.lead_time()
    }

    /// Has a tunnel dialled, unless a layer knows a reason not to.
    pub(crate) fn reserve(&self, mut stand_in: Request<()>) -> Option<Reservation> {
        let is_wanted = self.layers.iter().all(|layer| layer.plan(&mut stand_in));
        let is_reserved = is_wanted && self.transport.plan(&mut stand_in);
        is_reserved.then(|| Reservation(stand_in.into_parts().0.extensions))
    }
}

/// A request extension: what the planners have set aside for the request, in the extensions of its
/// stand-in. Dropping it gives all of that up.
#[derive(Clone)]
#[cfg_attr(not(feature = "hyper"), expect(dead_code, reason = "it is only held"))]
pub(crate) struct Reservation(pub(crate) Extensions);

/// What the scouts have found: a pipeline, or that the transport cannot dial ahead.
#[derive(Default)]
pub(crate) struct Survey(OnceLock<Option<Pipeline>>);

opaque_debug!(Survey);

impl Survey {
    pub(crate) fn pipeline(&self) -> Option<&Pipeline> {
        self.0.get()?.as_ref()
    }

    /// Whether there is a pipeline, or may yet be one.
    pub(crate) fn is_of_use(&self) -> bool {
        !matches!(self.0.get(), Some(None))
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

    /// The request has been to the site. If no transport has finished the survey, none will.
    pub(crate) fn give_up(&self) {
        self.survey.0.set(None).ok();
    }
}
