//! What one request has cost.

use std::sync::Arc;

use parking_lot::Mutex;

/// The bytes that the gateway bills for one request, over all of its attempts and redirects.
///
/// `GatewayAuthLayer` puts it in each response's extensions. It keeps counting while the body is
/// read, so read it last.
///
/// ```
/// use http_body_util::BodyExt;
/// use tower_egress::Bill;
///
/// # async fn run(response: http::Response<String>) -> Result<(), tower::BoxError> {
/// let (head, body) = response.into_parts();
/// let page = body.collect().await?.to_bytes();
/// let billed = head.extensions.get().map_or(0, Bill::bytes);
/// # Ok(()) }
/// ```
///
/// Requests that overlap on one HTTP/2 connection have the right total, but each byte is charged to
/// the latest of them. A dial that loses a race is charged to its request. With a transport that does
/// not count its bytes, they are estimated.
#[derive(Clone, Debug)]
pub struct Bill(Arc<Mutex<Totals>>);

#[derive(Debug)]
struct Totals {
    bytes: u64,
    /// `None` once a byte has had no price.
    cost: Option<f64>,
    tier: Option<Arc<str>>,
}

impl Bill {
    /// The bytes so far, in both directions, with those of CONNECT and TLS.
    pub fn bytes(&self) -> u64 {
        self.0.lock().bytes
    }

    /// What they have cost, if each tier that carried them has a
    /// [`price_per_gigabyte`](crate::Gateway::price_per_gigabyte).
    pub fn cost(&self) -> Option<f64> {
        self.0.lock().cost
    }

    /// The name of the [tier](crate::GatewayAuthLayer::tier) that served the response, if there are
    /// tiers. The dearest is `gateway`.
    pub fn tier(&self) -> Option<String> {
        self.0.lock().tier.as_deref().map(str::to_owned)
    }

    pub(crate) fn new() -> Self {
        Self(Arc::new(Mutex::new(Totals {
            bytes: 0,
            cost: Some(0.0),
            tier: None,
        })))
    }

    pub(crate) fn add(&self, bytes: u64, cost: Option<f64>) {
        let mut totals = self.0.lock();
        totals.bytes = totals.bytes.saturating_add(bytes);
        totals.cost = totals.cost.zip(cost).map(|(before, more)| before + more);
    }

    pub(crate) fn set_tier(&self, tier: Option<Arc<str>>) {
        self.0.lock().tier = tier;
    }
}
