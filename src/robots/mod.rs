//! Obeys robots.txt, as RFC 9309 describes it, and its `Crawl-delay`.
//!
//! ```
//! use tower::{Layer, ServiceExt};
//! use tower_egress::{ErrorKind, robots::RobotsLayer, test_util::{Mock, Reply}};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! # let hyper_client = Mock::script([Reply::ok("User-agent: *\nDisallow: /cart")]);
//! let client = RobotsLayer::new().layer(hyper_client);
//!
//! let request = http::Request::get("https://shop.example/cart").body(String::new())?;
//! assert_eq!(client.oneshot(request).await.unwrap_err().kind(), ErrorKind::Disallowed);
//! # Ok(()) }
//! ```
//!
//! In `EgressLayer`, `robots = true` turns it on. In a stack of your own, it goes below redirects and
//! above retries. The file is then fetched as any page is, so a blocked exit's answer is retried, and is
//! never read as "no rules".
//!
//! | the site's answer | its requests |
//! | --- | --- |
//! | a file | follow the group for the product token of their `User-Agent`, or else the one for `*` |
//! | an empty file, or 404 or 410 twice | are all allowed |
//! | another 4xx, or a page with no rules | are all allowed, once three answers agree |
//! | 429, 5xx, a challenge or no answer | fail with `RouteUnavailable` for a minute, unless an older file is known |
//!
//! A file is kept for 12 hours, and read up to 500 KiB. All files together take at most 64 MiB.

mod fetch;
mod file;
mod origins;

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response, Uri, header::USER_AGENT};
use http_body::Body;
use tower_egress::{
    Attempt, BoxError, Error, ErrorKind, attempt::Phase, auth::Previewer, limit::MinInterval,
};
use tower_layer::Layer;
use tower_service::Service;
use url::Position;

use self::{fetch::Fetcher, origins::Origins};

/// The product token of a request that has no `User-Agent` yet. `GatewayClient` sends this one.
const DEFAULT_TOKEN: &str = "tower-egress";

type Filter = dyn Fn(&Uri) -> bool + Send + Sync;

/// Applies [`Robots`]. See the [module docs](self). Clones share what has been fetched.
#[derive(Clone)]
#[must_use]
pub struct RobotsLayer {
    origins: Arc<Origins>,
    previewer: Previewer,
    filter: Option<Arc<Filter>>,
    max_delay: Duration,
    is_above_limiter: bool,
}

impl RobotsLayer {
    /// Creates a layer that checks every request.
    pub fn new() -> Self {
        Self {
            origins: Arc::default(),
            previewer: Previewer::default(),
            filter: None,
            max_delay: Duration::from_secs(300),
            is_above_limiter: false,
        }
    }

    /// The longest `Crawl-delay` that is waited for. The default is 5 minutes.
    ///
    /// Under a longer one, a request that comes too soon fails with
    /// [`Overloaded`](ErrorKind::Overloaded), and is parked.
    pub fn max_delay(mut self, delay: Duration) -> Self {
        self.max_delay = delay;
        self
    }

    /// Checks only the URLs that `filter` accepts, and that any earlier filter does.
    pub fn only_if(mut self, filter: impl Fn(&Uri) -> bool + Send + Sync + 'static) -> Self {
        let earlier = self.filter.take();
        self.filter = Some(Arc::new(move |uri| {
            filter(uri) && earlier.as_ref().is_none_or(|it| it(uri))
        }));
        self
    }

    /// Lets the layer see the `User-Agent` and the place that a `GatewayAuthLayer` below will add.
    pub fn previewer(mut self, previewer: Previewer) -> Self {
        self.previewer = previewer;
        self
    }

    /// Declares that `HostLimitLayer` is below, and leaves the `Crawl-delay` to it. The delay then holds
    /// for retries and for a fleet too, and requests keep their priorities.
    pub fn above_limiter(mut self) -> Self {
        self.is_above_limiter = true;
        self
    }

    async fn check<B>(&self, request: &mut Request<B>, fetcher: Fetcher) -> Result<(), Error> {
        let preview = self.previewer.of(request)?;
        let agent = preview
            .headers
            .get(USER_AGENT)
            .map(|it| String::from_utf8_lossy(it.as_bytes()));
        let token = agent
            .as_deref()
            .map_or(DEFAULT_TOKEN, file::product_token)
            .to_owned();
        let uri = request.uri().clone();
        let origin = self
            .origins
            .get(&uri, fetch::file(fetcher, &uri, &preview))
            .await?;

        let file = origin.file()?;
        // The site resolves dot segments, so they are resolved here too.
        let url = fetch::parse(&uri)?;
        if !file.allows(&token, &url[Position::BeforePath..Position::AfterQuery]) {
            let why = format!("robots.txt disallows {} for {token}", uri.path());
            return Err(Error::refused(ErrorKind::Disallowed, why));
        }
        let delay = file.crawl_delay(&token);
        if delay > self.max_delay {
            return origin.take_turn_now(delay);
        }
        if self.is_above_limiter {
            request.extensions_mut().insert(MinInterval(delay));
        } else {
            origin.wait_for_turn(delay).await;
        }
        Ok(())
    }
}

impl Default for RobotsLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for RobotsLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RobotsLayer")
            .field("max_delay", &self.max_delay)
            .finish_non_exhaustive()
    }
}

impl<S> Layer<S> for RobotsLayer {
    type Service = Robots<S>;

    fn layer(&self, inner: S) -> Robots<S> {
        Robots {
            inner,
            layer: self.clone(),
        }
    }
}

/// Refuses the requests that robots.txt bars. See the [module docs](self).
#[derive(Clone, Debug)]
pub struct Robots<S> {
    inner: S,
    layer: RobotsLayer,
}

impl<S, B, ResBody> Service<Request<B>> for Robots<S>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: Default + Send + 'static,
    ResBody: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<ResBody>;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Response<ResBody>, Error>> + Send>>;

    /// The inner service is made ready after the check, so that a request which waits for the file holds
    /// none of its capacity.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let uri = request.uri();
        let is_checked = uri.host().is_some()
            && uri.path() != file::PATH
            && self.layer.filter.as_ref().is_none_or(|filter| filter(uri));
        let inner = self.inner.clone();
        if !is_checked {
            return Box::pin(send(inner, request));
        }
        let layer = self.layer.clone();
        let fetcher = fetch::through(inner.clone());
        let attempt = Attempt::of(&mut request);
        Box::pin(async move {
            attempt.set_phase(Phase::Queued);
            layer.check(&mut request, fetcher).await?;
            attempt.set_phase(Phase::Sent);
            send(inner, request).await
        })
    }
}

async fn send<S, B>(mut inner: S, request: Request<B>) -> Result<S::Response, Error>
where
    S: Service<Request<B>, Error: Into<BoxError>>,
{
    poll_fn(|cx| inner.poll_ready(cx).map_err(Error::new)).await?;
    inner.call(request).await.map_err(Error::new)
}
