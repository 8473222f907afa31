//! Stops sending on a route that fails, and probes it until it recovers.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_egress::{Breaker, CircuitBreakerLayer, ErrorKind};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! let client = ServiceBuilder::new()
//!     .layer(CircuitBreakerLayer::new().defaults(Breaker::new().failures_in_a_row(1)))
//!     .service_fn(async |_: http::Request<()>| http::Response::builder().status(503).body(()));
//!
//! let request = || http::Request::get("https://shop.example/").body(());
//! assert_eq!(client.clone().oneshot(request()?).await?.status(), 503);
//! let refused = client.oneshot(request()?).await.unwrap_err();
//! assert_eq!(refused.kind(), ErrorKind::RouteUnavailable);
//! assert!(refused.retry_after().is_some());
//! # Ok(()) }
//! ```
//!
//! A route is a host and the country of the request's [`Lease`](crate::Lease). Its health is its
//! last 50 results. Ok is a success, and so is a Terminal status such as 404. Transient and
//! Identity are failures, but those of one sticky exit, one connection or one URL count once. Rate,
//! an unreadable reply and a failure of the gateway are not counted. Nor is a refusal that is
//! attributed to the host's pace, on a route that has worked, until nothing has passed for a minute.
//!
//! | state | when | requests |
//! | --- | --- | --- |
//! | degraded | under 70% successes, of at least 10 | pass |
//! | open | 10 failures in a row, under 30% of at least 20, or only Rate for 5 minutes | are refused |
//! | probing | 2 s after opening, then twice as long each time, up to 30 s | one at a time; 2 successes close the route, a failure reopens it |
//!
//! A probe's URL may be broken. So the next request probes at once if the site has answered with another
//! status than the one that opened the route, or with any after 4 minutes. That holds for up to 10 URLs.
//!
//! `IdentityRetryLayer` makes a refused request [wait](crate::Retries::wait_when_open) for its route.
//!
//! Refusals come back sooner than pages. So before a route opens, new requests wait for up to 5 s
//! for the results of those in flight. A success among them makes a run of failures count once.
//!
//! Results of requests from before the last state change are ignored. [`Breaker`] configures each
//! threshold.

mod admission;
mod entry;
mod evidence;
mod health;
mod routes;
mod service;
mod settings;
mod window;

pub use self::{
    service::{CircuitBreaker, CircuitBreakerLayer, ResponseFuture},
    settings::Breaker,
};
