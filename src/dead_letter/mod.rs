//! Parks failed requests in a queue, so that they can be replayed later. A parked request is a
//! *letter*.
//!
//! ```
//! use std::time::Duration;
//!
//! use bytes::Bytes;
//! use http_body_util::Full;
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_egress::{DeadLetterLayer, DeadLetterQueue, IdentityRetryLayer, dead_letter::Parking};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower::BoxError> {
//! # let hyper_client = tower::service_fn(async |_| http::Response::builder().status(503).body(String::new()));
//! let queue = DeadLetterQueue::memory(); // or `DeadLetterQueue::file(path).await?`
//! let client = ServiceBuilder::new()
//!     .layer(DeadLetterLayer::new(&queue).defaults(Parking::new().replay_after(Duration::ZERO)))
//!     .layer(IdentityRetryLayer::new())
//!     .service(hyper_client);
//!
//! let request = http::Request::get("https://shop.example/").body(Full::<Bytes>::default())?;
//! assert!(client.clone().oneshot(request).await.unwrap_err().is_parked());
//!
//! let mut replay = queue.replay();
//! while let Some(letter) = replay.next().await? {
//!     // A request that fails again is parked again, so only a success needs acknowledging.
//!     if client.clone().oneshot(letter.request()).await.is_ok() {
//!         queue.ack(&letter).await?;
//!     }
//! }
//! assert_eq!(queue.len().await?, 1);
//! # Ok(()) }
//! ```
//!
//! The layer parks Exhausted, RouteUnavailable, Overloaded, Gateway, Transport and Shutdown
//! failures, and Terminal ones that are not [permanent](crate::Error::is_permanent). It still
//! returns the error. The letter is durable by then;
//! [`Error::is_parked`](crate::Error::is_parked)
//! says so, and if it could not be parked, the error says why.
//!
//! Replay is at least once: a letter is removed only when it is acknowledged. Parking the same
//! request twice keeps one letter, with a count and the later due time.
//!
//! A letter keeps the method, URL, headers, body, [`Lease`](crate::Lease), [`Rules`](crate::Rules)
//! and [`Repeatable`](crate::Repeatable) mark, and no other extension. It keeps no validator, and no
//! credential unless [`Parking::sensitive_headers`] says so. It records what it lacks, and its replay
//! fails until that is supplied.

mod file;
mod journal;
mod ledger;
mod letter;
mod queue;
#[cfg(feature = "redis")]
mod redis;
mod service;
mod settings;

pub use self::{
    letter::Letter,
    queue::{DeadLetterQueue, Replay},
    service::{DeadLetter, DeadLetterLayer, ResponseFuture},
    settings::Parking,
};
