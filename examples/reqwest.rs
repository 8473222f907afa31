//! An existing reqwest crawler on the stack, with no change to its `client.get(url).send()`.
//!
//! ```toml
//! [dependencies]
//! reqwest = "0.13"
//! reqwest-middleware = "0.5"
//! rustls = { version = "0.23", default-features = false }
//! tokio = { version = "1", features = ["full"] }
//! tower = "0.5"
//! tower-egress = { version = "0.1.1", features = ["reqwest-middleware", "test-util"] }
//! ```

use std::time::Duration;

use reqwest_middleware::ClientBuilder;
use tower::Layer;
use tower_egress::{
    BoxError, EgressLayer, GatewayClient, Lease, Verdict,
    middleware::{EgressMiddleware, egress_error},
    test_util::{Reply, TestGateway, script},
};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let replies = [Reply::status(403), Reply::page(), Reply::status(404)];
    let server = TestGateway::start(script(replies))?;

    // With a ready rustls config, a client is cheap enough to build for every rotating request.
    let tls = server.certificate().client_config();
    let unused = reqwest::Client::builder().tls_backend_preconfigured(tls.clone());
    let transport = GatewayClient::reqwest(move |builder| {
        // A TLS session that two exits share tells the site that they are one client.
        let mut tls = tls.clone();
        tls.resumption = rustls::client::Resumption::in_memory_sessions(32);
        builder
            .user_agent("acme-crawler/1.0")
            .tls_backend_preconfigured(tls)
    })?;
    let stack = EgressLayer::new(server.login()?).layer(transport);
    let client = ClientBuilder::new(unused.build()?)
        .with(EgressMiddleware::new(stack))
        .build();

    for url in ["https://shop.test/", "https://shop.test/gone"] {
        let request = client.get(url).timeout(Duration::from_secs(30));
        match request.with_extension(Lease::sticky("job-42")).send().await {
            Ok(response) => {
                let attempt = response.extensions().get().map(Verdict::attempt);
                println!("{} at attempt {attempt:?}", response.url());
                println!("{}", response.text().await?);
            }
            Err(error) => match egress_error(&error) {
                Some(ours) => println!("{url} failed as {}: {ours}", ours.kind()),
                None => return Err(error.into()),
            },
        }
    }
    for hit in server.hits() {
        println!("the gateway saw {}", hit.username);
    }
    Ok(())
}
