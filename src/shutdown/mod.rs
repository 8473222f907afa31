//! Graceful shutdown: refuses new work, and lets the requests on the wire finish.
//!
//! ```
//! use std::time::Duration;
//!
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_egress::{ErrorKind, HostLimitLayer, IdentityRetryLayer, ShutdownLayer};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! # let hyper_client = tower::service_fn(async |_| Ok::<_, std::io::Error>(http::Response::new(String::new())));
//! let shutdown = ShutdownLayer::new();
//! let client = ServiceBuilder::new()
//!     .layer(&shutdown)
//!     .layer(IdentityRetryLayer::new())
//!     .layer(HostLimitLayer::new())
//!     .service(hyper_client);
//!
//! shutdown.begin(Duration::from_secs(10));
//! let request = http::Request::get("https://shop.example/").body(())?;
//! assert_eq!(client.oneshot(request).await.unwrap_err().kind(), ErrorKind::Shutdown);
//! # Ok(()) }
//! ```
//!
//! | once it has begun, a request that | ends |
//! | --- | --- |
//! | is new, queued, dialling, or waiting for a retry | at once, with [`ErrorKind::Shutdown`](crate::ErrorKind::Shutdown) |
//! | has been sent | with its result, or with that error as soon as it would have to wait again |
//! | has no result, or is still streaming its body, after the grace period | then, with that error |
//!
//! The layer goes below `DeadLetterLayer`, which parks those requests, and above all the others.
//! Keep awaiting your requests after [`begin`](ShutdownLayer::begin): once they have returned,
//! their letters are durable, and the process can exit.

mod body;
mod service;
mod signal;

pub use self::{
    body::ResponseBody,
    service::{ResponseFuture, Shutdown, ShutdownLayer},
};
