use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower_layer::Layer;
use tower_service::Service;

use super::{
    body::ResponseBody,
    signal::{Signal, Stage, Subscription},
};
use crate::{
    Attempt, Bill, BoxError, Error, ErrorKind, Lease,
    util::{self, inner_accessors, opaque_debug, polled_after_completion, time::later},
};

/// Ends requests once a shutdown has begun. See the [module docs](crate::shutdown).
#[derive(Clone, Debug)]
pub struct Shutdown<S> {
    pub(super) inner: S,
    pub(super) signal: Option<Signal>,
    pub(super) readying: Readying,
}

/// Wakes a caller that waits in `poll_ready`. Each clone of the service has a caller of its own.
#[derive(Default)]
pub(super) struct Readying(Option<Subscription>);

opaque_debug!(Readying);

impl Clone for Readying {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl<S> Shutdown<S> {
    inner_accessors!();

    fn has_begun(&self) -> bool {
        self.signal.as_ref().and_then(Signal::deadline).is_some()
    }
}

impl<S, B, ResBody> Service<Request<B>> for Shutdown<S>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>>,
    ResBody: Body,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        // The refusal comes from `call`, so that a layer above can park the request.
        if self.has_begun() {
            return Poll::Ready(Ok(()));
        }
        let polled = util::poll_ready(&mut self.inner, cx);
        if let (Poll::Pending, Some(signal)) = (&polled, &self.signal) {
            let subscription = self.readying.0.get_or_insert_with(|| signal.subscribe());
            if subscription.stage(cx) != Stage::Running {
                return Poll::Ready(Ok(()));
            }
        }
        polled
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        if self.has_begun() {
            return ResponseFuture {
                state: State::Refused,
                watch: None,
            };
        }
        let watch = self.signal.as_ref().map(|signal| {
            if let Some(Lease { run: Some(run), .. }) = request.extensions().get() {
                run.cut_backoff_short(Box::pin(signal.clone().begun()));
            }
            let bill = Attempt::bill_of(&request);
            request.extensions_mut().insert(bill.clone());
            Box::new(Watch {
                subscription: signal.subscribe(),
                attempt: Attempt::of(&mut request),
                bill,
            })
        });
        let future = self.inner.call(request);
        ResponseFuture {
            state: State::Called { future },
            watch,
        }
    }
}

/// The state that is needed to end a request early.
struct Watch {
    subscription: Subscription,
    attempt: Attempt,
    bill: Bill,
}

impl Watch {
    /// Polls the request, unless the shutdown ends it.
    fn poll<T, E: Into<BoxError>>(
        &mut self,
        future: Pin<&mut impl Future<Output = Result<T, E>>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<T, Error>> {
        let stage = self.subscription.stage(cx);
        // A request that is waiting is not polled again, since that could send it.
        let is_held = |attempt: &Attempt| stage != Stage::Running && attempt.is_waiting();
        if !is_held(&self.attempt)
            && let Poll::Ready(result) = future.poll(cx)
        {
            return Poll::Ready(result.map_err(Error::new));
        }
        let why = if is_held(&self.attempt) {
            "shutting down: the request was waiting to be sent"
        } else if stage == Stage::Stopped {
            "shutting down: the grace period ended before the answer came"
        } else {
            return Poll::Pending;
        };
        let mut error = refusal(why);
        error.verdict_mut().sent = self.attempt.may_have_been_applied();
        error.set_bill(self.bill.clone());
        Poll::Ready(Err(error))
    }
}

fn refusal(why: &'static str) -> Error {
    tracing::debug!(target: "tower_egress", "{why}");
    Error::local(ErrorKind::Shutdown, why)
}

pin_project! {
    /// The future of [`Shutdown`].
    pub struct ResponseFuture<F> {
        #[pin]
        state: State<F>,
        watch: Option<Box<Watch>>,
    }
}

opaque_debug!(ResponseFuture<F>);

pin_project! {
    #[project = StateProj]
    enum State<F> {
        Called { #[pin] future: F },
        Refused,
        Done,
    }
}

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: Body,
    E: Into<BoxError>,
{
    type Output = Result<Response<ResponseBody<B>>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let result = match (this.state.as_mut().project(), this.watch.as_mut()) {
            (StateProj::Called { future }, Some(watch)) => ready!(watch.poll(future, cx)),
            (StateProj::Called { future }, None) => ready!(future.poll(cx)).map_err(Error::new),
            (StateProj::Refused, _) => Err(refusal("shutting down: no new request is taken")),
            (StateProj::Done, _) => Err(polled_after_completion()),
        };
        // This drops a request that was ended early, and frees its slot or its place in a queue.
        this.state.set(State::Done);
        let subscription = this.watch.take().map(|watch| watch.subscription);
        Poll::Ready(result.map(|response| ResponseBody::wrap(response, subscription)))
    }
}

/// Applies [`Shutdown`], and begins the shutdown. See the [module docs](crate::shutdown).
///
/// All services made by a layer, or by its clones, shut down together.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ShutdownLayer {
    signal: Signal,
}

impl ShutdownLayer {
    /// Creates a layer that forwards every request until [`begin`](Self::begin) is called.
    pub fn new() -> Self {
        Self::default()
    }

    /// Begins the shutdown. Requests on the wire have `grace` to finish.
    ///
    /// A later call can shorten the grace period, but cannot lengthen it.
    pub fn begin(&self, grace: Duration) {
        let grace_ms = u64::try_from(grace.as_millis()).unwrap_or(u64::MAX);
        tracing::info!(target: "tower_egress", event = "shutdown", grace_ms, "shutting down");
        self.signal.begin(later(Instant::now(), grace));
    }

    /// Returns whether the shutdown has begun.
    pub fn has_begun(&self) -> bool {
        self.signal.deadline().is_some()
    }

    /// Waits until the shutdown has begun.
    pub async fn begun(&self) {
        self.signal.clone().begun().await;
    }

    /// Applies `layer`, or else makes a service that never shuts down, and has no cost.
    pub(crate) fn optional<S>(layer: Option<&Self>, inner: S) -> Shutdown<S> {
        let signal = layer.map(|layer| layer.signal.clone());
        Shutdown {
            inner,
            signal,
            readying: Readying::default(),
        }
    }
}

impl<S> Layer<S> for ShutdownLayer {
    type Service = Shutdown<S>;

    fn layer(&self, inner: S) -> Self::Service {
        Self::optional(Some(self), inner)
    }
}
