//! Diagnoses whether a failure comes from the route, the site or the gateway.
//!
//! ```
//! use tower_egress::{Lease, Rules, canary::{Canary, Diagnosis}};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! # let client = tower::service_fn(async |request: http::Request<String>| {
//! #     let german = request.extensions().get().and_then(Lease::get_country) == Some("de");
//! #     http::Response::builder().status(if german { 403 } else { 200 }).body(())
//! # });
//! // The reference here is the same client, from another country.
//! let canary = Canary::new(client.clone(), client).reference_lease(Lease::rotating().country("us"));
//! let request = http::Request::get("https://shop.example/robots.txt")
//!     .extension(Lease::rotating().country("de"))
//!     .extension(Rules::none()) // the rules for the host's pages would take this file for a block
//!     .body(())?;
//! let report = canary.check(request).await?;
//! assert_eq!(report.diagnosis(), Diagnosis::RouteDegraded);
//! # Ok(()) }
//! ```
//!
//! A canary's request is tried once, bypasses an open circuit breaker, does not affect the route's
//! health, and is never parked. It does obey the host's limits and pauses. It is sent from your own
//! address only if the canary's reference is a direct client.

use std::future::poll_fn;

use http::{Request, Response};
use tower_service::Service;

use crate::{
    Attempt, BoxError, Class, Error, ErrorKind, Lease, Party, Scope, Verdict,
    attempt::marks::CanaryMark, util,
};

/// Fetches one cheap URL through a route and through a reference client. See the [module
/// docs](self).
#[derive(Clone, Debug)]
#[must_use]
pub struct Canary<S, R> {
    client: S,
    reference: R,
    reference_lease: Option<Lease>,
}

/// Where a failure lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Diagnosis {
    /// The route returns the page.
    Healthy,
    /// The reference returns the page, and the route does not.
    RouteDegraded,
    /// Neither returns the page.
    TargetDown,
    /// The gateway cannot be reached, or refuses the account.
    GatewayDown,
}

/// What a canary found.
#[derive(Clone, Debug)]
pub struct Report {
    diagnosis: Diagnosis,
    route: Verdict,
    reference: Option<Verdict>,
}

impl Report {
    /// Where the failure lies, if there is one.
    pub fn diagnosis(&self) -> Diagnosis {
        self.diagnosis
    }

    /// The result of the request through the route.
    pub fn route(&self) -> &Verdict {
        &self.route
    }

    /// The result of the request through the reference, which is sent only if needed.
    pub fn reference(&self) -> Option<&Verdict> {
        self.reference.as_ref()
    }
}

impl<S, R> Canary<S, R> {
    /// Checks routes of `client` against `reference`: a direct client, another gateway, or the
    /// same client with a [`reference_lease`](Self::reference_lease).
    ///
    /// Both should have a timeout, such as `ClassifyLayer`'s.
    pub fn new(client: S, reference: R) -> Self {
        Self {
            client,
            reference,
            reference_lease: None,
        }
    }

    /// The lease of the reference's requests. By default they have none.
    pub fn reference_lease(mut self, lease: Lease) -> Self {
        self.reference_lease = Some(lease);
        self
    }

    /// Sends `request`, whose [`Lease`] names the route. If that fails, the reference sends it too,
    /// with the same headers and rules and its own lease.
    ///
    /// # Errors
    ///
    /// A local error, such as a bad lease or a full queue, says nothing about the route, and is
    /// returned.
    pub async fn check<B, Body, RefBody>(&self, mut request: Request<()>) -> Result<Report, Error>
    where
        S: Service<Request<B>, Response = Response<Body>, Error: Into<BoxError>> + Clone,
        R: Service<Request<B>, Response = Response<RefBody>, Error: Into<BoxError>> + Clone,
        B: Default,
    {
        request.extensions_mut().insert(CanaryMark);
        let (route, gateway_down) = fetch(self.client.clone(), request.clone()).await?;
        if route.class == Class::Ok || gateway_down {
            let diagnosis = if gateway_down {
                Diagnosis::GatewayDown
            } else {
                Diagnosis::Healthy
            };
            return Ok(Report {
                diagnosis,
                route,
                reference: None,
            });
        }
        match self.reference_lease.clone() {
            Some(lease) => request.extensions_mut().insert(lease),
            None => request.extensions_mut().remove::<Lease>(),
        };
        let (reference, gateway_down) = fetch(self.reference.clone(), request).await?;
        let diagnosis = match reference.class {
            Class::Ok => Diagnosis::RouteDegraded,
            _ if gateway_down => Diagnosis::GatewayDown,
            _ => Diagnosis::TargetDown,
        };
        Ok(Report {
            diagnosis,
            route,
            reference: Some(reference),
        })
    }
}

/// The verdict, and whether it shows the gateway to be down.
async fn fetch<S, B, Body>(mut client: S, request: Request<()>) -> Result<(Verdict, bool), Error>
where
    S: Service<Request<B>, Response = Response<Body>, Error: Into<BoxError>>,
    B: Default,
{
    let mut request = request.map(|()| B::default());
    let attempt = Attempt::of(&mut request);
    poll_fn(|cx| util::poll_ready(&mut client, cx)).await?;
    let mut result = client.call(request).await.map_err(Error::new);
    let verdict = attempt.conclude(&mut result);
    let Err(error) = result else {
        return Ok((verdict, false));
    };
    if verdict.party == Party::Local {
        return Err(error);
    }
    let unreachable = verdict.scope == Scope::Gateway && verdict.status.is_none();
    let gateway_down = unreachable || error.kind() == ErrorKind::Gateway;
    Ok((verdict, gateway_down))
}
