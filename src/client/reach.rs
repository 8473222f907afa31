//! Calls the connector that reaches the gateway.

use std::future::poll_fn;

use http::Uri;
use tower_service::Service;

use crate::BoxError;

/// Makes a connector ready, and calls it.
pub(super) async fn reach<C>(connector: &mut C, target: Uri) -> Result<C::Response, BoxError>
where
    C: Service<Uri, Error: Into<BoxError>>,
{
    let ready = poll_fn(|cx| connector.poll_ready(cx).map_err(Into::into));
    ready.await?;
    connector.call(target).await.map_err(Into::into)
}
