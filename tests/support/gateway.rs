//! A gateway on loopback. It never dials out: the sites behind it are a function.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, ready},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use http::{Method, Request, Response, header::PROXY_AUTHORIZATION};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpSocket, TcpStream},
    task::{JoinHandle, JoinSet},
};
use tokio_rustls::TlsAcceptor;
use tower_egress::{Gateway, GatewayClient, client::RustlsClient};

use super::{Hit, Reply, ReplyBody, site::Site, tls};

pub const ACCOUNT: &str = "acme";
pub const PASSWORD: &str = "p@s:s#/%41";

pub struct TestGateway {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    listening: Option<JoinHandle<()>>,
}

struct Shared {
    site: Arc<Mutex<Site>>,
    password: Mutex<String>,
    tls: Mutex<TlsAcceptor>,
    /// The answer to every CONNECT, if it is not to be 200.
    refusal: Mutex<Option<Reply>>,
    connections: AtomicUsize,
    open: AtomicUsize,
    bytes: AtomicU64,
}

impl TestGateway {
    pub fn start(site: impl FnMut(&Hit) -> Reply + Send + 'static) -> Self {
        let shared = Arc::new(Shared {
            site: Site::new(site),
            password: Mutex::new(PASSWORD.to_owned()),
            tls: Mutex::new(tls::server(false).into()),
            refusal: Mutex::default(),
            connections: AtomicUsize::default(),
            open: AtomicUsize::default(),
            bytes: AtomicU64::default(),
        });
        let mut gateway = Self {
            address: ([127, 0, 0, 1], 0).into(),
            shared,
            listening: None,
        };
        gateway.listen();
        gateway
    }

    pub fn with_http2(self) -> Self {
        *self.shared.tls.lock().unwrap() = tls::server(true).into();
        self
    }

    pub fn without_log(self) -> Self {
        self.shared.site.lock().unwrap().keeps_log = false;
        self
    }

    /// Starts again on the same port.
    pub fn listen(&mut self) {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(self.address).unwrap();
        self.address = socket.local_addr().unwrap();
        self.listening = Some(tokio::spawn(accept(
            socket.listen(4096).unwrap(),
            self.shared.clone(),
        )));
    }

    /// Stops listening, and drops every connection.
    pub async fn stop(&mut self) {
        if let Some(listening) = self.listening.take() {
            listening.abort();
            listening.await.ok();
        }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The address and a login that works.
    pub fn login(&self) -> Gateway {
        Gateway::new(&self.url(), ACCOUNT, PASSWORD).unwrap()
    }

    /// A transport that trusts the sites' certificate.
    pub fn transport(&self) -> GatewayClient<RustlsClient<Full<Bytes>>> {
        GatewayClient::rustls_with(tls::client())
    }

    pub fn set_password(&self, password: &str) {
        password.clone_into(&mut self.shared.password.lock().unwrap());
    }

    pub fn refuse_connect(&self, refusal: Option<Reply>) {
        *self.shared.refusal.lock().unwrap() = refusal;
    }

    pub fn hits(&self) -> Vec<Hit> {
        self.shared.site.lock().unwrap().hits.clone()
    }

    pub fn count(&self) -> usize {
        self.shared.site.lock().unwrap().count
    }

    /// How many connections have been accepted.
    pub fn connections(&self) -> usize {
        self.shared.connections.load(SeqCst)
    }

    pub fn open_connections(&self) -> usize {
        self.shared.open.load(SeqCst)
    }

    /// What its sockets have carried, both ways.
    pub fn bytes(&self) -> u64 {
        self.shared.bytes.load(SeqCst)
    }
}

impl Drop for TestGateway {
    fn drop(&mut self) {
        self.listening.iter().for_each(JoinHandle::abort);
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Ok((stream, _)) = listener.accept() => {
                stream.set_nodelay(true).ok();
                shared.open.fetch_add(1, SeqCst);
                let number = shared.connections.fetch_add(1, SeqCst);
                connections.spawn(converse(Socket(stream, shared.clone()), number));
            }
            Some(_) = connections.join_next() => {}
            else => tokio::task::yield_now().await,
        }
    }
}

async fn converse(socket: Socket, number: usize) -> Option<()> {
    let (shared, tunnel) = (socket.1.clone(), Mutex::new(None));
    let gateway = service_fn(|mut request: Request<Incoming>| {
        let (shared, tunnel) = (&shared, &tunnel);
        async move {
            let Some(username) = shared.log_in(&mut request) else {
                return Reply::status(407)
                    .header("proxy-authenticate", "Basic")
                    .send(Arc::default())
                    .await;
            };
            if request.method() != Method::CONNECT {
                return shared
                    .clone()
                    .forward(request, (username, Some(number), false))
                    .await;
            }
            *tunnel.lock().unwrap() = Some((username, hyper::upgrade::on(request)));
            let reply = shared
                .refusal
                .lock()
                .unwrap()
                .clone()
                .unwrap_or(Reply::status(200));
            let mut response = reply.send(Arc::default()).await?;
            response.headers_mut().remove("content-length");
            Ok(response)
        }
    });
    http1::Builder::new()
        .serve_connection(TokioIo::new(socket), gateway)
        .with_upgrades()
        .await
        .ok()?;

    let (username, upgrade) = tunnel.into_inner().unwrap()?;
    let acceptor = shared.tls.lock().unwrap().clone();
    let stream = acceptor
        .accept(TokioIo::new(upgrade.await.ok()?))
        .await
        .ok()?;
    let resumed = stream.get_ref().1.handshake_kind() == Some(rustls::HandshakeKind::Resumed);
    let site = service_fn(move |request| {
        shared
            .clone()
            .forward(request, (username.clone(), Some(number), resumed))
    });
    auto::Builder::new(TokioExecutor::new())
        .serve_connection(TokioIo::new(stream), site)
        .await
        .ok()
}

impl Shared {
    fn log_in<B>(&self, request: &mut Request<B>) -> Option<String> {
        let header = request.headers_mut().remove(PROXY_AUTHORIZATION)?;
        let pair = String::from_utf8(
            STANDARD
                .decode(header.as_bytes().strip_prefix(b"Basic ")?)
                .ok()?,
        )
        .ok()?;
        let (username, password) = pair.split_once(':')?;
        (*self.password.lock().unwrap() == password).then(|| username.to_owned())
    }

    async fn forward(
        self: Arc<Self>,
        request: Request<Incoming>,
        from: (String, Option<usize>, bool),
    ) -> io::Result<Response<ReplyBody>> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let reply = self.site.lock().unwrap().serve((head, body), from);
        reply.await
    }
}

/// A client's connection, counted.
struct Socket(TcpStream, Arc<Shared>);

impl Drop for Socket {
    fn drop(&mut self) {
        self.1.open.fetch_sub(1, SeqCst);
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(cx, buf))?;
        self.1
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
        let count = ready!(Pin::new(&mut self.0).poll_write(cx, buf))?;
        self.1.bytes.fetch_add(count as u64, SeqCst);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
