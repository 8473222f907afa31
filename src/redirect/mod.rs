//! Follows redirects, with a request's lease, rules and cookies.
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
//! It goes above the other layers, so that each hop is retried and limited as a request to its own
//! host. `Location` is resolved as browsers do it.
//!
//! | | on a later hop |
//! | --- | --- |
//! | credentials | They go only to the first URL's origin, or from its `http://` to its `https://`. A header is one if it is [marked as sensitive](http::HeaderValue::set_sensitive), or its name has a word such as `auth`, `cookie`, `key` or `token`. So is a login in the URL. |
//! | cookies | Those that earlier hops have set are sent, from the exit that received them. |
//! | rules | A hop with no rules on its body is judged by those of the first URL. |
//!
//! # Restarts
//!
//! A request starts again from its first URL if a later hop is blocked, since the redirect may have
//! been the block. It also does so if a hop cannot get the exit that its cookies belong to. A
//! rotating request then keeps one exit for all hops, and one that is unsafe to repeat does so from
//! the start.

mod hops;
mod service;

use http::Uri;
use tower_layer::Layer;

pub use self::service::{Redirect, ResponseFuture};
use crate::{CloneBody, CopyFn};

/// A response extension: the URL of the last hop.
#[derive(Clone, Debug)]
pub struct RequestUri(pub Uri);

/// Returns the default [`RedirectPolicy`].
pub fn layer() -> RedirectPolicy {
    RedirectPolicy::new()
}

/// Applies [`Redirect`]. See the [module docs](self).
///
/// A loop is a [`Terminal`](crate::ErrorKind::Terminal) error. So is any other 3xx but 304 that
/// cannot be followed, as when it has no usable `Location`, or the body cannot be copied for a 307.
#[derive(Clone, Debug)]
#[must_use]
pub struct RedirectPolicy<C = CloneBody> {
    max_hops: u32,
    copy: C,
}

impl RedirectPolicy {
    /// Follows up to 10 redirects.
    pub fn new() -> Self {
        Self {
            max_hops: 10,
            copy: CloneBody,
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

    /// As [`copy_body`](Self::copy_body), with any [`CopyBody`](crate::CopyBody).
    pub fn copy_body_with<D>(self, copy: D) -> RedirectPolicy<D> {
        RedirectPolicy {
            max_hops: self.max_hops,
            copy,
        }
    }
}

impl<S, C: Clone> Layer<S> for RedirectPolicy<C> {
    type Service = Redirect<S, C>;

    fn layer(&self, inner: S) -> Self::Service {
        Redirect {
            inner,
            policy: self.clone(),
        }
    }
}
