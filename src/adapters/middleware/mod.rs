//! Sends `client.get(url).send()` requests through the stack, using `reqwest-middleware`.
//!
//! ```no_run
//! use tower::Layer;
//! use tower_egress::{EgressLayer, Gateway, GatewayClient, Lease, middleware::EgressMiddleware};
//!
//! # async fn run() -> Result<(), tower::BoxError> {
//! let transport = GatewayClient::reqwest(|builder| builder.user_agent("acme-crawler/1.0"))?;
//! let stack = EgressLayer::new(Gateway::from_env()?).layer(transport);
//! let client = EgressMiddleware::new(stack).into_client()?;
//!
//! let request = client.get("https://shop.example/");
//! let response = request.with_extension(Lease::sticky("job-42")).send().await?;
//! println!("{}", response.text().await?);
//! # Ok(()) }
//! ```
//!
//! The stack sends each request, so there is no `reqwest::Client` to configure. reqwest's settings go
//! in the closure of [`GatewayClient::reqwest`](crate::GatewayClient::reqwest), and the rest on the
//! layers.

mod timeout;

use std::{future::poll_fn, sync::Arc};

use bytes::Bytes;
use http::{Extensions, Request, Response};
use http_body::Body;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use reqwest::{ResponseBuilderExt, Url};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware, Next};
use tokio::time::Instant;
use tower_service::Service;

use crate::{
    BoxError, Error, ErrorKind,
    attempt::marks::Deadline,
    redirect::RequestUri,
    util::{self, opaque_debug, time::later},
    verdict::failure,
};

/// Large enough for any form or ordinary upload, and small enough that a few cannot exhaust memory.
const DEFAULT_MAX_STREAMED_BODY: usize = 64 << 20;

/// A service that [`EgressMiddleware`] can send through. It is implemented for all that qualify.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a stack that `EgressMiddleware` can send through",
    label = "not a `Service<http::Request<Full<Bytes>>>` that is `Clone + Send + Sync`",
    note = "pass `EgressLayer::new(gateway).layer(transport)`, where the transport is \
            `GatewayClient::reqwest(..)` or `GatewayClient::rustls()`, and not a `reqwest::Client`"
)]
pub trait Stack: Service<Request<Full<Bytes>>> + Clone + Send + Sync {}

#[diagnostic::do_not_recommend]
impl<S: Service<Request<Full<Bytes>>> + Clone + Send + Sync> Stack for S {}

/// Builds a `reqwest_middleware` client that sends its requests through a stack `S`, such as
/// [`Egress`](crate::Egress). See the [module docs](self).
///
/// The stack gets the extensions from `with_extension`, such as a [`Lease`](crate::Lease). The
/// response has the URL of the last redirect, and the stack's extensions, such as the
/// [`Verdict`](crate::Verdict). The request's `timeout` covers all waits, attempts and redirects,
/// and the response's body.
#[derive(Clone)]
#[must_use]
pub struct EgressMiddleware<S> {
    stack: S,
    max_streamed_body: usize,
    before: Vec<Arc<dyn Middleware>>,
}

opaque_debug!(EgressMiddleware<S>);

impl<S> EgressMiddleware<S> {
    /// Sends requests through `stack`.
    pub fn new(stack: S) -> Self
    where
        S: Stack,
    {
        Self {
            stack,
            max_streamed_body: DEFAULT_MAX_STREAMED_BODY,
            before: Vec::new(),
        }
    }

    /// Adds another middleware. Each sees a request before the stack does, in the order of these
    /// calls.
    pub fn with(mut self, middleware: impl Middleware) -> Self {
        self.before.push(Arc::new(middleware));
        self
    }

    /// Builds the client.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] if reqwest cannot start its TLS backend.
    ///
    /// # Panics
    ///
    /// reqwest panics if it has the feature `rustls-no-provider`, and no provider is installed.
    pub fn into_client<B>(mut self) -> Result<ClientWithMiddleware, Error>
    where
        S: Service<
                Request<Full<Bytes>>,
                Response = Response<B>,
                Error: Into<BoxError>,
                Future: Send,
            >,
        S: Clone + Send + Sync + 'static,
        B: Body<Data: Into<Bytes>, Error: Into<BoxError>> + Send + Sync + 'static,
    {
        // This client only builds requests. The last middleware never passes one on to it.
        let unused = reqwest::Client::builder().build().map_err(|error| {
            let cause = failure::root_cause(&error);
            Error::config(format!("reqwest cannot build a client: {cause}"))
        })?;
        let before = std::mem::take(&mut self.before).into_iter();
        let builder = before.fold(ClientBuilder::new(unused), ClientBuilder::with_arc);
        Ok(builder.with(Sender(self)).build())
    }

    /// The most bytes that a streamed request body, such as a file or a multipart form, may have.
    /// The default is 64 MiB.
    ///
    /// A stream is read into memory first, so that it can be retried, redirected and parked. One
    /// that is longer is not sent, and the error's kind is [`Config`](ErrorKind::Config).
    pub fn max_streamed_body(mut self, bytes: usize) -> Self {
        self.max_streamed_body = bytes;
        self
    }

    async fn read_body(&self, body: reqwest::Body) -> Result<Bytes, Error> {
        let limit = match body.as_bytes() {
            Some(in_memory) => in_memory.len(),
            None => self.max_streamed_body,
        };
        match Limited::new(body, limit).collect().await {
            Ok(collected) => Ok(collected.to_bytes()),
            Err(error) if error.is::<LengthLimitError>() => Err(Error::config(format!(
                "the request's body is over {limit} bytes: raise `max_streamed_body`"
            ))),
            Err(error) => {
                let cause = failure::root_cause(&*error);
                let why = format!("cannot read the request's body: {cause}");
                Err(Error::local(ErrorKind::Terminal, why).caused_by(error))
            }
        }
    }

    async fn send<B>(&self, request: Request<reqwest::Body>) -> Result<Response<B>, Error>
    where
        S: Service<Request<Full<Bytes>>, Response = Response<B>, Error: Into<BoxError>> + Clone,
    {
        let (head, body) = request.into_parts();
        let body = Full::new(self.read_body(body).await?);
        let mut stack = self.stack.clone();
        poll_fn(|cx| util::poll_ready(&mut stack, cx)).await?;
        let response = stack.call(Request::from_parts(head, body));
        response.await.map_err(Error::new)
    }
}

/// It is private, so that no client can be built whose own settings would be ignored.
struct Sender<S>(EgressMiddleware<S>);

#[async_trait::async_trait]
impl<S, B> Middleware for Sender<S>
where
    S: Service<Request<Full<Bytes>>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: Body<Data: Into<Bytes>, Error: Into<BoxError>> + Send + Sync + 'static,
{
    async fn handle(
        &self,
        mut request: reqwest::Request,
        extensions: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        let url = request.url().clone();
        // If the timeout stayed on the request, it would restart with each attempt.
        let allowed = request.timeout_mut().take();
        let mut request = Request::try_from(request)?;
        request.extensions_mut().extend(extensions.clone());

        let response = match allowed {
            Some(allowed) => {
                let deadline = Deadline::new(later(Instant::now(), allowed));
                request.extensions_mut().insert(deadline.clone());
                timeout::enforce(&deadline, self.0.send(request)).await?
            }
            None => {
                let result = self.0.send(request).await;
                let response = result.map_err(timeout::convert)?;
                response.map(reqwest::Body::wrap)
            }
        };
        Ok(with_final_url(response, url).into())
    }
}

/// Sets what `reqwest::Response::url` returns: the last hop's URL, or else the one `requested`.
fn with_final_url<B>(mut response: Response<B>, requested: Url) -> Response<B> {
    let last_hop = response.extensions().get::<RequestUri>();
    let last_hop = last_hop.and_then(|RequestUri(uri)| Url::parse(&uri.to_string()).ok());
    // reqwest's extension for it is private, and can be set only on a builder.
    let mut builder = Response::builder().url(last_hop.unwrap_or(requested));
    if let Some(extensions) = builder.extensions_mut() {
        response.extensions_mut().extend(std::mem::take(extensions));
    }
    response
}

/// Returns this crate's error, if that is why a request failed.
///
/// An error from reading a response's body is a `reqwest::Error`. Convert it with `into` first.
///
/// ```
/// use tower_egress::{ErrorKind, middleware::egress_error};
///
/// fn should_stop(error: &reqwest_middleware::Error) -> bool {
///     egress_error(error).is_some_and(|error| error.kind() == ErrorKind::Gateway)
/// }
/// ```
pub fn egress_error(error: &reqwest_middleware::Error) -> Option<&Error> {
    let outermost: &(dyn std::error::Error + 'static) = match error {
        reqwest_middleware::Error::Middleware(error) => error.as_ref(),
        reqwest_middleware::Error::Reqwest(error) => error,
    };
    failure::chain(outermost).find_map(|cause| cause.downcast_ref())
}
