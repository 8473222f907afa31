//! A gateway on loopback. It makes no outbound connections: the sites behind it are a function.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, ready},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{
    Method, Request, Response,
    header::{CONTENT_LENGTH, PROXY_AUTHORIZATION},
};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn, upgrade::OnUpgrade};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use parking_lot::Mutex;
use rustls::HandshakeKind;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpSocket, TcpStream},
    runtime::Handle,
    task::{JoinHandle, JoinSet},
};
use tokio_rustls::TlsAcceptor;

use super::{
    site::{Hit, Peer, Reply, ReplyBody, Site},
    tls::{HTTP1, HTTP2, TestCertificate},
};
use crate::{Error, Gateway, GatewayClient, client::RustlsClient, util::opaque_debug};

/// Large enough that thousands of simultaneous connections are not refused.
const BACKLOG: u32 = 4096;

/// An HTTP proxy on a loopback port, with a site behind it.
///
/// It checks the password, accepts `CONNECT`, and completes the TLS handshake as the site. It
/// answers `http://` requests too. It makes no outbound connections, whatever host is asked for.
/// Dropping it closes its connections. See the [module docs](super) for an example.
///
/// It uses real sockets, so do not pause tokio's clock around it.
pub struct TestGateway {
    address: SocketAddr,
    certificate: TestCertificate,
    protocol: &'static [u8],
    shared: Arc<Shared>,
    listening: Option<JoinHandle<()>>,
}

opaque_debug!(TestGateway);

/// What the handle and the connections' tasks share.
struct Shared {
    site: Mutex<Site>,
    password: Mutex<String>,
    tls: Mutex<TlsAcceptor>,
    /// The answer to every CONNECT, if it is not to be 200.
    refusal: Mutex<Option<Reply>>,
    connections: AtomicUsize,
    open: AtomicUsize,
    bytes: AtomicU64,
}

impl TestGateway {
    /// The account of [`login`](Self::login). The gateway accepts any username.
    pub const ACCOUNT: &str = "acme";

    /// The password that the gateway starts with. It has characters that a URL must escape.
    pub const PASSWORD: &str = "p@s:s#/%41";

    /// Listens on a free loopback port, and answers every request with a function.
    ///
    /// `https://` URLs must name a host of [`TestCertificate::shared`], such as `shop.test`; see
    /// [`with_certificate`](Self::with_certificate) for others. The function runs under a lock, so
    /// it must not call the gateway's own methods.
    ///
    /// # Errors
    ///
    /// If there is no tokio runtime, no port can be bound, or no key can be generated.
    ///
    /// # Panics
    ///
    /// If the runtime was built without I/O.
    pub fn start(site: impl FnMut(&Hit) -> Reply + Send + 'static) -> io::Result<Self> {
        let certificate = TestCertificate::shared()?;
        let shared = Arc::new(Shared {
            site: Mutex::new(Site::new(site)),
            password: Mutex::new(Self::PASSWORD.to_owned()),
            tls: Mutex::new(certificate.acceptor(HTTP1)),
            refusal: Mutex::default(),
            connections: AtomicUsize::default(),
            open: AtomicUsize::default(),
            bytes: AtomicU64::default(),
        });
        let mut gateway = Self {
            address: (Ipv4Addr::LOCALHOST, 0).into(),
            certificate,
            protocol: HTTP1,
            shared,
            listening: None,
        };
        gateway.listen()?;
        Ok(gateway)
    }

    /// Makes the site speak HTTP/2 over TLS, instead of HTTP/1.1.
    #[must_use]
    pub fn with_http2(mut self) -> Self {
        self.protocol = HTTP2;
        *self.shared.tls.lock() = self.certificate.acceptor(self.protocol);
        self
    }

    /// Makes the site present this certificate, so that tests can use your own host names.
    #[must_use]
    pub fn with_certificate(mut self, certificate: TestCertificate) -> Self {
        self.certificate = certificate;
        *self.shared.tls.lock() = self.certificate.acceptor(self.protocol);
        self
    }

    /// Stops logging [`hits`](Self::hits), so that a long run uses constant memory.
    #[must_use]
    pub fn without_log(self) -> Self {
        self.shared.site.lock().keeps_log = false;
        self
    }

    /// Listens again on the same port, after [`stop`](Self::stop). Does nothing while listening.
    ///
    /// # Errors
    ///
    /// If there is no tokio runtime, or the port has been taken meanwhile.
    pub fn listen(&mut self) -> io::Result<()> {
        if self.listening.is_some() {
            return Ok(());
        }
        let runtime = Handle::try_current().map_err(io::Error::other)?;
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind(self.address)?;
        self.address = socket.local_addr()?;
        let listener = socket.listen(BACKLOG)?;
        self.listening = Some(runtime.spawn(accept(listener, self.shared.clone())));
        Ok(())
    }

    /// Stops listening and closes every connection, as in an outage.
    pub async fn stop(&mut self) {
        if let Some(listening) = self.listening.take() {
            listening.abort();
            listening.await.ok();
        }
    }

    /// Returns the address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns the address as a gateway URL, with no login.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Returns a [`Gateway`] with this address, [`ACCOUNT`](Self::ACCOUNT) and
    /// [`PASSWORD`](Self::PASSWORD).
    ///
    /// # Errors
    ///
    /// As [`Gateway::new`].
    pub fn login(&self) -> Result<Gateway, Error> {
        Gateway::new(&self.url(), Self::ACCOUNT, Self::PASSWORD)
    }

    /// Returns the site's certificate, for a client of your own to trust.
    pub fn certificate(&self) -> &TestCertificate {
        &self.certificate
    }

    /// Returns [`GatewayClient::rustls`], but trusting the site's certificate. `B` is the request
    /// body.
    pub fn transport<B: Body<Data: Send> + Send>(&self) -> GatewayClient<RustlsClient<B>> {
        GatewayClient::rustls_with(self.certificate.client_config())
    }

    /// Changes the password. Any other is answered with 407; open tunnels stay open.
    pub fn set_password(&self, password: &str) {
        *self.shared.password.lock() = password.to_owned();
    }

    /// Answers every `CONNECT` with this reply, or accepts them again if it is `None`.
    pub fn refuse_connect(&self, refusal: Option<Reply>) {
        *self.shared.refusal.lock() = refusal;
    }

    /// Returns the logged requests that reached the site, oldest first.
    pub fn hits(&self) -> Vec<Hit> {
        self.shared.site.lock().hits.clone()
    }

    /// Returns how many requests have reached the site, logged or not.
    pub fn count(&self) -> usize {
        self.shared.site.lock().count
    }

    /// Returns how many connections have been accepted.
    pub fn connections(&self) -> usize {
        self.shared.connections.load(SeqCst)
    }

    /// Returns how many connections are open.
    pub fn open_connections(&self) -> usize {
        self.shared.open.load(SeqCst)
    }

    /// Returns how many bytes its connections have carried, in both directions.
    pub fn bytes(&self) -> u64 {
        self.shared.bytes.load(SeqCst)
    }
}

impl Drop for TestGateway {
    fn drop(&mut self) {
        if let Some(listening) = &self.listening {
            listening.abort();
        }
    }
}

/// Accepts connections. Aborting this task aborts theirs.
async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Ok((stream, _)) = listener.accept() => {
                stream.set_nodelay(true).ok();
                let number = shared.connections.fetch_add(1, SeqCst);
                connections.spawn(serve_connection(Socket::new(stream, shared.clone()), number));
            }
            Some(_) = connections.join_next() => {}
            else => tokio::task::yield_now().await,
        }
    }
}

/// Speaks to a client as the proxy and then, after a CONNECT, as the site.
async fn serve_connection(socket: Socket, number: usize) -> Option<()> {
    let shared = socket.shared.clone();
    let tunnel = Mutex::new(None);
    let proxy = service_fn(|request| shared.clone().proxy(request, number, &tunnel));
    http1::Builder::new()
        .serve_connection(TokioIo::new(socket), proxy)
        .with_upgrades()
        .await
        .ok()?;

    let (mut peer, upgrade) = tunnel.into_inner()?;
    let upgraded = TokioIo::new(upgrade.await.ok()?);
    let acceptor = shared.tls.lock().clone();
    let stream = acceptor.accept(upgraded).await.ok()?;
    let (_, session) = stream.get_ref();
    peer.resumed_tls = session.handshake_kind() == Some(HandshakeKind::Resumed);
    let site = service_fn(move |request| shared.clone().forward(request, peer.clone()));
    auto::Builder::new(TokioExecutor::new())
        .serve_connection(TokioIo::new(stream), site)
        .await
        .ok()
}

impl Shared {
    /// Answers a request to the proxy. A CONNECT stores its upgrade in `tunnel`.
    async fn proxy(
        self: Arc<Self>,
        mut request: Request<Incoming>,
        connection: usize,
        tunnel: &Mutex<Option<(Peer, OnUpgrade)>>,
    ) -> io::Result<Response<ReplyBody>> {
        let Some(username) = self.authenticate(&mut request) else {
            let reply = Reply::status(407).header("proxy-authenticate", "Basic");
            return reply.send(Arc::default()).await;
        };
        let peer = Peer {
            username,
            connection: Some(connection),
            resumed_tls: false,
        };
        if request.method() != Method::CONNECT {
            return self.forward(request, peer).await;
        }

        *tunnel.lock() = Some((peer, hyper::upgrade::on(request)));
        let refusal = self.refusal.lock().clone();
        let reply = refusal.unwrap_or_else(|| Reply::status(200));
        let mut response = reply.send(Arc::default()).await?;
        response.headers_mut().remove(CONTENT_LENGTH);
        Ok(response)
    }

    /// Removes the request's credentials, and returns the username if the password is right.
    fn authenticate<B>(&self, request: &mut Request<B>) -> Option<String> {
        let header = request.headers_mut().remove(PROXY_AUTHORIZATION)?;
        let encoded = header.as_bytes().strip_prefix(b"Basic ")?;
        let decoded = STANDARD.decode(encoded).ok()?;
        let (username, password) = str::from_utf8(&decoded).ok()?.split_once(':')?;
        (*self.password.lock() == password).then(|| username.to_owned())
    }

    async fn forward(
        self: Arc<Self>,
        request: Request<Incoming>,
        peer: Peer,
    ) -> io::Result<Response<ReplyBody>> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let response = self
            .site
            .lock()
            .serve(Request::from_parts(head, body), peer);
        response.await
    }
}

/// A client's connection, which counts itself and its bytes.
struct Socket {
    stream: TcpStream,
    shared: Arc<Shared>,
}

impl Socket {
    fn new(stream: TcpStream, shared: Arc<Shared>) -> Self {
        shared.open.fetch_add(1, SeqCst);
        Self { stream, shared }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.shared.open.fetch_sub(1, SeqCst);
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        self.shared
            .bytes
            .fetch_add((buf.filled().len() - before) as u64, SeqCst);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let count = ready!(Pin::new(&mut self.stream).poll_write(cx, buf))?;
        self.shared.bytes.fetch_add(count as u64, SeqCst);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
