//! Another gateway's username format:
//! `customer-U[-cc-US][-city-los_angeles][-sessid-ID-sesstime-MINUTES]`.
//!
//! ```toml
//! [dependencies]
//! bytes = "1"
//! http = "1"
//! http-body-util = "0.1"
//! tokio = { version = "1", features = ["full"] }
//! tower = { version = "0.5", features = ["util"] }
//! tower-egress = { version = "0.2", features = ["test-util"] }
//! ```

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Empty};
use tower::{Layer, ServiceExt};
use tower_egress::{
    BoxError, GatewayAuthLayer, Lease,
    test_util::{Reply, TestGateway},
};

/// A `[gateway]` table in a config file takes the same text. For a format that a template cannot
/// express, `Gateway::grammar` takes a function.
const USERNAME: &str = "customer-{account}[-cc-{country:upper}][-city-{city}][-sessid-{session}-sesstime-{ttl:minutes}]";

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = TestGateway::start(|hit| Reply::ok(hit.username.clone()))?;
    let gateway = server.login()?.username_template(USERNAME)?;
    let client = GatewayAuthLayer::new(gateway).layer(server.transport());

    for lease in [
        Lease::sticky("job-42").country("us").city("Los Angeles"),
        // The template has no ASN. Ignoring it would send the request from the wrong network.
        Lease::rotating().asn(7922),
    ] {
        let request = Request::get("https://shop.test/")
            .extension(lease)
            .body(Empty::<Bytes>::new())?;
        match client.clone().oneshot(request).await {
            Ok(response) => {
                let username = response.collect().await?.to_bytes();
                println!("the gateway saw {username:?}");
            }
            Err(error) => println!("{error}"),
        }
    }
    Ok(())
}
