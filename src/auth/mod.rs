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
//! | the gateway | requests |
//! | --- | --- |
//! | is down | wait while one probes it, for [`Gateway::wait_for_gateway`] |
//! | is full | queue under the limit, which hosts share fairly |
//! | bars a host or lease | that use it fail with [`Reason::Barred`](crate::Reason::Barred) |
//! | refuses the account | fail at once with [`ErrorKind::Gateway`](crate::ErrorKind::Gateway) |
//!
//! A failure that is not confirmed yet has the kind [`Transport`](crate::ErrorKind::Transport).
//! `IdentityRetryLayer` sends such a request again, and counts no attempt for it.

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
};
pub use crate::gateway::{
    address::Gateway,
    cause::Meaning,
    login::Login,
    password::Password,
    status::{GatewayState, GatewayStatus},
};
pub use crate::util::secret::is_credential;
