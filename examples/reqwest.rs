//! reqwest as the transport.

#[path = "../tests/support/mod.rs"]
mod support;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use support::{Reply, TestGateway, script, tls};
use tower::{ServiceBuilder, ServiceExt};
use tower_egress::*;

/// A ready rustls config makes this cheap enough to do for every rotating request.
fn build(
    credentials: &Credentials,
    mut tls: rustls::ClientConfig,
) -> reqwest::Result<reqwest::Client> {
    tls.resumption = rustls::client::Resumption::in_memory_sessions(32);
    // `Proxy::all` fails on a bad URL, where `Proxy::custom` would go direct.
    let proxy = reqwest::Proxy::all(credentials.gateway().to_string())?;
    reqwest::Client::builder()
        .proxy(proxy.custom_http_auth(credentials.proxy_authorization().clone()))
        .tls_backend_preconfigured(tls)
        // Otherwise it would follow redirects and retry out of the layers' sight.
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .build()
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (server, tls) = (
        TestGateway::start(script([Reply::status(403)])),
        tls::client(),
    );

    let transport = GatewayClient::from_fn(move |tunnel| {
        let client = build(tunnel.credentials(), tls.clone()).map_err(|error| error.to_string());
        tower::service_fn(move |request: Request<Bytes>| {
            let client = client.clone();
            async move { Ok::<_, BoxError>(Response::from(client?.execute(request.try_into()?).await?)) }
        })
    });
    let client = ServiceBuilder::new()
        .layer(IdentityRetryLayer::new())
        .layer(HostLimitLayer::new())
        .layer(ClassifyLayer::new())
        .layer(GatewayAuthLayer::new(server.login()))
        .service(transport);

    let request = Request::get("https://shop.test/")
        .extension(Lease::sticky("job-42"))
        .body(Bytes::new())?;
    println!(
        "{:?}",
        client.oneshot(request).await?.collect().await?.to_bytes()
    );
    server
        .hits()
        .iter()
        .for_each(|hit| println!("the gateway saw {}", hit.username));
    Ok(())
}
