//! Counts every attempt and every request, per host and per route.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_egress::{ClassifyLayer, StatsLayer};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! # let hyper_client = tower::service_fn(async |_| Ok::<_, std::io::Error>(http::Response::new(String::new())));
//! let stats = StatsLayer::new();
//! let client = ServiceBuilder::new().layer(&stats).layer(ClassifyLayer::new()).service(hyper_client);
//! client.oneshot(http::Request::get("https://shop.example/").body(())?).await?;
//!
//! let snapshot = stats.snapshot();
//! assert_eq!(snapshot.hosts()[0].recent().success_rate(), Some(1.0));
//! println!("{snapshot}");
//! # Ok(()) }
//! ```
//!
//! The layer goes directly above `ClassifyLayer`, below the others, so that it sees each attempt
//! and its verdict. The layers above it tell it each route's state and each host's pace, and
//! `GatewayAuthLayer`, below it, the gateway's state.
//!
//! A request that a layer above refuses does not count as an attempt. To see how requests end, and
//! how many are queued, put [`StatsLayer::requests`] at the top of the stack too. `EgressLayer` has
//! both.
//!
//! A response whose body `ClassifyLayer` streams is counted once that body ends or is dropped.
//!
//! Where `GatewayClient`'s tunnel carries the traffic, bytes are those on the gateway connection,
//! both ways, as they are billed. Elsewhere they are estimated from the response's size, with a
//! TLS handshake for each rotating `https://` request.
//!
//! With the `metrics` feature the same statistics go to the `metrics` facade. Install the recorder
//! before the first request.
//!
//! # As data
//!
//! With the `serde` feature, `Snapshot` is `Serialize`:
//!
//! | in | keys |
//! | --- | --- |
//! | the snapshot | `hosts` and `routes`, which are lists of rows; `gateway`, `tiers`, `cost`, `cost_per_thousand_pages` |
//! | `gateway` | `address`, `state`, `connection_limit`, `barred` |
//! | a tier | `name`, `pages`, `bytes`, `cost`, `gateway` |
//! | a row | `host`, `country`, `state`, `tier`, `queued`, `pace`, `learned_rate`, `learned_concurrency`, `total`, `recent` |
//! | `total`, `recent` | `requests` by outcome, `attempts` by class, `dials` by outcome, `raced_dials`, `lookalikes` by event, `pages`, `not_modified`, `cache_hits`, `cache_revalidations`, `saved_bytes`, `saved_cost`, `bytes`, `estimated_bytes`, `success_rate`, `retry_ratio`, `p50_seconds`, `p95_seconds`, `setup_p50_seconds`, `site_p50_seconds` |
//!
//! A 304 is a success, and is counted separately from pages. A flow's restart is an Identity retry.

mod figures;
mod gateways;
#[cfg_attr(not(feature = "metrics"), path = "no_metrics.rs")]
mod metrics;
mod registry;
mod requests;
#[cfg(feature = "serde")]
mod serialize;
mod service;
mod snapshot;

pub use self::{
    figures::Figures,
    gateways::TierRow,
    requests::{RequestFuture, RequestStats, RequestStatsLayer},
    service::{ResponseFuture, Stats, StatsLayer},
    snapshot::{Row, Snapshot},
};
