//! Tells tower-http's `TraceLayer` what a failure is.

use std::{any::Any, fmt};

use http::{Response, StatusCode};
use tower_http::classify::{ClassifiedResponse, ClassifyResponse, NeverClassifyEos};

use crate::{Class, Error, ErrorKind, Verdict, util::url::redact_urls};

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
                status: None,
                attempt: 1,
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
            message: redact_urls(error.to_string()),
            status: ours.and_then(Error::status),
            attempt: ours.map_or(1, |error| error.verdict().attempt()),
        }
    }
}

/// The failure that is passed to `TraceLayer`'s `on_failure`.
#[derive(Clone, Debug)]
pub struct Failure {
    class: Class,
    kind: Option<ErrorKind>,
    message: String,
    /// The status and the attempt are set only for an error. For a response, they are recorded
    /// before it is classified.
    pub(super) status: Option<StatusCode>,
    pub(super) attempt: u32,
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

    pub(super) fn label(&self) -> &'static str {
        self.kind.map_or(self.class.as_str(), ErrorKind::as_str)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.label(), self.message)
    }
}
