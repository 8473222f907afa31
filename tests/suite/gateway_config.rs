//! Templates, and the tables that describe a gateway in a file.

use crate::prelude::*;

/// The `username:password` that a lease is sent under.
async fn login(layer: &EgressLayer, lease: Lease) -> Result<String, Error> {
    let echo = tower::service_fn(async |mut request: Req| {
        let login = Credentials::take(&mut request).unwrap();
        let text = format!("{}:{}", login.username(), login.expose_password());
        Ok::<_, Error>(Response::new(text))
    });
    let page = fetch(&layer.layer(echo), leased(URL, lease)).await?;
    Ok(String::from_utf8(page.body().to_vec()).unwrap())
}

fn account(name: &str) -> Gateway {
    Gateway::new("http://127.0.0.1:1", name, "PW").unwrap()
}

fn templated(template: &str) -> EgressLayer {
    EgressLayer::new(account("U").username_template(template).unwrap())
}

/// The TOML under a heading of the manual.
fn snippet(heading: &str) -> Config {
    let manual = include_str!("../../docs/gateways.md");
    let (_, section) = manual.split_once(&format!("\n### {heading}\n")).unwrap();
    let (_, toml) = section.split_once("```toml\n").unwrap();
    Config::from_toml(toml.split_once("```").unwrap().0).unwrap()
}

#[tokio::test]
async fn each_snippet_in_the_manual_writes_its_vendors_format() {
    let id = SessionId::new("s", 0).to_string();
    let (id8, id12) = (&id[..8], &id[..12]);
    let number = 100_000_000 + SessionId::new("s", 0).to_u64() % 900_000_000;
    let us = || Lease::sticky("s").country("US");
    let brief = || us().ttl(secs(290.0));
    let everything = brief()
        .region("New York")
        .city("Los Angeles")
        .asn(7)
        .strict(true);
    for (vendor, rotating, lease, sticky) in [
        (
            "Shifter",
            "customer-U:PW",
            everything,
            format!(
                "customer-U-country-us-region-new_york-city-los_angeles-asn-7-sid-{id}-ttl-290-strict-true:PW"
            ),
        ),
        (
            "Bright Data",
            "brd-customer-U-zone-residential:PW",
            us().city("San Francisco"),
            format!(
                "brd-customer-U-zone-residential-country-us-city-sanfrancisco-session-{id}-const:PW"
            ),
        ),
        (
            "Oxylabs",
            "customer-U:PW",
            brief().city("Los Angeles"),
            format!("customer-U-cc-US-city-los_angeles-sessid_oneip-{id12}-sesstime-5:PW"),
        ),
        (
            "Decodo",
            "user-U:PW",
            brief(),
            format!("user-U-country-us-session-{id12}-sessionduration-5:PW"),
        ),
        (
            "IPRoyal",
            "U:PW",
            us(),
            format!("U:PW_country-us_session-{id8}_lifetime-10m_killswitch-1"),
        ),
        ("Webshare", "U-rotate:PW", us(), format!("U-us-{number}:PW")),
    ] {
        let layer = EgressLayer::new(account("U")).config(&snippet(vendor));
        assert_eq!(login(&layer, Lease::rotating()).await.unwrap(), rotating);
        assert_eq!(login(&layer, lease).await.unwrap(), sticky);
    }
}

#[tokio::test(start_paused = true)]
async fn a_snippet_retires_an_idle_session_before_its_vendor_swaps_the_exit() {
    for (vendor, swaps_after) in [("Oxylabs", 60.0), ("Bright Data", 300.0)] {
        let layer = EgressLayer::new(account("U")).config(&snippet(vendor));
        let site = Mock::script([]);
        let client = layer.layer(site.clone());
        for idle in [0.0, swaps_after / 2.0, swaps_after - 1.0] {
            sleep(secs(idle)).await;
            let request = leased(URL, Lease::sticky("s"));
            fetch(&client, request).await.unwrap();
        }
        let hits = site.hits();
        assert_eq!(hits[0].username, hits[1].username, "{vendor}");
        assert_ne!(hits[1].username, hits[2].username, "{vendor}");
    }
}

#[tokio::test]
async fn bright_datas_snippet_notices_another_exit() {
    let swapping = tower::service_fn(async |mut request: Req| {
        let login = Credentials::take(&mut request).unwrap();
        let is_accepted = [1, 2].map(|exit: u32| {
            let mut reply = http::HeaderMap::new();
            reply.insert("x-brd-ip", exit.into());
            login.check_exit(&reply).is_ok()
        });
        assert_eq!(is_accepted, [true, false]);
        Ok::<_, Error>(Response::new(String::new()))
    });
    let layer = EgressLayer::new(account("U")).config(&snippet("Bright Data"));
    let request = leased(URL, Lease::sticky("s"));
    fetch(&layer.layer(swapping), request).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_snippet_tells_its_vendors_400_and_403_from_the_sites() {
    for (vendor, header) in [
        ("Oxylabs", "x-error-description"),
        ("Decodo", "x-error-message"),
        ("Bright Data", "x-brd-error"),
        ("Webshare", "x-webshare-reason"),
    ] {
        for status in [400, 403] {
            for (header, party) in [(header, Party::Gateway), ("x-other", Party::Site)] {
                let site = Mock::always(Reply::status(status).header(header, "no"));
                let layer = EgressLayer::new(account("U")).config(&snippet(vendor));
                let result = fetch(&layer.layer(site), get("http://shop.test/")).await;
                assert_eq!(verdict(&result).party(), party, "{vendor} {status}");
            }
        }
    }
}

#[tokio::test]
async fn a_snippet_knows_the_status_that_bars_a_host() {
    for (vendor, status) in [("Oxylabs", 403), ("Bright Data", 402)] {
        let server = TestGateway::start(script([]));
        server.refuse_connect(Some(Reply::status(status)));
        let layer = EgressLayer::new(server.login()).config(&snippet(vendor));
        let result = fetch(&layer.layer(server.transport()), get(URL)).await;
        assert_eq!(result.unwrap_err().reason(), Some(Reason::Barred));
        assert_eq!(server.connections(), 1, "{vendor}");
    }
}

#[tokio::test]
async fn a_lease_that_the_templates_cannot_express_is_a_config_error() {
    let layer = templated("{account}[-{country}[-{city}]][-{session}]");
    let any = Lease::rotating;
    for (lease, field) in [
        (any().asn(7), "`asn`"),
        (any().region("Bavaria"), "`region`"),
        (any().strict(true), "`strict`"),
        (any().city("Berlin"), "`city`"),
        (Lease::sticky("s").ttl(secs(3600.0)), "`ttl`"),
    ] {
        let error = login(&layer, lease).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(field), "{error}");
    }
    let error = login(&templated("{account}-{country}"), any())
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("need a lease with `country`"),
        "{error}"
    );
}

#[tokio::test]
async fn a_prefix_is_written_once_and_the_last_format_that_was_set_wins() {
    let grammar = |gateway: Gateway| gateway.grammar(|_| Ok(("closure".into(), "x".into())));
    let template = |gateway: Gateway| gateway.username_template(r"user-{account}\[1\]").unwrap();
    for (gateway, expected) in [
        (template(account("user-U")), "user-U[1]:PW"),
        (template(grammar(account("U"))), "user-U[1]:PW"),
        (grammar(template(account("U"))), "closure:x"),
    ] {
        let sent = login(&EgressLayer::new(gateway), Lease::rotating()).await;
        assert_eq!(sent.unwrap(), expected);
    }
}

#[test]
fn a_bad_template_is_an_error_that_points_at_the_place() {
    for (template, column, why) in [
        ("u-{acount}", 3, "no such value"),
        ("é-{account", 3, "has no `}`"),
        ("u[-{country]", 4, "has no `}`"),
        ("u[-{country}", 2, "has no `]`"),
        ("u-{country}]", 12, "outside any"),
        ("u|v", 2, "outside any"),
        ("u-country}", 10, "has no `{`"),
        ("u[-rotate]", 2, "never be left out"),
        ("u{country:lower}", 2, "`country` takes `upper`"),
        ("u{asn:upper}", 2, "takes no option"),
        ("u{session:2}", 2, "from 4 to 24"),
        ("u{session:digits:24}", 2, "from 4 to 18"),
        ("u{ttl:days}", 2, "`minutes`"),
        ("u:{password}", 2, "colon"),
        ("u{password}", 2, "does not belong"),
        ("u ", 2, "space"),
        ("u\\", 2, "nothing follows"),
        ("", 1, "empty"),
        (&"[".repeat(100_000), 9, "too deeply"),
    ] {
        let error = account("U").username_template(template).unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(message.contains(why), "{message}");
        let pointer = format!("\n  {template}\n  {}^", " ".repeat(column - 1));
        assert!(message.ends_with(&pointer), "{message}");
    }
}

#[test]
fn a_mistake_in_a_table_names_its_line_and_never_shows_a_password() {
    for (table, line, cause) in [
        ("gateway", "password = \"hunter2\"", "never in this file"),
        ("gateway", "password = hunter2", "line 2"),
        (
            "gateway",
            "password_env = \"hunter2!\"",
            "name of an environment variable",
        ),
        (
            "gateway",
            "password_template = \"hunter2[_{country}]\"",
            "must have `{password}`",
        ),
        (
            "gateway",
            "password_template = \"hunter2[_{country}\"",
            "at character 8",
        ),
        (
            "gateway",
            "address = \"http://u:hunter2@gw.test:1\"",
            "holds a login",
        ),
        (
            "gateway",
            "address = \"gw.test:1:u:hunter2\"",
            "must start with http://",
        ),
        ("gateway", "account = \"u:hunter2\"", "holds a colon"),
        (
            "gateway",
            "username_template = \"u-{contry}\"",
            "at character 3",
        ),
        (
            "gateway",
            "status = { 466 = \"spent\" }",
            "the meanings are",
        ),
        ("gateway", "status = { 200 = \"full\" }", "error statuses"),
        (
            "gateway",
            "error_headers = [\"x y\"]",
            "not a header's name",
        ),
        ("gateway", "max_connections = 0", "at least 1"),
        ("gateway", "max_bytes = \"5GB\"", "whole number"),
        ("gateway", "price_per_gigabyte = -1", "0 or more"),
        ("gateway", "wait_for_gateway = 60", "expected a duration"),
        ("lease", "country = \"uk\"", "\"gb\""),
        ("lease", "ttl = \"0s\"", "above zero"),
        ("lease", "contry = \"de\"", "unknown key `contry`"),
        ("redirect", "max_hops = -1", "whole number"),
        ("transport", "connect_timeout = \"0s\"", "above zero"),
    ] {
        let error = Config::from_toml(&format!("[{table}]\n{line}\n")).unwrap_err();
        let message = format!("{error} {error:?}");
        assert!(
            message.contains("line 2") && message.contains(cause),
            "{message}"
        );
        assert!(!message.contains("hunter2"), "{message}");
    }
    let both = Config::from_toml("[gateway]\npassword_env = \"A\"\npassword_file = \"b\"");
    assert!(both.unwrap_err().to_string().contains("not both"));
}

#[tokio::test]
async fn a_file_sets_the_gateway_the_lease_the_redirects_and_the_transport() {
    let server = TestGateway::start(|hit| match &*hit.path {
        "/barred" => Reply::status(400).header("x-ours", "not this one"),
        "/long" => Reply::ok(vec![b'a'; 101]),
        _ => Reply::status(302).header("location", "/"),
    });
    let folder = tempfile::tempdir().unwrap();
    let toml = format!(
        r#"
        [gateway]
        address = "{}"
        account = "other"
        password_file = "secret"
        username_template = "{{account}}[.{{country}}][.{{session:6}}]"
        error_headers = ["X-Ours"]
        status = {{ 400 = "barred" }}
        max_connections = 3

        [lease]
        country = "DE"
        session = "all"

        [redirect]
        max_hops = 0

        [transport]
        idle_timeout = "50ms"

        [defaults]
        max_response = 100
        "#,
        server.url()
    );
    std::fs::write(folder.path().join("egress.toml"), toml).unwrap();
    std::fs::write(folder.path().join("secret"), PASSWORD).unwrap();
    let config = Config::from_file(folder.path().join("egress.toml")).unwrap();

    let from_the_file = EgressLayer::with_auth(config.auth_layer().unwrap())
        .redirect(config.redirect_policy())
        .classify(config.classify_layer());
    for layer in [from_the_file, EgressLayer::new(gateway()).config(&config)] {
        let client = layer.layer(config.transport(server.transport()));
        assert_eq!(fetch(&client, get(URL)).await.unwrap().status(), 302);
        let username = format!("other.de.{:.6}", SessionId::new("all", 0));
        assert_eq!(server.hits().pop().unwrap().username, username);
        eventually("the idle tunnel closes", || server.open_connections() == 0).await;

        let error = fetch(&client, get("https://shop.test/long"))
            .await
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Terminal);
        let error = fetch(&client, get("http://shop.test/barred"))
            .await
            .unwrap_err();
        assert_eq!(error.reason(), Some(Reason::Barred));
        assert!(
            error.to_string().contains("x-ours: not this one"),
            "{error}"
        );
        assert_eq!(
            layer.snapshot().gateway().unwrap().connection_limit(),
            Some(3)
        );
    }
}
