//! The ready-made client: hyper over rustls.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response, Uri};
use http_body::Body;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::{
    client::legacy::{self, Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::{ClientConfig, RootCertStore, client::Resumption, crypto};
use tower_service::Service;

use super::{
    dial,
    obtain::{Openers, Owner},
    open::open,
    opener::{Dial, Opened, Opener},
    service::GatewayClient,
    stream::{Link, TunnelStream},
};
use crate::{
    BoxError, Error,
    attempt::Phase,
    gateway::account::Slot,
    util::{BoxFuture, opaque_debug, required},
};

/// The TLS sessions that one sticky identity remembers. They take about 3 KB.
const SESSIONS_PER_IDENTITY: usize = 32;
/// An HTTP/2 connection with open requests is pinged after this much silence...
const PING_AFTER: Duration = Duration::from_secs(5);
/// ...and closed if it stays silent for this long. A slow exit answers within a few seconds.
const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// The client that [`GatewayClient::rustls`] builds for each identity. `B` is the request body.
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
        let provider = crypto::CryptoProvider::get_default().cloned();
        let provider = provider.unwrap_or_else(|| Arc::new(crypto::aws_lc_rs::default_provider()));
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder.map_err(|error| Error::config(error.to_string()))?;
        Ok(Self::rustls_with(
            builder.with_root_certificates(roots).with_no_client_auth(),
        ))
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
        let config = Arc::new(config);
        let shared = opener(to_gateway.clone(), config.clone());
        let mut builder = Client::builder(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .http2_keep_alive_interval(PING_AFTER)
            .http2_keep_alive_timeout(PING_TIMEOUT);
        super::heads::read_leniently(&mut builder);
        Self::from_fn(move |tunnel| {
            let mut own = shared.clone();
            let is_sticky = tunnel.credentials().session().is_some();
            let requires_http1 = tunnel.requires_http1();
            if is_sticky || requires_http1 {
                let mut config = ClientConfig::clone(&config);
                if is_sticky {
                    config.resumption = Resumption::in_memory_sessions(SESSIONS_PER_IDENTITY);
                }
                if requires_http1 {
                    config.alpn_protocols = vec![b"http/1.1".to_vec()];
                }
                own = opener(to_gateway.clone(), Arc::new(config));
            }
            let idle_timeout = tunnel.owner.idle_timeout;
            let connector = Connector(Arc::new(Route {
                owner: tunnel.owner,
                openers: Openers {
                    own,
                    shared: shared.clone(),
                },
            }));
            RustlsClient(
                builder
                    .clone()
                    .pool_idle_timeout(idle_timeout)
                    .build(connector),
            )
        })
    }
}

/// Opens a tunnel, and for `https://` completes the TLS handshake with the site.
fn opener(to_gateway: ToGateway, config: Arc<ClientConfig>) -> Opener {
    Opener::new(move |dial: Dial, slot| {
        let target = dial.target.clone();
        let tunnel = OneTunnel(Some((to_gateway.clone(), dial, slot)));
        let opening = HttpsConnector::from((tunnel, config.clone())).call(target);
        dial::in_phase(Phase::Tunneling, opening)
    })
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

impl<B> Service<Request<B>> for RustlsClient<B>
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    type Response = Response<Incoming>;
    type Error = Error;
    type Future = RustlsFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        crate::util::framing::declare_empty_body(&mut request);
        RustlsFuture(self.0.request(request))
    }
}

type ToGateway = HttpsConnector<HttpConnector>;
type Plain = TunnelStream<<ToGateway as Service<Uri>>::Response>;
type Stream = MaybeHttpsStream<Plain>;

/// TLS over a tunnel. A connection counts as ready once its handshake is done.
#[derive(Clone)]
struct Connector(Arc<Route>);

struct Route {
    owner: Owner,
    openers: Openers,
}

impl Service<Uri> for Connector {
    type Response = Stream;
    type Error = BoxError;
    type Future = BoxFuture<Result<Stream, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Uri) -> Self::Future {
        let route = self.0.clone();
        Box::pin(async move { route.owner.connect(&route.openers, target).await })
    }
}

/// Carries out one dial, as the connector that hyper-rustls needs below it.
struct OneTunnel(Option<(ToGateway, Dial, Arc<Slot>)>);

impl Service<Uri> for OneTunnel {
    type Response = Plain;
    type Error = Error;
    type Future = BoxFuture<Result<Plain, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let parts = self.0.take();
        Box::pin(async move {
            let (to_gateway, dial, slot) = required(parts)?;
            open(to_gateway, dial, slot).await
        })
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

/// The future of [`RustlsClient`].
#[derive(Debug)]
pub struct RustlsFuture(legacy::ResponseFuture);

impl Future for RustlsFuture {
    type Output = Result<Response<Incoming>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map_err(Error::new)
    }
}
