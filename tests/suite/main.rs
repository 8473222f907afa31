//! The crate's behaviour, through its public API.

#[path = "../support/mod.rs"]
mod support;

mod abuse;
mod addresses;
mod at_the_write;
mod auth;
mod breaker;
mod cache;
mod cache_servers;
mod canary;
mod certificates;
mod charsets;
mod classify;
mod client;
mod company;
mod config;
mod connections;
mod contract;
mod cookies;
mod crawl;
mod crawl_long;
mod dead_letter;
mod decode;
mod dial_ahead;
mod downloads;
mod exit;
mod fake_gateway;
mod fleet;
mod fleet_faults;
mod fleet_loss;
mod flow;
mod gateway_config;
mod gateway_slots;
mod gateway_spend;
mod gateway_state;
mod gateway_wire;
mod groups;
mod headers;
mod http2;
mod inheritance;
mod limit;
mod lookalikes;
mod manners;
mod named_pages;
mod nginx;
mod outcomes;
mod partly_broken;
mod password;
mod plain_client;
mod pools;
mod priority;
mod racing;
mod real_gateways;
mod redirects;
mod reload;
mod replay;
mod reqwest_client;
mod reqwest_middleware;
mod retry;
mod robots;
mod rule_limits;
mod secrets;
mod set_up;
mod shutdown;
mod signatures;
mod sloppy_sites;
mod squid;
mod stack;
mod stats;
mod stored;
mod stores;
mod tiers;
mod whole_bodies;

/// What nearly every test needs.
/// The optional layers compile outside their crate, so they use only its public API.
#[allow(dead_code, unused_imports, reason = "they are only compiled")]
#[path = "../../src"]
mod outside {
    mod cache;
    mod robots;
}

mod prelude {
    pub use std::time::Duration;

    pub use bytes::Bytes;
    pub use futures_util::future::join_all;
    pub use http::{Request, Response, StatusCode};
    pub use http_body_util::{BodyExt, Full};
    pub use tokio::time::{Instant, sleep, timeout};
    pub use tower::{Layer, Service, ServiceBuilder, ServiceExt};
    pub use tower_egress::*;

    pub use crate::support::{events::Events, *};

    pub const URL: &str = "https://shop.test/";

    /// A login for stacks that end in a mock. Nothing dials it.
    pub fn gateway() -> Gateway {
        Gateway::new("http://127.0.0.1:1", ACCOUNT, PASSWORD).unwrap()
    }

    pub fn auth() -> GatewayAuthLayer {
        GatewayAuthLayer::new(gateway())
    }

    /// A retry layer that does not wait for an open route.
    pub fn impatient() -> IdentityRetryLayer {
        IdentityRetryLayer::new().defaults(Retries::new().wait_when_open(Duration::ZERO))
    }

    pub fn since(start: Instant) -> f64 {
        start.elapsed().as_secs_f64()
    }

    #[track_caller]
    pub fn assert_within(value: f64, low: f64, high: f64) {
        assert!(
            (low..=high).contains(&value),
            "{value} is not within {low} to {high}"
        );
    }

    /// Each hit's exit, as a number counted from the first that was seen.
    pub fn exits(hits: &[Hit]) -> Vec<usize> {
        let mut seen = std::collections::HashMap::new();
        let number = |hit: &Hit| {
            let next = seen.len();
            *seen.entry(hit.exit()).or_insert(next)
        };
        hits.iter().map(number).collect()
    }
}
