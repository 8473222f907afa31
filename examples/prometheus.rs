//! Serves the figures of a small crawl to Prometheus.
//!
//! With an address, such as `127.0.0.1:9000`, it keeps crawling and serving. With none, it scrapes
//! itself once and prints what it got.

#[path = "../tests/support/mod.rs"]
mod support;

use std::convert::Infallible;

use http::Response;
use http_body_util::BodyExt;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
};
use metrics_exporter_prometheus::PrometheusBuilder;
use support::{Reply, TestGateway, fetch, get, leased, secs};
use tower::Layer;
use tower_egress::{BoxError, EgressLayer, Lease};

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
    })
    .without_log();
    let client = EgressLayer::new(server.login()).layer(server.transport());
    for _ in 0..if address.is_some() { u64::MAX } else { 10 } {
        fetch(
            &client,
            leased("https://shop.test/", Lease::rotating().country("de")),
        )
        .await?;
        tokio::time::sleep(secs(0.1)).await;
    }

    let scraped = Client::builder(TokioExecutor::new())
        .build_http()
        .request(get(&url))
        .await?;
    print!(
        "{}",
        String::from_utf8_lossy(&scraped.collect().await?.to_bytes())
    );
    Ok(())
}
