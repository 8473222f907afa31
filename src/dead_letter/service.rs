use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{HeaderMap, Request};
use http_body::Body;
use http_body_util::{BodyExt, Limited};
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::{
    letter::{PARKED, Record, Replayed},
    queue::DeadLetterQueue,
    settings::{Parking, ParkingValues},
};
use crate::{
    BoxError, CloneBody, CopyBody, CopyFn, Error, ErrorKind, Lease, Rules,
    attempt::{
        marks::{Applied, CanaryMark, Omitted, SetUpMark},
        repeat::{copy_request, is_repeatable},
    },
    settings::{HostSettings, LazyState, PerHost, per_host_methods},
    util::{self, BoxFuture, inner_accessors, opaque_debug, polled_after_completion},
};

/// Parks requests that have failed. See the [module docs](crate::dead_letter).
#[derive(Clone, Debug)]
pub struct DeadLetter<S, C = CloneBody> {
    pub(super) inner: S,
    pub(super) settings: Arc<PerHost<ParkingValues>>,
    pub(super) queue: Option<DeadLetterQueue>,
    pub(super) copy: C,
}

impl<S, C> DeadLetter<S, C> {
    inner_accessors!();

    /// Keeps a copy of the request for parking, unless it is never parked.
    fn keep_spare<B>(&self, request: &mut Request<B>) -> Result<Option<Box<Spare<B>>>, Error>
    where
        C: CopyBody<B>,
    {
        let Some(queue) = &self.queue else {
            return Ok(None);
        };
        let lease = request.extensions().get::<Lease>();
        let in_flow = lease.is_some_and(|lease| lease.run.is_some());
        if in_flow || CanaryMark::is_on(request) || SetUpMark::is_on(request) {
            return Ok(None);
        }
        let mut spare = Box::new(Spare {
            settings: self.settings.of(request)?.clone(),
            copy: copy_request(request, &self.copy),
            applied: None,
            queue: queue.clone(),
        });
        if !is_repeatable(request) {
            let applied = spare.applied.insert(Applied::default());
            request.extensions_mut().insert(applied.clone());
        }
        Ok(Some(spare))
    }
}

impl<S, C, B> Service<Request<B>> for DeadLetter<S, C>
where
    S: Service<Request<B>, Error: Into<BoxError>>,
    C: CopyBody<B>,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S::Future, B>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        util::poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let spare = check_validator(&request).and_then(|()| self.keep_spare(&mut request));
        let state = match spare {
            Ok(spare) => State::Called {
                omitted: still_omitted(&request),
                future: self.inner.call(request),
                spare,
            },
            Err(error) => State::Failing {
                error: Box::pin(async { error }),
            },
        };
        ResponseFuture { state }
    }
}

fn check_validator<B>(request: &Request<B>) -> Result<(), Error> {
    let extensions = request.extensions();
    let is_needed = extensions
        .get::<Replayed>()
        .is_some_and(|it| it.lacks_validator);
    if is_needed && !extensions.get().is_some_and(Rules::has_validator) {
        return Err(Error::config(
            "the letter was stored without its validator: add it to the request's `Rules`",
        ));
    }
    Ok(())
}

/// The headers that a replay lacks so far. `GatewayAuthLayer` adds a host's, and then checks again.
fn still_omitted<B>(request: &Request<B>) -> Option<Omitted> {
    let omitted = request.extensions().get::<Omitted>()?;
    omitted
        .check(request.headers())
        .is_err()
        .then(|| omitted.clone())
}

/// Without `GatewayAuthLayer`, a replay that lacks a header is sent. Its result must not end the
/// letter.
fn check_supplied<T>(omitted: Option<Omitted>, result: Result<T, Error>) -> Result<T, Error> {
    let ends_letter = result
        .as_ref()
        .err()
        .is_none_or(|it| it.kind() == ErrorKind::Terminal);
    if let Some(omitted) = omitted.filter(|_| ends_letter) {
        omitted.check(&HeaderMap::new())?;
    }
    result
}

fn is_worth_parking(error: &Error) -> bool {
    PARKED.contains(&error.kind()) && !error.is_permanent()
}

/// The longest that a site's `Retry-After` can delay a letter. Some sites put an epoch time in
/// `Retry-After`.
const LONGEST_ASKED: Duration = Duration::from_secs(24 * 3600);

/// The data that is needed to park a request.
struct Spare<B> {
    copy: Option<Request<B>>,
    /// Present if the request is unsafe to repeat.
    applied: Option<Applied>,
    settings: Arc<ParkingValues>,
    queue: DeadLetterQueue,
}

impl<B: Body<Error: Into<BoxError>>> Spare<B> {
    async fn park(self, mut error: Error) -> Error {
        let parked = self.write(&error).await;
        if let Err(cause) = &parked {
            tracing::error!(target: "tower_egress", event = "not_parked", cause, "a request was given up, and could not be parked");
            util::metrics::count_not_parked(1);
        }
        error.set_parked(parked);
        error
    }

    async fn write(self, error: &Error) -> Result<(), String> {
        let mut request = self.copy.ok_or("its body cannot be copied")?;
        util::url::move_login_to_header(&mut request);
        let (head, body) = request.into_parts();
        let body = Limited::new(body, self.settings.max_body).collect().await;
        let body = body
            .map_err(|error| format!("its body cannot be stored: {error}"))?
            .to_bytes();
        // A site's `Retry-After` still applies after a restart. A breaker's cooldown should not
        // delay a letter.
        let asked = error
            .retry_after()
            .filter(|_| error.kind() != ErrorKind::RouteUnavailable)
            .unwrap_or_default();
        let wait = match error.kind() {
            // Nothing is wrong with the request, so the next process can send it at once.
            ErrorKind::Shutdown => Duration::ZERO,
            _ => self.settings.replay_after.max(asked.min(LONGEST_ASKED)),
        };
        let mut record = Record::new((&head, &body), error, wait, self.settings.sensitive_headers)?;
        record.applied = self
            .applied
            .is_some_and(|applied| applied.is_set() || error.verdict().may_have_been_applied());
        self.queue.park(record).await
    }
}

pin_project! {
    /// The future of [`DeadLetter`].
    pub struct ResponseFuture<F, B> {
        #[pin]
        state: State<F, B>,
    }
}

pin_project! {
    #[project = StateProj]
    enum State<F, B> {
        Called { #[pin] future: F, spare: Option<Box<Spare<B>>>, omitted: Option<Omitted> },
        // The error is returned once the request has been parked.
        Failing { error: BoxFuture<Error> },
        Done,
    }
}

opaque_debug!(ResponseFuture<F, B>);

impl<F, B, T, E> Future for ResponseFuture<F, B>
where
    F: Future<Output = Result<T, E>>,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    E: Into<BoxError>,
{
    type Output = Result<T, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        let result = loop {
            match state.as_mut().project() {
                StateProj::Called {
                    future,
                    spare,
                    omitted,
                } => {
                    let result = ready!(future.poll(cx)).map_err(Error::new);
                    match (check_supplied(omitted.take(), result), spare.take()) {
                        (Err(error), Some(spare)) if is_worth_parking(&error) => {
                            let error = Box::pin(spare.park(error));
                            state.set(State::Failing { error });
                        }
                        (result, _) => break result,
                    }
                }
                StateProj::Failing { error } => break Err(ready!(error.as_mut().poll(cx))),
                StateProj::Done => break Err(polled_after_completion()),
            }
        };
        state.set(State::Done);
        Poll::Ready(result)
    }
}

/// Applies [`DeadLetter`]. See the [module docs](crate::dead_letter).
#[derive(Clone, Debug)]
#[must_use]
pub struct DeadLetterLayer<C = CloneBody> {
    setup: LazyState<HostSettings<Parking>, PerHost<ParkingValues>>,
    /// Only `EgressLayer` makes a layer with no queue, which parks nothing.
    pub(crate) queue: Option<DeadLetterQueue>,
    copy: C,
}

impl DeadLetterLayer {
    /// Creates a layer that parks failed requests in `queue`.
    pub fn new(queue: &DeadLetterQueue) -> Self {
        Self {
            queue: Some(queue.clone()),
            ..Self::off()
        }
    }

    pub(crate) fn off() -> Self {
        Self {
            setup: LazyState::default(),
            queue: None,
            copy: CloneBody,
        }
    }
}

impl<C> DeadLetterLayer<C> {
    per_host_methods!(Parking);

    /// Copies request bodies with a function, as
    /// [`IdentityRetryLayer::copy_body`](crate::IdentityRetryLayer::copy_body) does.
    /// A request whose body cannot be copied cannot be parked.
    pub fn copy_body<B>(self, copy: CopyFn<B>) -> DeadLetterLayer<CopyFn<B>> {
        self.copy_body_with(copy)
    }

    /// As [`copy_body`](Self::copy_body), with any [`CopyBody`](crate::CopyBody).
    pub fn copy_body_with<D>(self, copy: D) -> DeadLetterLayer<D> {
        DeadLetterLayer {
            setup: self.setup,
            queue: self.queue,
            copy,
        }
    }
}

impl<S, C: Clone> Layer<S> for DeadLetterLayer<C> {
    type Service = DeadLetter<S, C>;

    fn layer(&self, inner: S) -> Self::Service {
        // The series exists from the start, so that an alert sees its first increase.
        crate::util::metrics::count_not_parked(0);
        DeadLetter {
            inner,
            settings: self.setup.state().clone(),
            queue: self.queue.clone(),
            copy: self.copy.clone(),
        }
    }
}
