//! What one request has cost.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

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
pub struct Bill(Arc<AtomicU64>);

impl Bill {
    /// The bytes so far, in both directions, with those of CONNECT and TLS.
    pub fn bytes(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    pub(crate) fn add(&self, bytes: u64) {
        let add = |total: u64| Some(total.saturating_add(bytes));
        self.0.fetch_update(Relaxed, Relaxed, add).ok();
    }
}
