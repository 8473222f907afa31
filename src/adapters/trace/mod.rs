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
//!
//! # Fields
//!
//! Each request has a span `request`, at INFO, under tower-http's target.
//!
//! | fields | meaning |
//! | --- | --- |
//! | `method`, `uri`, `version` | as in tower-http |
//! | `otel.name`, `otel.kind`, `http.request.method`, `url.full`, `server.address`, `server.port` | the request, by OpenTelemetry's conventions for an HTTP client |
//! | `http.response.status_code`, `network.protocol.version`, `http.request.resend_count` | the last answer, and the retries that its hop took |
//! | `otel.status_code`, `error.type` | on a failure: `error`, and its kind or class |
//!
//! A URL's login and query values read `REDACTED`, in spans and in the messages of errors. `show_query`
//! names the values that spans may show. An error's `source()` is another crate's, and is left as it is.
//! A Terminal failure, such as a 404, or a shutdown is logged at INFO, and any other failure at ERROR.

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
