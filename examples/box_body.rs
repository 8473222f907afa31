//! A client whose request body is not `Clone`.
//!
//! ```toml
//! [dependencies]
//! bytes = "1"
//! http = "1"
//! http-body = "1"
//! http-body-util = "0.1"
//! tokio = { version = "1", features = ["full"] }
//! tower = { version = "0.5", features = ["util"] }
//! tower-egress = { version = "0.2", features = ["test-util"] }
//! ```

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use http::Request;
use http_body::Body as _;
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use tower::{Layer, ServiceExt};
use tower_egress::{
    BoxError, CopyFn, Egress, EgressLayer, GatewayClient,
    client::RustlsClient,
    test_util::{Reply, TestGateway},
};

type Body = BoxBody<Bytes, Infallible>;

struct Api {
    client: Egress<GatewayClient<RustlsClient<Body>>, CopyFn<Body>>,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = TestGateway::start(|hit| {
        if hit.number % 2 == 0 {
            Reply::status(503)
        } else {
            Reply::page()
        }
    })?;

    // A `BoxBody` can be read once, so only an empty one can be copied.
    // A request with any other body gets one attempt, which is still judged.
    let layer = EgressLayer::new(server.login()?)
        .copy_body(|body: &Body| body.is_end_stream().then(Body::default));
    let api = Arc::new(Api {
        client: layer.layer(server.transport()),
    });

    let download = Request::get("https://shop.test/").body(Body::default())?;
    let upload = Request::put("https://shop.test/").body(Full::from("a stream").boxed())?;
    for request in [download, upload] {
        let api = api.clone();
        let method = request.method().clone();
        let task = tokio::spawn(async move { api.client.clone().oneshot(request).await });
        match task.await? {
            Ok(response) => println!("{method}: {}", response.status()),
            Err(error) => println!("{method}: {error}"),
        }
    }
    Ok(())
}
