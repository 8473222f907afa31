//! Tells tower-http's `TraceLayer` what a failure is.
//!
//! ```
//! use tower::ServiceBuilder;
//! use tower_egress::{ClassifyLayer, IdentityRetryLayer, trace};
//!
//! let layers = ServiceBuilder::new()
//!     .layer(trace::layer()) // one span per request
//!     .layer(IdentityRetryLayer::new())
//!     .layer(trace::layer()) // one span per attempt
//!     .layer(ClassifyLayer::new());
//! ```
//!
//! By itself, `TraceLayer` counts only a 5xx as a failure. With this classifier, a challenge with
//! status 200 is one too, and an error is logged with its kind.

use std::{any::Any, fmt};

use http::Response;
use tower_http::{
    classify::{ClassifiedResponse, ClassifyResponse, NeverClassifyEos, SharedClassifier},
    trace::{DefaultMakeSpan, TraceLayer},
};
use tracing::Level;

use crate::{Class, Error, ErrorKind, Verdict};

/// The service that [`layer`] produces.
pub type Trace<S> = tower_http::trace::Trace<S, SharedClassifier<VerdictClassifier>>;

/// Returns a `TraceLayer` that classifies by verdict. Its spans are at INFO, so that they enclose
/// this crate's INFO events.
pub fn layer() -> TraceLayer<SharedClassifier<VerdictClassifier>> {
    TraceLayer::new(SharedClassifier::new(VerdictClassifier))
        .make_span_with(DefaultMakeSpan::new().level(Level::INFO))
}

/// A classifier for tower-http that reports every [`Verdict`] other than Ok as a [`Failure`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct VerdictClassifier;

impl ClassifyResponse for VerdictClassifier {
    type FailureClass = Failure;
    type ClassifyEos = NeverClassifyEos<Failure>;

    fn classify_response<B>(
        self,
        response: &Response<B>,
    ) -> ClassifiedResponse<Failure, Self::ClassifyEos> {
        let judge = |verdict: &Verdict| match verdict.class() {
            Class::Ok => Ok(()),
            class => Err(Failure {
                class,
                kind: None,
                message: verdict.to_string(),
            }),
        };
        ClassifiedResponse::Ready(match response.extensions().get() {
            Some(verdict) => judge(verdict),
            None => judge(&Verdict::of_head(response.status(), response.headers())),
        })
    }

    fn classify_error<E: fmt::Display + 'static>(self, error: &E) -> Failure {
        let ours = (error as &dyn Any).downcast_ref::<Error>();
        let class = ours.map_or(Class::Transient, |error| error.verdict().class());
        Failure {
            class,
            kind: ours.map(Error::kind),
            message: error.to_string(),
        }
    }
}

/// The failure that is passed to `TraceLayer`'s `on_failure`.
#[derive(Clone, Debug)]
pub struct Failure {
    class: Class,
    kind: Option<ErrorKind>,
    message: String,
}

impl Failure {
    /// Returns the class of the verdict.
    pub fn class(&self) -> Class {
        self.class
    }

    /// Returns the kind of the error, if the failure was one of this crate's errors.
    pub fn kind(&self) -> Option<ErrorKind> {
        self.kind
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = self.kind.map_or(self.class.as_str(), ErrorKind::as_str);
        write!(f, "{label}: {}", self.message)
    }
}
