//! An existing reqwest crawler on the stack, with no change to its `client.get(url).send()`.
//!
//! ```toml
//! [dependencies]
//! reqwest = "0.13"
//! reqwest-middleware = "0.5"
//! tokio = { version = "1", features = ["full"] }
//! tower = "0.5"
//! tower-egress = { version = "0.2", features = ["reqwest-middleware", "reqwest-rustls", "test-util"] }
//! ```

use std::time::Duration;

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
    let transport =
        GatewayClient::reqwest_with_tls(tls, |builder| builder.user_agent("acme-crawler/1.0"))?;
    let stack = EgressLayer::new(server.login()?).layer(transport);
    let client = EgressMiddleware::new(stack).into_client()?;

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
