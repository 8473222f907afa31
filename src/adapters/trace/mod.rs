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

use tower_http::{
    classify::SharedClassifier,
    trace::{DefaultMakeSpan, DefaultOnFailure, TraceLayer},
};
use tracing::Level;

pub use self::{
    classifier::{Failure, VerdictClassifier},
    spans::{Spans, SpansLayer, Traced},
};

/// The service that [`layer`] produces.
pub type Trace<S> = tower_http::trace::Trace<S, SharedClassifier<VerdictClassifier>>;

/// Returns a `TraceLayer` that classifies by verdict, with tower-http's own spans.
///
/// **Those spans contain the whole URL, with its login and query.** [`Spans::into_layer`] redacts
/// them.
///
/// Spans are at INFO, so that they enclose this crate's INFO events. Failures are at WARN.
pub fn layer() -> TraceLayer<SharedClassifier<VerdictClassifier>> {
    TraceLayer::new(SharedClassifier::new(VerdictClassifier))
        .make_span_with(DefaultMakeSpan::new().level(Level::INFO))
        .on_failure(DefaultOnFailure::new().level(Level::WARN))
}
