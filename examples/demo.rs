//! Crawls a few misbehaving sites on loopback twice: with a plain retry loop, and with this stack.

#[path = "../tests/support/mod.rs"]
mod support;

use std::time::Duration;

use futures_util::{StreamExt, stream};
use support::{Fault, Hit, PAGE, Reply, TestGateway, fetch, get};
use tokio::time::Instant;
use tower::Layer;
use tower_egress::{ClassifyLayer, EgressLayer, GatewayAuthLayer, Rules};

const HOSTS: [&str; 4] = ["challenge", "flaky", "throttled", "walled"];
const PAGES_EACH: usize = 100;

fn sites() -> impl FnMut(&Hit) -> Reply + Send {
    let (mut tokens, mut last) = (10.0, Instant::now());
    let mut counts = std::collections::HashMap::new();
    move |hit| {
        let count: &mut usize = counts.entry(hit.host.clone()).or_default();
        *count += 1;
        let reply = match hit.host.split('.').next() {
            // A vendor's challenge, with status 200.
            Some("challenge") if count.is_multiple_of(6) => {
                Reply::ok("<html><script>window._cf_chl_opt={}</script>One moment</html>")
            }
            Some("flaky") if count.is_multiple_of(9) => Reply::status(503),
            Some("flaky") if count.is_multiple_of(14) => Reply::ok(&PAGE[..20]).fault(Fault::Cut),
            // The site's own wall, which only a rule can know.
            Some("walled") if count.is_multiple_of(8) => {
                Reply::ok("<html>Please sign in to go on.</html>")
            }
            // 25 requests a second, which it does not state.
            Some("throttled") => {
                (tokens, last) = (
                    f64::min(10.0, tokens + (hit.at - last).as_secs_f64() * 25.0),
                    hit.at,
                );
                if tokens < 1.0 {
                    return Reply::status(429);
                }
                tokens -= 1.0;
                Reply::page()
            }
            _ => Reply::page(),
        };
        reply.after(0.02)
    }
}

/// Gives the true pages, the false ones, the lost ones, and the requests that the sites saw.
async fn crawl(
    server: &TestGateway,
    page: impl AsyncFn(String) -> Option<bytes::Bytes>,
) -> [usize; 4] {
    let urls =
        (0..PAGES_EACH).flat_map(|n| HOSTS.map(|host| format!("https://{host}.sites.test/{n}")));
    let pages: Vec<_> = stream::iter(urls)
        .map(|url| page(url))
        .buffer_unordered(100)
        .collect()
        .await;
    let (delivered, real) = (
        pages.iter().flatten().count(),
        pages.iter().flatten().filter(|body| *body == PAGE).count(),
    );
    [
        real,
        delivered - real,
        pages.len() - delivered,
        server.count(),
    ]
}

#[tokio::main]
async fn main() {
    let server = TestGateway::start(sites());
    let client = GatewayAuthLayer::new(server.login()).layer(server.transport());
    let plain = crawl(&server, async |url| {
        for attempt in 0..4 {
            match fetch(&client, get(&url)).await {
                Ok(response) if response.status().is_success() => {
                    return Some(response.into_body());
                }
                _ => tokio::time::sleep(Duration::from_millis(100 << attempt)).await,
            }
        }
        None
    })
    .await;

    let server = TestGateway::start(sites());
    let rules = ClassifyLayer::new().host("walled.sites.test", Rules::new().require("<article"));
    let egress = EgressLayer::new(server.login()).classify(rules);
    let client = egress.layer(server.transport());
    let ours = crawl(&server, async |url| {
        Some(fetch(&client, get(&url)).await.ok()?.into_body())
    })
    .await;

    println!(
        "{:28}{:>12}{:>14}",
        format!("{} URLs", HOSTS.len() * PAGES_EACH),
        "retry loop",
        "tower-egress"
    );
    let names = [
        "true pages",
        "block pages taken for data",
        "pages given up",
        "requests sent",
    ];
    for ((name, plain), ours) in names.iter().zip(plain).zip(ours) {
        println!("{name:28}{plain:>12}{ours:>14}");
    }
    println!("\n{}", egress.snapshot());
}
