//! A second gateway's grammar: `customer-U[-cc-US][-city-los_angeles][-sessid-ID-sesstime-MINUTES]`.

#[path = "../tests/support/mod.rs"]
mod support;

use std::fmt::Write;

use support::{Reply, TestGateway, fetch, leased};
use tower::Layer;
use tower_egress::{BoxError, GatewayAuthLayer, Lease, auth::Login};

fn grammar(login: &Login<'_>) -> Result<(String, String), BoxError> {
    let (lease, mut username) = (login.lease(), format!("customer-{}", login.account()));
    if lease.get_asn().is_some() || lease.get_region().is_some() {
        // Leaving it out would send the request from somewhere that was not asked for.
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
async fn main() {
    let server = TestGateway::start(|hit| Reply::ok(hit.username.clone()));
    let client = GatewayAuthLayer::new(server.login().grammar(grammar)).layer(server.transport());

    for lease in [
        Lease::sticky("job-42").country("us").city("Los Angeles"),
        Lease::rotating().asn(7922),
    ] {
        match fetch(&client, leased("https://shop.test/", lease)).await {
            Ok(response) => println!("the gateway saw {:?}", response.body()),
            Err(error) => println!("{error}"),
        }
    }
}
