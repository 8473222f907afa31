//! The gateway's reply to CONNECT.

use std::sync::Arc;

use http::HeaderMap;

/// The gateway's reply to the CONNECT that opened a response's tunnel. It is in the response's
/// extensions.
///
/// Some gateways name the exit in it. An `http://` request has no tunnel, and so no reply.
///
/// ```
/// use tower_egress::client::ConnectReply;
///
/// # let response = http::Response::new(());
/// let reply = response.extensions().get::<ConnectReply>();
/// let address = reply.and_then(|reply| reply.headers().get("x-proxy-exit-ip"));
/// ```
#[derive(Clone, Debug)]
pub struct ConnectReply(pub(super) Arc<HeaderMap>);

impl ConnectReply {
    /// The reply's headers.
    pub fn headers(&self) -> &HeaderMap {
        &self.0
    }
}
