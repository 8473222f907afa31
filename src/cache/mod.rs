//! Keeps the pages that have passed, and pays only for those that have changed.
//!
//! ```
//! use std::time::Duration;
//!
//! use tower::{Layer, ServiceExt};
//! use tower_egress::cache::{CacheLayer, Cached, Source, Store};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! # let hyper_client = tower_egress::test_util::Mock::script([]);
//! let cache = CacheLayer::new(Store::memory(100 << 20)).max_age(Duration::from_secs(3600));
//! let client = cache.layer(hyper_client);
//!
//! for expected in [Source::Site, Source::Store] {
//!     let request = http::Request::get("https://shop.example/").body(String::new())?;
//!     let response = client.clone().oneshot(request).await?;
//!     assert_eq!(response.extensions().get().map(Cached::source), Some(expected));
//! }
//! # Ok(()) }
//! ```
//!
//! `EgressLayer::cache` adds it to the whole stack. In one of your own, it goes below redirects and above
//! retries, and needs the [`previewer`](CacheLayer::previewer) of any `GatewayAuthLayer`. See also
//! [`checked_by`](CacheLayer::checked_by).
//!
//! By default, every request asks the site, with the stored page's validators if they can be trusted.
//! docs/recrawls.md says what is stored, and how validators are audited.
//!
//! # The format, version 1
//!
//! Every later release reads it. A key is a BLAKE3 hash of the URL, the place, and the request's credentials
//! and `Accept*` and `Host` headers. An entry is the byte 1, and then a gzipped MessagePack map:
//!
//! | field | meaning |
//! | --- | --- |
//! | `key` | the entry's own key |
//! | `status`, `headers`, `body` | the response, without its credentials |
//! | `origin` | `variant`, a hash of the request headers that `Vary` names; `checked_at`, in milliseconds since 1970; the `session` that fetched it; and what that was `billed` and `cost` |
//!
//! Under a hash of a host's name are two bytes, which are 1 if its `ETag` or its `Last-Modified` has stayed
//! the same for a page that changed.
//!
//! On disk, entries are in the table `pages` of `pages-v1.sqlite`. On Redis, each is the string
//! `PREFIX:v1:{page:KEY}:blob`.

mod audit;
mod body;
mod check;
mod disk;
mod entry;
mod flights;
mod key;
mod lookup;
mod store;

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response, Uri};
use http_body::Body;
use tower_egress::{Attempt, BoxError, ClassifyLayer, Error, attempt::Phase, auth::Previewer};
use tower_layer::Layer;
use tower_service::Service;

use self::{
    audit::Audits,
    flights::Flights,
    lookup::{Begun, Lookup},
};
pub use self::{body::ResponseBody, store::Store};

type ByUri<T> = Arc<dyn Fn(&Uri) -> T + Send + Sync>;

/// Applies [`Cache`]. See the [module docs](self).
#[derive(Clone)]
#[must_use]
pub struct CacheLayer {
    shared: Arc<Shared>,
    previewer: Previewer,
    classify: Option<ClassifyLayer>,
    max_age: Duration,
    max_age_by: Option<ByUri<Option<Duration>>>,
    filter: Option<ByUri<bool>>,
}

struct Shared {
    store: Store,
    audits: Audits,
    flights: Flights,
}

/// A response extension: where the page came from, and whether it has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cached {
    source: Source,
    has_changed: Option<bool>,
}

/// Where a page came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// It was fetched whole.
    Site,
    /// The site has confirmed the stored copy, with a 304.
    Revalidated,
    /// Nothing was sent: the copy was within `max_age`, or an identical request was under way.
    Store,
}

impl Cached {
    /// Where the page came from.
    pub fn source(&self) -> Source {
        self.source
    }

    /// Whether it differs from the stored copy. `None` if there was none, or the site was not asked.
    pub fn has_changed(&self) -> Option<bool> {
        self.has_changed
    }
}

impl CacheLayer {
    /// Creates a layer that keeps pages in `store`, and always revalidates them.
    pub fn new(store: Store) -> Self {
        let shared = Shared {
            store,
            audits: Audits::default(),
            flights: Flights::default(),
        };
        Self {
            shared: Arc::new(shared),
            previewer: Previewer::default(),
            classify: None,
            max_age: Duration::ZERO,
            max_age_by: None,
            filter: None,
        }
    }

    /// How long a stored page is used with nothing sent. The default is zero, and `Duration::MAX` replays
    /// a crawl for free.
    pub fn max_age(mut self, age: Duration) -> Self {
        self.max_age = age;
        self
    }

    /// Overrides [`max_age`](Self::max_age), and any earlier call, for the URLs
    /// for which `age` returns one.
    pub fn max_age_by(
        mut self,
        age: impl Fn(&Uri) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        let earlier = self.max_age_by.take();
        self.max_age_by = Some(Arc::new(move |uri| {
            age(uri).or_else(|| earlier.as_ref()?(uri))
        }));
        self
    }

    /// Caches only the URLs that `filter` accepts.
    pub fn only_if(mut self, filter: impl Fn(&Uri) -> bool + Send + Sync + 'static) -> Self {
        self.filter = Some(Arc::new(filter));
        self
    }

    /// Lets the layer see the place, headers and cookie jar that a `GatewayAuthLayer` below will add.
    pub fn previewer(mut self, previewer: Previewer) -> Self {
        self.previewer = previewer;
        self
    }

    /// Returns `None` for a request that is not cached.
    /// Has a stored page judged by the `ClassifyLayer` below before it is used, so that a rule which is newer
    /// than the page, or is a request's own, applies to it.
    pub fn checked_by(mut self, classify: ClassifyLayer) -> Self {
        self.classify = Some(classify);
        self
    }

    fn lookup<B: Body>(&self, request: &Request<B>) -> Result<Option<Lookup>, Error> {
        let uri = request.uri();
        if !self.filter.as_ref().is_none_or(|filter| filter(uri)) {
            return Ok(None);
        }
        let max_age = self.max_age_by.as_ref().and_then(|age| age(uri));
        let preview = self.previewer.of(request)?;
        Ok(Lookup::new(
            &self.shared,
            request,
            preview,
            max_age.unwrap_or(self.max_age),
            self.classify.as_ref(),
        ))
    }
}

impl fmt::Debug for CacheLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheLayer")
            .field("max_age", &self.max_age)
            .finish_non_exhaustive()
    }
}

impl<S> Layer<S> for CacheLayer {
    type Service = Cache<S>;

    fn layer(&self, inner: S) -> Cache<S> {
        Cache {
            inner,
            layer: self.clone(),
        }
    }
}

/// Answers from its store, or revalidates. See the [module docs](self).
#[derive(Clone, Debug)]
pub struct Cache<S> {
    inner: S,
    layer: CacheLayer,
}

impl<S, B, ResBody> Service<Request<B>> for Cache<S>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: Body + Send + 'static,
    ResBody: Body<Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Error>> + Send>>;

    /// The inner service is made ready only for a request that needs it.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let lookup = self.layer.lookup(&request);
        let mut inner = self.inner.clone();
        Box::pin(async move {
            let mut miss = None;
            if let Some(lookup) = lookup? {
                let attempt = Attempt::of(&mut request);
                attempt.set_phase(Phase::Queued);
                match lookup.begin().await {
                    Begun::Hit(response) => return Ok(response.map(ResponseBody::whole)),
                    Begun::Miss(begun) => miss.insert(begun).add_validators(request.headers_mut()),
                }
                attempt.set_phase(Phase::Sent);
            }
            poll_fn(|cx| inner.poll_ready(cx).map_err(Error::new)).await?;
            let response = inner.call(request).await.map_err(Error::new)?;
            let (mut head, body) = response.into_parts();
            let mut body = ResponseBody::streamed(body);
            if let Some(miss) = miss {
                let page = match miss.wants_body(&head) {
                    true => body.read_whole().await?,
                    false => None,
                };
                if let Some(stored) = miss.end(&mut head, page).await {
                    body = ResponseBody::whole(stored);
                }
            }
            Ok(Response::from_parts(head, body))
        })
    }
}
