use tower_layer::Layer;

use super::{
    Classify, Rules, Signature,
    rulebook::{Options, Rulebook},
};
use crate::settings::LazyState;

/// Applies [`Classify`]. See the [module docs](crate::classify).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClassifyLayer {
    pub(crate) setup: LazyState<Options, Rulebook>,
}

impl ClassifyLayer {
    /// Creates a layer that judges by status, headers and the built-in signatures, with no rules.
    pub fn new() -> Self {
        Self::default()
    }

    crate::settings::per_host_methods!(Rules);

    /// Adds a signature, for all hosts.
    pub fn signature(mut self, signature: Signature) -> Self {
        self.setup.edit().settings.added.push(signature);
        self
    }

    /// Turns off the built-in signature with this name. [`Rules::signatures`] turns off all.
    pub fn without_signature(mut self, name: &str) -> Self {
        self.setup.edit().settings.removed.push(name.to_owned());
        self
    }
}

impl<S> Layer<S> for ClassifyLayer {
    type Service = Classify<S>;

    fn layer(&self, inner: S) -> Self::Service {
        Classify {
            inner,
            rulebook: self.setup.state().clone(),
        }
    }
}
