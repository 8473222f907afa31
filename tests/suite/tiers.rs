//! The cheapest tier that works, for each host.

use crate::{
    prelude::*,
    stores::handle,
    support::{
        pages::{article, html, in_template, words},
        servers::RedisServer,
    },
};

fn datacenter() -> Gateway {
    let gateway = Gateway::new("http://127.0.0.1:2", "dc", PASSWORD).unwrap();
    let gateway = gateway
        .username_template("{account}[-sid-{session}]")
        .unwrap();
    gateway.price_per_gigabyte(0.5)
}

fn stack_on(residential: Gateway, toml: &str) -> EgressLayer {
    let auth = GatewayAuthLayer::new(residential.price_per_gigabyte(3.0)).tier("dc", datacenter());
    EgressLayer::with_auth(auth).config(&Config::from_toml(toml).unwrap())
}

fn stack(toml: &str) -> EgressLayer {
    stack_on(gateway(), toml)
}

fn is_cheap(hit: &Hit) -> bool {
    hit.username.starts_with("dc")
}

/// How many requests each tier has had, the cheap one first.
fn counts(site: &Mock) -> (usize, usize) {
    let cheap = site.hits().iter().filter(|hit| is_cheap(hit)).count();
    (cheap, site.count() - cheap)
}

fn refusing_cheap(refusal: Reply) -> Mock {
    Mock::new(move |hit| match is_cheap(hit) {
        true => refusal.clone(),
        false => html(article(&hit.path)),
    })
}

fn open_site() -> Mock {
    Mock::new(|hit| html(article(&hit.path)))
}

/// Every page must be the true one.
async fn crawl(layer: &EgressLayer, site: &Mock, count: usize) -> Vec<Response<Bytes>> {
    let client = layer.layer(site.clone());
    let send = |n| tokio::spawn(fetch(&client, get(&format!("{URL}{n}"))));
    let ended = join_all((0..count).map(send)).await;
    let pages: Vec<_> = ended.into_iter().map(|it| it.unwrap().unwrap()).collect();
    for (n, page) in pages.iter().enumerate() {
        assert!(
            page.body()
                .starts_with(article(&format!("/{n}")).as_bytes()),
            "page {n}"
        );
    }
    pages
}

#[tokio::test(start_paused = true)]
async fn an_open_host_costs_one_comparison_or_none_with_a_rule() {
    for (toml, dear) in [
        ("", 1),
        ("[lease]\npool = \"p\"", 1),
        ("[defaults]\nrequire = \"<div>\"", 0),
    ] {
        let site = open_site();
        crawl(&stack(toml), &site, 100).await;
        assert_eq!(counts(&site), (100, dear), "{toml}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_part_that_changes_with_each_request_is_no_other_page() {
    let site = Mock::new(|hit| html(article(&hit.path) + &words(hit.number, 30)));
    crawl(&stack(""), &site, 100).await;
    assert_eq!(counts(&site), (100, 2));
}

#[tokio::test(start_paused = true)]
async fn a_host_that_refuses_the_tier_moves_up_and_loses_nothing() {
    for refusal in [
        Reply::status(403),
        Reply::challenge(),
        Reply::reset(),
        Reply::page().after(1e6),
        Reply::status(404).after(0.1),
        Reply::status(302).header("location", "/blocked").after(0.1),
        html("<p>No datacenters"),
        html(in_template("Sign in to see prices")),
    ] {
        let site = refusing_cheap(refusal.clone());
        let layer = stack("[defaults]\nmax_attempts = 2\nreserve = 0\nidentity_budget = 0");
        crawl(&layer, &site, 100).await;
        assert!(
            counts(&site).0 <= 4 && counts(&site).1 <= 101,
            "{refusal:?}: {:?}",
            counts(&site)
        );
        assert_eq!(layer.snapshot().hosts()[0].pace(), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_later_ban_moves_the_host_and_the_tier_is_tried_again_with_one_request() {
    let site = Mock::new(
        |hit| match is_cheap(hit) && (50..400).contains(&hit.number) {
            true => Reply::status(403).after(0.1),
            false => html(article(&hit.path)),
        },
    );
    let layer = stack("");
    crawl(&layer, &site, 200).await;
    let (before, _) = counts(&site);
    assert!(before <= 50 + 16, "{before}");

    sleep(secs(601.0)).await;
    crawl(&layer, &site, 200).await;
    assert_eq!(counts(&site).0, before + 1);
    sleep(secs(1201.0)).await;
    crawl(&layer, &site, 200).await;
    assert!(counts(&site).0 >= before + 150, "{:?}", counts(&site));
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_or_an_outage_of_the_site_moves_nothing_up() {
    for refusal in [Reply::rate("1"), Reply::status(429), Reply::status(503)] {
        let site = Mock::new(move |hit| match hit.number % 20 {
            0 => refusal.clone(),
            _ => html(article(&hit.path)),
        });
        crawl(&stack(""), &site, 200).await;
        assert_eq!(counts(&site).1, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn what_a_tier_cannot_serve_or_prove_goes_to_the_gateway() {
    let site = open_site();
    let client = stack("").layer(site.clone());
    for request in [
        leased(URL, Lease::rotating().country("de")),
        leased(URL, Lease::sticky("s")),
        post(URL, "order"),
    ] {
        fetch(&client, request).await.unwrap();
    }
    assert_eq!(counts(&site), (0, 3));
}

#[tokio::test(start_paused = true)]
async fn a_host_has_its_own_tier_and_lease() {
    let auth = GatewayAuthLayer::new(gateway())
        .tier("dc", datacenter())
        .default_lease(Lease::rotating().country("de"))
        .host(
            "a.test",
            Profile::new()
                .via("dc")
                .lease(Lease::sticky("s").anywhere()),
        )
        .host("c.test", Profile::new().via("nowhere"));
    let config = Config::from_toml("[hosts.\"b.test\"]\nvia = \"gateway\"\npool = \"b\"").unwrap();
    let site = Mock::script([Reply::status(403)]);
    let client = EgressLayer::with_auth(auth)
        .config(&config)
        .layer(site.clone());
    for host in ["a", "b", "d"] {
        fetch(&client, get(&format!("https://{host}.test/")))
            .await
            .unwrap();
    }
    let hits = site.hits();
    let seen = hits
        .iter()
        .map(|it| (is_cheap(it), it.flag("sid").is_some(), it.flag("country")));
    let expected = [
        (true, true, None),
        (true, true, None),
        (false, true, Some("de")),
        (false, false, Some("de")),
    ];
    assert_eq!(seen.collect::<Vec<_>>(), expected);

    let error = fetch(&client, get("https://c.test/")).await.unwrap_err();
    assert_eq!(
        error.to_string(),
        "`via` for c.test: no tier is named \"nowhere\""
    );
}

#[tokio::test(start_paused = true)]
async fn the_bill_and_the_snapshot_say_which_tier_served_at_what_cost() {
    let layer = stack("");
    let pages = crawl(&layer, &open_site(), 20).await;
    let bills: Vec<&Bill> = pages.iter().flat_map(|it| it.extensions().get()).collect();
    assert!(bills.iter().all(|bill| bill.tier().unwrap() == "dc"));
    assert_within(
        bills[5].cost().unwrap() / bills[5].bytes() as f64 * 1e9,
        0.499,
        0.501,
    );

    let snapshot = layer.snapshot();
    let tiers: Vec<_> = snapshot
        .tiers()
        .iter()
        .map(|it| (it.name(), it.pages()))
        .collect();
    assert_eq!(tiers, [("dc", 20), ("gateway", 0)]);
    let total: f64 = bills.iter().flat_map(|bill| bill.cost()).sum();
    assert_within(snapshot.cost().unwrap() / total, 0.999, 1.001);
    assert!(
        snapshot.to_string().contains("tier dc: 1 hosts, 20 pages"),
        "{snapshot}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_cap_in_money_covers_all_tiers_and_names_itself() {
    let layer = stack_on(
        gateway().max_cost(0.001),
        "[hosts.\"bank.test\"]\nvia = \"gateway\"",
    );
    let client = layer.layer(open_site());
    let mut urls = (0..1000).map(|n| format!("https://{}.test/{n}", ["bank", "shop"][n % 2]));
    let error = loop {
        if let Err(error) = fetch(&client, get(&urls.next().unwrap())).await {
            break error;
        }
    };
    assert_eq!(
        (error.kind(), error.reason()),
        (ErrorKind::Gateway, Some(Reason::Spent))
    );
    assert_eq!(
        error.to_string(),
        "the spending cap is reached: `max_cost` is 0.001"
    );
    assert_within(layer.snapshot().cost().unwrap(), 0.00099, 0.00105);
    fetch(&client, get(URL)).await.unwrap_err();
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_fleet_shares_what_a_host_has_taught_one_worker() {
    let server = RedisServer::start();
    let site = refusing_cheap(Reply::status(403).after(0.5));
    for expected in [3, 3 + 1] {
        let redis = handle(&server.url()).await;
        crawl(&stack("").share(&redis), &site, 10).await;
        redis.flush().await;
        assert_eq!(counts(&site).0, expected);
    }
}

#[test]
fn a_mistake_in_the_file_is_pointed_at() {
    let tier = "[[tiers]]\nname = \"dc\"\n";
    for (toml, expected) in [
        (
            format!("{tier}address = \"http://dc.test:{{9..1}}\""),
            "line 3: `address`: the gateway URL has a bad range",
        ),
        (
            format!("{tier}address = [\"http://a.test:1\", \"a.test\"]"),
            "number 2 of the list",
        ),
        (
            format!("{tier}address = [\"http://a.test:1\", \"socks5h://a.test:1\"]"),
            "all be SOCKS5",
        ),
        (
            format!("{tier}address = \"http://{{city}}.test:1\""),
            "only `{country}`",
        ),
        (tier.to_owned(), "a tier needs an `address`"),
        (
            format!("{tier}direct = true\naddress = \"http://a.test:1\""),
            "not both",
        ),
        (
            format!("{tier}address = \"http://a.test:1\"\naccount = \"a\""),
            "both an `account` and",
        ),
        (
            format!("{tier}direct = true\n{tier}direct = true"),
            "two of [[tiers]] are named \"dc\"",
        ),
        (
            format!("{tier}direct = true\n[hosts.\"a.test\"]\nvia = \"cd\""),
            "`via` in [hosts.\"a.test\"]: no tier is named \"cd\". The tiers are: gateway, dc",
        ),
    ] {
        let error = Config::from_toml(&toml).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_notice_on_the_dearest_tier_does_not_replace_a_cheap_page() {
    let site = Mock::new(|hit| match hit.number {
        1..=3 => html("Access denied".to_owned()),
        _ => html(article(&hit.path)),
    });
    crawl(&stack(""), &site, 1).await;
    assert_eq!(counts(&site), (1, 4));
}

#[tokio::test(start_paused = true)]
async fn a_decoy_is_found_in_json_and_with_lookalikes_off() {
    for (toml, kind) in [
        ("", "application/json"),
        ("[defaults]\nlookalikes = false", "text/html"),
    ] {
        let text = |seed| format!("{{\"text\":\"{}\"}}", words(seed, 40));
        let site =
            Mock::new(move |hit| Reply::ok(text(is_cheap(hit))).header("content-type", kind));
        let page = fetch(&stack(toml).layer(site), get(URL)).await.unwrap();
        assert_eq!(*page.body(), text(false), "{kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cheap_tier_works_while_the_dearest_cannot_be_compared() {
    let site = Mock::new(|hit| match is_cheap(hit) {
        true => html(article(&hit.path)).after(0.1),
        false => Reply::status(403),
    });
    crawl(&stack(""), &site, 100).await;
    assert_eq!(counts(&site), (100, 4));
}

#[tokio::test(start_paused = true)]
async fn a_write_is_not_repeated_to_compare_its_page() {
    let site = open_site();
    let mut request = get(URL);
    *request.method_mut() = http::Method::DELETE;
    fetch(&stack("").layer(site.clone()), request)
        .await
        .unwrap();
    assert_eq!(site.count(), 1);
}

fn via(tier: &str) -> Site {
    Site::new().profile(Profile::new().via(tier))
}

/// `/` sets a cookie for the domain, and redirects to another of its hosts.
fn two_hosts() -> Mock {
    Mock::new(|hit| match &*hit.path {
        "/" => Reply::status(302)
            .header("location", "https://m.shop.test/page")
            .header("set-cookie", format!("id={}; Domain=shop.test", hit.exit())),
        path => html(article(path)),
    })
}

#[tokio::test(start_paused = true)]
async fn a_redirects_cookie_keeps_its_exit_across_hosts_with_other_tiers() {
    for (host, settings) in [
        ("*.test", Site::new().lease(Lease::pooled("p"))),
        ("shop.test", via("dc")),
        ("m.shop.test", via("dc")),
        ("m.shop.test", via("gateway")),
    ] {
        let site = two_hosts();
        let client = stack("").host(host, settings).layer(site.clone());
        for path in ["warm", ""] {
            fetch(&client, get(&format!("{URL}{path}")))
                .await
                .expect(host);
        }
        let last = site.hits().pop().unwrap();
        assert_eq!(last.headers["cookie"], format!("id={}", last.exit()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_flow_keeps_its_first_steps_tier() {
    let site = open_site();
    let client = &stack("").host("shop.test", via("dc")).layer(site.clone());
    let steps = |lease: Lease| async move {
        fetch(client, leased(URL, lease.clone())).await?;
        fetch(client, leased("https://m.shop.test/", lease)).await
    };
    flow(Lease::pooled("p"), steps).await.unwrap();
    assert_eq!(counts(&site), (2, 0));
}

#[tokio::test(start_paused = true)]
async fn a_tier_that_runs_out_of_exits_moves_no_host_up() {
    let site = Mock::new(|hit| match is_cheap(hit) && hit.path == "/late" {
        true => Reply::status(502).header("proxy-status", "dc; error=destination_unavailable"),
        false => Reply::page(),
    });
    let client = stack("[defaults]\nrequire = \"<article\"").layer(site.clone());
    for path in ["early", "late"] {
        let send = |n| fetch(&client, get(&format!("http://h{n}.test/{path}")));
        join_all((0..200).map(send)).await;
    }
    assert!(counts(&site).1 <= 25, "{:?}", counts(&site));
}

#[tokio::test(start_paused = true)]
async fn a_client_with_one_proxy_gets_no_other_tiers_login() {
    let site = open_site();
    let auth = GatewayAuthLayer::new(gateway())
        .tier("dc", datacenter())
        .absolute_form(true);
    let error = fetch(&auth.layer(site.clone()), get("http://shop.test/"))
        .await
        .unwrap_err();
    assert_eq!((error.kind(), site.count()), (ErrorKind::Config, 0));
}
