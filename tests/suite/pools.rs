//! `Lease::pooled`.

use std::collections::{HashMap, HashSet};

use futures_util::{StreamExt, stream};

use crate::{
    dead_letter::{due, park},
    dial_ahead::stack,
    prelude::*,
    support::exits::{Exit, Exits, HyperClient, address_of},
};

type Client = Egress<GatewayClient<HyperClient>>;

const SITE_TIME: f64 = 0.2;

fn pooled() -> Lease {
    Lease::pooled("pages")
}

/// A site that blocks a share of addresses, and any that has had `wears_out` pages. It is behind
/// exits that take 0.3 to 1.3 s, or 5 s for one in twenty.
fn world(seed: u64, blocked: f64, wears_out: u32) -> (Mock, Exits) {
    fastrand::seed(seed);
    let mut dice = fastrand::Rng::with_seed(seed);
    let mut setup = dice.fork();
    let mut pages_left = HashMap::new();
    let site = Mock::new(move |hit| {
        let fresh = || if dice.f64() < blocked { 0 } else { wears_out };
        let address = address_of(hit).to_owned();
        let left = pages_left.entry(address).or_insert_with(fresh);
        let reply = match *left {
            0 => Reply::status(403),
            _ => Reply::page(),
        };
        *left = left.saturating_sub(1);
        reply.after(SITE_TIME)
    });
    let exits = Exits::new(&site, move |_| match setup.u8(..20) {
        0 => Exit::after(5.0),
        _ => Exit::after(0.3 + setup.f64()),
    });
    (site, exits)
}

/// Returns how many of `pages` arrived.
async fn crawl(client: &Client, pages: usize, lease: Lease) -> usize {
    let send = |n| tokio::spawn(fetch(client, leased(&format!("{URL}{n}"), lease.clone())));
    let results = stream::iter(0..pages).map(send).buffer_unordered(200);
    let results: Vec<_> = results.collect().await;
    results.into_iter().flatten().flatten().count()
}

fn requests_by_address(site: &Mock) -> HashMap<String, Vec<Hit>> {
    let mut requests = HashMap::<_, Vec<_>>::new();
    for hit in site.hits() {
        let address = address_of(&hit).to_owned();
        requests.entry(address).or_default().push(hit);
    }
    requests
}

#[tokio::test(start_paused = true)]
async fn blocked_exits_cost_little_and_each_exit_has_one_request_at_a_time() {
    const PAGES: usize = 1500;
    for seed in 0..4 {
        let (site, exits) = world(seed, 0.2, 45);
        let (_, client) = stack(gateway(), &exits, "");
        let start = Instant::now();
        assert_eq!(crawl(&client, PAGES, pooled()).await, PAGES);
        let share_of_limit = PAGES as f64 / since(start) / (8.0 / SITE_TIME);
        assert_within(share_of_limit, 0.75, 1.0);
        assert_within(site.count() as f64 / PAGES as f64, 1.0, 1.05);
        assert_within(exits.dials() as f64 / PAGES as f64, 0.02, 0.06);
        assert_eq!(site.peak(), 8);
        for hits in requests_by_address(&site).values() {
            let apart = |pair: &[Hit]| pair[1].at - pair[0].at >= secs(SITE_TIME);
            assert!(hits.windows(2).all(apart));
        }
        sleep(secs(60.0)).await;
        assert_eq!(exits.open(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn it_works_when_most_exits_are_blocked() {
    for seed in 0..8 {
        let (site, exits) = world(seed, 0.7, u32::MAX);
        let (_, client) = stack(gateway(), &exits, "");
        assert_eq!(crawl(&client, 600, pooled()).await, 600, "seed {seed}");
        assert_within(site.count() as f64 / 600.0, 1.0, 1.2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_site_that_blocks_every_exit_opens_the_route() {
    let (site, exits) = world(1, 1.0, 0);
    let (_, client) = stack(gateway(), &exits, "wait_when_open = \"0s\"");
    assert_eq!(crawl(&client, 500, pooled()).await, 0);
    assert_within(site.count() as f64, 10.0, 40.0);
}

#[tokio::test(start_paused = true)]
async fn a_session_is_replaced_after_max_uses() {
    let (site, exits) = world(1, 0.0, u32::MAX);
    let (_, client) = stack(gateway(), &exits, "");
    assert_eq!(crawl(&client, 100, pooled().max_uses(5)).await, 100);
    let uses = requests_by_address(&site);
    assert_eq!(uses.values().map(Vec::len).max(), Some(5));
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_retires_no_session_and_pauses_them_all() {
    let site = Mock::script([Reply::page(), Reply::rate("5"), Reply::status(429)]);
    let client = EgressLayer::new(gateway()).layer(site.clone());
    for _ in 0..3 {
        fetch(&client, leased(URL, pooled())).await.unwrap();
    }
    assert_eq!(exits(&site.hits()), [0; 5]);
    assert!(site.gaps()[1] >= 5.0);
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_for_a_proven_session() {
    let slow = Reply::page().after(1.5);
    let site = Mock::script([Reply::page(), slow, Reply::status(403)]);
    let client = EgressLayer::new(gateway()).layer(site.clone());
    let send = || fetch(&client, leased(URL, pooled()));
    send().await.unwrap();
    tokio::try_join!(send(), send()).unwrap();
    assert_eq!(exits(&site.hits()), [0, 0, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn each_name_host_place_and_process_has_a_pool_of_its_own() {
    let site = Mock::always(Reply::page());
    let new_worker = || EgressLayer::new(gateway()).layer(site.clone());
    let (one, other) = (new_worker(), new_worker());
    for (client, url, lease) in [
        (&one, URL, pooled()),
        (&one, URL, Lease::pooled("images")),
        (&one, "https://other.test/", pooled()),
        (&one, URL, pooled().country("de")),
        (&other, URL, pooled()),
        (&one, URL, pooled()),
    ] {
        fetch(client, leased(url, lease)).await.unwrap();
    }
    assert_eq!(exits(&site.hits()), [0, 1, 2, 3, 4, 0]);
    assert_eq!(site.hits()[3].flag("country"), Some("de"));
}

#[tokio::test(start_paused = true)]
async fn the_auth_layer_alone_lends_sessions_and_drops_blocked_ones() {
    let site = Mock::script([Reply::page(), Reply::status(403)]);
    let client = auth().layer(site.clone());
    for _ in 0..4 {
        fetch(&client, leased(URL, pooled())).await.unwrap();
    }
    assert_eq!(exits(&site.hits()), [0, 0, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_session_is_not_lent_while_its_body_streams() {
    let site = Mock::always(Reply::dripping(0.01));
    let classify = ClassifyLayer::new().defaults(Rules::new().head_only(true));
    let client = (EgressLayer::new(gateway()).classify(classify)).layer(site.clone());
    let streaming = client.clone().oneshot(leased(URL, pooled())).await.unwrap();
    fetch(&client, leased(URL, pooled())).await.unwrap();
    streaming.collect().await.unwrap();
    for _ in 0..2 {
        fetch(&client, leased(URL, pooled())).await.unwrap();
    }
    assert_eq!(exits(&site.hits()), [0, 1, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_flow_keeps_one_session_to_itself_until_it_is_blocked() {
    let site = Mock::new(|hit| match hit.number {
        2 => Reply::status(403),
        _ => Reply::page(),
    });
    let client = &EgressLayer::new(gateway()).layer(site.clone());
    let steps = |lease: Lease| async move {
        for _ in 0..2 {
            fetch(client, leased(URL, lease.clone())).await?;
            fetch(client, leased(URL, pooled())).await?;
        }
        Ok::<_, Error>(())
    };
    flow(pooled().max_uses(1), steps).await.unwrap();
    assert_eq!(exits(&site.hits())[..3], [0, 1, 0]);
    let second_run = &exits(&site.hits())[3..];
    assert_eq!(second_run, [2, 3, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_flow_through_two_layers_is_sent_with_the_username_of_each() {
    let site = Mock::always(Reply::page());
    let gateway = gateway();
    let clients = &["one-{session}", "two-{session}"].map(|template| {
        let gateway = gateway.clone().username_template(template).unwrap();
        GatewayAuthLayer::new(gateway).layer(site.clone())
    });
    let steps = |lease: Lease| async move {
        for client in clients {
            fetch(client, leased(URL, lease.clone())).await?;
        }
        Ok::<_, Error>(())
    };
    flow(pooled(), steps).await.unwrap();
    let hits = site.hits();
    let prefixes: Vec<_> = hits.iter().map(|hit| &hit.username[..3]).collect();
    assert_eq!(prefixes, ["one", "two"]);
}

#[tokio::test(start_paused = true)]
async fn sockets_are_bounded_over_many_hosts() {
    let site = Mock::always(Reply::page());
    let exits = Exits::new(&site, |_| Exit::after(0.0));
    let (_, client) = stack(gateway(), &exits, "[transport]\nmax_cached = 10");
    for host in 0..100 {
        let url = format!("https://h{host}.sites.test/");
        fetch(&client, leased(&url, pooled())).await.unwrap();
    }
    assert_within(exits.peak() as f64, 10.0, 12.0);
    let addresses: HashSet<_> = requests_by_address(&site).into_keys().collect();
    assert_eq!(addresses.len(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_keeps_its_pool() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("dead.jsonl");
    let lease = pooled().max_uses(7).ttl(secs(90.0)).country("de");
    let queue = DeadLetterQueue::file(&file).await.unwrap();
    park(&queue, leased(URL, lease.clone())).await;
    drop(queue);
    let letters = due(&DeadLetterQueue::file(&file).await.unwrap()).await;
    assert_eq!(
        letters[0].request::<Bytes>().extensions().get(),
        Some(&lease)
    );
}

#[test]
fn a_config_names_a_pool_or_a_session() {
    let read = |keys: &str| Config::from_toml(&format!("[lease]\n{keys}"));
    let config = read("pool = \"pages\"\nmax_uses = 7").unwrap();
    assert_eq!(config.lease(), pooled().max_uses(7));
    for (keys, cause) in [
        ("pool = \"a\"\nsession = \"b\"", "not both"),
        ("pool = \"a\"\nmax_uses = 0", "at least 1"),
    ] {
        let error = read(keys).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_for_each_address_is_spread_over_the_pool() {
    const PAGES: usize = 500;
    let mut buckets = std::collections::HashMap::new();
    let site = Mock::new(move |hit| {
        let address = hit.headers[crate::support::exits::EXIT_HEADER].clone();
        let (tokens, last) = buckets.entry(address).or_insert((5.0, hit.at));
        *tokens = f64::min(5.0, *tokens + (hit.at - *last).as_secs_f64());
        *last = hit.at;
        if *tokens < 1.0 {
            return Reply::status(429).after(SITE_TIME);
        }
        *tokens -= 1.0;
        Reply::page().after(SITE_TIME)
    });
    let exits = Exits::new(&site, |_| Exit::after(0.5));
    let (_, client) = stack(gateway(), &exits, "");
    let start = Instant::now();
    assert_eq!(crawl(&client, PAGES, pooled()).await, PAGES);
    assert_within(PAGES as f64 / since(start), 4.0, 20.0);
    assert_within(exits.dials() as f64, 10.0, 30.0);
}
