//! The ready-made client: hyper over rustls.

mod connection;
mod connector;
mod pool;

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::{Method, Request, Response, Version};
use http_body::Body;
use hyper::body::Incoming;
use parking_lot::Mutex;
use rustls::{
    ClientConfig, RootCertStore,
    client::Resumption,
    crypto::{self, CryptoProvider},
};
use tower_service::Service;

use self::{
    connection::bad_request,
    connector::{Connector, gateway_connector, opener},
    pool::Pool,
};
use super::{
    obtain::Openers,
    service::{ClientKind, GatewayClient},
};
use crate::{
    BoxError, Error,
    util::{BoxFuture, framing, opaque_debug},
};

/// The TLS sessions that one sticky identity remembers. They take about 3 KB.
const SESSIONS_PER_IDENTITY: usize = 32;

/// The client that [`GatewayClient::rustls`] builds for each identity. `B` is the request body.
pub struct RustlsClient<B>(Arc<Pool<B>>);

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
        let config = Arc::new(config);
        let shared = opener(to_gateway.clone(), config.clone());
        Self::of_kind(ClientKind::Rustls, move |tunnel| {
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
            RustlsClient(Pool::new(Connector {
                owner: tunnel.owner,
                openers: Openers {
                    own,
                    shared: shared.clone(),
                },
            }))
        })
    }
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
        framing::declare_empty_body(&mut request);
        if !can_express(&request) {
            let error = bad_request(format!("it cannot be sent in {:?}", request.version()));
            return RustlsFuture(Mutex::new(Box::pin(async { Err(error) })));
        }
        RustlsFuture(Mutex::new(Box::pin(self.0.clone().send(request))))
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

/// The future of [`RustlsClient`].
// The lock is there only to make it `Sync`.
pub struct RustlsFuture(Mutex<BoxFuture<Result<Response<Incoming>, Error>>>);

opaque_debug!(RustlsFuture);

impl Future for RustlsFuture {
    type Output = Result<Response<Incoming>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.get_mut().as_mut().poll(cx)
    }
}
