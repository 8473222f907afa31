use std::{
    pin::Pin,
    task::{Context, Poll},
};

use http::Uri;
use hyper::rt::{Read, Write};
use hyper_util::client::legacy::connect::HttpConnector;

use tower_service::Service;

use super::{
    dial::{Dialer, Opened},
    open::open,
    stream::{Link, TunnelStream},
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
    connector: C,
    pub(super) dialer: Dialer,
}

impl Tunnel {
    pub(super) fn new(dialer: Dialer) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Self { connector, dialer }
    }
}

impl<C> Tunnel<C> {
    /// Reaches the gateway with a connector of your own: one with another resolver or other socket
    /// options, or a TLS connector for an `https://` gateway.
    pub fn over<D>(self, connector: D) -> Tunnel<D> {
        Tunnel {
            connector,
            dialer: self.dialer,
        }
    }

    /// Whether the site has refused HTTP/2 with `HTTP_1_1_REQUIRED`. The client should then offer
    /// only HTTP/1.1 in its TLS handshake, or else its requests fail as `Terminal`.
    pub fn requires_http1(&self) -> bool {
        self.dialer.client.requires_http1
    }

    /// The identity's credentials, for a client that speaks to proxies by itself.
    pub fn credentials(&self) -> &Credentials {
        self.dialer.client.on_credentials_read();
        &self.dialer.credentials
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
        let connector = self.connector.clone();
        let dialer = self.dialer.clone();
        let mut start = move |dial| -> BoxFuture<_> {
            let opening = open(connector.clone(), dial);
            Box::pin(async { Ok(opening.await?) })
        };
        Connecting(Box::pin(async move {
            dialer.connect(target, &mut start).await.map_err(Error::new)
        }))
    }
}

impl<T: Read + Unpin + Send + 'static> Opened for TunnelStream<T> {
    fn link(&mut self) -> &mut Link {
        &mut self.io().link
    }

    fn is_closed(&mut self) -> bool {
        // In HTTP and in TLS the client speaks first, so any data that has arrived means that the
        // peer is closing.
        let io = self.io();
        let known = io.unread.len();
        io.read_ahead() || io.unread.len() > known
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
