//! Keeps a rotating request's tunnel for a redirect to the same origin.
//!
//! A hop that is sent through it uses the same exit as the previous hop, so it can carry the same
//! cookies.

use std::{
    any::Any,
    sync::{Arc, Weak},
    time::Duration,
};

use http::{Extensions, Request, Response, Uri, Version, header::CONNECTION};
use tokio::time::{Instant, sleep};

use super::{cache::Cache, connections::Connections};
use crate::{
    Credentials, Error, Verdict,
    identity::chain::{Kept, KeptTunnel, is_redirect},
};

/// hyper asks for a new connection while the kept one is still finishing its last response. These
/// set how long to wait for it to become free, and how often to check.
const HANDOVER_TIME: Duration = Duration::from_millis(250);
const HANDOVER_STEP: Duration = Duration::from_millis(5);

/// Its client is in the cache, which bounds these tunnels and closes them when the gateway is full.
struct Tunnel<C> {
    cache: Weak<Cache<C>>,
    id: u64,
    uri: Uri,
    connections: Arc<Connections>,
}

impl<C: Send + 'static> KeptTunnel for Tunnel<C> {
    fn leads_to(&self, uri: &Uri) -> bool {
        let is_same_origin =
            uri.scheme() == self.uri.scheme() && uri.authority() == self.uri.authority();
        is_same_origin && self.connections.open() > 0
    }
}

impl<C> Drop for Tunnel<C> {
    fn drop(&mut self) {
        if let Some(cache) = self.cache.upgrade() {
            cache.take_kept(self.id);
        }
    }
}

/// Whether a response is a redirect, on a connection that can carry another request.
pub(super) fn is_worth_keeping<B>(response: &Response<B>) -> bool {
    let closes = |value: &http::HeaderValue| value.as_bytes().eq_ignore_ascii_case(b"close");
    is_redirect(response)
        && response.version() >= Version::HTTP_11
        && !response.headers().get(CONNECTION).is_some_and(closes)
}

/// Keeps a client whose request for `uri` was redirected, and offers it in `extensions`.
pub(super) fn keep<C: Clone + Send + 'static>(
    cache: &Arc<Cache<C>>,
    (client, connections): (C, Arc<Connections>),
    credentials: Credentials,
    uri: Uri,
    extensions: &mut Extensions,
) {
    connections.forbid_dialling();
    let tunnel = Tunnel {
        cache: Arc::downgrade(cache),
        id: cache.keep(client, connections.clone(), credentials),
        uri,
        connections,
    };
    extensions.insert(Kept(Arc::new(tunnel)));
}

/// The client that a request must be sent with, if there is one.
pub(super) fn take<C: 'static, B>(
    cache: &Cache<C>,
    request: &mut Request<B>,
) -> Option<Result<(C, Arc<Connections>), Error>> {
    let Kept(tunnel) = request.extensions_mut().remove()?;
    let tunnel: &dyn Any = &*tunnel;
    let ours =
        (tunnel.downcast_ref::<Tunnel<C>>()).filter(|it| std::ptr::eq(it.cache.as_ptr(), cache));
    tracing::trace!(target: "tower_egress", "a hop takes the tunnel of the one before");
    Some(
        ours.and_then(|it| cache.take_kept(it.id))
            .ok_or_else(closed),
    )
}

/// Replaces the dial of a kept client, since a new tunnel would have a different exit.
pub(super) async fn refuse_dial(connections: &Connections) -> Error {
    let gives_up = Instant::now() + HANDOVER_TIME;
    while connections.open() > 0 && Instant::now() < gives_up {
        sleep(HANDOVER_STEP).await;
    }
    closed()
}

fn closed() -> Error {
    Error::judged(Verdict::exit_changed(
        "the tunnel of the hop before has closed",
    ))
}
