//! The whole stack through exits that are as slow as residential ones, on loopback in real time.
//!
//! The contenders mostly wait, so they run at the same time, each with a gateway of its own.
//! `FIELD_SEED` draws other exits. `FIELD_CHART=docs/field.svg` draws the README's chart.

mod chart;
mod residential;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::{cell::Cell, collections::HashMap, time::Duration};

use futures_util::future::join_all;
use support::{
    ACCOUNT, Mock, PASSWORD, Reply,
    exits::{Exits, address_of},
    fetch, leased, tls,
};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep_until},
};
use tower::Layer;
use tower_egress::{Config, EgressLayer, Error, GatewayClient, Lease, flow};

const SLOTS: usize = 8;
const PAGE_SIZE: usize = 4_000;
/// How long each crawl is given new URLs.
const DURATION: Duration = Duration::from_secs(90);
/// How many requests a crawl has under way, most of them in the host's queue.
const UNDER_WAY: usize = 100;
/// The share of addresses that the site blocks, when leases are compared.
const BLOCKED: f64 = 0.2;
const STEPS_A_FLOW: u32 = 5;
const LONE_REQUESTS: u32 = 10_000;
/// As `IdentityRetryLayer` and `GatewayClient` have by default.
const ATTEMPTS: usize = 4;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

struct World {
    site: Mock,
    exits: Exits,
}

struct Crawl {
    pages_a_second: f64,
    requests_a_page: f64,
    dials_a_page: f64,
    bytes_a_page: f64,
    most_on_site: usize,
    most_sockets: usize,
}

impl World {
    /// The site blocks this share of addresses.
    fn new(blocked: f64) -> Self {
        let seed = std::env::var("FIELD_SEED").map_or(1, |seed| seed.parse().unwrap());
        let mut dice = fastrand::Rng::with_seed(!seed);
        let mut is_blocked = HashMap::new();
        let site = Mock::new(move |hit| {
            let address = is_blocked.entry(address_of(hit).to_owned());
            let reply = match *address.or_insert_with(|| dice.f64() < blocked) {
                true => Reply::status(403),
                false => Reply::ok(vec![b'a'; PAGE_SIZE]),
            };
            reply.after(residential::SITE_TIME)
        });
        let exits = Exits::new(&site, residential::exits(seed));
        Self { site, exits }
    }

    /// The default stack, with the settings in `toml`, as a function that fetches a page.
    async fn stack(&self, toml: &str) -> impl AsyncFn(String, Lease) -> Result<(), Error> + use<> {
        let config = Config::from_toml(toml).unwrap();
        let layer = EgressLayer::new(self.exits.listen().await).config(&config);
        let client = layer.layer(config.transport(GatewayClient::rustls_with(tls::client())));
        async move |url: String, lease| {
            let page = tokio::spawn(fetch(&client, leased(&url, lease))).await;
            assert_eq!(page.unwrap()?.body().len(), PAGE_SIZE);
            Ok(())
        }
    }

    /// Calls `fetch`, which returns its number of pages, for one URL after another.
    ///
    /// The rate counts from a cold start. The costs include the requests that finish afterwards.
    async fn crawl(&self, fetch: impl AsyncFn(String) -> u32) -> Crawl {
        let end = Instant::now() + DURATION;
        let started = Cell::new(0);
        let delivered = Cell::new(0);
        let in_time = Cell::new(0);
        let work = async |_| {
            while Instant::now() < end {
                let number = started.replace(started.get() + 1);
                let pages = fetch(format!("https://shop.test/{number}")).await;
                delivered.set(delivered.get() + pages);
                if Instant::now() < end {
                    in_time.set(in_time.get() + pages);
                }
            }
        };
        join_all((0..UNDER_WAY).map(work)).await;
        let pages = f64::from(delivered.get());
        Crawl {
            pages_a_second: f64::from(in_time.get()) / DURATION.as_secs_f64(),
            requests_a_page: self.site.count() as f64 / pages,
            dials_a_page: self.exits.dials() as f64 / pages,
            bytes_a_page: self.exits.bytes() as f64 / pages,
            most_on_site: self.site.peak(),
            most_sockets: self.exits.peak(),
        }
    }
}

async fn crawl_with_stack(toml: &str, lease: Lease, blocked: f64) -> Crawl {
    let world = World::new(blocked);
    let fetch = world.stack(toml).await;
    let page = async |url| fetch(url, lease.clone()).await.map_or(0, |()| 1);
    world.crawl(page).await
}

/// Each flow has a session of its own.
async fn crawl_with_flows() -> Crawl {
    let world = World::new(BLOCKED);
    let fetch = &world.stack("").await;
    let pages = async |url: String| {
        let url = &url;
        let steps = |lease: Lease| async move {
            for step in 0..STEPS_A_FLOW {
                fetch(format!("{url}/{step}"), lease.clone()).await?;
            }
            Ok::<_, Error>(STEPS_A_FLOW)
        };
        flow(Lease::rotating(), steps).await.unwrap_or(0)
    };
    world.crawl(pages).await
}

/// A new tunnel for each request, under a semaphore, with retries that do not wait.
async fn crawl_with_reqwest(blocked: f64) -> Crawl {
    let world = World::new(blocked);
    let proxy = reqwest::Proxy::all(world.exits.listen_url().await).unwrap();
    let mut tls = tls::client();
    tls.resumption = rustls::client::Resumption::disabled();
    let client = reqwest::Client::builder()
        .proxy(proxy.basic_auth(ACCOUNT, PASSWORD))
        .pool_max_idle_per_host(0)
        .connect_timeout(CONNECT_TIMEOUT)
        .tls_backend_preconfigured(tls);
    let client = client.build().unwrap();
    let slots = Semaphore::new(SLOTS);
    let fetch = async |url: String| {
        let _slot = slots.acquire().await;
        for _ in 0..ATTEMPTS {
            if let Ok(response) = client.get(&url).send().await
                && response.status().is_success()
            {
                assert_eq!(response.bytes().await.unwrap().len(), PAGE_SIZE);
                return 1;
            }
        }
        0
    };
    world.crawl(fetch).await
}

/// Sends one request to each of many hosts. Returns their p50 and p99 in seconds, and dials a page.
async fn lone_requests(toml: &str) -> [f64; 3] {
    let world = World::new(0.0);
    let fetch = world.stack(toml).await;
    let start = Instant::now();
    let send = async |number| {
        sleep_until(start + DURATION * number / LONE_REQUESTS).await;
        let sent = Instant::now();
        let url = format!("https://h{number}.sites.test/");
        fetch(url, Lease::rotating()).await.unwrap();
        sent.elapsed().as_secs_f64()
    };
    let mut times = join_all((0..LONE_REQUESTS).map(send)).await;
    times.sort_by(f64::total_cmp);
    let dials = world.exits.dials() as f64 / times.len() as f64;
    [times[times.len() / 2], times[times.len() * 99 / 100], dials]
}

/// Prints a table whose last row is reqwest's.
fn print_crawls(crawls: &[(&str, &Crawl)], limit: f64) {
    let (_, reqwest) = crawls[crawls.len() - 1];
    println!(
        "{:28} pages/s  of limit  of reqwest  requests/page  dials/page  bytes/page  on site  sockets",
        ""
    );
    for (name, crawl) in crawls {
        println!(
            "{name:28} {:7.1}  {:7.0}%  {:10.2}  {:13.3}  {:10.3}  {:10.0}  {:7}  {:7}",
            crawl.pages_a_second,
            100.0 * crawl.pages_a_second / limit,
            crawl.pages_a_second / reqwest.pages_a_second,
            crawl.requests_a_page,
            crawl.dials_a_page,
            crawl.bytes_a_page,
            crawl.most_on_site,
            crawl.most_sockets,
        );
    }
}

async fn compare_dialling(limit: f64) {
    let off = "[defaults]\ndial_ahead = 0\n[transport]\nrace_budget = 0";
    let rotating = |toml| crawl_with_stack(toml, Lease::rotating(), 0.0);
    let (ours, racing_only, neither, reqwest, raced, unraced) = tokio::join!(
        rotating(""),
        rotating("[defaults]\ndial_ahead = 0"),
        rotating(off),
        crawl_with_reqwest(0.0),
        lone_requests(""),
        lone_requests(off),
    );

    println!("\nRotating exits, none of them blocked.");
    let crawls = [
        ("the defaults", &ours),
        ("no dialling ahead", &racing_only),
        ("no dialling ahead or racing", &neither),
        ("reqwest and a semaphore", &reqwest),
    ];
    print_crawls(&crawls, limit);
    println!(
        "Billed bytes a page: {:.3} of those with no dialling ahead, {:.3} of those with neither.",
        ours.bytes_a_page / racing_only.bytes_a_page,
        ours.bytes_a_page / neither.bytes_a_page,
    );

    println!("\nOne request to each of {LONE_REQUESTS} hosts.");
    for (name, [p50, p99, dials]) in [("the defaults", raced), ("no racing", unraced)] {
        println!("{name:28} p50 {p50:.2} s, p99 {p99:.2} s, {dials:.3} dials a page");
    }
    println!("p99: {:.2} of that with no racing.", raced[1] / unraced[1]);
}

async fn compare_leases(limit: f64) {
    let with = |lease| crawl_with_stack("", lease, BLOCKED);
    let (rotating, pooled, sticky, flows, reqwest) = tokio::join!(
        with(Lease::rotating()),
        with(Lease::pooled("pages")),
        with(Lease::sticky("pages")),
        crawl_with_flows(),
        crawl_with_reqwest(BLOCKED),
    );

    let caption = format!("{:.0}% of exits are blocked", 100.0 * BLOCKED);
    println!("\n{caption}. A flow has {STEPS_A_FLOW} steps.");
    let crawls = [
        ("rotating", &rotating),
        ("pooled", &pooled),
        ("sticky", &sticky),
        ("flows", &flows),
        ("reqwest and a semaphore", &reqwest),
    ];
    print_crawls(&crawls, limit);

    if let Some(path) = std::env::var_os("FIELD_CHART") {
        let rows = [
            ("reqwest, rotating", &reqwest),
            ("tower-egress, rotating", &rotating),
            ("tower-egress, pooled", &pooled),
        ];
        let rows = rows.map(|(name, it)| (name, [it.pages_a_second, it.bytes_a_page / 1e3]));
        let titles = ["pages a second", "billed KB a page"];
        let caption = format!("{SLOTS} requests at once on one site, 4 KB pages, and {caption}");
        std::fs::write(path, chart::bars(titles, &rows, &caption)).unwrap();
    }
}

#[tokio::main]
async fn main() {
    let limit = SLOTS as f64 / residential::mean_time_on_the_wire();
    println!("One host, {SLOTS} slots. The limit is {limit:.1} pages a second.");
    tokio::join!(compare_dialling(limit), compare_leases(limit));
}
