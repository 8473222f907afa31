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
