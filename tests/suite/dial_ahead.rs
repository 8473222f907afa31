//! Tunnels that are dialled for queued requests.

use std::collections::HashSet;

use attempt::DialOutcome;

use crate::{
    prelude::*,
    support::exits::{Exit, Exits, HyperClient},
};

type Client = Egress<GatewayClient<HyperClient>>;

/// The whole stack, with these keys in `[defaults]`.
pub fn stack(gateway: Gateway, exits: &Exits, toml: &str) -> (EgressLayer, Client) {
    let config = Config::from_toml(&format!("[defaults]\n{toml}")).unwrap();
    let layer = EgressLayer::new(gateway).config(&config);
    let client = layer.layer(config.transport(exits.transport()));
    (layer, client)
}

/// A site that takes 0.25 s, behind exits that take 1 s.
fn slow_exits() -> (Mock, Exits) {
    let site = Mock::always(Reply::page().after(0.25));
    let exits = Exits::new(&site, |_| Exit::after(1.0));
    (site, exits)
}

/// Fetches `pages` at once, each at its first attempt. Returns the seconds that it took.
async fn crawl(client: &Client, pages: usize, lease: impl Fn(usize) -> Lease) -> f64 {
    let start = Instant::now();
    let send = |n| tokio::spawn(fetch(client, leased(&format!("{URL}{n}"), lease(n))));
    for result in join_all((0..pages).map(send)).await {
        let result = result.unwrap();
        assert_eq!(verdict(&result).attempt(), 1);
        result.unwrap();
    }
    since(start)
}

fn rotating(_: usize) -> Lease {
    Lease::rotating()
}

fn tunnels(site: &Mock, exits: &Exits) -> usize {
    let hits = site.hits();
    let numbers = hits.iter().map(|hit| exits.connect_of(hit).number);
    numbers.collect::<HashSet<_>>().len()
}

#[tokio::test(start_paused = true)]
async fn no_slot_waits_for_an_exit_and_each_request_has_its_own() {
    let (site, exits) = slow_exits();
    let (layer, client) = stack(gateway(), &exits, "concurrency = 4");
    // The slots allow 16 a second.
    assert_within(crawl(&client, 320, rotating).await, 20.0, 23.5);
    assert_eq!((site.peak(), tunnels(&site, &exits)), (4, 320));
    assert_eq!(exits.dials(), 320);
    sleep(secs(0.1)).await;
    assert_eq!(exits.open(), 0);

    let snapshot = layer.snapshot();
    let total = snapshot.hosts()[0].total();
    assert_eq!(total.dials_of(DialOutcome::Used), 320);
    assert_within(total.setup_time(0.5).unwrap().as_secs_f64(), 1.0, 1.07);
    assert_within(total.site_time(0.95).unwrap().as_secs_f64(), 0.25, 0.27);
    let line = "320 dials, 0 raced, 0 wasted, 0 failed";
    assert!(snapshot.to_string().contains(line), "{snapshot}");
}

#[tokio::test(start_paused = true)]
async fn it_is_bounded_for_a_host_and_in_all_and_can_be_turned_off() {
    for (toml, spare) in [
        ("dial_ahead = 0", 0),
        ("dial_ahead = 3", 3),
        ("[transport]\nmax_spare = 0", 0),
    ] {
        let (_, exits) = slow_exits();
        let (_, client) = stack(gateway(), &exits, &format!("concurrency = 1\n{toml}"));
        crawl(&client, 40, rotating).await;
        // A request may dial before the last one's tunnel has closed.
        assert_within(exits.peak() as f64, 1.0 + spare as f64, 2.0 + spare as f64);
    }

    let (_, exits) = slow_exits();
    let (_, client) = stack(
        gateway(),
        &exits,
        "concurrency = 1\n[transport]\nmax_spare = 5",
    );
    let send = |n| fetch(&client, get(&format!("https://h{}.sites.test/{n}", n % 6)));
    assert!(join_all((0..120).map(send)).await.iter().all(Result::is_ok));
    assert_within(exits.peak() as f64, 11.0, 17.0);
    assert_eq!(exits.dials(), 120);
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_serves_only_its_own_place_session_and_host() {
    let site = Mock::always(Reply::page().after(0.25));
    let mut dice = fastrand::Rng::with_seed(1);
    let exits = Exits::new(&site, move |_| Exit::after(0.2 + dice.f64()));
    let (_, client) = stack(gateway(), &exits, "");
    let send = |n: usize| {
        let host = ["shop.test", "www.shop.test", "shop.test:8443"][n % 3];
        let country = ["de", "us"][n % 2];
        let (lease, flags) = match n % 5 {
            0 => {
                let name = format!("s{}", n % 50);
                let id = SessionId::new(&name, 0);
                (Lease::sticky(name), format!("-sid-{id}-ttl-600"))
            }
            _ => (Lease::rotating(), String::new()),
        };
        let url = format!("https://{host}/customer-acme-country-{country}{flags}");
        fetch(&client, leased(&url, lease.country(country)))
    };
    assert!(join_all((0..300).map(send)).await.iter().all(Result::is_ok));
    for hit in site.hits() {
        let connect = exits.connect_of(&hit);
        assert_eq!(connect.username, hit.path[1..]);
        assert_eq!(connect.target.trim_end_matches(":443"), hit.host);
    }
}

#[tokio::test(start_paused = true)]
async fn a_sticky_sessions_first_tunnel_is_dialled_ahead_and_no_other() {
    let (site, exits) = slow_exits();
    let (_, client) = stack(gateway(), &exits, "concurrency = 1");
    // Without dialling ahead, the 20 sessions would add 20 s.
    let took = crawl(&client, 60, |n| Lease::sticky((n / 3).to_string())).await;
    assert_within(took, 15.0, 18.0);
    assert_eq!((exits.dials(), tunnels(&site, &exits)), (20, 20));
}

#[tokio::test(start_paused = true)]
async fn a_set_rate_is_even_at_the_site_however_long_exits_take() {
    let site = Mock::always(Reply::page());
    let mut dice = fastrand::Rng::with_seed(2);
    let exits = Exits::new(&site, move |_| Exit::after(0.1 + dice.f64()));
    let (_, client) = stack(gateway(), &exits, "rate = 10\nconcurrency = 2");
    assert_within(crawl(&client, 200, rotating).await, 19.9, 22.5);
    assert!(site.gaps().iter().all(|gap| *gap > 0.095));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_dialled_for_a_turn_that_is_far_off() {
    for (toml, latency, most_wasted) in [("rate = 0.05", 0.0, 0), ("concurrency = 2", 30.0, 2)] {
        let site = Mock::always(Reply::page().after(latency));
        let exits = Exits::new(&site, |_| Exit::after(1.0));
        let (_, client) = stack(gateway(), &exits, &format!("timeout = \"60s\"\n{toml}"));
        crawl(&client, 20, rotating).await;
        assert!(exits.dials() <= 20 + most_wasted, "{}", exits.dials());
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_pause_closes_the_spares_and_draws_no_dials() {
    let site = Mock::new(|hit| match hit.number {
        50 => Reply::rate("60"),
        _ => Reply::page().after(0.25),
    });
    let exits = Exits::new(&site, |_| Exit::after(1.0));
    let (_, client) = stack(gateway(), &exits, "");
    let send = |n| tokio::spawn(fetch(&client, get(&format!("{URL}{n}"))));
    let pages: Vec<_> = (0..200).map(send).collect();
    eventually("the host pauses", || site.count() > 50).await;
    sleep(secs(0.5)).await;
    let dials = exits.dials();
    assert!(exits.open() > 8);
    sleep(secs(11.0)).await;
    assert_eq!(exits.open(), 0);
    sleep(secs(45.0)).await;
    assert_eq!(exits.dials(), dials);
    assert!(join_all(pages).await.iter().flatten().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_dialled_for_an_open_route() {
    let site = Mock::new(|hit| match &*hit.path {
        "/down" => Reply::status(500),
        _ => Reply::page().after(0.25),
    });
    let exits = Exits::new(&site, |_| Exit::after(1.0));
    let toml = "max_attempts = 1\nfailures_in_a_row = 1\nadaptive = false\nwait_when_open = \"0s\"";
    let (_, client) = stack(gateway(), &exits, toml);
    let from = |country, path| leased(&format!("{URL}{path}"), Lease::rotating().country(country));
    fetch(&client, from("de", "down")).await.unwrap_err();

    let send = |n: usize| fetch(&client, from(["de", "us"][n % 2], ["down", "up"][n % 2]));
    let results = join_all((0..200).map(send)).await;
    assert_eq!(results.iter().flatten().count(), 100);
    // The open route gets a probe after 2 s, and another after 4 more.
    assert_within(exits.dials() as f64, 101.0, 103.0);
}

#[tokio::test(start_paused = true)]
async fn cancelled_requests_leave_no_tunnel_behind() {
    let (site, exits) = slow_exits();
    let (layer, client) = stack(gateway(), &exits, "");
    let send = |n| fetch(&client, get(&format!("{URL}{n}")));
    timeout(secs(5.1), join_all((0..500).map(send)))
        .await
        .unwrap_err();
    sleep(secs(0.01)).await;
    assert_eq!(exits.open(), 0);
    let snapshot = layer.snapshot();
    let total = snapshot.hosts()[0].total();
    let unused = exits.dials() - site.count();
    assert!(unused > 20, "{unused}");
    assert_eq!(total.dials_of(DialOutcome::Wasted), unused as u64);
}

#[tokio::test(start_paused = true)]
async fn whatever_exits_and_callers_do_each_tunnel_has_one_request_and_is_closed() {
    for seed in 0..12 {
        fastrand::seed(seed);
        let mut dice = fastrand::Rng::with_seed(seed);
        let (mut site_dice, mut exit_dice) = (dice.fork(), dice.fork());
        let site = Mock::new(move |_| {
            let reply = match site_dice.u8(..30) {
                0 => Reply::status(403),
                1 => Reply::rate("2"),
                _ => Reply::page(),
            };
            reply.after(0.4 * site_dice.f64())
        });
        let exits = Exits::new(&site, move |_| match exit_dice.u8(..20) {
            0 => Exit::hanging(),
            1 => Exit::after(6.0),
            2 => Exit::after(0.3).status(502),
            3 => Exit::after(0.3).closes_after(exit_dice.f64()),
            _ => Exit::after(0.2 + exit_dice.f64()),
        });
        let slots = dice.usize(1..9);
        let (_, client) = stack(gateway(), &exits, &format!("concurrency = {slots}"));
        let send = |n| {
            let country = dice.choice(["de", "us"]).unwrap();
            let request = leased(&format!("{URL}{country}/{n}"), rotating(n).country(country));
            let patience = if dice.bool() { 20.0 * dice.f64() } else { 1e4 };
            tokio::spawn(timeout(secs(patience), fetch(&client, request)))
        };
        for ended in join_all((0..100).map(send).collect::<Vec<_>>()).await {
            ended.unwrap().ok();
        }

        sleep(secs(0.1)).await;
        assert_eq!(exits.open(), 0, "seed {seed}");
        assert!(site.peak() <= slots, "seed {seed}");
        assert_eq!(tunnels(&site, &exits), site.count(), "seed {seed}");
        for hit in site.hits() {
            let username = exits.connect_of(&hit).username;
            assert!(username.ends_with(&hit.path[1..3]), "seed {seed}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_spare_that_fails_or_is_closed_meanwhile_costs_no_attempt() {
    for bad in [
        Exit::after(0.5).status(502),
        Exit::after(0.0).closes_after(0.001),
    ] {
        let site = Mock::always(Reply::page().after(0.25));
        let exits = Exits::new(&site, move |connect| match connect.number {
            40.. if connect.number % 10 == 0 && connect.number < 100 => bad,
            _ => Exit::after(1.0),
        });
        let (_, client) = stack(gateway(), &exits, "concurrency = 1");
        crawl(&client, 120, rotating).await;
        assert_eq!((exits.dials(), site.count()), (126, 120));
    }
}

#[tokio::test(start_paused = true)]
async fn when_every_dial_fails_requests_meet_the_error_and_spares_stop() {
    let site = Mock::always(Reply::page().after(0.25));
    let exits = Exits::new(&site, |connect| match connect.number {
        ..10 => Exit::after(1.0),
        _ => Exit::after(1.0).status(502),
    });
    let toml = "concurrency = 2\nmax_attempts = 1\nfailures_in_a_row = 999\nopen_min_results = 50";
    let (_, client) = stack(gateway(), &exits, toml);
    let results = join_all((0..50).map(|n| fetch(&client, get(&format!("{URL}{n}"))))).await;
    let statuses = results.iter().filter_map(|it| it.as_ref().err()?.status());
    assert_eq!(statuses.filter(|status| *status == 502).count(), 40);
    assert!(exits.dials() <= 65, "{}", exits.dials());
}

#[tokio::test(start_paused = true)]
async fn spares_stay_under_max_connections_and_yield_to_requests() {
    let (_, exits) = slow_exits();
    let (_, client) = stack(gateway().max_connections(16), &exits, "concurrency = 4");
    let others = async {
        sleep(secs(5.0)).await;
        assert!(exits.open() >= 10);
        let start = Instant::now();
        let send = |n| fetch(&client, get(&format!("https://h{n}.sites.test/")));
        assert!(join_all((0..10).map(send)).await.iter().all(Result::is_ok));
        since(start)
    };
    let (_, waited) = tokio::join!(crawl(&client, 200, rotating), others);
    // Six of them wait for a page of the busy host to end, and get its connection.
    assert_within(waited, 1.25, 2.1);
    // The gateway sees a close a moment after the next dial.
    assert!(exits.peak() <= 16 + 4, "{}", exits.peak());
}

#[tokio::test(start_paused = true)]
async fn no_spare_is_dialled_far_past_the_load_that_the_gateway_has_allowed() {
    let site = Mock::always(Reply::page().after(2.0));
    let exits = Exits::new(&site, |it| {
        Exit::after(if it.number < 8 { 0.1 } else { 1.0 })
    });
    let (_, client) = stack(gateway(), &exits, "concurrency = 4");
    let send = |n| fetch(&client, get(&format!("https://h{}.sites.test/{n}", n % 20)));
    timeout(secs(0.9), join_all((0..400).map(send))).await.ok();
    assert_eq!(exits.dials(), 80);
}

#[tokio::test(start_paused = true)]
async fn a_layer_that_changes_the_lease_below_the_limiter_ends_the_waste() {
    let (site, exits) = slow_exits();
    let client = ServiceBuilder::new()
        .layer(HostLimitLayer::new().defaults(Limit::new().concurrency(4)))
        .map_request(|mut request: Req| {
            let lease = Lease::rotating().country("br");
            request.extensions_mut().insert(lease);
            request
        })
        .layer(auth())
        .service(exits.transport());
    let results = join_all((0..150).map(|_| fetch(&client, get(URL)))).await;
    assert!(results.iter().all(Result::is_ok));
    let is_from_brazil = |hit: &Hit| exits.connect_of(hit).username.ends_with("-br");
    assert!(site.hits().iter().all(is_from_brazil));
    assert!(exits.dials() <= 180, "{}", exits.dials());
}

#[tokio::test]
async fn with_rustls_the_handshake_is_done_ahead_and_is_on_the_requests_bill() {
    /// More than CONNECT and its reply take, and less than a handshake.
    const HANDSHAKE: u64 = 1000;
    for http2 in [false, true] {
        let site = Mock::script([Reply::page(), Reply::page().after(600.0)]);
        let choose = |_: &_| Exit::after(0.0);
        let exits = match http2 {
            true => Exits::http2(&site, choose),
            false => Exits::new(&site, choose),
        };
        let limit = HostLimitLayer::new().defaults(Limit::new().concurrency(1));
        let layer = EgressLayer::new(exits.listen().await).limit(limit);
        let client = layer.layer(GatewayClient::rustls_with(tls::client()));
        let bill = |response: Response<_>| response.extensions().get().map(Bill::bytes).unwrap();
        let usual = bill(fetch(&client, get(URL)).await.unwrap());

        let stuck = tokio::spawn(fetch(&client, get(URL)));
        eventually("the slot is taken", || site.count() == 2).await;
        let before = exits.bytes();
        let queued = tokio::spawn(fetch(&client, get(URL)));
        eventually("TLS is done", || exits.bytes() > before + 2 * HANDSHAKE).await;
        assert_eq!(site.count(), 2);
        stuck.abort();
        let billed = bill(queued.await.unwrap().unwrap());
        assert!(billed.abs_diff(usual) < HANDSHAKE, "{billed} for {usual}");
        assert_eq!(exits.dials(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_session_whose_first_tunnel_a_pause_outlasts_goes_on_afterwards() {
    let site = Mock::new(|hit| match &*hit.path {
        "/limited" if hit.number < 2 => Reply::rate("15").after(0.25),
        _ => Reply::page().after(0.25),
    });
    let exits = Exits::new(&site, |_| Exit::after(1.0));
    let (_, client) = stack(gateway(), &exits, "");
    crawl(&client, 1, rotating).await;
    let limited = tokio::spawn(fetch(&client, get(&format!("{URL}limited"))));
    sleep(secs(0.5)).await;

    let session = crawl(&client, 30, |_| Lease::sticky("new"));
    timeout(secs(600.0), session).await.unwrap();
    limited.await.unwrap().unwrap();
}

#[tokio::test]
async fn an_exit_that_closes_at_once_is_not_dialled_in_a_loop() {
    let site = Mock::always(Reply::page());
    let exits = Exits::new(&site, |_| Exit::after(0.0).closes_after(0.0));
    let (_, client) = stack(gateway(), &exits, "max_attempts = 1\ntimeout = \"2s\"");
    let request = leased(URL, Lease::sticky("one"));
    fetch(&client, request).await.unwrap_err();
    assert_within(exits.dials() as f64, 1.0, 2.0);
}
