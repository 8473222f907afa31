//! A fleet on a real Redis: what it sustains, and the pace that three processes find.

mod load;
#[path = "../../tests/support/mod.rs"]
mod support;
mod throughput;

use std::process::Command;

use futures_util::future::join_all;
use support::{
    ACCOUNT, PASSWORD, Reply, TestGateway, fetch, get,
    servers::{Process, RedisServer, role},
    tls,
};
use tower::Layer;
use tower_egress::{EgressLayer, Gateway, GatewayClient, Redis};

const TOLERANCE: f64 = 30.0;
const BURST: f64 = 15.0;
const PAGES_EACH: usize = 600;

async fn worker(redis: &str, gateway: &str) {
    let redis = Redis::connect(redis).await.unwrap();
    let layer = EgressLayer::new(Gateway::new(gateway, ACCOUNT, PASSWORD).unwrap()).share(&redis);
    let client = layer.layer(GatewayClient::rustls_with(tls::client()));
    let pages =
        join_all((0..PAGES_EACH).map(|_| tokio::spawn(fetch(&client, get("http://shop.test/")))))
            .await;
    redis.flush().await;
    println!("say:{}", pages.into_iter().flatten().flatten().count());
}

async fn pace(says_when: bool) {
    let (mut tokens, mut last) = (BURST, tokio::time::Instant::now());
    let site = TestGateway::start(move |hit| {
        (tokens, last) = (
            BURST.min(tokens + (hit.at - last).as_secs_f64() * TOLERANCE),
            hit.at,
        );
        if tokens < 1.0 {
            return if says_when {
                Reply::rate("1")
            } else {
                Reply::status(429)
            };
        }
        tokens -= 1.0;
        Reply::page().after(0.05)
    });
    let server = RedisServer::start();
    let workers = [(); 3].map(|()| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .env("TEST_ROLE", format!("{} {}", server.url(), site.url()))
            .stdout(std::process::Stdio::piped());
        let mut worker = Process::spawn(&mut command);
        tokio::task::spawn_blocking(move || worker.hear().unwrap().parse::<f64>().unwrap())
    });
    let (pages, hits) = (
        join_all(workers).await.into_iter().flatten().sum::<f64>(),
        site.hits(),
    );
    let share = (pages - BURST) / TOLERANCE / (hits[hits.len() - 1].at - hits[0].at).as_secs_f64();
    println!(
        "three processes, Retry-After {says_when}: {pages} pages at {:.0}% of the tolerance, {:.3} requests a page, {:.1} scripts a request",
        share * 100.0,
        hits.len() as f64 / pages,
        server.scripts() as f64 / hits.len() as f64,
    );
}

fn main() {
    if std::env::var_os(throughput::AS_LOAD).is_some() {
        return load::main();
    }
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build().unwrap().block_on(async {
        if let Some((redis, gateway)) = role().as_ref().and_then(|role| role.split_once(' ')) {
            return worker(redis, gateway).await;
        }
        throughput::measure().await;
        tokio::join!(pace(true), pace(false));
    });
}
