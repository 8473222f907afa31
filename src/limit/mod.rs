//! Limits each host to a concurrency and a rate that it tolerates.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_egress::{HostLimitLayer, Limit};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! # let hyper_client = tower::service_fn(async |_| Ok::<_, std::io::Error>(http::Response::new(String::new())));
//! let limits = HostLimitLayer::new()
//!     .host("tough.example", Limit::new().concurrency(4))
//!     .host("*.gov.example", Limit::new().rate(0.5));
//! let client = ServiceBuilder::new().layer(&limits).service(hyper_client);
//!
//! client.oneshot(http::Request::get("https://tough.example/").body(())?).await?;
//! limits.update_host("tough.example", Limit::new().concurrency(2))?;
//! # Ok(()) }
//! ```
//!
//! # The queue
//!
//! The host is unknown in `poll_ready`, so the service is always ready and requests wait in their
//! futures, holding none of the inner service's capacity. Each host has its own queue, first come
//! first served within each [`Priority`](crate::Priority). A retry, or a flow's next step, keeps
//! its first place. After five failures in a row, requests are taken from the back until the front
//! works again, since one section of a site can be broken.
//!
//! A slot is held until the response's body ends, fails or is dropped. A body that nobody reads
//! stops counting after [`Limit::grace`], so collecting many responses first does not hang.
//!
//! Above `GatewayClient`, a request takes its slot last: it is passed on shortly before its turn,
//! dials, and then waits for the slot. Above any other service it gets its slot first, and leaves it
//! while it waits for the gateway.
//!
//! As with any semaphore, a response future that has been polled keeps its place or slot until it
//! is polled again or dropped. So do not await a request inside a loop over a
//! `buffer_unordered` stream of requests to the same host: spawn the stream's requests as tasks.
//!
//! # The pace
//!
//! A Rate verdict pauses the whole host for the wait that it asks for. It also slows the host:
//! the layer measures how many requests were accepted between two bursts of refusals, stays just
//! under that, and then probes upward.
//!
//! Many sites refuse with a 5xx, a block or a reset instead. When those become common, the layer
//! slows down as an experiment. It keeps the lower rate or concurrency if the refusals stop, and
//! restores it if they continue. Meanwhile their verdicts have [`Scope::Pace`](crate::Scope::Pace).
//!
//! A quota that the site states in `RateLimit` or `X-RateLimit-*` headers is followed before any
//! refusal comes. A configured [`Limit::rate`] or [`Limit::concurrency`] is never exceeded.

mod admission;
mod body;
mod ceiling;
mod checkpoints;
mod detour;
mod failing_routes;
mod fleet;
mod gate;
mod host;
mod hosts;
mod lines;
mod news;
mod outcome;
mod pace;
mod service;
mod settings;
mod slot;
mod waiter;
mod window;

pub use self::{
    body::ResponseBody,
    ceiling::MinInterval,
    service::{HostLimit, HostLimitLayer, ResponseFuture},
    settings::Limit,
};
