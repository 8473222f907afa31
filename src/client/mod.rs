//! The transport: your own HTTP client, sent through the gateway.
//!
//! ```
//! use bytes::Bytes;
//! use http_body_util::Full;
//! use hyper_util::{client::legacy::Client, rt::TokioExecutor};
//! use tower::ServiceBuilder;
//! use tower_egress::{Gateway, GatewayAuthLayer, GatewayClient};
//!
//! # fn main() -> Result<(), tower::BoxError> {
//! # let gateway = Gateway::new("http://gateway.example:8000", "acme", "secret")?;
//! # let tls = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into()).with_safe_default_protocol_versions()?.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
//! let builder = Client::builder(TokioExecutor::new());
//! let transport = GatewayClient::from_fn(move |tunnel| {
//!     // A TLS session that two exits share tells the site that they are one client.
//!     let mut tls = tls.clone();
//!     tls.resumption = rustls::client::Resumption::in_memory_sessions(32);
//!     let connector = hyper_rustls::HttpsConnectorBuilder::new()
//!         .with_tls_config(tls)
//!         .https_or_http()
//!         .enable_all_versions()
//!         .wrap_connector(tunnel);
//!     builder.build::<_, Full<Bytes>>(connector)
//! });
//! let client = ServiceBuilder::new().layer(GatewayAuthLayer::new(gateway)).service(transport);
//! # Ok(()) }
//! ```
//!
//! A built hyper client cannot be re-routed, and its pool is keyed by scheme and host alone, so it
//! would mix identities and never rotate. So [`GatewayClient::from_fn`] takes a closure that builds
//! your client, with a [`Tunnel`] in place of its TCP connector. `GatewayClient::rustls` is a
//! ready-made version, and `GatewayClient::reqwest` does the same for reqwest.
//!
//! Each client has one connection. A rotating request gets a new client. A sticky session keeps its
//! own for each origin: one for HTTP/2, or one for each request at once. They are closed when its
//! generation or password changes, its ttl expires, they have been idle for a while, or the cache is
//! full. They also close when other requests are waiting for one of the gateway's
//! [connections](crate::Gateway::max_connections).
//!
//! # Dialling ahead
//!
//! Most of a rotating request's time is spent setting up its tunnel. So `HostLimitLayer` passes a
//! request on shortly before its turn. It dials, and takes its host's slot only when its tunnel is
//! ready. [`Limit::dial_ahead`](crate::Limit::dial_ahead) bounds this for a host, and
//! [`GatewayClient::max_spare`] in all.
//!
//! # Racing
//!
//! When a rotating dial is among the slowest eighth, a second one is started, and whichever
//! is ready first is used. The request is still sent once. See [`GatewayClient::race_budget`].

mod cache;
mod caller;
mod connect;
mod dial;
mod direct;
mod heads;
mod kept;
mod open;
mod racing;
#[cfg(feature = "reqwest")]
mod reqwest;
#[cfg(feature = "rustls")]
mod rustls;
mod service;
mod socks;
mod state;
mod stream;
mod transport;
mod tunnel;

#[cfg(feature = "reqwest")]
pub use self::reqwest::ReqwestClient;
#[cfg(feature = "rustls")]
pub use self::rustls::RustlsClient;
pub use self::{
    connect::ConnectReply,
    service::{GatewayClient, ResponseFuture},
    stream::TunnelStream,
    transport::ResponseBody,
    tunnel::{Connecting, Tunnel},
};
