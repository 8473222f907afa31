//! Time a request, and memory, as hosts, sessions and queues grow.

mod common;
#[path = "../tests/support/mod.rs"]
mod support;

use std::{process::Command, time::Instant};

use common::{OK, Req, drive, gateway, interleave, request, runtime};
use futures_util::FutureExt;
use support::{
    ACCOUNT, Mock, PASSWORD, Reply, TestGateway,
    exits::{Exit, Exits},
    fetch, get, leased, secs, usage,
};
use tokio::runtime::Runtime;
use tower::{Layer, Service, ServiceExt, limit::ConcurrencyLimit};
use tower_egress::{
    EgressLayer, Gateway, GatewayClient, HostLimitLayer, Lease, Limit, test_util::TestCertificate,
};

#[global_allocator]
static ALLOCATOR: usage::Allocator = usage::ALLOCATOR;

const BATCH: usize = 10_000;
const QUEUED_HOSTS: usize = 20_000;
/// Holds the gateway's URL in the child process that queues them.
const GATEWAY_VARIABLE: &str = "GROWTH_GATEWAY";

async fn hosts() {
    let (mut client, before) = (EgressLayer::new(gateway()).layer(OK), usage::heap());
    for batch in 1..=100 {
        let urls: Vec<_> = (0..BATCH)
            .map(|n| format!("https://h{batch}-{n}.example/").parse().unwrap())
            .collect();
        let time = drive(&mut client, &urls, BATCH).await;
        drop(urls);
        if [1, 3, 10, 30, 100].contains(&batch) {
            println!(
                "{:9} hosts:    {:5.1} µs a request, {:5.1} MB",
                batch * BATCH,
                time * 1e6,
                (usage::heap() - before) / 1e6
            );
        }
    }
}

async fn sessions() {
    let server = TestGateway::start(|_| Reply::page()).without_log();
    let (client, before) = (
        EgressLayer::new(server.login()).layer(server.transport()),
        usage::heap(),
    );
    for batch in 1..=10 {
        let (start, mut sockets) = (Instant::now(), 0);
        for n in 0..BATCH {
            fetch(
                &client,
                leased("http://shop.test/", Lease::sticky(format!("{batch}-{n}"))),
            )
            .await
            .unwrap();
            sockets = sockets.max(server.open_connections());
        }
        let (time, heap) = (
            start.elapsed().as_secs_f64() / BATCH as f64,
            usage::heap() - before,
        );
        if [1, 3, 10].contains(&batch) {
            println!(
                "{:9} sessions: {:5.1} µs a request, {:5.1} MB, {sockets} sockets",
                batch * BATCH,
                time * 1e6,
                heap / 1e6
            );
        }
    }
}

/// Serves slow exits to a child process that has 1,024 file descriptors.
async fn serve_queued_hosts() {
    let site = Mock::always(Reply::page().after(0.1)).without_log();
    let exits = Exits::new(&site, |_| Exit::after(0.1 + 0.4 * fastrand::f64()));
    let mut child = Command::new("sh");
    child.args(["-c", r#"ulimit -n 1024 && exec "$0""#]);
    child.arg(std::env::current_exe().unwrap());
    child.env(GATEWAY_VARIABLE, exits.listen_url().await);
    let roots = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&roots, TestCertificate::shared().unwrap().certificate_pem()).unwrap();
    child.env("SSL_CERT_FILE", roots.path());
    let status = tokio::process::Command::from(child).status().await;
    assert!(status.unwrap().success());
    let (peak, dials) = (exits.peak(), exits.dials());
    println!("{peak} sockets at most, and {dials} dials");
}

/// Starts two rotating requests for each host at once. A host has one slot, so one of them queues.
async fn queued_hosts(gateway: &str) {
    let gateway = Gateway::new(gateway, ACCOUNT, PASSWORD).unwrap();
    let limit = HostLimitLayer::new().defaults(Limit::new().concurrency(1));
    let layer = EgressLayer::new(gateway).limit(limit);
    let client = layer.layer(GatewayClient::rustls().unwrap());
    let before = usage::heap();
    let mut requests = tokio::task::JoinSet::new();
    for n in 0..2 * QUEUED_HOSTS {
        let request = get(&format!("https://h{}.sites.test/", n / 2));
        requests.spawn(fetch(&client, request).map(|result| result.is_ok()));
    }
    let mut pages = 0;
    let mut peak = 0.0_f64;
    while let Some(is_page) = requests.join_next().await {
        pages += usize::from(is_page.unwrap());
        peak = peak.max(usage::heap() - before);
    }
    tokio::time::sleep(secs(0.5)).await;
    println!(
        "{QUEUED_HOSTS} hosts queued: {pages} of {} pages, {:.0} MB at most, {} descriptors afterwards",
        2 * QUEUED_HOSTS,
        peak / 1e6,
        usage::descriptors(),
    );
}

/// Seconds to queue one request and to cancel it, in random order, with up to `count` waiting.
async fn queue(client: &(impl Service<Req> + Clone), count: usize) -> f64 {
    let url = http::Uri::from_static("https://shop.test/");
    let start = Instant::now();
    for _ in 0..BATCH / count {
        let mut waiting: Vec<_> = (0..count)
            .map(|_| Box::pin(client.clone().oneshot(request(url.clone()))))
            .collect();
        assert!(
            waiting
                .iter_mut()
                .all(|request| request.now_or_never().is_none())
        );
        fastrand::shuffle(&mut waiting);
    }
    start.elapsed().as_secs_f64() / BATCH as f64
}

fn queues(runtime: &Runtime) {
    let site = Mock::always(Reply::page().after(1e6));
    let ours = HostLimitLayer::new()
        .defaults(Limit::new().concurrency(1))
        .layer(site.clone());
    let towers = ConcurrencyLimit::new(site, 1);
    let rounds = interleave(
        21,
        [
            &mut || runtime.block_on(queue(&ours, 1000)),
            &mut || runtime.block_on(queue(&ours, 10_000)),
            &mut || runtime.block_on(queue(&towers, 1000)),
            &mut || runtime.block_on(queue(&towers, 10_000)),
        ],
    );
    for (at, name) in [(0, "HostLimit"), (2, "tower's ConcurrencyLimit")] {
        println!(
            "queueing and cancelling in {name}: {:.2} µs with 1,000 waiting, {:.2} µs with 10,000 ({:.2} times)",
            rounds.median(at) * 1e6,
            rounds.median(at + 1) * 1e6,
            rounds.ratio(at + 1, at)
        );
    }
}

fn main() {
    let runtime = runtime();
    if let Ok(gateway) = std::env::var(GATEWAY_VARIABLE) {
        return runtime.block_on(queued_hosts(&gateway));
    }
    runtime.block_on(serve_queued_hosts());
    queues(&runtime);
    runtime.block_on(hosts());
    runtime.block_on(sessions());
}
