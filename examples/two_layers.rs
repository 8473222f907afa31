//! Two layers around a hyper client that is already built, with no gateway.
//!
//! ```toml
//! [dependencies]
//! bytes = "1"
//! futures-util = "0.3"
//! http = "1"
//! http-body-util = "0.1"
//! hyper-util = { version = "0.1", features = ["client-legacy", "http1", "tokio"] }
//! tokio = { version = "1", features = ["full"] }
//! tower = { version = "0.5", features = ["util"] }
//! tower-egress = { version = "0.2", features = ["test-util"] }
//! ```

use bytes::Bytes;
use futures_util::future::try_join_all;
use http::Request;
use http_body_util::{BodyExt, Empty};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{ServiceBuilder, ServiceExt};
use tower_egress::{
    BoxError, HostLimitLayer, IdentityRetryLayer, Limit,
    test_util::{Mock, Reply},
};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let site = Mock::new(|hit| {
        if hit.number == 3 {
            Reply::status(503)
        } else {
            Reply::page().after(0.05)
        }
    });
    let url = format!("http://{}/", site.serve_http().await?);

    let hyper = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let client = ServiceBuilder::new()
        .layer(IdentityRetryLayer::new())
        .layer(HostLimitLayer::new().defaults(Limit::new().concurrency(2)))
        .service(hyper);

    let pages = try_join_all((0..10).map(async |_| {
        let request = Request::get(&url).body(Empty::new())?;
        let response = client.clone().oneshot(request).await?;
        Ok::<_, BoxError>(response.collect().await?.to_bytes())
    }))
    .await?;
    println!(
        "{} pages in {} requests, at most {} at once",
        pages.len(),
        site.count(),
        site.peak()
    );
    Ok(())
}
