//! A fleet on a real Redis: the pace that three processes find, and what a request costs Redis.

mod common;
#[path = "../tests/support/mod.rs"]
mod support;

use std::{process::Command, time::Instant};

use common::{OK, drive, gateway, runtime, urls};
use futures_util::future::join_all;
use support::{
    ACCOUNT, PASSWORD, Reply, TestGateway, fetch, get,
    servers::{Process, RedisServer, role},
    tls,
};
use tower::Layer;
use tower_egress::{EgressLayer, Gateway, GatewayAuthLayer, GatewayClient, Lease, Redis};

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

async fn cost(name: &str, lease: Lease) {
    const HOSTS: usize = 64;
    const EACH: usize = 500;
    let server = RedisServer::start();
    let redis = Redis::connect(&server.url()).await.unwrap();
    let client = EgressLayer::with_auth(GatewayAuthLayer::new(gateway()).default_lease(lease))
        .share(&redis)
        .layer(OK);
    let start = Instant::now();
    join_all(
        urls(HOSTS)
            .chunks(1)
            .map(async |url| drive(&mut client.clone(), url, EACH).await),
    )
    .await;
    redis.flush().await;
    assert!(redis.is_connected());

    let (requests, elapsed) = ((HOSTS * EACH) as f64, start.elapsed().as_secs_f64());
    let (scripts, all) = (
        server.scripts() as f64,
        server
            .calls()
            .iter()
            .map(|(_, calls)| *calls as f64)
            .sum::<f64>(),
    );
    let info: String = server.query("INFO cpu");
    let cpu = |name| {
        info.lines()
            .find_map(|line| line.strip_prefix(name)?.parse::<f64>().ok())
            .unwrap()
    };
    println!(
        "{name}: {:.1} scripts a request, which run {:.1} commands; {:.0} requests a second, and {:.0} for each second of Redis's CPU",
        scripts / requests,
        (all - scripts) / requests,
        requests / elapsed,
        requests / (cpu("used_cpu_sys:") + cpu("used_cpu_user:")),
    );
}

fn main() {
    runtime().block_on(async {
        if let Some((redis, gateway)) = role().as_ref().and_then(|role| role.split_once(' ')) {
            return worker(redis, gateway).await;
        }
        cost("rotating", Lease::rotating()).await;
        cost("sticky", Lease::sticky("bench")).await;
        tokio::join!(pace(true), pace(false));
    });
}
