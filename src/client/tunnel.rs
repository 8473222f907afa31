use std::{
    pin::Pin,
    task::{Context, Poll},
};

use http::Uri;
use hyper::rt::{Read, Write};
use hyper_util::client::legacy::connect::HttpConnector;
use parking_lot::Mutex;
use tower_service::Service;

use super::{
    obtain::{Openers, Owner},
    open::open,
    opener::Opener,
    stream::TunnelStream,
};
use crate::{
    BoxError, Credentials, Error,
    util::{BoxFuture, opaque_debug},
};

/// A hyper connector that reaches every target through the gateway, under one identity.
///
/// For `https://` it opens a CONNECT tunnel, over which your TLS connector runs. For `http://` it
/// connects to the gateway and has hyper send requests in absolute form.
#[derive(Clone, Debug)]
pub struct Tunnel<C = HttpConnector> {
    dialer: C,
    pub(super) owner: Owner,
}

impl Tunnel {
    pub(super) fn new(owner: Owner) -> Self {
        let mut dialer = HttpConnector::new();
        dialer.set_nodelay(true);
        Self { dialer, owner }
    }
}

impl<C> Tunnel<C> {
    /// Reaches the gateway with a connector of your own: one with another resolver or other socket
    /// options, or a TLS connector for an `https://` gateway.
    ///
    /// A tunnel that is [dialled ahead](crate::client#dialling-ahead) goes over the connector that
    /// was last used for the same gateway, which may have been built for another identity.
    pub fn over<D>(self, dialer: D) -> Tunnel<D> {
        Tunnel {
            dialer,
            owner: self.owner,
        }
    }

    /// Whether the site has refused HTTP/2 with `HTTP_1_1_REQUIRED`. The client should then offer
    /// only HTTP/1.1 in its TLS handshake, or else its requests fail as `Terminal`.
    pub fn requires_http1(&self) -> bool {
        self.owner.connections.requires_http1()
    }

    /// The identity's credentials, for a client that speaks to proxies by itself.
    pub fn credentials(&self) -> &Credentials {
        self.owner.connections.mark_credentials_read();
        &self.owner.credentials
    }
}

impl<C> Service<Uri> for Tunnel<C>
where
    C: Service<Uri, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    C::Response: Read + Write + Unpin + Send,
{
    type Response = TunnelStream<C::Response>;
    type Error = Error;
    type Future = Connecting<C::Response>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Uri) -> Self::Future {
        // The lock is there only to make the opener `Sync`.
        let dialer = Mutex::new(self.dialer.clone());
        let opener = Opener::new(move |dial, slot| open(dialer.lock().clone(), dial, slot));
        let openers = Openers {
            own: opener.clone(),
            shared: opener,
        };
        let owner = self.owner.clone();
        Connecting(Box::pin(async move {
            owner.connect(&openers, target).await.map_err(Error::new)
        }))
    }
}

/// The future of [`Tunnel`].
pub struct Connecting<T>(BoxFuture<Result<TunnelStream<T>, Error>>);

opaque_debug!(Connecting<T>);

impl<T> Future for Connecting<T> {
    type Output = Result<TunnelStream<T>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(cx)
    }
}
