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
//!
//! # The format, version 1
//!
//! The file is JSON Lines, and is only appended to. Every later release reads this version.
//!
//! ```json
//! {"v":1,"key":"7aa5…","method":"GET","url":"https://shop.example/a","lease":{"country":"de"},"kind":"exhausted","error":"the site answered 503; gave up after 4 attempts: no attempts are left","attempts":4,"applied":false,"count":1,"parked":"2026-01-14T20:13:20.000Z","due":"2026-01-14T21:13:20.000Z"}
//! {"v":1,"ack":"7aa5…","count":1}
//! ```
//!
//! | field | meaning |
//! | --- | --- |
//! | `v` | the format's version |
//! | `key` | 32 hex digits: a hash of the request, with its lease, rules and omitted headers. The last line with a key is the letter. |
//! | `method`, `url` | the request |
//! | `headers` | optional: a list of `[name, value]` |
//! | `body` | optional |
//! | `lease` | optional: any of `session`, `pool`, `max_uses`, `ttl` in seconds, `country`, `region`, `city`, `asn`, `strict`; and `inherits_kind` and `inherits_place`, if the default lease fills those in |
//! | `omitted` | optional: the names of the headers that were left out |
//! | `rules` | optional: the request's own `Rules`; `validate` is true if they had a validator |
//! | `priority` | optional: its `Priority` |
//! | `repeatable` | optional: the request was marked `Repeatable` |
//! | `kind`, `error`, `attempts` | its latest failure |
//! | `applied` | the request is unsafe to repeat, and the site may have acted on it |
//! | `count` | how many times it has been parked |
//! | `parked`, `due` | RFC 3339 times in UTC |
//! | `ack` | in place of a letter: removes the letter with this key and `count` |
//!
//! A header's value or a body is a string if it is UTF-8, and `{"base64":"…"}` if not.
//!
//! You can edit the file: a BOM, CRLF and blank lines are fine. A last line that a crash has truncated
//! is skipped with a warning. Any other line that cannot be read is reported with its number and kept;
//! `DeadLetterQueue::damaged` counts them.
//!
//! On Redis, each letter is an entry of the stream `PREFIX:v1:{letters:NAME}:stream`. Its field
//! `letter` holds the JSON above. Its fields `key`, `count`, `applied` and `due` (epoch seconds, on
//! Redis's clock) take precedence. `token` lets a write that is sent again count once. The hash `…:index` maps keys to entries. `…:claims` and `…:holders`
//! hold the leases of the workers that are replaying: a consumer group could not skip a letter that is
//! not yet due.
//!
//! A dedicated thread writes the file, and letters that arrive together share one fsync. The file is
//! compacted, by a rename, once most of its lines are obsolete.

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
