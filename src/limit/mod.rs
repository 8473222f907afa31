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
//!
//! # The method
//!
//! Under a limit, the refusals stop when you slow down to what the site was accepting. Under noise,
//! such as a fifth of exits being blocked, the same share is refused at any pace.
//!
//! 1. **Watch.** Four kinds of refusal are counted separately: 503, other 5xx, blocks, and resets
//!    after sending. Each has an estimate of its *noise*: the share that is refused at any pace. An
//!    alarm is raised when a series of requests has more refusals than noise explains: on a quiet
//!    site, six in a row, or a smaller share for a second.
//! 2. **Step.** The pace is set to 95% of the rate that the site was accepting. Results of requests
//!    that were sent before the step are ignored, except that late answers raise the first pace that a
//!    429 sets.
//! 3. **Grow.** Each real answer raises the pace, slowly near the measured limit and quickly past it,
//!    until the next alarm. The first measurement includes the site's burst, so it is only a starting
//!    point, and is at least 1 a second.
//! 4. **Calibrate.** If refusals continue at a pace that should be safe, or two steps in a row each
//!    measure less than the one before, the host is limited to half the pace for 15 to 60 requests.
//!    What is refused then is noise. If there is more than was known, the steps are undone. A
//!    calibration lasts two minutes at most. High noise is recalibrated every 15 minutes, and when
//!    traffic shows much more of it.
//! 5. **Count slots.** If requests are refused only when a certain number of others are in flight, the
//!    limit is on concurrency. The layer keeps to that number, and tries one more after 10 s, then
//!    after twice as long each time, up to 160 s.
//!
//! A 429 needs no alarm: the first one causes a step. After that, an isolated 429 causes one only after
//! a period without refusals while the pace is in use, or once if it asks for a wait. On a site that is
//! known to send stray 429s, it never does so at a pace under the measured limit. Every wait is
//! obeyed.
//!
//! A measurement is trusted for a minute, and for up to four once it has been confirmed. A long
//! `Retry-After` adds up to three more. Then the pace grows fast, so no incident leaves a host slow for
//! long. A pace that is far above what is being sent is lifted.
//!
//! # Broken URLs
//!
//! A *cure* is an answer to the retry of a refusal. A broken URL is never cured, so only cures show that
//! the pace matters.
//!
//! - If refused requests are retried, a second step waits for the first cure, or for a surge of refusals.
//! - Refusals count as broken URLs' once more retries in a row have been refused than chance explains, while
//!   first attempts passed. So do those of a calibration with no cure. Their share is noise, and the steps
//!   that they caused are undone.
//! - Where that share is 5% or more, it masks a limit. A step then follows when far more answers than
//!   usual are cures. If cures go on in a calibration, they come from blocked exits, and the step is undone.
//! - Cures come late. So on such a host, once it has had one, the pace grows by at most 2% an answer, and
//!   not for 20 answers after each. That ends if they prove to come from blocked exits.
//!
//! # Refusals that are attributed to the pace
//!
//! Their verdicts have `Scope::Pace`. They do not count against a route that has worked. They retire at
//! most one sticky session for each step, so that an exit which is really blocked is still replaced. On
//! a site where many exits are blocked, a request that is blocked twice also gets a new one.
//!
//! Their retries count towards `max_attempts`, unless they timed out in a queue that the layer has since
//! shortened. They are free of the budget, with these exceptions:
//!
//! - On a host where no retry passes while other requests do, they need the budget.
//! - All need it during a calibration, and on a noisy site that is under its limit.
//! - At a pace under the first measurement, before any calibration, they draw on the budget but are
//!   made even if it is spent. The cause may be noise, or a measurement that was too high.
//!
//! It takes up to a second to measure a limit after its first refusals, and a fast site can refuse
//! many requests in that time. Those draw on the budget too, and are retried even if it is spent.
//!
//! Where broken URLs use up the budget, a request that is refused as they are is still retried while such
//! refusals are more common than usual, and soon after a cure. It gets its first retry while the host is
//! paced after a cure, and for 1,000 answers otherwise. One that is refused in another way gets its first
//! retry, and the others unless that way is common too.
//!
//! While a pace is being tested, a request that has failed twice waits, and others go first. Refusals
//! come in clusters, so after that it still waits for 15 answers in a row, or 60 if it has failed more.
//!
//! # When nothing passes
//!
//! The site's rate window is used up, or the site is down. Neither says anything about the pace. The
//! layer sends single probes, 0.5 s apart at first and 8 s apart in the end, and resumes when one is
//! answered. Each is the request that has failed least. If it had failed while others passed, its URL may
//! be broken, so the next follows in 0.2 s. After 65 s it is an outage: requests go one at a time, and
//! their failures open the route.
//!
//! A host that has never answered is held back for at most 5 s: until the requests in flight have
//! finished, and again once several are being retried. If none of them passes, its route opens as usual.
//! If its first answer comes on another route than the failures, it is not slowed.
//!
//! # What is not a limit
//!
//! | cause | how it is recognised | result |
//! | --- | --- | --- |
//! | one route | The host's other routes succeed meanwhile. | That route opens, and the host is not slowed. |
//! | one section of a site | After five failures in a row, requests from the back of the queue succeed. | The front of the queue gets one request in three, until it succeeds again. |
//! | one sticky exit | The failed requests were all in flight together. | Its session is retired. |
//! | one URL | Only its first failure is evidence. Its retries are not, unless retries pass on that host. | It uses up its attempts. |
//!
//! At the debug level, `pace mode changed` shows each stage of the method.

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
