//! The ready-made client: hyper over rustls.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Method, Request, Response, Uri, Version};
use http_body::Body;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::{
    client::legacy::{Builder, Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::{
    ClientConfig, RootCertStore,
    client::Resumption,
    crypto::{self, CryptoProvider},
};
use tower_service::Service;

use super::{
    caller,
    dial::{Dialer, Opened},
    heads::MAX_HEADER_LINES,
    open::{Dial, open},
    service::{GatewayClient, ResponseFuture},
    stream::{Link, TunnelStream},
};
use crate::{
    BoxError, Error, ErrorKind,
    attempt::Phase,
    util::{BoxFuture, framing, opaque_debug},
};

/// curl and Chrome accept about 300 KB. The rest is room for HTTP/2, which counts 32 extra bytes
/// per line.
const MAX_HEAD_SIZE: u32 = 400 << 10;
/// An HTTP/2 connection with open requests is pinged after this much silence...
const PING_AFTER: Duration = Duration::from_secs(5);
/// ...and closed if it stays silent for this long. A slow exit answers within a few seconds.
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// The TLS sessions that one sticky identity remembers. They take about 3 KB.
const SESSIONS_PER_IDENTITY: usize = 32;

/// The client that [`GatewayClient::rustls`] builds for each connection. `B` is the request body.
pub struct RustlsClient<B>(Client<Connector, B>);

opaque_debug!(RustlsClient<B>);

impl<B> Clone for RustlsClient<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B> GatewayClient<RustlsClient<B>>
where
    B: Body<Data: Send> + Send,
{
    /// HTTP/1.1 and HTTP/2 over rustls, trusting the system's root certificates.
    ///
    /// It uses the process's default crypto provider, or else aws-lc-rs. No TLS session is
    /// resumed across identities, since that would tell a site that two exits are one client.
    /// An `https://` gateway is reached over TLS too, and checked against the same roots.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the system has no root certificates.
    pub fn rustls() -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if roots.is_empty() {
            return Err(Error::config(
                "found no root certificates: install them, or set SSL_CERT_FILE",
            ));
        }
        Self::rustls_with_roots(roots)
    }

    /// As [`rustls`](Self::rustls), trusting `roots` instead of the system's certificates.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if `roots` is empty.
    pub fn rustls_with_roots(roots: RootCertStore) -> Result<Self, Error> {
        let provider = CryptoProvider::get_default().cloned();
        let provider = provider.unwrap_or_else(|| Arc::new(crypto::aws_lc_rs::default_provider()));
        if roots.is_empty() {
            return Err(Error::config("there is no root certificate to trust"));
        }
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::config(error.to_string()))?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self::rustls_with(config))
    }

    /// As [`rustls`](Self::rustls), with your own TLS settings.
    ///
    /// The session store is replaced for each identity. If `config` names no ALPN protocols,
    /// HTTP/2 and HTTP/1.1 are offered. Its roots must include that of an `https://` gateway.
    pub fn rustls_with(mut config: ClientConfig) -> Self {
        let to_gateway = gateway_connector(config.clone());
        if config.alpn_protocols.is_empty() {
            config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        }
        config.resumption = Resumption::disabled();
        let builder = builder();
        Self::from_fn(move |tunnel| {
            let mut config = config.clone();
            let sticky = tunnel.dialer.credentials.sticky();
            if let Some(exit) = sticky.and_then(|sticky| sticky.exit.upgrade()) {
                config.resumption = Resumption::store(exit.tls_sessions(SESSIONS_PER_IDENTITY));
            }
            if tunnel.requires_http1() {
                config.alpn_protocols = vec![b"http/1.1".to_vec()];
            }
            RustlsClient(builder.build(Connector {
                dialer: tunnel.dialer,
                to_gateway: to_gateway.clone(),
                config: Arc::new(config),
            }))
        })
    }
}

/// As browsers do, its clients skip malformed header lines, and join folded ones.
fn builder() -> Builder {
    let mut builder = Client::builder(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        // The cache closes idle connections.
        .pool_idle_timeout(None)
        .http1_title_case_headers(true)
        .http1_allow_spaces_after_header_name_in_responses(true)
        .http1_allow_obsolete_multiline_headers_in_responses(true)
        .http1_ignore_invalid_headers_in_responses(true)
        .http1_max_headers(MAX_HEADER_LINES)
        .http1_max_buf_size(MAX_HEAD_SIZE as usize)
        .http2_keep_alive_interval(PING_AFTER)
        .http2_keep_alive_timeout(PING_TIMEOUT)
        .http2_max_header_list_size(MAX_HEAD_SIZE);
    builder
}

impl<B> Service<Request<B>> for RustlsClient<B>
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    type Response = Response<Incoming>;
    type Error = Error;
    type Future = ResponseFuture<Incoming>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        framing::declare_empty_body(&mut request);
        if !can_express(&request) {
            let why = format!("bad request: it cannot be sent in {:?}", request.version());
            return ResponseFuture(Box::pin(async {
                Err(Error::local(ErrorKind::Terminal, why))
            }));
        }
        let response = self.0.request(request);
        ResponseFuture(Box::pin(async { response.await.map_err(Error::new) }))
    }
}

/// Whether the request's version is one that the client speaks, and has the request's method.
fn can_express<B>(request: &Request<B>) -> bool {
    match request.version() {
        Version::HTTP_11 | Version::HTTP_2 => true,
        Version::HTTP_10 => request.method() != Method::CONNECT,
        _ => false,
    }
}

type ToGateway = HttpsConnector<HttpConnector>;
type Plain = TunnelStream<<ToGateway as Service<Uri>>::Response>;
type Stream = MaybeHttpsStream<Plain>;

/// As a `Tunnel` with TLS over it, except that the handshake is a part of the dial. So it is raced,
/// and is done before the request takes its slot.
#[derive(Clone)]
struct Connector {
    dialer: Dialer,
    to_gateway: ToGateway,
    config: Arc<ClientConfig>,
}

impl Service<Uri> for Connector {
    type Response = Stream;
    type Error = BoxError;
    type Future = BoxFuture<Result<Stream, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Uri) -> Self::Future {
        let Self {
            dialer,
            to_gateway,
            config,
        } = self.clone();
        let mut start = move |dial: Dial| -> BoxFuture<_> {
            let target = dial.target.clone();
            let tunnel = OneTunnel(to_gateway.clone(), dial);
            let opening = HttpsConnector::from((tunnel, config.clone())).call(target);
            Box::pin(caller::in_phase(Phase::Tunneling, opening))
        };
        Box::pin(async move { dialer.connect(target, &mut start).await })
    }
}

/// Reaches an `http://` gateway over TCP, and an `https://` one over TLS.
fn gateway_connector(mut config: ClientConfig) -> ToGateway {
    // CONNECT is sent in HTTP/1.1. No site sees these sessions, so all identities share them.
    config.alpn_protocols.clear();
    config.resumption = Resumption::default();
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    tcp.enforce_http(false);
    HttpsConnector::from((tcp, config))
}

/// Carries out one dial, as the connector that hyper-rustls needs below it.
struct OneTunnel(ToGateway, Dial);

impl Service<Uri> for OneTunnel {
    type Response = Plain;
    type Error = Error;
    type Future = BoxFuture<Result<Plain, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        Box::pin(open(self.0.clone(), self.1.clone()))
    }
}

impl Opened for Stream {
    fn link(&mut self) -> &mut Link {
        match self {
            Self::Http(tunnel) => tunnel.link(),
            Self::Https(tls) => tls.inner_mut().get_mut().0.inner_mut().link(),
        }
    }

    fn is_closed(&mut self) -> bool {
        match self {
            Self::Http(tunnel) => tunnel.is_closed(),
            Self::Https(tls) => tls.inner_mut().get_mut().0.inner_mut().io().read_ahead(),
        }
    }
}
