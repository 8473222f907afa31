//! Crawls a few misbehaving sites on loopback twice: with a plain retry loop, and with this stack.
//!
//! ```toml
//! [dependencies]
//! bytes = "1"
//! futures-util = "0.3"
//! http = "1"
//! http-body-util = "0.1"
//! tokio = { version = "1", features = ["full"] }
//! tower = { version = "0.5", features = ["util"] }
//! tower-egress = { version = "0.2", features = ["test-util"] }
//! ```

use std::{collections::HashMap, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::Request;
use http_body_util::{BodyExt, Empty};
use tokio::time::Instant;
use tower::{Layer, ServiceExt};
use tower_egress::{
    BoxError, ClassifyLayer, EgressLayer, GatewayAuthLayer, Rules,
    test_util::{Hit, Reply, TestGateway},
};

const HOSTS: [&str; 6] = [
    "challenge",
    "flaky",
    "silent",
    "throttled",
    "unnamed",
    "walled",
];
const PAGES_PER_HOST: usize = 100;
const CONCURRENCY: usize = 100;
/// How many times the plain retry loop tries a URL.
const PLAIN_ATTEMPTS: u32 = 4;

/// A site's rate limit, which it does not state.
struct TokenBucket {
    tokens: f64,
    refilled: Instant,
}

impl TokenBucket {
    const PER_SECOND: f64 = 25.0;
    const BURST: f64 = 10.0;

    fn full() -> Self {
        Self {
            tokens: Self::BURST,
            refilled: Instant::now(),
        }
    }

    fn try_take(&mut self, now: Instant) -> bool {
        let earned = (now - self.refilled).as_secs_f64() * Self::PER_SECOND;
        self.tokens = Self::BURST.min(self.tokens + earned);
        self.refilled = now;
        if self.tokens < 1.0 {
            return false;
        }
        self.tokens -= 1.0;
        true
    }
}

/// The true page at a path, with words of its own.
fn article(path: &str) -> String {
    let word: String = path
        .bytes()
        .map(|byte| char::from(b'a' + byte % 26))
        .collect();
    format!(
        "<html><article>{}</article></html>",
        format!("{word} ").repeat(100)
    )
}

fn sites() -> impl FnMut(&Hit) -> Reply + Send {
    let mut throttled = TokenBucket::full();
    let mut silent = TokenBucket::full();
    let mut counts = HashMap::new();
    move |hit| {
        let count: &mut usize = counts.entry(hit.host.clone()).or_default();
        *count += 1;
        let reply = match hit.host.split('.').next() {
            // A vendor's challenge, with status 200.
            Some("challenge") if count.is_multiple_of(6) => Reply::challenge(),
            Some("flaky") if count.is_multiple_of(9) => Reply::status(503),
            Some("flaky") if count.is_multiple_of(14) => Reply::cut(),
            // A block page that no rule names. Only another exit can show what it is.
            Some("unnamed") if count.is_multiple_of(5) => {
                Reply::ok(format!("<html>Access denied. Case {count}.</html>"))
            }
            // The site's own block page, for which the stack below has a rule.
            Some("walled") if count.is_multiple_of(8) => {
                Reply::ok("<html>Please sign in to go on.</html>")
            }
            // Like nginx by default, this site rate-limits with a bare 503.
            Some("silent") if !silent.try_take(hit.at) => return Reply::status(503),
            Some("throttled") if !throttled.try_take(hit.at) => return Reply::status(429),
            _ => Reply::ok(article(&hit.path)),
        };
        reply.header("content-type", "text/html").after(0.02)
    }
}

#[derive(Default)]
struct Totals {
    real_pages: usize,
    block_pages: usize,
    given_up: usize,
    requests: usize,
}

async fn crawl(
    server: &TestGateway,
    fetch: impl AsyncFn(&str) -> Result<Bytes, BoxError>,
) -> Totals {
    let urls = (0..PAGES_PER_HOST)
        .flat_map(|page| HOSTS.map(|host| format!("https://{host}.sites.test/{page}")));
    let mut results = stream::iter(urls)
        .map(async |url| fetch(&url).await)
        .buffer_unordered(CONCURRENCY);

    let mut totals = Totals::default();
    while let Some(result) = results.next().await {
        match result {
            Ok(body) if body.starts_with(b"<html><article>") => totals.real_pages += 1,
            Ok(_) => totals.block_pages += 1,
            Err(_) => totals.given_up += 1,
        }
    }
    totals.requests = server.count();
    totals
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = TestGateway::start(sites())?;
    let client = GatewayAuthLayer::new(server.login()?).layer(server.transport());
    let plain = crawl(&server, async |url| {
        for attempt in 0..PLAIN_ATTEMPTS {
            let request = Request::get(url).body(Empty::<Bytes>::new())?;
            if let Ok(response) = client.clone().oneshot(request).await
                && response.status().is_success()
                && let Ok(body) = response.collect().await
            {
                return Ok(body.to_bytes());
            }
            tokio::time::sleep(Duration::from_millis(100 << attempt)).await;
        }
        Err("no attempts are left".into())
    })
    .await;

    let server = TestGateway::start(sites())?;
    let rules = ClassifyLayer::new().host("walled.sites.test", Rules::new().require("<article"));
    let egress = EgressLayer::new(server.login()?).classify(rules);
    let client = egress.layer(server.transport());
    let layered = crawl(&server, async |url| {
        let request = Request::get(url).body(Empty::<Bytes>::new())?;
        let response = client.clone().oneshot(request).await?;
        Ok(response.collect().await?.to_bytes())
    })
    .await;

    let title = format!("{} URLs", HOSTS.len() * PAGES_PER_HOST);
    println!("{title:28}{:>12}{:>14}", "retry loop", "tower-egress");
    for (name, plain, layered) in [
        ("true pages", plain.real_pages, layered.real_pages),
        (
            "block pages taken for data",
            plain.block_pages,
            layered.block_pages,
        ),
        ("pages given up", plain.given_up, layered.given_up),
        ("requests sent", plain.requests, layered.requests),
    ] {
        println!("{name:28}{plain:>12}{layered:>14}");
    }
    println!("\n{}", egress.snapshot());
    Ok(())
}
