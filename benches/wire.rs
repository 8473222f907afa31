//! The whole stack over https through a gateway on loopback, beside bare hyper and reqwest.

mod common;
#[path = "../tests/support/mod.rs"]
mod support;

use std::{fmt::Debug, time::Instant};

use base64::{Engine, engine::general_purpose::STANDARD};
use common::{interleave, request, runtime};
use futures_util::future::join_all;
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::{
        Client,
        connect::{HttpConnector, proxy::Tunnel},
    },
    rt::TokioExecutor,
};
use support::{PASSWORD, Reply, TestGateway, tls};
use tower::{Layer, ServiceExt};
use tower_egress::{EgressLayer, Lease};

const URL: &str = "https://shop.test/items/42";
const AT_ONCE: usize = 8;
/// A sticky round is short, so its ratio is noisy.
const STICKY_ROUNDS: usize = 81;

/// Seconds a request, with eight under way.
async fn load(count: usize, length: usize, fetch: impl AsyncFn() -> usize) -> f64 {
    let start = Instant::now();
    join_all((0..AT_ONCE).map(async |_| {
        for _ in 0..count / AT_ONCE {
            assert_eq!(fetch().await, length);
        }
    }))
    .await;
    start.elapsed().as_secs_f64() / count as f64
}

async fn length_of(response: http::Response<impl http_body::Body<Error: Debug>>) -> usize {
    response.collect().await.unwrap().to_bytes().len()
}

fn main() {
    // The gateway and the site have one core, and the client has the other.
    let servers = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .unwrap();
    let (runtime, url) = (runtime(), http::Uri::from_static(URL));
    for size in [2_000, 20_000, 100_000] {
        let page = bytes::Bytes::from(format!(
            "<html><article>{}",
            "<p>Green tea from the first harvest, picked by hand.</p>".repeat(size / 56)
        ));
        let length = page.len();
        let server = {
            let _inside = servers.enter();
            TestGateway::start(move |_| Reply::ok(page.clone()).header("content-type", "text/html"))
                .without_log()
        };

        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        let login = format!(
            "Basic {}",
            STANDARD.encode(format!("customer-acme:{PASSWORD}"))
        );
        let tunnel =
            Tunnel::new(server.url().parse().unwrap(), tcp).with_auth(login.parse().unwrap());
        let bare = Client::builder(TokioExecutor::new()).build(tls::over(tunnel));
        let hyper = async || length_of(bare.request(request(url.clone())).await.unwrap()).await;

        let [pooled, unpooled] = [true, false].map(|pool| {
            let proxy = reqwest::Proxy::all(server.url())
                .unwrap()
                .custom_http_auth(login.parse().unwrap());
            let (mut tls, mut builder) = (tls::client(), reqwest::Client::builder().proxy(proxy));
            if !pool {
                (tls.resumption, builder) = (
                    rustls::client::Resumption::disabled(),
                    builder.pool_max_idle_per_host(0),
                );
            }
            builder.tls_backend_preconfigured(tls).build().unwrap()
        });
        let reqwest = async |client: &reqwest::Client| {
            let request = client
                .get(URL)
                .headers(request(url.clone()).into_parts().0.headers);
            request.send().await.unwrap().bytes().await.unwrap().len()
        };

        let stack = EgressLayer::new(server.login()).layer(server.transport());
        let ours = async |lease: &Lease| {
            let mut request = request(url.clone());
            request.extensions_mut().insert(lease.clone());
            length_of(stack.clone().oneshot(request).await.unwrap()).await
        };

        let (sticky, rotating, count) = (
            Lease::sticky("bench"),
            Lease::rotating(),
            if size < 10_000 { 4000 } else { 1000 },
        );
        let rounds = interleave(
            STICKY_ROUNDS,
            [
                &mut || runtime.block_on(load(count, length, async || ours(&sticky).await)),
                &mut || runtime.block_on(load(count, length, &hyper)),
                &mut || runtime.block_on(load(count, length, async || reqwest(&pooled).await)),
            ],
        );
        let (rate, of_hyper, of_reqwest) = (
            1.0 / rounds.median(0),
            rounds.ratio(1, 0),
            rounds.ratio(2, 0),
        );
        println!(
            "{:3} KB, sticky:   {rate:6.0} a second, {of_hyper:.2} of hyper, {of_reqwest:.2} of reqwest",
            size / 1000
        );

        let rounds = interleave(
            21,
            [
                &mut || runtime.block_on(load(160, length, async || ours(&rotating).await)),
                &mut || runtime.block_on(load(160, length, async || reqwest(&unpooled).await)),
            ],
        );
        println!(
            "{:3} KB, rotating: {:6.0} a second, {:.2} of reqwest",
            size / 1000,
            1.0 / rounds.median(0),
            rounds.ratio(1, 0)
        );
    }
}
