//! Cookies through redirects, and in the jars of exits.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use crate::{
    dead_letter::due,
    dial_ahead::stack,
    prelude::*,
    support::exits::{Connect, EXIT_HEADER, Exit, Exits, address_of},
};

fn cookie(hit: &Hit) -> &str {
    let header = hit.headers.get("cookie");
    header.map_or("", |value| value.to_str().unwrap())
}

fn cookies(site: &Mock) -> Vec<String> {
    let hits = site.hits();
    hits.iter().map(|hit| cookie(hit).to_owned()).collect()
}

fn redirect(to: &str) -> Reply {
    Reply::status(302).header("location", to)
}

/// Redirects to the same URL until a request brings the cookie that was set for its address.
fn consent(hit: &Hit) -> Reply {
    let consent = format!("consent={}", address_of(hit));
    if cookie(hit) == consent {
        return Reply::page();
    }
    redirect(&hit.path).header("set-cookie", consent)
}

fn leases() -> [Lease; 3] {
    [Lease::rotating(), Lease::sticky("s"), Lease::pooled("p")]
}

#[tokio::test(start_paused = true)]
async fn a_cookie_lasts_for_one_requests_redirects_or_with_a_jar_for_its_exit() {
    for (jar, expected) in [(false, [6, 6, 6]), (true, [6, 4, 4])] {
        for (lease, requests) in leases().into_iter().zip(expected) {
            let site = Mock::new(consent);
            let exits = Exits::new(&site, |_| Exit::after(1.0));
            let (_, client) = stack(gateway(), &exits, &format!("cookies = {jar}"));
            for _ in 0..3 {
                fetch(&client, leased(URL, lease.clone())).await.unwrap();
            }
            assert_eq!(site.count(), requests, "{lease:?}");
            let tunnels = if lease == Lease::rotating() { 3 } else { 1 };
            assert_eq!(exits.dials(), tunnels);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_rotating_request_gets_a_session_if_its_tunnel_cannot_bring_the_cookie_back() {
    let closing = |hit: &Hit| consent(hit).header("connection", "close");
    let by_another_host = |hit: &Hit| match (hit.host.as_str(), cookie(hit)) {
        ("shop.test", "") => redirect("https://www.shop.test/consent"),
        ("shop.test", _) => Reply::page(),
        _ => redirect(URL).header("set-cookie", "consent=1; Domain=shop.test"),
    };
    for (site, requests) in [(Mock::new(closing), 3), (Mock::new(by_another_host), 5)] {
        let exits = Exits::new(&site, |_| Exit::after(1.0));
        let (_, client) = stack(gateway(), &exits, "");
        fetch(&client, get(URL)).await.unwrap();
        assert_eq!(site.count(), requests);
        sleep(secs(60.0)).await;
        assert_eq!(exits.open(), 0);
    }
}

#[tokio::test]
async fn on_real_sockets_a_hop_keeps_its_tunnel_over_either_protocol() {
    for http2 in [false, true] {
        let mut server = TestGateway::start(|hit| match cookie(hit) {
            "" => redirect("/next").header("set-cookie", format!("seen={}", hit.exit())),
            sent => Reply::ok(format!("{sent} at {}", hit.exit())),
        });
        if http2 {
            server = server.with_http2();
        }
        let client = EgressLayer::new(server.login()).layer(server.transport());
        for n in 0..20 {
            let page = fetch(&client, get(URL)).await.unwrap();
            assert_eq!(page.body(), &format!("seen=#{n} at #{n}"));
        }
        eventually("the tunnels close", || server.open_connections() == 0).await;
    }
}

fn jar_stack(site: &Mock) -> Egress<Mock> {
    let auth = auth().defaults(Profile::new().cookies(true));
    EgressLayer::with_auth(auth).layer(site.clone())
}

#[tokio::test(start_paused = true)]
async fn a_callers_cookies_come_first_and_keep_their_values() {
    let sets = Reply::page().header("set-cookie", "a=site");
    let site = Mock::script([sets.header("set-cookie", "b=site")]);
    let client = jar_stack(&site);
    for lease in [Lease::sticky("s"), Lease::sticky("s"), Lease::rotating()] {
        let mut request = leased(URL, lease);
        let own = "a=own".parse().unwrap();
        request.headers_mut().insert("cookie", own);
        fetch(&client, request).await.unwrap();
    }
    assert_eq!(cookies(&site), ["a=own", "a=own; b=site", "a=own"]);
}

#[tokio::test(start_paused = true)]
async fn a_jar_ends_with_a_block_or_a_ttl() {
    for lease in [Lease::sticky("s"), Lease::pooled("p")] {
        let site = Mock::new(|hit| {
            let reply = Reply::status(if hit.number == 1 { 403 } else { 200 });
            reply.header("set-cookie", format!("n={}", hit.number))
        });
        let client = jar_stack(&site);
        for pause in [0.0, 0.0, 600.0, 0.0] {
            fetch(&client, leased(URL, lease.clone())).await.unwrap();
            sleep(secs(pause)).await;
        }
        assert_eq!(cookies(&site), ["", "n=0", "", "n=2", ""]);
    }
}

#[tokio::test(start_paused = true)]
async fn no_cookie_reaches_a_log_an_error_or_a_dead_letter() {
    let events = Events::capture();
    let site = Mock::new(|hit| match cookie(hit) {
        "" => redirect("/next").header("set-cookie", "login=hunter2"),
        _ => Reply::status(503),
    });
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("dead.jsonl");
    let queue = DeadLetterQueue::file(&file).await.unwrap();
    let toml = "[defaults]\ncookies = true\nsensitive_headers = true\nreplay_after = \"0s\"";
    let layer = EgressLayer::new(gateway())
        .dead_letter(DeadLetterLayer::new(&queue))
        .config(&Config::from_toml(toml).unwrap());
    let result = fetch(&layer.layer(site.clone()), leased(URL, Lease::sticky("s"))).await;
    assert_eq!(cookies(&site)[1], "login=hunter2");
    assert_eq!(due(&queue).await.len(), 1);
    let stored = std::fs::read_to_string(file).unwrap();
    for text in [events.text(), format!("{result:?} {layer:?}"), stored] {
        assert!(!text.contains("hunter2"), "{text}");
    }
}

const TTL: f64 = 60.0;
const IDLE_EXPIRY: f64 = 12.0;

/// A gateway that gives a session another address at its ttl and after it has been idle. With
/// `swaps`, it also does so at random.
fn fickle_gateway(
    mut dice: fastrand::Rng,
    swaps: bool,
    seen: Seen,
) -> impl FnMut(&Connect) -> Exit {
    let mut sessions = HashMap::<String, (u32, Instant)>::new();
    move |connect| {
        let mut address = connect.number as u32;
        if let Some(session) = connect.session() {
            let new = (address, connect.at);
            let kept = sessions.entry(session.to_owned()).or_insert(new);
            let last_seen = seen.lock().get(&kept.0.to_string()).copied();
            let is_over = since(kept.1) >= TTL
                || since(last_seen.unwrap_or(kept.1)) >= IDLE_EXPIRY
                || (swaps && dice.u8(..4) == 0);
            if is_over {
                *kept = new;
            }
            address = kept.0;
        }
        let exit = Exit::after(dice.f64()).address(address);
        match dice.u8(..8) {
            0 => exit.status(502),
            1 | 2 => exit.closes_after(3.0 * dice.f64()),
            _ => exit,
        }
    }
}

/// When each address last sent a request.
type Seen = Arc<Mutex<HashMap<String, Instant>>>;

/// Each of its replies sets a cookie that names the address that it goes to.
fn fickle_site(mut dice: fastrand::Rng, seen: Seen) -> Mock {
    Mock::new(move |hit| {
        seen.lock().insert(address_of(hit).to_owned(), hit.at);
        let reply = match dice.u8(..20) {
            0 => Reply::status(403),
            1 => Reply::status(503),
            2 => Reply::reset(),
            3 => Reply::rate("1"),
            4..7 => redirect(&hit.path),
            7 => redirect(&hit.path).header("connection", "close"),
            8 | 9 => redirect("https://www.shop.test/"),
            10 => Reply::page().header("connection", "close"),
            _ => Reply::page(),
        };
        let cookie = format!("c{}={}; Domain=shop.test", dice.u8(..3), address_of(hit));
        reply.header("set-cookie", cookie).after(dice.f64())
    })
}

/// Returns how many requests had cookies.
async fn crawl_fickle_world(seed: u64) -> usize {
    fastrand::seed(seed);
    let mut dice = fastrand::Rng::with_seed(seed);
    let seen = Seen::default();
    let site = fickle_site(dice.fork(), seen.clone());
    // A swap at random can be noticed only if the gateway names its exits.
    let names_exits = seed.is_multiple_of(2);
    let choose = fickle_gateway(dice.fork(), names_exits, seen);
    let exits = match seed % 3 {
        0 => Exits::http2(&site, choose),
        _ => Exits::new(&site, choose),
    };
    let gateway = match names_exits {
        true => gateway().exit_header(EXIT_HEADER.parse().unwrap()),
        false => gateway().idle_expiry(secs(IDLE_EXPIRY - 3.0)),
    };
    let toml = format!("cookies = {}\nadaptive = false", seed % 8 < 6);
    let (_, client) = stack(gateway, &exits, &toml);

    let mut requests = Vec::new();
    for n in 0..100 {
        let lease = dice.choice(leases()).unwrap().ttl(secs(TTL));
        let request = fetch(&client, leased(&format!("{URL}{n}"), lease));
        let patience = secs(if dice.u8(..8) == 0 { dice.f64() } else { 1e3 });
        requests.push(tokio::spawn(timeout(patience, request)));
        sleep(secs(8.0 * dice.f64().powi(4))).await;
    }
    for request in requests {
        request.await.unwrap().ok();
    }
    sleep(secs(60.0)).await;
    assert_eq!(exits.open(), 0, "seed {seed}");

    let hits = site.hits();
    for hit in &hits {
        for pair in cookie(hit).split_terminator("; ") {
            let (_, received_by) = pair.split_once('=').unwrap();
            assert_eq!(received_by, address_of(hit), "seed {seed}");
        }
    }
    hits.iter().filter(|hit| !cookie(hit).is_empty()).count()
}

#[tokio::test(start_paused = true)]
async fn no_cookie_is_ever_sent_from_an_exit_that_did_not_receive_it() {
    for seed in 0..std::env::var("COOKIE_SEEDS").map_or(16, |seeds| seeds.parse().unwrap()) {
        assert!(crawl_fickle_world(seed).await > 10, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_with_a_jar_gets_the_cookie_that_a_hop_to_another_host_has_set() {
    let site = Mock::new(|hit| match hit.host.as_str() {
        "shop.test" => Reply::page(),
        _ => redirect(URL).header("set-cookie", "login=1; Domain=shop.test"),
    });
    let auth = auth().host("shop.test", Profile::new().cookies(true));
    let client = EgressLayer::with_auth(auth).layer(site.clone());
    let login = leased("https://login.shop.test/", Lease::sticky("s"));
    fetch(&client, login).await.unwrap();
    assert_eq!(cookies(&site), ["", "login=1"]);
}

/// The cookies that an `https://` request carries, after each URL has set its cookie.
async fn cookies_after(settings: Vec<(&str, String)>) -> String {
    let set = |(_, line): &(_, String)| Reply::page().header("set-cookie", line);
    let site = Mock::script(settings.iter().map(set).collect::<Vec<_>>());
    let client = auth()
        .defaults(Profile::new().cookies(true))
        .layer(site.clone());
    for url in settings.iter().map(|(url, _)| *url).chain([URL]) {
        fetch(&client, leased(url, Lease::sticky("s")))
            .await
            .unwrap();
    }
    cookies(&site).pop().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_cookie_is_deleted_by_a_past_date_in_any_form() {
    for date in [
        "Thu, 01 Jan 1970 00:00:00 UTC",
        "Thu, 01 Jan 1970 00:00:00 -0000",
        "Thu, 1 Jan 1970 00:00:00 GMT",
        "Thu Jan  1 00:00:00 1970",
    ] {
        let settings = vec![
            (URL, "a=1".to_owned()),
            (URL, format!("a=; Expires={date}")),
        ];
        assert_eq!(cookies_after(settings).await, "", "{date}");
    }
}

#[tokio::test(start_paused = true)]
async fn plain_http_cannot_overwrite_a_secure_cookie() {
    let settings = [(URL, "a=1; Secure"), ("http://shop.test/", "a=2")];
    let settings = settings.map(|(url, line)| (url, line.to_owned()));
    assert_eq!(cookies_after(settings.into()).await, "a=1");
}

#[tokio::test(start_paused = true)]
async fn a_full_jar_keeps_the_login() {
    let mut settings = vec![(URL, "login=ann; Secure; HttpOnly".to_owned())];
    settings.extend((0..400).map(|n| (URL, format!("seen{n}=1; Path=/item/{n}"))));
    assert_eq!(cookies_after(settings).await, "login=ann");
}
