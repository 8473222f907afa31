//! Your own hyper client and body type, through the gateway, in a struct that tasks share.
//!
//! ```toml
//! [dependencies]
//! bytes = "1"
//! http = "1"
//! http-body-util = "0.1"
//! hyper-rustls = { version = "0.27", default-features = false }
//! hyper-util = { version = "0.1", features = ["client-legacy", "http1", "tokio"] }
//! rustls = { version = "0.23", default-features = false }
//! tokio = { version = "1", features = ["full"] }
//! tower = { version = "0.5", features = ["util"] }
//! tower-egress = { version = "0.2", features = ["test-util"] }
//! ```

use std::sync::Arc;

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper_rustls::HttpsConnector;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{Layer, ServiceExt};
use tower_egress::{
    BoxError, Egress, EgressLayer, GatewayClient, Lease,
    client::Tunnel,
    test_util::{Reply, TestGateway, script},
};

/// The client that you had, with `Tunnel` where `HttpConnector` was.
type MyClient = Client<HttpsConnector<Tunnel>, Full<Bytes>>;

struct Crawler {
    client: Egress<GatewayClient<MyClient>>,
}

impl Crawler {
    async fn page(&self, url: &str, lease: Lease) -> Result<Bytes, BoxError> {
        let request = Request::get(url).extension(lease).body(Full::default())?;
        let response = self.client.clone().oneshot(request).await?;
        Ok(response.collect().await?.to_bytes())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = TestGateway::start(script([Reply::status(403)]))?;

    let builder = Client::builder(TokioExecutor::new());
    let tls = server.certificate().client_config();
    let transport = GatewayClient::from_fn(move |tunnel| {
        // Each identity gets its own TLS sessions, or the site could link its exits.
        let mut tls = tls.clone();
        tls.resumption = rustls::client::Resumption::in_memory_sessions(32);
        builder.build(HttpsConnector::from((tunnel, tls)))
    });
    let crawler = Arc::new(Crawler {
        client: EgressLayer::new(server.login()?).layer(transport),
    });

    let tasks = ["de", "us", "jp"].map(|country| {
        let crawler = crawler.clone();
        let lease = Lease::sticky(country).country(country);
        tokio::spawn(async move { crawler.page("https://shop.test/", lease).await })
    });
    for task in tasks {
        println!("{:?}", task.await??);
    }
    Ok(())
}
