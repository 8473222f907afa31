//! Tells a layer above `GatewayAuthLayer` how a request will be sent.

use std::sync::Arc;

use http::{HeaderMap, Request};

use super::{authorizer::Authorizer, profile::add_missing};
use crate::{Error, Lease, attempt::marks::SetUpMark, identity::chain::Chain, util::opaque_debug};

/// Makes a [`Preview`] of a request. [`GatewayAuthLayer::previewer`](super::GatewayAuthLayer::previewer)
/// returns one. The default is for a stack with no such layer.
#[derive(Clone, Debug, Default)]
pub struct Previewer(pub(super) Option<Arc<Authorizer>>);

/// A request with the defaults that `GatewayAuthLayer` will add to it.
#[non_exhaustive]
pub struct Preview {
    /// Its lease, with its host's and the default one.
    pub lease: Lease,
    /// Its headers, with those of its host's [`Profile`](super::Profile). Those of one exit are not
    /// known yet.
    pub headers: HeaderMap,
    /// It will be sent with the cookies that its exit has collected.
    pub has_cookie_jar: bool,
    /// Its exit will add headers of its own, which can be a login.
    pub has_identity_headers: bool,
    /// How many redirects have led to it.
    pub redirects: u32,
    /// It has started again from its first URL, since a redirect has led to a block.
    pub is_restarted: bool,
}

opaque_debug!(Preview);

impl Previewer {
    /// How `request` will be sent.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the layer's settings are invalid.
    pub fn of<B>(&self, request: &Request<B>) -> Result<Preview, Error> {
        let mut lease: Lease = request.extensions().get().cloned().unwrap_or_default();
        let mut headers = request.headers().clone();
        let mut keeps_cookies = lease.run.is_some() || SetUpMark::is_on(request);
        if let Some(authorizer) = &self.0 {
            let profile = authorizer.profiles.of(request)?;
            lease = authorizer.whole_lease(request)?;
            add_missing(&mut headers, &profile.headers);
            add_missing(&mut headers, &profile.default_headers);
            keeps_cookies |= profile.cookies;
        }
        Ok(Preview {
            has_cookie_jar: keeps_cookies && lease.get_ttl().is_some(),
            has_identity_headers: self
                .0
                .as_ref()
                .is_some_and(|it| it.options.identity_headers.is_some()),
            redirects: Chain::of(request).map_or(0, |chain| chain.hop().redirects),
            is_restarted: Chain::of(request).is_some_and(|chain| !chain.failures().is_empty()),
            lease,
            headers,
        })
    }
}
