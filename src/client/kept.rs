//! Keeps a rotating request's tunnel for a redirect to the same origin.
//!
//! A hop that is sent through it uses the same exit as the previous hop, so it can carry the same
//! cookies.

use std::{
    any::Any,
    sync::{Arc, Weak},
};

use http::{Request, Response, Uri, Version, header::CONNECTION};

use super::{
    cache::{Cache, Key},
    state::{ClientState, InUse},
};
use crate::{
    Credentials, Error, Verdict,
    identity::chain::{Kept, KeptTunnel, is_redirect},
};

/// Its client is in the cache, which bounds these tunnels and closes them when the gateway is full.
struct Tunnel<C> {
    cache: Weak<Cache<C>>,
    key: Key,
    uri: Uri,
    state: Arc<ClientState>,
}

impl<C: Send + 'static> KeptTunnel for Tunnel<C> {
    fn leads_to(&self, uri: &Uri) -> bool {
        let is_same_origin =
            uri.scheme() == self.uri.scheme() && uri.authority() == self.uri.authority();
        is_same_origin && self.state.open() > 0
    }
}

impl<C> Drop for Tunnel<C> {
    fn drop(&mut self) {
        if let Some(cache) = self.cache.upgrade() {
            cache.remove(&self.key);
        }
    }
}

/// Whether a response is a redirect, on a connection that can carry another request.
pub(super) fn is_worth_keeping<B>(response: &Response<B>, client: &ClientState) -> bool {
    let closes = |value: &http::HeaderValue| value.as_bytes().eq_ignore_ascii_case(b"close");
    is_redirect(response)
        && client.open() == 1
        && response.version() >= Version::HTTP_11
        && !response.headers().get(CONNECTION).is_some_and(closes)
}

/// Keeps a client whose request for `uri` was redirected. Returns an extension for the response.
pub(super) fn keep<C: Clone + Send + 'static>(
    cache: &Arc<Cache<C>>,
    client: C,
    state: Arc<ClientState>,
    credentials: &Credentials,
    uri: Uri,
) -> Kept {
    // A new tunnel would have another exit.
    state.mark_kept();
    Kept(Arc::new(Tunnel {
        cache: Arc::downgrade(cache),
        key: cache.keep(client, state.clone(), credentials),
        uri,
        state,
    }))
}

/// The client that a request must be sent with, if there is one.
pub(super) fn take<C: Clone + Send + 'static, B>(
    cache: &Cache<C>,
    request: &mut Request<B>,
) -> Option<Result<(C, InUse), Error>> {
    let Kept(tunnel) = request.extensions_mut().remove()?;
    let tunnel: &dyn Any = &*tunnel;
    let ours =
        (tunnel.downcast_ref::<Tunnel<C>>()).filter(|it| std::ptr::eq(it.cache.as_ptr(), cache));
    tracing::trace!(target: "tower_egress", "a hop takes the tunnel of the one before");
    Some(
        ours.and_then(|it| cache.take_kept(&it.key))
            .ok_or_else(closed),
    )
}

pub(super) fn closed() -> Error {
    Error::judged(Verdict::to_resend(
        "the tunnel of the hop before has closed",
    ))
}
