//! tower-http's `TraceLayer`, set up for these layers.
//!
//! ```
//! use tower::ServiceBuilder;
//! use tower_egress::{ClassifyLayer, IdentityRetryLayer, trace::Spans};
//!
//! let layers = ServiceBuilder::new()
//!     .layer(Spans::new().into_layer()) // one span per request
//!     .layer(IdentityRetryLayer::new())
//!     .layer(Spans::new().show_query("page").into_layer()) // one span per attempt
//!     .layer(ClassifyLayer::new());
//! ```
//!
//! By itself, `TraceLayer` logs whole URLs, and counts only a 5xx as a failure. With [`Spans`], a
//! URL's secrets are redacted, a challenge with status 200 is a failure too, and an error is logged
//! with its kind.

mod classifier;
mod spans;

pub use self::{
    classifier::{Failure, VerdictClassifier},
    spans::{Spans, SpansLayer, Traced},
};

/// Returns [`Spans::into_layer`] with the default settings.
pub fn layer() -> SpansLayer {
    Spans::new().into_layer()
}
