//! A client whose request body is not `Clone`.

#[path = "../tests/support/mod.rs"]
mod support;

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use http::Request;
use http_body::Body as _;
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use support::{Reply, TestGateway, tls};
use tower::{Layer, ServiceExt};
use tower_egress::{BoxError, CopyFn, Egress, EgressLayer, GatewayClient, client::RustlsClient};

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
    });

    // A `BoxBody` can be read once, so only an empty one can be made again.
    // A request with any other gets one attempt, which is still judged.
    let layer = EgressLayer::new(server.login())
        .copy_body(|body: &Body| body.is_end_stream().then(Body::default));
    let api = Arc::new(Api {
        client: layer.layer(GatewayClient::rustls_with(tls::client())),
    });

    let download = Request::get("https://shop.test/").body(Body::default())?;
    let upload = Request::put("https://shop.test/").body(Full::from("a stream").boxed())?;
    for request in [download, upload] {
        let (api, method) = (api.clone(), request.method().clone());
        match tokio::spawn(async move { api.client.clone().oneshot(request).await }).await? {
            Ok(response) => println!("{method}: {}", response.status()),
            Err(error) => println!("{method}: {error}"),
        }
    }
    Ok(())
}
