//! A transport and its sites in memory.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tower_service::Service;

use super::{
    site::{Hit, Peer, Reply, ReplyBody, Site, script},
    tls::{HTTP1, TestCertificate},
};
use crate::{
    BoxError, Credentials,
    util::{host::is_plain, opaque_debug},
};

/// A transport that answers from memory. Put it where `GatewayClient` would be.
///
/// It does no I/O, so on tokio's paused clock every backoff and timeout passes at once. Clones
/// share the site and its log.
///
/// ```
/// use tower::{Layer, ServiceExt};
/// use tower_egress::{IdentityRetryLayer, test_util::{Mock, Reply}};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower::BoxError> {
/// let site = Mock::script([Reply::rate("5")]);
/// let client = IdentityRetryLayer::new().layer(site.clone());
///
/// client.oneshot(http::Request::get("https://shop.test/").body(String::new())?).await?;
/// assert!(site.gaps()[0] >= 5.0);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Mock(Arc<Mutex<Site>>);

opaque_debug!(Mock);

impl Mock {
    /// Answers every request, to any host, with a function.
    ///
    /// The function runs under the mock's lock, so it must not call the mock's own methods.
    pub fn new(answer: impl FnMut(&Hit) -> Reply + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Site::new(answer))))
    }

    /// Sends these replies in order, and [`Reply::page`] after them.
    pub fn script(replies: impl IntoIterator<Item = Reply>) -> Self {
        Self::new(script(replies))
    }

    /// Sends the same reply to every request.
    pub fn always(reply: Reply) -> Self {
        Self::new(move |_| reply.clone())
    }

    /// Stops logging [`hits`](Self::hits), so that a long run uses constant memory.
    #[must_use]
    pub fn without_log(self) -> Self {
        self.0.lock().keeps_log = false;
        self
    }

    /// Also serves the site over HTTP/1.1 on a loopback port, with no gateway in front of it,
    /// until the runtime shuts down.
    ///
    /// # Errors
    ///
    /// If no port can be bound.
    pub async fn serve_http(&self) -> io::Result<SocketAddr> {
        self.serve(None).await
    }

    /// Like [`serve_http`](Self::serve_http), over TLS.
    ///
    /// # Errors
    ///
    /// If no port can be bound.
    pub async fn serve_https(&self, certificate: &TestCertificate) -> io::Result<SocketAddr> {
        self.serve(Some(certificate.acceptor(HTTP1))).await
    }

    async fn serve(&self, tls: Option<TlsAcceptor>) -> io::Result<SocketAddr> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let site = self.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(site.clone().serve_connection(socket, tls.clone()));
            }
        });
        Ok(address)
    }

    async fn serve_connection(self, socket: TcpStream, tls: Option<TlsAcceptor>) -> io::Result<()> {
        let server = http1::Builder::new();
        let site = TowerToHyperService::new(self);
        let served = match tls {
            Some(tls) => {
                let stream = tls.accept(socket).await?;
                server.serve_connection(TokioIo::new(stream), site).await
            }
            None => server.serve_connection(TokioIo::new(socket), site).await,
        };
        served.map_err(io::Error::other)
    }

    /// Returns the logged requests, oldest first.
    pub fn hits(&self) -> Vec<Hit> {
        self.0.lock().hits.clone()
    }

    /// Returns how many requests have arrived, logged or not.
    pub fn count(&self) -> usize {
        self.0.lock().count
    }

    /// Returns how many requests are open. A request is open until its response body is dropped.
    pub fn open_requests(&self) -> usize {
        self.0.lock().open()
    }

    /// Returns the most logged requests that were open at once.
    pub fn peak(&self) -> usize {
        let site = self.0.lock();
        site.hits
            .iter()
            .map(|hit| hit.others_open + 1)
            .max()
            .unwrap_or(0)
    }

    /// Returns the seconds from each logged request to the next.
    pub fn gaps(&self) -> Vec<f64> {
        let site = self.0.lock();
        site.hits
            .windows(2)
            .map(|pair| (pair[1].at - pair[0].at).as_secs_f64())
            .collect()
    }
}

impl<B> Service<Request<B>> for Mock
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<ReplyBody>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let site = self.0.clone();
        let mut peer = Peer::default();
        if let Some((credentials, pass)) = Credentials::take_with_pass(&mut request) {
            peer.username = credentials.username().to_owned();
            // A tunnel opens at once, as far as the account can tell.
            if !is_plain(&request) {
                pass.accepted();
            }
        }
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
            let response = site.lock().serve(Request::from_parts(head, body), peer);
            response.await
        })
    }
}
