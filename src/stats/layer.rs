use std::time::Duration;

use tower_layer::Layer;

use super::{
    RequestStatsLayer, Snapshot, Stats,
    registry::{Options, Registry},
};
use crate::settings::LazyState;

/// Applies [`Stats`], and returns its statistics. See the [module docs](crate::stats).
///
/// All services made by a layer, or by its clones, count together.
#[derive(Clone, Debug)]
#[must_use]
pub struct StatsLayer {
    setup: LazyState<Options, Registry>,
}

impl StatsLayer {
    /// Creates a layer that keeps statistics for up to 500 routes.
    pub fn new() -> Self {
        Self {
            setup: LazyState::new(Options {
                max_routes: 500,
                window: Duration::from_secs(60),
            }),
        }
    }

    /// How many routes have a row, and metric labels, of their own. The default is 500.
    ///
    /// The rest are counted together under the host `(other)`. An idle route loses its row to a new
    /// one, but keeps its labels.
    pub fn max_routes(mut self, count: usize) -> Self {
        self.setup.edit().settings.max_routes = count;
        self
    }

    /// How far back recent statistics reach: at most this, and at least half of it.
    /// The default is 60 s.
    pub fn window(mut self, window: Duration) -> Self {
        self.setup.edit().settings.window = window;
        self
    }

    /// Returns a layer for the top of the stack, which adds to these statistics how each request
    /// ended, and how many wait in each host's queue.
    pub fn requests(&self) -> RequestStatsLayer {
        RequestStatsLayer {
            registry: self.setup.state().clone(),
        }
    }

    /// The statistics at this moment.
    pub fn snapshot(&self) -> Snapshot {
        let registry = self.setup.state();
        Snapshot::new(registry.rows(), registry.gateway.get())
    }
}

impl Default for StatsLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for StatsLayer {
    type Service = Stats<S>;

    fn layer(&self, inner: S) -> Self::Service {
        Stats {
            inner,
            registry: self.setup.state().clone(),
        }
    }
}
