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
//! tower-egress = { version = "0.1.1", features = ["test-util"] }
//! ```

use std::fmt::Write;

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Empty};
use tower::{Layer, ServiceExt};
use tower_egress::{
    BoxError, GatewayAuthLayer, Lease,
    auth::Login,
    test_util::{Reply, TestGateway},
};

fn grammar(login: &Login<'_>) -> Result<(String, String), BoxError> {
    let lease = login.lease();
    let mut username = format!("customer-{}", login.account());
    if lease.get_asn().is_some() || lease.get_region().is_some() {
        // Ignoring it would send the request from somewhere that was not asked for.
        return Err("this grammar has no ASN or region".into());
    }
    if let Some(country) = lease.get_country() {
        write!(username, "-cc-{}", country.to_uppercase())?;
    }
    if let Some(city) = login.city_slug() {
        write!(username, "-city-{city}")?;
    }
    if let Some((id, ttl)) = login.session().zip(lease.get_ttl()) {
        write!(
            username,
            "-sessid-{id}-sesstime-{}",
            ttl.as_secs().div_ceil(60)
        )?;
    }
    Ok((username, login.expose_password().to_owned()))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = TestGateway::start(|hit| Reply::ok(hit.username.clone()))?;
    let client = GatewayAuthLayer::new(server.login()?.grammar(grammar)).layer(server.transport());

    for lease in [
        Lease::sticky("job-42").country("us").city("Los Angeles"),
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
