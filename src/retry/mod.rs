//! Retries each failure according to its class.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_egress::{ErrorKind, IdentityRetryLayer, Reason, Retries};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower::BoxError> {
//! let client = ServiceBuilder::new()
//!     .layer(IdentityRetryLayer::new().defaults(Retries::new().max_attempts(3)))
//!     .service_fn(async |_: http::Request<()>| {
//!         http::Response::builder().status(503).body(String::from("down"))
//!     });
//!
//! let request = http::Request::get("https://shop.example/").body(())?;
//! let error = client.oneshot(request).await.unwrap_err();
//! assert_eq!((error.kind(), error.reason()), (ErrorKind::Exhausted, Some(Reason::Attempts)));
//! assert_eq!((error.attempts().len(), error.body()), (3, &b"down"[..]));
//! # Ok(()) }
//! ```
//!
//! The caller gets a response whose [`Verdict`](crate::Verdict) is Ok, or an error.
//!
//! | class | identity | wait | budget |
//! | --- | --- | --- | --- |
//! | Transient | the same; 3 transport failures in a row retire a session | backoff, or as asked | 10% |
//! | Rate | the same, always | as asked, or twice the backoff | none |
//! | Identity | a new one | backoff | 30% |
//! | Terminal | | not retried | |
//!
//! Budgets are per host, as a share of first attempts, with a small reserve for low traffic.
//! [`Retries`] configures each value.
//!
//! A failure of the gateway spends no budget. While the gateway is down, full or in doubt, it is
//! not an attempt either: the request is requeued in `GatewayAuthLayer`.
//!
//! # What is sent twice
//!
//! A request that the site may have acted on is sent again only if its method is idempotent, it
//! has an `Idempotency-Key`, or it is marked [`Repeatable`](crate::Repeatable). One that was never
//! sent, or was refused with 429 or 421, always can be.
//!
//! Bodies are copied with `Clone`. For others, see [`IdentityRetryLayer::copy_body`].
//!
//! A block is retried only if the identity can change: `GatewayAuthLayer` is below this layer, or
//! [`Retries::inner_rotates`] is set.

mod budget;
mod budgets;
mod doubt;
mod future;
mod policy;
mod progress;
mod refused;
mod service;
mod settings;

pub use self::{
    future::ResponseFuture,
    refused::Refused,
    service::{IdentityRetry, IdentityRetryLayer},
    settings::Retries,
};
