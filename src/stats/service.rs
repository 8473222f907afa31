use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{Request, Response, StatusCode};
use http_body::Body;
use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower_layer::Layer;
use tower_service::Service;

use super::{
    RequestStatsLayer, Snapshot,
    figures::Sample,
    registry::{Options, Registry, Tally},
};
use crate::{
    Attempt, BoxError, Class, Error, Lease, Party,
    attempt::{Stage, marks::BodyEnd},
    gateway::meter::{EncodedBytes, EncodedLength, head_size, setup_size},
    settings::LazyState,
    util::{
        self,
        host::{Host, is_plain},
        inner_accessors, opaque_debug,
    },
};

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
        Snapshot::new(
            registry.rows(),
            registry.gateway.dearest(),
            registry.gateway.tiers(),
        )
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

/// Counts each attempt. See the [module docs](crate::stats).
#[derive(Clone, Debug)]
pub struct Stats<S> {
    pub(super) inner: S,
    pub(super) registry: Arc<Registry>,
}

impl<S> Stats<S> {
    inner_accessors!();
}

impl<S, B, ResBody> Service<Request<B>> for Stats<S>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>>,
    ResBody: Body,
{
    type Response = Response<ResBody>;
    type Error = Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        util::poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let started = Instant::now();
        let host = Host::of(&request);
        let country = Lease::country_of(&request);
        let tally = self.registry.tally(host.as_str(), country);
        let attempt = Attempt::at(Stage::Stats, &mut request);
        attempt.observe(tally.clone());
        ResponseFuture {
            is_plain: is_plain(&request),
            future: self.inner.call(request),
            tally,
            attempt,
            started,
        }
    }
}

pin_project! {
    /// The future of [`Stats`].
    pub struct ResponseFuture<F> {
        #[pin]
        future: F,
        tally: Arc<Tally>,
        attempt: Attempt,
        started: Instant,
        is_plain: bool,
    }
}

opaque_debug!(ResponseFuture<F>);

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: Body,
    E: Into<BoxError>,
{
    type Output = Result<Response<B>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut result = ready!(this.future.poll(cx)).map_err(Error::new);
        let verdict = this.attempt.label(&mut result);
        let timing = this.attempt.timing(|timing| *timing);
        let now = Instant::now();
        if verdict.is_attempt() {
            let answered = verdict.status.filter(|_| verdict.party == Party::Site);
            let sent_at = answered.and(timing.sent_at);
            let sample = Sample {
                class: verdict.class,
                page: verdict.class == Class::Ok
                    && verdict.status.is_some_and(|s| s.is_success())
                    && !this.attempt.facts().is_question,
                not_modified: verdict.class == Class::Ok
                    && verdict.status == Some(StatusCode::NOT_MODIFIED),
                tier: this
                    .attempt
                    .exit()
                    .and_then(|exit| exit.origin().tier.clone()),
                retried: this.attempt.facts().cause,
                latency: (now - *this.started).saturating_sub(timing.held_back),
                site_time: sent_at.map(|sent_at| now - sent_at),
            };
            let may_yet_fail = verdict.class == Class::Ok && !verdict.is_buffered();
            let streamed = result.as_ref().ok().filter(|_| may_yet_fail);
            match streamed.and_then(|response| response.extensions().get()) {
                Some(end) => count_at_end(end, this.tally.clone(), sample),
                None => this.tally.count(&sample, now),
            }
        }
        if let Ok(response) = &result
            && !this.attempt.is_metered()
        {
            let exit = this.attempt.exit();
            let setup = exit.map_or(0, |exit| setup_size(*this.is_plain, &exit));
            let size = estimated_size(response).saturating_add(setup);
            this.tally.count_estimate(size, now);
        }
        this.attempt.pass_up(Stage::Stats, &mut result);
        Poll::Ready(result)
    }
}

/// Counts an attempt once its streamed body has ended, since a truncated body must not count as a
/// page.
fn count_at_end(end: &BodyEnd, tally: Arc<Tally>, mut sample: Sample) {
    end.listen(move |error| {
        if let Some(error) = error {
            sample.class = error.verdict().class;
            sample.page = false;
        }
        tally.count(&sample, Instant::now());
    });
}

/// The bytes of a response, for a transport that does not count them.
fn estimated_size<B: Body>(response: &Response<B>) -> u64 {
    let extensions = response.extensions();
    let declared = extensions.get().map(|EncodedLength(length)| *length);
    let encoded = declared.or_else(|| extensions.get().map(EncodedBytes::get));
    let body = encoded.unwrap_or_else(|| response.body().size_hint().lower());
    body.saturating_add(head_size(response.headers()))
}
