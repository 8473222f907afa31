//! 200,000 requests on real sockets, against sites that misbehave and a gateway that restarts. Then
//! some through slow exits, where tunnels are dialled ahead, raced and abandoned.
//!
//! It reads process-wide counters, so it has a binary of its own.

mod support;

use std::{
    io::Write,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Limited};
use support::{
    Fault, Hit, Mock, Reply, TestGateway, eventually,
    exits::{Exit, Exits},
    fetch, leased, secs, tls, usage,
};
use tower::{Layer, ServiceExt};
use tower_egress::{
    Config, DeadLetterQueue, EgressLayer, GatewayClient, Lease, attempt::DialOutcome,
};

#[global_allocator]
static ALLOCATOR: usage::Allocator = usage::ALLOCATOR;

const REQUESTS: usize = 200_000;
const DELIVERED: u8 = 1;
const FAILED: u8 = 2;
const PARKED: u8 = 4;

const CONFIG: &str = r#"[defaults]
timeout = "500ms"
backoff = "5ms"
cooldown = "100ms"
wait_when_open = "300ms"
replay_after = "0s"
adaptive = false
body_limit = 65536
require = ["<article"]
"#;

fn site() -> impl FnMut(&Hit) -> Reply + Send {
    let mut dice = fastrand::Rng::with_seed(200);
    let mut bomb = zstd::Encoder::new(Vec::new(), 1).unwrap();
    (0..1024).for_each(|_| bomb.write_all(&[b' '; 1 << 20]).unwrap());
    let bomb = Bytes::from(bomb.finish().unwrap());
    move |hit| match dice.u32(..1000) {
        _ if hit.path.ends_with("77") => Reply::status(503),
        0..10 => Reply::reset(),
        10..15 => Reply::ok("<article").fault(Fault::Cut),
        15 => Reply::page().after(60.0),
        16 => Reply::ok("<article").fault(Fault::Stall),
        17 => Reply::ok("<article")
            .chunk(vec![b' '; 8192])
            .fault(Fault::Endless),
        18 => Reply::ok(bomb.clone()).header("content-encoding", "zstd"),
        19..25 => Reply::ok("a wall"),
        25..30 => Reply::status(404),
        30 => Reply::rate("0.01"),
        _ => Reply::ok(format!("<article>{}", hit.path)),
    }
}

async fn soak(server: &mut TestGateway, numbers: Range<usize>) -> [usize; 3] {
    let (config, folder) = (
        Config::from_toml(CONFIG).unwrap(),
        tempfile::tempdir().unwrap(),
    );
    let queue = DeadLetterQueue::file(folder.path().join("dead"))
        .await
        .unwrap();
    let layer = EgressLayer::new(server.login())
        .config(&config)
        .dead_letter(config.dead_letter_layer(&queue));
    let client = layer.layer(server.transport().idle_timeout(secs(1.0)));
    let fates: Arc<Vec<_>> = Arc::new((0..numbers.end).map(|_| AtomicU8::new(0)).collect());
    let (sockets, tasks) = (usage::descriptors(), usage::tasks());

    let send = |n: usize| {
        let scheme = if n.is_multiple_of(3) { "http" } else { "https" };
        let lease = match n % 50 {
            0 => Lease::rotating(),
            1..10 => Lease::pooled("p"),
            _ => Lease::sticky(format!("s{}", n % 4)),
        };
        let call = client.clone().oneshot(leased(
            &format!("{scheme}://h{}.sites.test/{n}", n % 7),
            lease,
        ));
        let fates = fates.clone();
        tokio::spawn(async move {
            let fate = match call.await {
                Ok(response) => match Limited::new(response.into_body(), 1 << 20).collect().await {
                    Ok(body) => {
                        assert_eq!(body.to_bytes(), format!("<article>/{n}"));
                        DELIVERED
                    }
                    Err(_) => FAILED,
                },
                Err(error) if error.is_parked() => PARKED,
                Err(_) => FAILED,
            };
            assert_eq!(fates[n].swap(fate, Relaxed), 0);
        })
    };
    let load = stream::iter(numbers.clone())
        .map(send)
        .buffer_unordered(200)
        .for_each(async |ended| ended.unwrap());
    let restarts = async {
        for quarter in 1..=3 {
            while fates[numbers.len() * quarter / 4].load(Relaxed) == 0 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            server.stop().await;
            tokio::time::sleep(Duration::from_millis(200)).await;
            server.listen();
        }
    };
    tokio::join!(load, restarts);

    // With the stack still alive, so that nothing is freed only by dropping it.
    eventually("sockets and tasks are back", || {
        usage::descriptors() == sockets && usage::tasks() == tasks
    })
    .await;
    let count = |fate| {
        fates
            .iter()
            .filter(|each| each.load(Relaxed) == fate)
            .count()
    };
    let (counts, mut replay) = ([DELIVERED, FAILED, PARKED].map(count), queue.replay());
    assert_eq!(counts.iter().sum::<usize>(), numbers.len());
    while let Some(letter) = replay.next().await.unwrap() {
        let n: usize = letter.uri().path()[1..].parse().unwrap();
        assert_eq!((fates[n].swap(0, Relaxed), letter.count()), (PARKED, 1));
    }
    assert_eq!(
        count(PARKED),
        0,
        "a request was said to be parked, and is not"
    );
    counts
}

/// A third of the requests are cancelled, wherever they are.
async fn soak_slow_exits() {
    let mut dice = fastrand::Rng::with_seed(14);
    let mut setup = dice.fork();
    let site = Mock::always(Reply::page().after(0.05)).without_log();
    let exits = Exits::new(&site, move |_| match setup.u8(..40) {
        0 => Exit::hanging(),
        1 => Exit::after(0.1).status(502),
        2 => Exit::after(0.1).closes_after(0.05),
        _ => Exit::after(0.05 + 0.3 * setup.f64()),
    });
    let layer = EgressLayer::new(exits.listen().await);
    let client = layer.layer(GatewayClient::rustls_with(tls::client()));
    let (sockets, tasks) = (usage::descriptors(), usage::tasks());

    let send = |n: usize| {
        let url = format!("https://h{}.sites.test/{n}", n % 2);
        let patience = if n.is_multiple_of(3) { dice.f64() } else { 1e3 };
        let request = fetch(&client, leased(&url, Lease::rotating()));
        tokio::spawn(tokio::time::timeout(secs(patience), request))
    };
    let requests = stream::iter(0..4000).map(send).buffer_unordered(100);
    requests.for_each(async |ended| drop(ended.unwrap())).await;

    eventually("spare and raced tunnels are closed", || {
        usage::descriptors() == sockets && usage::tasks() == tasks
    })
    .await;
    let snapshot = layer.snapshot();
    let wasted = snapshot.hosts()[0].total().dials_of(DialOutcome::Wasted);
    assert!(wasted > 10, "{snapshot}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "slow; .ci/simulate runs it, optimised"]
async fn every_request_ends_once_and_nothing_leaks() {
    let mut server = TestGateway::start(site()).without_log();
    // A short run first fills what lives as long as the process, such as the gateway's TLS cache.
    soak(&mut server, 0..10_000).await;
    let heap = usage::heap();
    let [delivered, failed, parked] = soak(&mut server, 0..REQUESTS).await;
    println!(
        "{delivered} delivered, {failed} failed, {parked} parked; the heap grew by {} bytes",
        usage::heap() - heap
    );
    assert!(delivered > REQUESTS / 2 && failed > 0 && parked > 0);
    eventually("memory is back", || usage::heap() - heap < 500_000.0).await;

    soak_slow_exits().await;
}
