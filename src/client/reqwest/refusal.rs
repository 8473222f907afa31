//! Finds out why the gateway refused a CONNECT.
//!
//! reqwest reports every status but 407 as "unsuccessful". A spent account, a barred host and a
//! missing exit would look the same, and all of them would count against the site's route.

use std::time::Duration;

use http::{StatusCode, Uri};
use hyper_util::client::legacy::connect::HttpConnector;
use tokio::time::{Instant, timeout_at};

use crate::{
    Credentials, Error,
    client::connect::{connect, reach},
    util::time::later,
    verdict::failure,
};

/// Whether the gateway refused a CONNECT with a status that reqwest has dropped.
pub(super) fn is_unexplained(error: &reqwest::Error) -> bool {
    failure::chain(error).any(|cause| cause.to_string() == "tunnel error: unsuccessful")
}

/// Sends the same CONNECT again, and returns the refusal if there is one. A tunnel that opens is
/// closed unused. An `https://` gateway is not asked, since its TLS settings are reqwest's.
pub(super) async fn ask_again(
    credentials: &Credentials,
    target: &Uri,
    timeout: Duration,
) -> Option<Error> {
    let asking = async {
        let gateway = credentials.gateway().clone();
        let mut stream = reach(&mut HttpConnector::new(), gateway).await.ok()?;
        let authorization = credentials.proxy_authorization();
        connect(stream.inner_mut(), target, authorization)
            .await
            .err()
    };
    let deadline = later(Instant::now(), timeout);
    let refusal = timeout_at(deadline, asking).await.ok()??;
    let status = refusal.status()?;
    tracing::debug!(target: "tower_egress", status = status.as_u16(), "a refused CONNECT was repeated");
    // reqwest would have reported a 407, so this is not the answer that it got.
    (status != StatusCode::PROXY_AUTHENTICATION_REQUIRED).then_some(refusal)
}
