//! Which settings a request gets: from its host, from the defaults, and from a config.

use crate::{
    prelude::*,
    support::exits::{Exit, Exits},
};

fn config(toml: &str) -> Config {
    Config::from_toml(toml).unwrap()
}

fn client(toml: &str, site: &Mock) -> Egress<Mock> {
    let layer = EgressLayer::new(gateway()).config(&config(toml));
    layer.layer(site.clone())
}

/// The seconds that five requests for each of `hosts` take together.
async fn seconds_for(client: &Egress<Mock>, hosts: [&str; 2]) -> f64 {
    let start = Instant::now();
    let send = |n: usize| fetch(client, get(&format!("https://{}/", hosts[n % 2])));
    for result in join_all((0..10).map(send)).await {
        result.unwrap();
    }
    since(start)
}

#[tokio::test(start_paused = true)]
async fn www_has_the_settings_and_the_limit_of_its_bare_host() {
    let client = client("[hosts.'shop.test']\nrate = 1", &Mock::script([]));
    let seconds = seconds_for(&client, ["shop.test", "www.shop.test"]).await;
    assert_within(seconds, 9.0, 9.1);
}

#[tokio::test(start_paused = true)]
async fn www_with_a_table_of_its_own_is_another_host() {
    let toml = "[hosts.'shop.test']\nrate = 1\n[hosts.'www.shop.test']\nrate = 2";
    let client = client(toml, &Mock::script([]));
    let seconds = seconds_for(&client, ["shop.test", "www.shop.test"]).await;
    assert_within(seconds, 4.0, 4.1);
}

#[tokio::test(start_paused = true)]
async fn a_requests_lease_inherits_the_place_unless_it_names_or_clears_it() {
    let site = Mock::script([]);
    let client = client("[lease]\ncountry = 'de'\ncity = 'berlin'", &site);
    for (lease, place) in [
        (Lease::sticky("a"), [Some("de"), Some("berlin")]),
        (Lease::rotating().city("bonn"), [Some("de"), Some("bonn")]),
        (Lease::rotating().country("fr"), [Some("fr"), None]),
        (Lease::sticky("b").anywhere(), [None, None]),
    ] {
        fetch(&client, leased(URL, lease)).await.unwrap();
        let hit = site.hits().pop().unwrap();
        assert_eq!([hit.flag("country"), hit.flag("city")], place);
    }
}

#[test]
fn a_reload_names_the_keys_that_need_a_restart() {
    let egress = EgressLayer::new(gateway()).config(&config("[lease]\ncountry = 'de'"));
    for (toml, key) in [
        ("[lease]\ncountry = 'fr'", "`country` in [lease]"),
        ("", "`country` in [lease]"),
        (
            "[lease]\ncountry = 'de'\n[gateway]\nmax_bytes = 1000",
            "`max_bytes` in [gateway]",
        ),
        (
            "[lease]\ncountry = 'de'\n[defaults]\nheaders = { x-a = 'b' }",
            "headers",
        ),
    ] {
        let error = egress.reload(&config(toml)).unwrap_err();
        assert!(error.to_string().contains(key), "{error}");
    }
    let reloadable = config("[lease]\ncountry = 'de'\n[defaults]\nrate = 2");
    egress.reload(&reloadable).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_configs_keys_hold_whether_a_setter_comes_before_or_after() {
    let config = config("[defaults]\nrate = 1");
    let limit = || HostLimitLayer::new().defaults(Limit::new().rate(100.0));
    for layer in [
        EgressLayer::new(gateway()).limit(limit()).config(&config),
        EgressLayer::new(gateway()).config(&config).limit(limit()),
    ] {
        let client = layer.layer(Mock::script([]));
        assert_within(seconds_for(&client, ["shop.test"; 2]).await, 9.0, 9.1);
    }
}

#[tokio::test(start_paused = true)]
async fn the_transport_table_reaches_a_transport_below_the_stack() {
    let config = config("[transport]\nconnect_timeout = '2s'\n[defaults]\nmax_attempts = 1");
    let exits = Exits::new(&Mock::script([]), |_| Exit::hanging());
    let layer = EgressLayer::new(gateway()).config(&config);
    let start = Instant::now();
    fetch(&layer.layer(exits.transport()), get(URL))
        .await
        .unwrap_err();
    assert_within(since(start), 2.0, 2.1);
}

#[tokio::test(start_paused = true)]
async fn clones_of_a_limit_that_differ_fail_and_do_not_double_the_rate() {
    let site = Mock::script([]);
    let shared = HostLimitLayer::new().defaults(Limit::new().rate(1.0));
    let changed = shared.clone().defaults(Limit::new().concurrency(2));
    let clients = [shared, changed].map(|layer| layer.layer(site.clone()));
    fetch(&clients[0], get(URL)).await.unwrap();
    let error = fetch(&clients[1], get(URL)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains("clone"), "{error}");
}

/// Signs in at `/login`, and says at other paths whether the cookie came back.
fn login_site() -> Mock {
    Mock::new(|hit| match &*hit.path {
        "/login" => Reply::page().header("set-cookie", "user=ann"),
        _ if hit.headers.contains_key("cookie") => Reply::ok("signed in"),
        _ => Reply::ok("signed out"),
    })
}

#[tokio::test(start_paused = true)]
async fn a_request_with_no_lease_gets_a_session_for_its_cookies() {
    let site = login_site();
    let client = client("[defaults]\ncookies = true", &site);
    fetch(&client, get(&format!("{URL}login"))).await.unwrap();
    assert_eq!(fetch(&client, get(URL)).await.unwrap().body(), "signed in");
    assert_eq!(exits(&site.hits()), [0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_flow_has_a_jar_without_asking() {
    let client = &client("", &login_site());
    let page = flow(Lease::sticky("s"), |lease| async move {
        fetch(client, leased(&format!("{URL}login"), lease.clone())).await?;
        fetch(client, leased(URL, lease)).await
    });
    assert_eq!(page.await.unwrap().body(), "signed in");
}
