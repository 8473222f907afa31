//! A policy for tower-http's `FollowRedirectLayer` that keeps a request's lease.
//!
//! ```
//! use tower::ServiceBuilder;
//! use tower_egress::{HostLimitLayer, IdentityRetryLayer, redirect};
//!
//! let layers = ServiceBuilder::new()
//!     .layer(redirect::layer())
//!     .layer(IdentityRetryLayer::new())
//!     .layer(HostLimitLayer::new());
//! ```
//!
//! It goes above the other layers, so that each hop is retried, limited and judged as a request to
//! its own host. tower-http's standard policy drops the extensions on a hop to another origin,
//! and with them the country and the session.
//!
//! With `GatewayAuthLayer` below, a cookie that one hop receives is sent with the next, if that has
//! the same exit. A rotating request keeps its tunnel for a hop to the same origin.

use http::{HeaderMap, Method, Request, StatusCode, Uri, header::HOST};
use tower_http::follow_redirect::{
    FollowRedirect, FollowRedirectLayer,
    policy::{Action, Attempt, FilterCredentials, Policy},
};

use crate::{
    CloneBody, CopyBody, CopyFn, Error, ErrorKind,
    attempt::marks::Applied,
    identity::chain::Chain,
    util::{
        host::{default_port, is_plain_uri},
        opaque_debug, url,
    },
};

/// A response extension: the URL of the last hop.
pub use tower_http::follow_redirect::RequestUri;

/// The service that [`layer`] makes.
pub type Redirect<S, C = CloneBody> = FollowRedirect<S, RedirectPolicy<C>>;

/// A `FollowRedirectLayer` with the default [`RedirectPolicy`].
pub fn layer() -> FollowRedirectLayer<RedirectPolicy> {
    FollowRedirectLayer::with_policy(RedirectPolicy::new())
}

/// Follows redirects with the request's extensions, and its body for 307 and 308.
///
/// `Authorization`, `Cookie`, `Host` and any header that is [marked as
/// sensitive](http::HeaderValue::set_sensitive) are dropped on a hop to another origin. A login in
/// the URL counts as `Authorization`. A loop is a [`Terminal`](ErrorKind::Terminal) error. A
/// redirect that cannot be followed, because it has no usable `Location` or the body cannot be
/// copied, is returned as it is.
#[derive(Clone)]
#[must_use]
pub struct RedirectPolicy<C = CloneBody> {
    max_hops: u32,
    hops: u32,
    copy: C,
    filter: FilterCredentials,
    changes_host: bool,
    changes_origin: bool,
    applied: Option<Applied>,
}

opaque_debug!(RedirectPolicy<C>);

impl RedirectPolicy {
    /// Follows up to 10 redirects.
    pub fn new() -> Self {
        let filter = FilterCredentials::new().keep_all_extensions();
        Self {
            max_hops: 10,
            hops: 0,
            copy: CloneBody,
            filter,
            changes_host: false,
            changes_origin: false,
            applied: None,
        }
    }
}

impl Default for RedirectPolicy {
    fn default() -> Self {
        Self::new()
    }
}

impl<C> RedirectPolicy<C> {
    /// How many redirects a request may follow. One more is an error.
    ///
    /// With 0, redirects are not followed, and each is returned as the response.
    pub fn max_hops(mut self, max_hops: u32) -> Self {
        self.max_hops = max_hops;
        self
    }

    /// Copies request bodies with a function, as
    /// [`IdentityRetryLayer::copy_body`](crate::IdentityRetryLayer::copy_body) does.
    pub fn copy_body<B>(self, copy: CopyFn<B>) -> RedirectPolicy<CopyFn<B>> {
        self.copy_body_with(copy)
    }

    /// As [`copy_body`](Self::copy_body), with any [`CopyBody`].
    pub fn copy_body_with<D>(self, copy: D) -> RedirectPolicy<D> {
        let Self {
            max_hops,
            hops,
            filter,
            changes_host,
            changes_origin,
            applied,
            ..
        } = self;
        RedirectPolicy {
            max_hops,
            hops,
            copy,
            filter,
            changes_host,
            changes_origin,
            applied,
        }
    }
}

impl<B, E: From<Error>, C: CopyBody<B>> Policy<B, E> for RedirectPolicy<C> {
    fn redirect(&mut self, attempt: &Attempt<'_>) -> Result<Action, E> {
        if self.max_hops == 0 {
            return Ok(Action::Stop);
        }
        // A POST that is redirected to a result page has already been applied.
        let moved = matches!(
            attempt.status(),
            StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT
        );
        if !moved && attempt.previous_method() != Method::GET {
            self.applied.get_or_insert_default().set();
        }
        if self.hops >= self.max_hops {
            let why = format!("more than {} redirects, or a redirect loop", self.max_hops);
            let mut error = Error::local(ErrorKind::Terminal, why);
            error.verdict_mut().sent = true;
            return Err(error.into());
        }
        self.hops += 1;
        self.changes_host = attempt.location().authority() != attempt.previous().authority();
        self.changes_origin = !is_same_origin(attempt.location(), attempt.previous());
        Policy::<B, E>::redirect(&mut self.filter, attempt)
    }

    #[inline]
    fn on_request(&mut self, request: &mut Request<B>) {
        if self.hops == 0 {
            self.applied = request.extensions().get().cloned();
            // Each hop gets a copy of these extensions.
            let chain = Chain::new(crate::Attempt::bill_of(request));
            request.extensions_mut().insert(chain);
        } else if let Some(applied) = &self.applied {
            request.extensions_mut().insert(applied.clone());
        }
        if self.changes_host {
            request.headers_mut().remove(HOST);
        }
        if self.changes_origin {
            remove_sensitive(request.headers_mut());
        }
        Policy::<B, E>::on_request(&mut self.filter, request);
        url::move_login_to_header(request);
    }

    fn clone_body(&self, body: &B) -> Option<B> {
        self.copy.copy_body(body)
    }
}

fn is_same_origin(a: &Uri, b: &Uri) -> bool {
    let origin = |uri: &Uri| {
        let host = uri.host().map(str::to_ascii_lowercase);
        let port = uri.port_u16().unwrap_or(default_port(uri));
        (is_plain_uri(uri), host, port)
    };
    origin(a) == origin(b)
}

fn remove_sensitive(headers: &mut HeaderMap) {
    let sensitive = headers.iter().filter(|(_, value)| value.is_sensitive());
    let names: Vec<_> = sensitive.map(|(name, _)| name.clone()).collect();
    for name in names {
        tracing::debug!(target: "tower_egress", %name, "a sensitive header stays with its origin");
        headers.remove(name);
    }
}
