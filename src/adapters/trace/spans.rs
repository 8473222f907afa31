//! Spans with OpenTelemetry's fields for an HTTP client, and with URLs redacted.

use std::{fmt, sync::Arc, time::Duration};

use http::{Request, Response, Uri, Version};
use tower_http::{
    classify::SharedClassifier,
    trace::{
        DefaultOnFailure, DefaultOnRequest, DefaultOnResponse, MakeSpan, OnFailure, OnRequest,
        OnResponse, Trace, TraceLayer,
    },
};
use tracing::{Level, Span, field::Empty};

use super::classifier::{Failure, VerdictClassifier};
use crate::{
    Class, ErrorKind, Verdict,
    util::{host::default_port, url::write_redacted},
};

/// The layer that [`Spans::into_layer`] returns.
pub type SpansLayer =
    TraceLayer<SharedClassifier<VerdictClassifier>, Spans, Spans, Spans, (), (), Spans>;

/// The service that a [`SpansLayer`] produces.
pub type Traced<S> =
    Trace<S, SharedClassifier<VerdictClassifier>, Spans, Spans, Spans, (), (), Spans>;

/// What a `TraceLayer` records of each request.
///
/// The span is `request`, at INFO. It has tower-http's fields `method`, `uri` and `version`, and
/// OpenTelemetry's for an HTTP client. In `uri` and `url.full`, a login and each query value read
/// `REDACTED`.
///
/// A failure that would happen again, such as a 404, is logged at INFO. Any other is at ERROR.
#[derive(Clone, Debug)]
#[must_use]
pub struct Spans {
    enabled: bool,
    /// tower-http clones this several times for each request, which is free while it is `None`.
    shown: Option<Arc<Vec<String>>>,
}

impl Spans {
    /// Creates settings that redact every query value.
    pub fn new() -> Self {
        Self {
            enabled: true,
            shown: None,
        }
    }

    /// Shows the value of the query parameter with this name, or of every one for `"*"`.
    pub fn show_query(mut self, name: impl Into<String>) -> Self {
        Arc::make_mut(self.shown.get_or_insert_default()).push(name.into());
        self
    }

    /// Whether there are any spans, and events for a request's start and end. On by default.
    pub(crate) fn enabled(mut self, enabled: bool) -> Self {
        self.enabled = enabled;
        self
    }

    /// Returns a `TraceLayer` that records these spans, and classifies by verdict.
    pub fn into_layer(self) -> SpansLayer {
        TraceLayer::new(SharedClassifier::new(VerdictClassifier))
            .make_span_with(self.clone())
            .on_request(self.clone())
            .on_response(self.clone())
            .on_body_chunk(())
            .on_eos(())
            .on_failure(self)
    }
}

impl Default for Spans {
    fn default() -> Self {
        Self::new()
    }
}

impl<B> MakeSpan<B> for Spans {
    fn make_span(&mut self, request: &Request<B>) -> Span {
        if !self.enabled {
            return Span::none();
        }
        let uri = request.uri();
        let method = request.method().as_str();
        let url = Redacted {
            uri,
            shown: self.shown.as_deref().map_or(&[], Vec::as_slice),
        };
        tracing::info_span!(
            // Filters that were written for tower-http's own span apply to this one.
            target: "tower_http::trace::make_span",
            "request",
            method = %method,
            uri = %url,
            version = ?request.version(),
            otel.name = method,
            otel.kind = "client",
            otel.status_code = Empty,
            http.request.method = method,
            url.full = %url,
            server.address = uri.host().map(|host| host.trim_matches(['[', ']'])),
            server.port = i64::from(uri.port_u16().unwrap_or_else(|| default_port(uri))),
            http.request.resend_count = Empty,
            http.response.status_code = Empty,
            network.protocol.version = Empty,
            "error.type" = Empty,
        )
    }
}

impl<B> OnRequest<B> for Spans {
    fn on_request(&mut self, request: &Request<B>, span: &Span) {
        if self.enabled {
            DefaultOnRequest::new().on_request(request, span);
        }
    }
}

impl<B> OnResponse<B> for Spans {
    fn on_response(self, response: &Response<B>, latency: Duration, span: &Span) {
        if !self.enabled {
            return;
        }
        if !span.is_disabled() {
            let status = i64::from(response.status().as_u16());
            span.record("http.response.status_code", status);
            span.record("network.protocol.version", protocol(response.version()));
            if let Some(verdict) = response.extensions().get::<Verdict>() {
                record_resends(span, verdict.attempt());
            }
        }
        DefaultOnResponse::new().on_response(response, latency, span);
    }
}

impl OnFailure<Failure> for Spans {
    fn on_failure(&mut self, failure: Failure, latency: Duration, span: &Span) {
        if !self.enabled {
            return;
        }
        span.record("otel.status_code", "error");
        span.record("error.type", failure.label());
        if let Some(status) = failure.status {
            span.record("http.response.status_code", i64::from(status.as_u16()));
        }
        record_resends(span, failure.attempt);

        let is_dead_url = failure.class() == Class::Terminal
            && matches!(failure.kind(), None | Some(ErrorKind::Terminal));
        let level = if is_dead_url || failure.kind() == Some(ErrorKind::Shutdown) {
            Level::INFO
        } else {
            Level::ERROR
        };
        DefaultOnFailure::new()
            .level(level)
            .on_failure(failure, latency, span);
    }
}

fn record_resends(span: &Span, attempt: u32) {
    if attempt > 1 {
        span.record("http.request.resend_count", i64::from(attempt - 1));
    }
}

fn protocol(version: Version) -> Option<&'static str> {
    match version {
        Version::HTTP_10 => Some("1.0"),
        Version::HTTP_11 => Some("1.1"),
        Version::HTTP_2 => Some("2"),
        Version::HTTP_3 => Some("3"),
        _ => None,
    }
}

/// A URL that is redacted only if a subscriber asks for it.
struct Redacted<'a> {
    uri: &'a Uri,
    shown: &'a [String],
}

impl fmt::Display for Redacted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_shown = |name: &str| self.shown.iter().any(|it| it == name || it == "*");
        write_redacted(f, &self.uri.to_string(), is_shown)
    }
}
