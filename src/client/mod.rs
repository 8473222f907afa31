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
//! `HostLimitLayer` passes a request on about one dial before its turn. It dials, and takes its host's
//! slot only when its tunnel is ready, so the first to be ready is the first to be sent. The site sees no
//! more requests at once than `concurrency`, and a set `rate` arrives evenly.
//!
//! | rule | detail |
//! | --- | --- |
//! | Nothing is speculative | A request dials its own tunnel. None is dialled ahead for an open route, a long pause, a turn over 5 s away, or a spending cap that is near. |
//! | A tunnel waits for 10 s at most | It is then closed, and so is one whose connection another request needs. Its request dials again later, and loses no attempt. |
//! | It starts slowly | The gateway may have an unknown connection limit. So nothing is dialled ahead until the host has answered, or beyond twice the connections that the gateway has allowed so far, plus 8. |
//! | It is bounded | by `dial_ahead` (64) for a host, and `max_spare` (256) in all. A quarter of `max_connections`, or of a learned limit, is left free. |
//!
//! `dial_ahead = 0` turns it off for a host, and `max_spare = 0` for all.
//!
//! | transport | a tunnel is ready when |
//! | --- | --- |
//! | `GatewayClient::rustls` | its TLS handshake is done |
//! | `GatewayClient::from_fn` | the gateway has answered CONNECT; your TLS handshake is made in the slot, and a pause still stops the request after it |
//! | `GatewayClient::reqwest` | not applicable: reqwest opens its own connections, so nothing is dialled ahead or raced |
//!
//! For `http://`, the gateway chooses the exit when it receives the request. So that time is spent in the
//! slot, and nothing is raced.
//!
//! # Racing
//!
//! When a rotating dial is among the slowest eighth, or has taken three times the median, a second one
//! (its *rival*) is started, and whichever is ready first is used. A rival that takes 1.5 times the
//! median gets a rival in turn. A dial that no slot is waiting for is raced only once it has stalled. Only the dial is raced. The request is sent once, so a POST is safe. A
//! sticky session's dial is not raced, since a rival would have the same exit.
//!
//! `race_budget` (0.2) bounds the rivals to that share of all dials, with a reserve of 10 to 30 for
//! bursts. A lower budget races fewer dials. No dial is raced in its first 0.5 s. Racing needs no
//! `HostLimitLayer`, and `race_budget = 0` turns it off.
//!
//! The attempt's `timeout` covers dialling, and `connect_timeout` bounds each dial.
//!
//! # HTTP/2
//!
//! | event | result |
//! | --- | --- |
//! | A stream is refused, or is above a GOAWAY's last id | The site did not process it, so `IdentityRetryLayer` sends it again at once, from the same session, without counting a failure or spending retry budget. |
//! | A request times out | Its connection is replaced. |
//! | The site answers `HTTP_1_1_REQUIRED` | The request is sent again over HTTP/1.1, at no cost, and so are later ones to that host. With `from_fn`, offer only `http/1.1` when `tunnel.requires_http1()`; otherwise the error is `Terminal`. |
//! | A connection with open requests is silent for 5 s | `GatewayClient::rustls` pings it, and closes it after 10 s more. With `from_fn`, set hyper's `http2_keep_alive_interval`. |
//!
//! # Your resolver, or an `https://` gateway
//!
//! `GatewayClient::rustls` reaches an `https://` gateway by itself. With `from_fn`, use
//! `tunnel.over(connector)`, which reaches the gateway through a connector of your own: one with your
//! resolver, or one with TLS.
//!
//! ```rust
//! use bytes::Bytes;
//! use http_body_util::Full;
//! use hyper_rustls::HttpsConnector;
//! use hyper_util::{client::legacy::{Client, connect::HttpConnector}, rt::TokioExecutor};
//! use tower_egress::{GatewayClient, client::Tunnel};
//!
//! type ToGateway = HttpsConnector<HttpConnector>;
//! type MyClient = Client<HttpsConnector<Tunnel<ToGateway>>, Full<Bytes>>;
//!
//! fn transport(to_gateway: ToGateway, mut tls: rustls::ClientConfig) -> GatewayClient<MyClient> {
//!     tls.resumption = rustls::client::Resumption::disabled();
//!     GatewayClient::from_fn(move |tunnel| {
//!         let connector = HttpsConnector::from((tunnel.over(to_gateway.clone()), tls.clone()));
//!         Client::builder(TokioExecutor::new()).build(connector)
//!     })
//! }
//! ```
//!
//! # Malformed heads
//!
//! `GatewayClient::rustls` reads these as curl or a browser does.
//!
//! | the site sends | result |
//! | --- | --- |
//! | a malformed header line | The line is skipped. |
//! | a folded line, or a space before the colon | The header is read. |
//! | a head of up to 300 KB | It is read, on both protocols. |
//! | two spaces before the status code, or `Transfer-Encoding` in HTTP/1.0 | hyper has no option for it, so it is unreadable. |
//! | a head over 400 KiB, or over 4,000 lines in HTTP/1 | It is unreadable. |
//!
//! hyper is stricter by default. With `GatewayClient::from_fn`, set the same options:
//!
//! ```rust
//! use hyper_util::{client::legacy::Client, rt::TokioExecutor};
//!
//! let mut builder = Client::builder(TokioExecutor::new());
//! builder
//!     .http1_allow_spaces_after_header_name_in_responses(true)
//!     .http1_allow_obsolete_multiline_headers_in_responses(true)
//!     .http1_ignore_invalid_headers_in_responses(true)
//!     .http1_max_headers(4000)
//!     .http1_max_buf_size(400 << 10)
//!     .http2_max_header_list_size(400 << 10);
//! ```
//!
//! # With reqwest
//!
//! | case | result |
//! | --- | --- |
//! | `HTTPS_PROXY`, `NO_PROXY` and system proxies; `proxy` or `no_proxy` in the closure | They are ignored. |
//! | `redirect`, `retry` or decompression in the closure | They are turned off. |
//! | `unix_socket`, a cookie store or a default header with a credential in the closure, or a request for HTTP/3 | It is a `Config` error. |
//! | reqwest has no TLS feature, and the URL or the gateway is `https://` | It is a `Config` error. |
//!
//! Do not set `windows_named_pipe`: reqwest then ignores proxies, and that cannot be detected.
//!
//! reqwest makes its own connections, and exposes little about them. The middleware works over
//! `GatewayClient::rustls()` too, which has none of these limits.
//!
//! | topic | with reqwest |
//! | --- | --- |
//! | a refused CONNECT | reqwest drops any status but 407, so the CONNECT is sent once more to read it, with the system's resolver and no socket options. An `https://` gateway is not asked again, and its refusal counts as a missing exit. |
//! | a dial that hangs | It counts against the exit, even if the whole gateway is silent. |
//! | dialling ahead and racing | There is none. |
//! | a rotating request's redirect | It gets a new tunnel, so one that sets a cookie restarts the request on a session. |
//! | `ConnectReply` and `exit_header` | The reply to CONNECT is not available. |
//! | `HTTP_1_1_REQUIRED` | The request is sent again over HTTP/1.1, unless a prebuilt rustls config offers `h2`. Then it is `Terminal`. |
//! | SOCKS5, and direct | They are a `Config` error. |
//! | billed bytes | They are estimated. |
//! | `max_connections` | A connection counts only until its response's head arrives. |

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
