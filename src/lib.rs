//! Tower layers for sending HTTP through a residential proxy gateway.
//!
//! The gateway picks an exit address from the proxy username. These layers decide the rest: which
//! requests share an exit, how fast each host is crawled, what a failure means, and whether to
//! retry it.
//!
//! ```no_run
//! use bytes::Bytes;
//! use http_body_util::{BodyExt, Empty};
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_egress::*;
//!
//! # async fn run() -> Result<(), BoxError> {
//! let client = ServiceBuilder::new()
//!     .layer(IdentityRetryLayer::new())
//!     .layer(HostLimitLayer::new().host("tough.example", Limit::new().concurrency(4)))
//!     .layer(CircuitBreakerLayer::new())
//!     .layer(ClassifyLayer::new().host("tough.example", Rules::new().require("<article")))
//!     .layer(GatewayAuthLayer::new(Gateway::from_env()?))
//!     .service(GatewayClient::rustls()?);
//!
//! let request = http::Request::get("https://tough.example/")
//!     .extension(Lease::sticky("job-42").country("de"))
//!     .body(Empty::<Bytes>::new())?;
//! // A validated page, or a typed error.
//! let page = client.oneshot(request).await?.collect().await?.to_bytes();
//! # Ok(()) }
//! ```
//!
//! | layer | decides |
//! | --- | --- |
//! | [`IdentityRetryLayer`] | whether to try again, when, and under which identity |
//! | [`HostLimitLayer`] | when a request is sent to its host |
//! | [`CircuitBreakerLayer`] | whether a route is worth trying at all |
//! | [`ClassifyLayer`] | what a response means |
//! | [`GatewayAuthLayer`] | what to ask of the gateway |
//!
//! `EgressClient` is the short way into all of them. Each works alone, and in any subset in that order, around any `Service<http::Request<B>>` that
//! is `Clone` and responds with an `http_body::Body`. They share three types: a [`Lease`] on the
//! request, a [`Verdict`] on the response, and one [`Error`]. A layer or transport of your own
//! joins them through the [`attempt`] module. They need a tokio runtime with the time driver
//! enabled.
//!
//! # Terms
//!
//! | term | meaning |
//! | --- | --- |
//! | exit | the IP address that the site sees, which the gateway assigns |
//! | lease | the kind of exit that a request asks for: rotating, sticky or pooled, and where |
//! | session | an id in the proxy login that makes the gateway keep one exit |
//! | generation | how many times a session has been retired; each generation has a new exit |
//! | identity | one generation of a session, or one rotating request |
//! | route | a host, as reached from one country |
//! | fleet | worker processes that share their limits through one Redis |
//!
//! # Features
//!
//! | feature | default | adds |
//! | --- | --- | --- |
//! | `hyper` | yes | `GatewayClient`, the transport, on hyper 1 and hyper-util 0.1; finer verdicts on hyper's errors |
//! | `rustls` | yes | `GatewayClient::rustls` |
//! | `cookies` | yes | a cookie jar for each exit, and cookies across redirects |
//! | `decode` | yes | `DecodeLayer`, for compressed bodies |
//! | `tower-http` | yes | the `trace` and `redirect` layers, and `EgressLayer`, the whole stack |
//! | `stats` | yes | `StatsLayer` |
//! | `reqwest` | | `GatewayClient::reqwest`, on reqwest 0.13 |
//! | `reqwest-rustls` | | `GatewayClient::reqwest_with_tls` |
//! | `reqwest-middleware` | | the `middleware` module, for `client.get(url).send()` code, on reqwest-middleware 0.5 |
//! | `metrics` | | statistics exported through the `metrics` facade |
//! | `serde` | | `Config`, from TOML |
//! | `dead-letter` | | `DeadLetterLayer` and its queues |
//! | `robots` | | `RobotsLayer` |
//! | `cache` | | `CacheLayer`, in memory, on disk or on Redis |
//! | `redis` | | `Redis`, which makes the layers' state fleet-wide |
//! | `test-util` | | `test_util`: mock sites, a gateway on loopback, and ready-made verdicts and errors |

#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![warn(unreachable_pub)]
#![cfg_attr(
    not(test),
    warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

// The optional layers name the crate as its users do, and so keep to its public API.
#[cfg(any(feature = "cache", feature = "robots"))]
extern crate self as tower_egress;

pub mod attempt;
pub mod auth;
pub mod breaker;
#[cfg(feature = "cache")]
pub mod cache;
pub mod canary;
pub mod classify;
#[cfg(feature = "hyper")]
pub mod client;
#[cfg(feature = "dead-letter")]
pub mod dead_letter;
#[cfg(feature = "decode")]
pub mod decode;
pub mod limit;
#[cfg(feature = "tower-http")]
pub mod redirect;
pub mod resume;
pub mod retry;
#[cfg(feature = "robots")]
pub mod robots;
pub mod shutdown;
#[cfg(feature = "tower-http")]
pub mod stack;
#[cfg(feature = "stats")]
pub mod stats;
#[cfg(feature = "test-util")]
pub mod test_util;
pub mod text;

mod adapters;
mod backlog;
#[cfg(feature = "serde")]
mod config;
mod error;
mod gateway;
mod identity;
mod lookalike;
mod settings;
mod store;
mod util;
mod verdict;

#[cfg(feature = "reqwest-middleware")]
pub use self::adapters::middleware;
#[cfg(feature = "tower-http")]
pub use self::adapters::trace;
#[cfg(feature = "hyper")]
pub use self::client::GatewayClient;
#[cfg(feature = "serde")]
pub use self::config::Config;
#[cfg(feature = "dead-letter")]
pub use self::dead_letter::{DeadLetterLayer, DeadLetterQueue};
#[cfg(feature = "decode")]
pub use self::decode::DecodeLayer;
#[cfg(feature = "tower-http")]
pub use self::stack::{Egress, EgressClient, EgressLayer, Site};
#[cfg(feature = "stats")]
pub use self::stats::StatsLayer;
#[cfg(feature = "redis")]
pub use self::store::redis::{Redis, RedisBuilder};
pub use self::{
    adapters::encoding::normalize_encoding,
    attempt::bill::Bill,
    attempt::priority::Priority,
    attempt::repeat::{CloneBody, CopyBody, CopyFn, Repeatable},
    attempt::{Attempt, RouteState},
    auth::{Gateway, GatewayAuthLayer, Password, Profile},
    backlog::{Backlog, StartedJob},
    breaker::{Breaker, CircuitBreakerLayer},
    classify::{ClassifyLayer, Rejection, Rules},
    error::{Error, ErrorKind, Reason},
    identity::credentials::Credentials,
    identity::flow::flow,
    identity::lease::Lease,
    identity::session_id::SessionId,
    limit::{HostLimitLayer, Limit},
    retry::{IdentityRetryLayer, Retries},
    shutdown::ShutdownLayer,
    verdict::{Class, Party, Scope, Verdict},
};

/// A boxed error, the same type as tower's.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Compiles the Rust in the README and the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/add-a-site.md")]
#[doc = include_str!("../docs/block-pages.md")]
#[doc = include_str!("../docs/clients.md")]
#[doc = include_str!("../docs/configuration.md")]
#[doc = include_str!("../docs/dead-letters.md")]
#[doc = include_str!("../docs/fleets.md")]
#[doc = include_str!("../docs/layers.md")]
#[doc = include_str!("../docs/recipes.md")]
#[doc = include_str!("../docs/recrawls.md")]
#[doc = include_str!("../docs/reqwest.md")]
#[doc = include_str!("../docs/sessions.md")]
#[doc = include_str!("../docs/testing.md")]
mod manual {}
