//! Serves the metrics of a small crawl to Prometheus.
//!
//! With an address, such as `127.0.0.1:9000`, it keeps crawling and serving. With none, it scrapes
//! itself once and prints what it got.
//!
//! ```toml
//! [dependencies]
//! bytes = "1"
//! http = "1"
//! http-body-util = "0.1"
//! hyper = { version = "1", features = ["http1", "server"] }
//! hyper-util = { version = "0.1", features = ["client-legacy", "http1", "tokio"] }
//! metrics-exporter-prometheus = { version = "0.19", default-features = false }
//! tokio = { version = "1", features = ["full"] }
//! tower = { version = "0.5", features = ["util"] }
//! tower-egress = { version = "0.2", features = ["metrics", "test-util"] }
//! ```

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
};
use metrics_exporter_prometheus::PrometheusBuilder;
use tower::{Layer, ServiceExt};
use tower_egress::{
    BoxError, EgressLayer, Lease,
    test_util::{Reply, TestGateway},
};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    // With buckets, the latency is a histogram that can be summed over workers.
    let buckets = [0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0];
    let recorder = PrometheusBuilder::new()
        .set_buckets(&buckets)?
        .install_recorder()?;
    let address = std::env::args().nth(1);
    let listener =
        tokio::net::TcpListener::bind(address.as_deref().unwrap_or("127.0.0.1:0")).await?;
    let url = format!("http://{}/metrics", listener.local_addr()?);
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let recorder = recorder.clone();
            let scrape = service_fn(move |_| {
                std::future::ready(Ok::<_, Infallible>(Response::new(recorder.render())))
            });
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), scrape));
        }
    });

    let server = TestGateway::start(|hit| {
        if hit.number % 10 == 3 {
            Reply::status(403)
        } else {
            Reply::page()
        }
    })?
    .without_log();
    let client = EgressLayer::new(server.login()?).layer(server.transport());
    let pages = if address.is_some() { u64::MAX } else { 10 };
    for _ in 0..pages {
        let request = Request::get("https://shop.test/")
            .extension(Lease::rotating().country("de"))
            .body(Empty::<Bytes>::new())?;
        client.clone().oneshot(request).await?.collect().await?;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }

    let scraper = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let response = scraper.get(url.parse()?).await?;
    let metrics = response.collect().await?.to_bytes();
    print!("{}", String::from_utf8_lossy(&metrics));
    Ok(())
}
