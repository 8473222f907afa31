//! The contract between layers, and between them and a transport.
//!
//! An [`Attempt`] travels down in the request's extensions, and whichever layer holds the request
//! reports its [`Phase`]. The [`Verdict`](crate::Verdict) travels up in the result, and
//! [`Observer`]s receive events along the way. The built-in layers share nothing else, so your own
//! layer or transport is treated the same way.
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
//!     // Dialling took time, so check the host's rate and pause again.
//!     attempt.ready_to_send().await?;
//!     attempt.set_phase(Phase::Sent);
//!     exchange(connection, request).await.map_err(Error::new)
//! }
//! ```

pub(crate) mod ahead;
pub(crate) mod bill;
pub(crate) mod body_end;
pub(crate) mod deferred;
pub(crate) mod marks;
mod observer;
pub(crate) mod pacer;
mod phase;
pub(crate) mod queue_watch;
mod record;
pub(crate) mod repeat;
mod report;
pub(crate) mod stall;

pub use self::{
    observer::Observer,
    phase::Phase,
    record::Attempt,
    report::{DialOutcome, DialReport, LearnedLimit, Pace, RouteState},
};
pub(crate) use self::{
    observer::{Observers, WeakObservers},
    record::{Facts, Stage},
    report::Refusal,
};
pub use crate::identity::exit::Exit;
