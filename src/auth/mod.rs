//! Turns each request's [`Lease`](crate::Lease) into gateway credentials.
//!
//! ```
//! use tower::ServiceBuilder;
//! use tower_egress::{Credentials, Gateway, GatewayAuthLayer, Lease};
//! # use tower::ServiceExt;
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! let gateway = Gateway::new("http://gateway.example:8000", "acme", "secret")?;
//! let client = ServiceBuilder::new()
//!     .layer(GatewayAuthLayer::new(gateway))
//!     // `GatewayClient` goes here. This stand-in answers with the username.
//!     .service_fn(async |mut request: http::Request<()>| {
//!         let credentials = Credentials::take(&mut request).ok_or("no credentials")?;
//!         Ok::<_, &str>(http::Response::new(credentials.username().to_owned()))
//!     });
//!
//! let lease = Lease::rotating().country("br").city("São Paulo");
//! let request = http::Request::get("https://shop.example/").extension(lease).body(())?;
//! assert_eq!(client.oneshot(request).await?.body(), "customer-acme-country-br-city-sao_paulo");
//! # Ok(()) }
//! ```
//!
//! The username has Shifter's format by default:
//! `customer-ACCOUNT[-country-cc][-region-x][-city-x][-asn-N][-sid-ID-ttl-SECONDS][-strict-true]`.
//! For another gateway, see [`Gateway::username_template`] and [`Gateway::grammar`].
//!
//! # Headers and cookies
//!
//! A [`Profile`] adds headers to a host's requests, and gives each sticky or pooled exit a cookie
//! jar. A cookie is only ever sent from the exit that received it.
//!
//! # It fails closed
//!
//! This layer goes last, directly above `GatewayClient` or a transport that calls
//! [`Credentials::take`](crate::Credentials::take). Until then the request's URI has no scheme or
//! host, so an ordinary client refuses it before any I/O, and the result is a
//! [`Config`](crate::ErrorKind::Config) error. A `Proxy-Authorization` header on the request is
//! removed, since over https it would reach the site.
//!
//! # The gateway's own answers
//!
//! When the gateway responds instead of the site, the result is an error whose verdict says
//! [`Party::Gateway`](crate::Party::Gateway). After a 407 the [`Password`]'s source is read again.
//! If the password has changed, the error is Transient. This layer never sends a request twice.
//!
//! # The account's state
//!
//! All services of one layer share a [`GatewayState`], which is inferred from the outcomes of their
//! dials, whatever statuses the gateway uses.
//!
//! | state | evidence | then |
//! | --- | --- | --- |
//! | `down` | Four dials in a row and a probe get no answer. | Requests wait while probes are sent one at a time, at most 2 s apart, or 5 s if dials hang. After `wait_for_gateway`, they fail with the kind `Gateway`. A gateway that has never worked is not waited for. |
//! | `full` | Four dials in a row are refused while other connections are open, and a later one succeeds. | Requests queue under the limit. |
//! | `barring` | One host or lease is refused three times over a second, while others are served, or before it ever was. | Its requests are `Exhausted`, with the reason `Barred`, and parked. An `https://` host is dialled again after 5 s. |
//! | `refused` | Four dials in a row and four probes, over about 4 s, are refused; or the first login is. | Requests fail at once with the kind `Gateway`, until the password changes or a probe passes. Probes are 2 to 15 s apart. |
//! | `no_exits` | Twenty 5xx, with no success between. | Each is an ordinary failed attempt, and counts against the session and the route. |
//! | `spent` | `max_bytes` is reached, or a worker's share of it while Redis is lost. | Requests fail at once with the kind `Gateway`. |
//!
//! - A waiting request keeps its `deadline`, and its `timeout` does not run. It holds none of its
//!   host's slots, so requests that can get through go first: another worker's, a session's with a tunnel
//!   open, or one on a service with another gateway.
//! - It takes a slot before it is sent. If that takes over a second while others need its gateway
//!   connection, it releases that, and its patience doubles. If the host is paused, it releases it at once.
//!   A request that a layer below the limiter sends twice keeps its slot throughout.
//! - Until the login has worked, or 2 s have passed, at most 8 dials are under way.
//! - A gateway's refusal is never `Terminal`. Its error has the gateway's reason phrase and error
//!   headers, with the password hidden.
//! - If a connection ends before its first byte, `GatewayClient` sends `OPTIONS *`, with no login, on a
//!   new one. If the gateway answers, the exit is blamed; otherwise the gateway is.
//! - A request that is on the wire when the gateway dies sees a reset, and is retried as after any other.
//! - Each process keeps its own state. A fleet shares only what is spent, and each host's tier.
//!
//! A failure that is not confirmed yet has the kind [`Transport`](crate::ErrorKind::Transport).
//! `IdentityRetryLayer` sends such a request again, and counts no attempt for it.
//!
//! # Gateway errors and site errors
//!
//! The reply to CONNECT is always the gateway's. On `http://`, an error is the gateway's if it has:
//!
//! - the status 407, or a non-standard status that `status` names;
//! - a header in `error_headers`, or one of Bright Data's, SOAX's, Squid's, Webshare's or Zyte's;
//! - a `Proxy-Status` whose last member has an `error`, unless that or another header names a CDN;
//! - `X-Error-Message` or `X-Error-Description`, which sites use too, so not with 400, 401, 403, 404,
//!   405, 409, 410, 422 or 429, unless `error_headers` names it.
//!
//! An unmarked 502, 504 or 590 to 599 is the site's, but counts against a sticky session too.
//!
//! # Connections
//!
//! `max_connections` bounds a process's connections across hosts, idle ones included. Without it, the
//! limit is learned from the gateway's refusals, or from running out of file descriptors. A learned
//! limit is tested after 1 s, and then less often, up to every 30 s. It is dropped if it is not reached
//! again for a minute.
//!
//! The host with the fewest connections gets the next one. When requests are waiting, sticky sessions
//! close their idle connections, and busy ones after 2 s. With a transport that does not connect
//! through a `Tunnel`, a request counts as a connection until its response's head arrives.
//!
//! # Bad certificates
//!
//! An exit can intercept TLS. So `IdentityRetryLayer` tries a request that meets a bad certificate on
//! another exit, and a sticky session is retired. It is `Terminal` when two exits agree, or four if the
//! site has shown a good certificate before. Later requests to that site are then `Terminal` on their
//! first attempt. Unlike other `Terminal` errors, these are parked, since a certificate can be replaced.
//! Verification is never relaxed, and nothing is sent through such an exit.
//!
//! When several hosts in a row show bad certificates, with no good one between, the likely cause is the
//! gateway or your roots. The error then has the kind `Gateway`, which stops the job.
//!
//! | hosts | how many in a row |
//! | --- | --- |
//! | that had shown a good certificate | 3 |
//! | any, before any host has shown a good one | 5 |
//! | any, otherwise | 20 |
//!
//! # Spending
//!
//! `max_bytes` is checked before each dial, read and write. Once it is reached, requests fail with the
//! kind `Gateway` and are parked, and bodies that are streaming fail. The gateway also bills what it
//! has sent and we have not read, so the overshoot is at most, for each open connection, the rest of
//! its response or its socket buffers, whichever is less. On Linux those can reach about 10 MB in a
//! fast download.
//!
//! With `share`, the cap is the fleet's. Each worker reports after a hundredth of the cap or 1 MB,
//! whichever is less, and learns the total from the reply. So a fleet can overshoot by twice that, and
//! one round trip's traffic, for each worker. The count lasts until no worker has added to it for a day:
//! give a new job a new prefix.
//!
//! While Redis is lost, a worker may spend its share of what was left when it last read the total: an
//! equal part among the workers that had spent anything in the minute before. Then its requests fail
//! with the kind `Gateway`, and the error names Redis. When Redis is back, it reports its bytes and
//! continues under the fleet's cap.
//!
//! A transport that does not count its bytes is billed by estimate: each response's head and
//! `Content-Length`. A body of unknown length counts by its bytes on the wire, before `DecodeLayer`
//! decodes it. A rotating `https://` request adds 7 KB for its handshake. That omits the request and a
//! session's handshakes, so set the cap lower.
//!
//! # Sessions
//!
//! A session's id is a hash of its name and generation, the same in every process and release. A block
//! increments the generation, and so changes the exit. A pooled lease is written as a sticky one, with a
//! random id. A country that is not an ISO 3166 code, or a place with no ASCII form, is a `Config` error
//! before any I/O.
//!
//! # What a gateway's error counts against
//!
//! An error from the gateway never pauses the host, counts as a block, or marks a URL as dead. Its
//! meaning is inferred from other dials.
//!
//! | the gateway | counts against | the request |
//! | --- | --- | --- |
//! | is down or full, or fails in a way that is not yet explained | nothing | is sent again, with no attempt counted |
//! | has never been reached | nothing | is Transient, and spends no retry budget |
//! | has no exit: 408, 410, 465, 490, or a 5xx | the route and the session | is Transient |
//! | bars its host or lease | nothing | is `Exhausted`, with the reason `Barred` |
//! | refuses the account, or stays down | nothing | fails with the kind `Gateway` |
//!
//! # Pools
//!
//! - A session has one request at a time. Those that have served a page are lent first, in turn, and a
//!   retry waits up to 2 s for one.
//! - The pool grows with demand. With `HostLimitLayer` and `GatewayClient`, a new session dials before
//!   it takes a slot.
//! - A session is replaced when it is blocked, fails, nears its ttl or reaches `max_uses` (50). A Rate
//!   verdict replaces nothing, and the host's pace covers the whole pool, so a pool evades no rate limit.
//! - While the pool has a session that has served a page, a block on a new one spends no retry budget and
//!   does not count against the route.
//! - A flow on a pooled lease keeps one session until it ends.
//! - Session ids are random, so two workers never share one.
//!
//! # Cookie jars
//!
//! - A jar holds 180 cookies and 32 KiB for each site, and 3,000 and 1 MiB in all. A cookie can have
//!   4,096 bytes. `Secure` and `HttpOnly` cookies are evicted last, and otherwise the least recently used.
//! - As in RFC 6265bis, no site can set a cookie for a public suffix, and `http://` cannot replace a
//!   `Secure` one.
//! - A session with a jar is retired 20 s before its ttl, or a tenth of the ttl if that is less, so
//!   that a slow dial cannot send its cookies from the next exit.
//!
//! The first place in which a session's name is seen keeps its `SessionId`, and a fleet agrees on which that is.

mod admission;
mod authorizer;
mod certificates;
mod chooser;
mod exchange;
mod preview;
mod profile;
mod service;
pub(crate) mod set_up;
pub(crate) mod tiers;
mod visit;

pub use self::{
    preview::{Preview, Previewer},
    profile::Profile,
    service::{GatewayAuth, GatewayAuthLayer, ResponseFuture},
    visit::CrossOrigin,
};
pub use crate::gateway::{
    address::Gateway,
    cause::Meaning,
    login::Login,
    password::Password,
    status::{GatewayState, GatewayStatus},
};
pub use crate::util::secret::is_credential;
