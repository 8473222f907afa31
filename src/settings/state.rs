//! A layer's settings, and the state that its services and its clones share.

use std::{
    fmt,
    sync::{Arc, OnceLock, Weak},
};

use parking_lot::Mutex;

use super::{HostSettings, PerHost, Settings};
use crate::store::Fleet;

const OTHER_FLEET: &str = "a clone of this layer is in use with another Redis handle, or with \
    none: call `share` before you clone the layer, or make a new layer for a state of its own";

#[derive(Clone, Debug, Default)]
pub(crate) struct LayerConfig<T> {
    pub(crate) settings: T,
    pub(crate) fleet: Option<Fleet>,
    /// Why it cannot share the state of its clones. Every request fails with this.
    conflict: Option<&'static str>,
}

impl<T> LayerConfig<T> {
    /// Checks the per-host part of the settings.
    pub(crate) fn resolve<S: Settings>(&self, hosts: &HostSettings<S>) -> PerHost<S::Values> {
        match self.conflict {
            Some(conflict) => PerHost(Err(conflict.to_owned())),
            None => hosts.resolve(),
        }
    }
}

/// A clone of a layer that is in use, and that a setter has made different.
pub(crate) struct Sibling<'a, T, State> {
    pub(crate) config: &'a LayerConfig<T>,
    pub(crate) state: &'a Arc<State>,
}

/// What the services of one layer share.
pub(crate) trait LayerState<T>: Sized + for<'a> From<&'a LayerConfig<T>> {
    /// Returns a state for `config` that keeps what `sibling` knows of hosts and of the gateway, or
    /// `None` if there is nothing to share. Fails, with the reason, if the two cannot both hold.
    fn shared_with(
        _sibling: Sibling<'_, T, Self>,
        _config: &LayerConfig<T>,
    ) -> Result<Option<Arc<Self>>, &'static str> {
        Ok(None)
    }
}

/// A layer's config, and its state, which is built on first use.
///
/// A setter never separates a layer from its clones: each would then send at a host's full rate.
pub(crate) struct LazyState<T, State> {
    config: LayerConfig<T>,
    /// Shared by the clones that have this config.
    state: Arc<OnceLock<Arc<State>>>,
    /// Shared by all clones: each state that has been built, with its config.
    built: Arc<Mutex<Vec<Built<T, State>>>>,
}

struct Built<T, State> {
    config: LayerConfig<T>,
    state: Weak<State>,
}

impl<T, State> LazyState<T, State> {
    pub(crate) fn new(settings: T) -> Self {
        let config = LayerConfig {
            settings,
            fleet: None,
            conflict: None,
        };
        Self {
            config,
            state: Arc::default(),
            built: Arc::default(),
        }
    }

    pub(crate) fn edit(&mut self) -> &mut LayerConfig<T> {
        self.state = Arc::default();
        &mut self.config
    }

    #[cfg(feature = "serde")]
    pub(crate) fn settings(&self) -> &T {
        &self.config.settings
    }

    #[cfg(all(feature = "redis", feature = "tower-http"))]
    pub(crate) fn share_if_alone(&mut self, fleet: &Fleet) {
        if self.config.fleet.is_none() {
            self.edit().fleet = Some(fleet.clone());
        }
    }
}

impl<T: Clone, State: LayerState<T>> LazyState<T, State> {
    /// The state for this layer's services.
    pub(crate) fn state(&self) -> &Arc<State> {
        self.state.get_or_init(|| self.build())
    }

    /// The state that a change at run time applies to. If this layer has made no service, as when
    /// `EgressLayer` has configured a clone of it, that is the clone's.
    pub(crate) fn running(&self) -> Arc<State> {
        let of_clone = || (self.built.lock().iter()).find_map(|it| Weak::upgrade(&it.state));
        let running = self.state.get().cloned().or_else(of_clone);
        running.unwrap_or_else(|| self.state().clone())
    }

    fn build(&self) -> Arc<State> {
        let mut built = self.built.lock();
        built.retain(|it| it.state.strong_count() > 0);
        let shared = built.iter().find_map(|it| self.share(it).transpose());
        let state = match shared {
            Some(Ok(state)) => state,
            None => Arc::new(State::from(&self.config)),
            Some(Err(conflict)) => {
                let config = LayerConfig {
                    conflict: Some(conflict),
                    ..self.config.clone()
                };
                return Arc::new(State::from(&config));
            }
        };
        built.push(Built {
            config: self.config.clone(),
            state: Arc::downgrade(&state),
        });
        state
    }

    fn share(&self, other: &Built<T, State>) -> Result<Option<Arc<State>>, &'static str> {
        let Some(state) = &Weak::upgrade(&other.state) else {
            return Ok(None);
        };
        let config = &other.config;
        let shared = State::shared_with(Sibling { config, state }, &self.config)?;
        if shared.is_some() && config.fleet != self.config.fleet {
            return Err(OTHER_FLEET);
        }
        Ok(shared)
    }
}

impl<T: Default, State> Default for LazyState<T, State> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: Clone, State> Clone for LazyState<T, State> {
    fn clone(&self) -> Self {
        Self {
            config: self.config.clone(),
            state: self.state.clone(),
            built: self.built.clone(),
        }
    }
}

impl<T: fmt::Debug, State> fmt::Debug for LazyState<T, State> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.config.fmt(f)
    }
}
