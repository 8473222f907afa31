//! The whole stack beside reqwest, through simulated exits, on loopback in real time.
//!
//! `FIELD_SEED` draws other exits. `FIELD_CHART=docs/field.svg` draws the README's chart.

mod chart;
mod hosts;
mod residential;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::{cell::RefCell, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use support::{ACCOUNT, Mock, PASSWORD, exits::Exits, fetch, get, tls};
use tokio::time::Instant;
use tower::Layer;
use tower_egress::{
    Config, EgressLayer, GatewayAuthLayer, GatewayClient,
    cache::{CacheLayer, Store},
};

const PAGES_A_HOST: usize = 600;
/// How many requests a site has at once, and how many the stack is given for it.
const SLOTS: usize = 8;
const UNDER_WAY: usize = 100;
/// A host's rate is taken when this share of its URLs have ended, since a long crawl has no tail.
const TIMED_SHARE: f64 = 0.9;
/// Dollars a gigabyte.
const RESIDENTIAL_PRICE: f64 = 3.0;
const DATACENTER_PRICE: f64 = 0.5;
/// As `IdentityRetryLayer` and `GatewayClient` have by default.
const ATTEMPTS: usize = 4;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const TIMEOUT: Duration = Duration::from_secs(30);

struct World {
    day: u32,
    residential: Exits,
    datacenter: Exits,
}

#[derive(Default)]
struct Crawl {
    pages_a_second: f64,
    dollars_a_thousand: f64,
    pages: usize,
    wrong: usize,
    failed: usize,
}

impl World {
    fn new(day: u32) -> Self {
        let seed: u64 = std::env::var("FIELD_SEED").map_or(1, |seed| seed.parse().unwrap());
        let site = Mock::new(move |hit| hosts::answer(hit, day)).without_log();
        Self {
            day,
            residential: Exits::new(&site, residential::exits(seed)),
            datacenter: Exits::new(&site, residential::datacenter),
        }
    }

    /// Fetches every URL, with `at_once` under way for each host.
    async fn crawl(&self, at_once: usize, fetch: impl AsyncFn(String) -> Option<Bytes>) -> Crawl {
        let crawl = RefCell::new(Crawl::default());
        let start = Instant::now();
        let check = async |url: String| {
            let truth = hosts::page(&url[url.find(".test").unwrap() + ".test".len()..], self.day);
            fetch(url).await.map(|page| page == truth)
        };
        let crawl_host = async |host| {
            let urls = stream::iter(0..PAGES_A_HOST).map(|page| check(hosts::url(host, page)));
            let mut results = urls.buffer_unordered(at_once).enumerate();
            let mut pages = 0;
            while let Some((ended, is_true)) = results.next().await {
                let mut crawl = crawl.borrow_mut();
                pages += usize::from(is_true == Some(true));
                crawl.wrong += usize::from(is_true == Some(false));
                crawl.failed += usize::from(is_true.is_none());
                if ended + 1 == (TIMED_SHARE * PAGES_A_HOST as f64) as usize {
                    crawl.pages_a_second += pages as f64 / start.elapsed().as_secs_f64();
                }
            }
            crawl.borrow_mut().pages += pages;
        };
        join_all((0..hosts::COUNT).map(crawl_host)).await;
        let mut crawl = crawl.into_inner();
        let billed = RESIDENTIAL_PRICE * self.residential.bytes() as f64
            + DATACENTER_PRICE * self.datacenter.bytes() as f64;
        crawl.dollars_a_thousand = billed / 1e9 / crawl.pages as f64 * 1000.0;
        crawl
    }
}

/// What a run of the stack has besides its defaults.
#[derive(Clone, Copy, Default)]
struct Extras<'a> {
    toml: &'a str,
    has_tier: bool,
    cache: Option<&'a Store>,
}

async fn crawl_with_stack(day: u32, extras: Extras<'_>) -> Crawl {
    let world = World::new(day);
    let mut auth = GatewayAuthLayer::new(world.residential.listen().await);
    if extras.has_tier {
        auth = auth.tier("datacenter", world.datacenter.listen().await);
    }
    let mut layer = EgressLayer::with_auth(auth).config(&Config::from_toml(extras.toml).unwrap());
    if let Some(store) = extras.cache {
        layer = layer.cache(CacheLayer::new(store.clone()));
    }
    let client = layer.layer(GatewayClient::rustls_with(tls::client()));
    let page = async |url: String| {
        let page = tokio::spawn(fetch(&client, get(&url))).await.unwrap();
        Some(page.ok()?.into_body())
    };
    world.crawl(UNDER_WAY, page).await
}

/// A new tunnel for each request, with retries that do not wait.
async fn crawl_with_reqwest() -> Crawl {
    let world = World::new(0);
    let proxy = reqwest::Proxy::all(world.residential.listen_url().await).unwrap();
    let mut tls = tls::client();
    tls.resumption = rustls::client::Resumption::disabled();
    let client = reqwest::Client::builder()
        .proxy(proxy.basic_auth(ACCOUNT, PASSWORD))
        .pool_max_idle_per_host(0)
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(TIMEOUT)
        .tls_backend_preconfigured(tls);
    let client = client.build().unwrap();
    let page = async |url: String| {
        for _ in 0..ATTEMPTS {
            if let Ok(response) = client.get(&url).send().await
                && response.status().is_success()
                && let Ok(body) = response.bytes().await
            {
                return Some(body);
            }
        }
        None
    };
    world.crawl(SLOTS, page).await
}

/// Each row adds one thing to the row before.
async fn crawl_with_each_feature() -> [(&'static str, Crawl); 5] {
    let store = Store::memory(1 << 30);
    let plain = Extras {
        toml: "[defaults]\ndial_ahead = 0\n[transport]\nrace_budget = 0",
        ..Extras::default()
    };
    let pooled = Extras {
        toml: "[lease]\npool = \"pages\"",
        ..Extras::default()
    };
    let tiered = Extras {
        has_tier: true,
        cache: Some(&store),
        ..pooled
    };
    // The quick ones take turns, so that they do not share the processor.
    let quick = async {
        [
            crawl_with_stack(0, Extras::default()).await,
            crawl_with_stack(0, pooled).await,
            crawl_with_stack(0, tiered).await,
            crawl_with_stack(1, tiered).await,
        ]
    };
    let (plain, [defaults, pooled, tiered, recrawl]) =
        tokio::join!(crawl_with_stack(0, plain), quick);
    [
        ("no dialling ahead", plain),
        ("the defaults", defaults),
        ("with a pool", pooled),
        ("and a datacenter tier", tiered),
        ("and a cache: recrawl", recrawl),
    ]
}

#[tokio::main]
async fn main() {
    let (reqwest, ours) = tokio::join!(crawl_with_reqwest(), crawl_with_each_feature());
    let (peers_pages, peers_cost) = (reqwest.pages_a_second, reqwest.dollars_a_thousand);
    let rows: Vec<_> = [("reqwest with retries", reqwest)]
        .into_iter()
        .chain(ours)
        .collect();
    println!(
        "{:24} true pages/s  of reqwest  $/thousand  of reqwest  wrong  failed",
        ""
    );
    for (name, crawl) in &rows {
        println!(
            "{name:24} {:12.0}  {:10.1}  {:10.3}  {:10.2}  {:5}  {:6}",
            crawl.pages_a_second,
            crawl.pages_a_second / peers_pages,
            crawl.dollars_a_thousand,
            crawl.dollars_a_thousand / peers_cost,
            crawl.wrong,
            crawl.failed,
        );
    }
    if let Some(path) = std::env::var_os("FIELD_CHART") {
        let bars = rows
            .iter()
            .map(|(name, it)| (*name, [it.pages_a_second, 100.0 * it.dollars_a_thousand]));
        let titles = ["true pages a second", "cents a thousand pages"];
        let caption = format!(
            "{} simulated hosts, with {SLOTS} requests at once on each",
            hosts::COUNT
        );
        std::fs::write(
            path,
            chart::bars(titles, &bars.collect::<Vec<_>>(), &caption),
        )
        .unwrap();
    }
}
