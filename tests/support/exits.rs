//! A gateway whose exits take time to open, and can fail. It takes CONNECT only.
//!
//! It serves loopback sockets, or else pipes in memory, which work on a paused clock.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::{Bytes, BytesMut};
use http::{HeaderValue, Request, Uri};
use http_body_util::Full;
use hyper::{body::Incoming, service::service_fn};
use hyper_rustls::HttpsConnector;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, duplex, split},
    net::{TcpSocket, TcpStream},
    sync::mpsc,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_rustls::TlsAcceptor;
use tower::{Service, ServiceExt};
use tower_egress::{Gateway, GatewayClient, client::Tunnel};

use super::{ACCOUNT, Hit, Mock, PASSWORD, secs, tls};

const SECONDS_A_PART: f64 = 0.1;
const PIPE_SIZE: usize = 64 * 1024;
const NEVER: f64 = 1e6;
/// Names the exit's address, in the reply to CONNECT and in the requests that the site sees.
pub const EXIT_HEADER: &str = "x-exit";

/// How one dial goes. Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Exit {
    setup: f64,
    round_trip: f64,
    bytes_a_second: f64,
    status: u16,
    closes_after: f64,
    silent_after: f64,
    address: Option<u32>,
}

impl Exit {
    /// It answers CONNECT after this long.
    pub fn after(setup: f64) -> Self {
        Self {
            setup,
            round_trip: 0.0,
            bytes_a_second: f64::INFINITY,
            status: 200,
            closes_after: NEVER,
            silent_after: NEVER,
            address: None,
        }
    }

    pub fn hanging() -> Self {
        Self::after(NEVER)
    }

    pub fn round_trip(self, round_trip: f64) -> Self {
        Self { round_trip, ..self }
    }

    pub fn bandwidth(self, bytes_a_second: f64) -> Self {
        Self {
            bytes_a_second,
            ..self
        }
    }

    pub fn status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    /// By default, each session has an address of its own, and so has each rotating dial.
    pub fn address(mut self, address: u32) -> Self {
        self.address = Some(address);
        self
    }

    pub fn closes_after(mut self, seconds: f64) -> Self {
        self.closes_after = seconds;
        self
    }

    /// The tunnel then stays open, and carries nothing.
    pub fn silent_after(mut self, seconds: f64) -> Self {
        self.silent_after = seconds;
        self
    }
}

/// A CONNECT request.
#[derive(Clone, Debug)]
pub struct Connect {
    /// From 0.
    pub number: usize,
    pub at: Instant,
    pub target: String,
    pub username: String,
}

impl Connect {
    pub fn session(&self) -> Option<&str> {
        self.username.split_once("-sid-")?.1.split('-').next()
    }
}

/// The address that a request came from.
pub fn address_of(hit: &Hit) -> &str {
    hit.headers[EXIT_HEADER].to_str().unwrap()
}

enum Origin {
    Mock(Mock, TlsAcceptor),
    Port(u16),
}

type Choose = Box<dyn FnMut(&Connect) -> Exit + Send>;

#[derive(Clone)]
pub struct Exits(Arc<Inner>);

struct Inner {
    origin: Origin,
    choose: Mutex<Choose>,
    log: Mutex<Vec<Connect>>,
    open: AtomicUsize,
    peak: AtomicUsize,
    bytes: AtomicU64,
}

pub type HyperClient = Client<HttpsConnector<Tunnel<Exits>>, Full<Bytes>>;

impl Exits {
    /// Puts `site` behind exits that `choose` describes.
    pub fn new(site: &Mock, choose: impl FnMut(&Connect) -> Exit + Send + 'static) -> Self {
        let origin = Origin::Mock(site.clone(), tls::server(false).into());
        Self::before(origin, Box::new(choose))
    }

    pub fn http2(site: &Mock, choose: impl FnMut(&Connect) -> Exit + Send + 'static) -> Self {
        let origin = Origin::Mock(site.clone(), tls::server(true).into());
        Self::before(origin, Box::new(choose))
    }

    /// Every tunnel leads to this loopback port.
    pub fn before_port(port: u16, choose: impl FnMut(&Connect) -> Exit + Send + 'static) -> Self {
        Self::before(Origin::Port(port), Box::new(choose))
    }

    fn before(origin: Origin, choose: Choose) -> Self {
        Self(Arc::new(Inner {
            origin,
            choose: Mutex::new(choose),
            log: Mutex::default(),
            open: AtomicUsize::default(),
            peak: AtomicUsize::default(),
            bytes: AtomicU64::default(),
        }))
    }

    /// Listens on loopback until the runtime ends.
    pub async fn listen(&self) -> Gateway {
        Gateway::new(&self.listen_url().await, ACCOUNT, PASSWORD).unwrap()
    }

    pub async fn listen_url(&self) -> String {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(4096).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let exits = self.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).ok();
                tokio::spawn(exits.clone().serve(socket));
            }
        });
        url
    }

    /// A user's own hyper client, which reaches this gateway in memory whatever its address.
    pub fn transport(&self) -> GatewayClient<HyperClient> {
        let exits = self.clone();
        GatewayClient::from_fn(move |tunnel| {
            Client::builder(TokioExecutor::new()).build(tls::over(tunnel.over(exits.clone())))
        })
    }

    pub fn connects(&self) -> Vec<Connect> {
        self.0.log.lock().clone()
    }

    /// The CONNECT of the tunnel that carried a request.
    pub fn connect_of(&self, hit: &Hit) -> Connect {
        let number: usize = hit.headers["x-dial"].to_str().unwrap().parse().unwrap();
        self.0.log.lock()[number].clone()
    }

    pub fn dials(&self) -> usize {
        self.0.log.lock().len()
    }

    pub fn open(&self) -> usize {
        self.0.open.load(SeqCst)
    }

    /// The most connections that were open at once.
    pub fn peak(&self) -> usize {
        self.0.peak.load(SeqCst)
    }

    /// The bill: all bytes to and from clients.
    pub fn bytes(&self) -> u64 {
        self.0.bytes.load(SeqCst)
    }

    async fn serve(self, client: impl AsyncRead + AsyncWrite + Unpin) {
        let open = self.0.open.fetch_add(1, SeqCst) + 1;
        self.0.peak.fetch_max(open, SeqCst);
        self.converse(client).await.ok();
        self.0.open.fetch_sub(1, SeqCst);
    }

    async fn converse(&self, mut client: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            if client.read_buf(&mut head).await? == 0 {
                return Ok(());
            }
        }
        self.bill(head.len());
        let Some(connect) = self.log(str::from_utf8(&head).unwrap()) else {
            return client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await;
        };
        let exit = self.0.choose.lock()(&connect);
        if timeout(secs(exit.setup), client.read_u8()).await.is_ok() {
            // The client has given up.
            return Ok(());
        }
        let address = match (exit.address, connect.session()) {
            (Some(address), _) => address.to_string(),
            (None, Some(session)) => session.to_owned(),
            (None, None) => format!("#{}", connect.number),
        };
        let status = exit.status;
        let reply = format!("HTTP/1.1 {status} Said the exit\r\n{EXIT_HEADER}: {address}\r\n\r\n");
        self.bill(reply.len());
        client.write_all(reply.as_bytes()).await?;
        if exit.status != 200 {
            return Ok(());
        }
        match &self.0.origin {
            Origin::Port(port) => {
                let site = TcpStream::connect(("127.0.0.1", *port)).await?;
                site.set_nodelay(true)?;
                self.relay(client, site, exit).await
            }
            Origin::Mock(site, tls) => {
                let (near, far) = duplex(PIPE_SIZE);
                let from = (connect.number, address.parse().unwrap());
                tokio::spawn(serve_site(site.clone(), tls.clone(), far, from));
                self.relay(client, near, exit).await
            }
        }
    }

    fn log(&self, head: &str) -> Option<Connect> {
        let (target, _) = head.strip_prefix("CONNECT ")?.split_once(' ')?;
        let (_, login) = head.split_once("Basic ")?;
        let login = String::from_utf8(STANDARD.decode(login.lines().next()?).ok()?).ok()?;
        let mut log = self.0.log.lock();
        let connect = Connect {
            number: log.len(),
            at: Instant::now(),
            target: target.to_owned(),
            username: login.split_once(':')?.0.to_owned(),
        };
        log.push(connect.clone());
        Some(connect)
    }

    async fn relay(
        &self,
        client: impl AsyncRead + AsyncWrite,
        site: impl AsyncRead + AsyncWrite,
        exit: Exit,
    ) -> io::Result<()> {
        let (from_client, to_client) = split(client);
        let (from_site, to_site) = split(site);
        tokio::select! {
            ended = self.carry(from_client, to_site, exit) => ended,
            ended = self.carry(from_site, to_client, exit) => ended,
            () = sleep(secs(exit.closes_after)) => Ok(()),
        }
    }

    /// Copies one direction of a tunnel, half a round trip late.
    async fn carry(
        &self,
        mut source: impl AsyncRead + Unpin,
        mut sink: impl AsyncWrite + Unpin,
        exit: Exit,
    ) -> io::Result<()> {
        let silent_from = Instant::now() + secs(exit.silent_after);
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let read = async move {
            let mut buffer = BytesMut::with_capacity(PIPE_SIZE);
            let mut carried_at = Instant::now();
            while let Ok(count @ 1..) = source.read_buf(&mut buffer).await {
                self.bill(count);
                let now = Instant::now();
                // What takes long to carry arrives in parts.
                let part = (exit.bytes_a_second * SECONDS_A_PART) as usize;
                while !buffer.is_empty() {
                    let bytes = buffer.split_to(part.clamp(1, buffer.len()));
                    carried_at =
                        carried_at.max(now) + secs(bytes.len() as f64 / exit.bytes_a_second);
                    if now < silent_from {
                        sender
                            .send((carried_at + secs(exit.round_trip / 2.0), bytes))
                            .ok();
                    }
                }
            }
            Ok(())
        };
        let write = async {
            while let Some((due, bytes)) = receiver.recv().await {
                if due > Instant::now() {
                    sleep_until(due).await;
                }
                sink.write_all(&bytes).await?;
            }
            Ok(())
        };
        tokio::try_join!(read, write).map(drop)
    }

    fn bill(&self, count: usize) {
        self.0.bytes.fetch_add(count as u64, SeqCst);
    }
}

async fn serve_site(
    site: Mock,
    tls: TlsAcceptor,
    io: DuplexStream,
    (dial, address): (usize, HeaderValue),
) -> Option<()> {
    let stream = TokioIo::new(tls.accept(io).await.ok()?);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.headers_mut().insert("x-dial", dial.into());
        request.headers_mut().insert(EXIT_HEADER, address.clone());
        site.clone().oneshot(request)
    });
    let server = auto::Builder::new(TokioExecutor::new());
    server.serve_connection(stream, service).await.ok()
}

impl Service<Uri> for Exits {
    type Response = TokioIo<DuplexStream>;
    type Error = io::Error;
    type Future = std::future::Ready<io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let (near, far) = duplex(PIPE_SIZE);
        tokio::spawn(self.clone().serve(far));
        std::future::ready(Ok(TokioIo::new(near)))
    }
}
