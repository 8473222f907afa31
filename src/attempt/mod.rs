//! The contract between layers, and between them and a transport.
//!
//! An [`Attempt`] travels down in the request's extensions, and whichever layer holds the request
//! reports its [`Phase`]. A request gets its exit and its connection, and takes its host's slot last,
//! in [`Attempt::ready_to_send`].
//!
//! The [`Verdict`](crate::Verdict) travels up in the result. Each layer acts on it as it passes, and
//! may change it, so a layer of your own just above or below `ClassifyLayer` overrules it for all.
//! The outermost layer [concludes](Attempt::conclude) it. [`Observer`]s receive events along the way.
//!
//! ```
//! use http::{Request, Response};
//! use tower_egress::{Attempt, Credentials, Error, attempt::Phase};
//!
//! # async fn dial(_: &http::Uri) -> std::io::Result<()> { Ok(()) }
//! # async fn exchange(_: (), _: Request<String>) -> std::io::Result<Response<String>> {
//! #     Ok(Response::default())
//! # }
//! async fn transport(mut request: Request<String>) -> Result<Response<String>, Error> {
//!     let attempt = Attempt::of(&mut request);
//!     let credentials = Credentials::take(&mut request).ok_or_else(|| Error::new("no login"))?;
//!
//!     attempt.set_phase(Phase::Connecting);
//!     let connection = dial(credentials.gateway()).await.map_err(Error::gateway_unreachable)?;
//!
//!     // Waits for the host's slot, rate and pause.
//!     attempt.ready_to_send().await?;
//!     attempt.set_phase(Phase::Sent);
//!     exchange(connection, request).await.map_err(Error::new)
//! }
//! ```
//!
//! # The way of one request
//!
//! A GET with a rotating lease, through `EgressLayer` and `GatewayClient`. It takes its host's slot
//! last, so no slot waits for the gateway or for a dial.
//!
//! | | where, in `src/` | on the way down |
//! | --- | --- | --- |
//! | 1 | `retry/future.rs` | It is copied, and the copy gets a new `Attempt`. |
//! | 2 | `limit/admission.rs` | It **waits** in its host's queue, until its turn is about one dial away (`limit/window.rs`). It is then *released*, with no slot. |
//! | 3 | `breaker/admission.rs` | It is refused if its route is open, and **waits** if the route is failing and others are under way. |
//! | 4 | `classify/future.rs` | Its timeout starts. That stops whenever its phase is `Queued`. |
//! | 5 | `auth/admission.rs` | It **waits** for a permit: the gateway is up, and has room for a connection. `auth/authorizer.rs` then gives it its exit and login. |
//! | 6 | `client/transport.rs` | It gets a client. A session's request takes its slot here, unless it dials the session's first connection. |
//! | 7 | `client/dial.rs` | It **dials**: TCP, CONNECT and TLS. A slow dial is raced. With `from_fn`, TLS follows step 8. |
//! | 8 | `attempt/sending.rs` | In `ready_to_send`, it **waits** for its slot, the rate and any pause. If its route has opened or its exit has been retired, it stops here. Otherwise it is written at once. |
//!
//! | | where | on the way up |
//! | --- | --- | --- |
//! | 9 | `auth/exchange.rs` | The gateway's own answers are told from the site's, and cookies are stored. |
//! | 10 | `classify/judge.rs` | The decoded body is read, and the result gets its `Verdict`. |
//! | 11 | `limit/admission.rs` | The pace learns the result, and takes the blame for a failure that it may explain. The slot is freed when the body ends. |
//! | 12 | `attempt/ending.rs` | The outermost layer *concludes* the attempt. The final verdict counts once, against its route or its exit. |
//! | 13 | `retry/policy.rs` | A failure that is worth another attempt **waits** for its backoff, and returns to 1 with its first place in the queue. |
//!
//! A request takes its slot at step 2 instead if it needs no tunnel or has one open, if its turn is far
//! off, or if the transport has not offered room with `defer_slots`. If it then has to wait for the
//! gateway, it gives the slot back with `leave_slot`.
//!
//! A tunnel is closed after 10 s at step 8, or after 1 s if others wait for the gateway. Its request
//! queues again once, and after that takes its slot before it dials.
//!
//! # Writing a layer
//!
//! hyper drops a request's extensions when it sends, and a timeout drops the inner future. So take the
//! `Attempt` before you pass the request on, and keep it. With no `ClassifyLayer` below, a layer takes the
//! verdict from the status, the headers or the error.
//!
//! | to | do this |
//! | --- | --- |
//! | refuse a request | Return `Error::refused(kind, why)`. It does not count as an attempt, or against any host, route or session. |
//! | overrule a response | Put a new `Verdict` in its extensions, just above or below `ClassifyLayer`. Nothing has acted on it yet. |
//! | act on the final verdict | Register with `on_conclusion`. |
//! | stop a request at the last moment | Add a check with `before_send`. |
//! | wait, below the limiter | Report `Phase::Queued`, wait, call `ready_to_send`, and report `Phase::Sent`. The host's rate and pause are then still enforced, and the wait does not count towards the timeout. |
//! | send twice | Give the copy its own attempt with `fork`, and `conclude` the result that you discard. |
//! | listen | Add an `Observer` with `observe`. |
//!
//! The example `custom_layer` does the first two.
//!
//! # Writing a transport
//!
//! `GatewayAuthLayer` moves the request's URI into an extension, and leaves a bare path, which no client
//! can send. `Credentials::take` restores it. So a transport that ignores the gateway fails, and never
//! connects directly.
//!
//! - Report a refused CONNECT with `Error::connect_refused`, and a failed dial with
//!   `Error::gateway_unreachable`.
//! - A transport that reports no phase counts as `Sent` once it is called.
//! - One that can count its bytes reports them with `record_bytes`; otherwise they are estimated.
//! - One that always calls `ready_to_send` may call `defer_slots`. Its requests then dial before they take
//!   their slots.
//! - Below tower-http's `DecompressionLayer`, pass responses through `normalize_encoding`, which rewrites
//!   spellings such as `x-gzip`.

pub(crate) mod bill;
pub(crate) mod deferred;
mod ending;
pub(crate) mod gate;
pub(crate) mod marks;
mod observer;
mod phase;
pub(crate) mod priority;
mod record;
pub(crate) mod repeat;
mod saving;
mod sending;

pub use self::{
    observer::{DialOutcome, DialReport, LearnedLimit, LookalikeEvent, Observer, Pace, RouteState},
    phase::Phase,
    record::Attempt,
    saving::Saving,
};
pub(crate) use self::{
    observer::{Observers, Refusal, WeakObservers},
    record::{Facts, Stage, Timing},
};
pub use crate::identity::exit::Exit;
