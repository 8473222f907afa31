//! reqwest as the transport.
//!
//! ```toml
//! [dependencies]
//! bytes = "1"
//! http = "1"
//! http-body-util = "0.1"
//! reqwest = { version = "0.13", default-features = false, features = ["rustls-no-provider"] }
//! rustls = { version = "0.23", default-features = false }
//! tokio = { version = "1", features = ["full"] }
//! tower = { version = "0.5", features = ["util"] }
//! tower-egress = { version = "0.1.1", features = ["test-util"] }
//! ```

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use tower::{ServiceBuilder, ServiceExt};
use tower_egress::{
    BoxError, ClassifyLayer, Credentials, GatewayAuthLayer, GatewayClient, HostLimitLayer,
    IdentityRetryLayer, Lease,
    test_util::{Reply, TestGateway, script},
};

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
    let server = TestGateway::start(script([Reply::status(403)]))?;
    let tls = server.certificate().client_config();

    let transport = GatewayClient::from_fn(move |tunnel| {
        let client = build(tunnel.credentials(), tls.clone()).map_err(|error| error.to_string());
        tower::service_fn(move |request: Request<Bytes>| {
            let client = client.clone();
            async move {
                let response = client?.execute(request.try_into()?).await;
                // reqwest's error holds the URL, and so any secret in its query.
                let response = response.map_err(reqwest::Error::without_url)?;
                Ok::<_, BoxError>(Response::from(response))
            }
        })
    });
    let client = ServiceBuilder::new()
        .layer(IdentityRetryLayer::new())
        .layer(HostLimitLayer::new())
        .layer(ClassifyLayer::new())
        .layer(GatewayAuthLayer::new(server.login()?))
        .service(transport);

    let request = Request::get("https://shop.test/")
        .extension(Lease::sticky("job-42"))
        .body(Bytes::new())?;
    let page = client.oneshot(request).await?.collect().await?.to_bytes();
    println!("{page:?}");
    for hit in server.hits() {
        println!("the gateway saw {}", hit.username);
    }
    Ok(())
}
