//! Gateways with several addresses or no login, and requests with no gateway.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;

use crate::{prelude::*, support::servers::free_port};

/// Returns the address and the username that a lease gets.
async fn login_for(gateway: &Gateway, lease: Lease) -> Result<String, Error> {
    let transport = tower::service_fn(async |mut request: Req| {
        let credentials = Credentials::take(&mut request).unwrap();
        let login = format!("{} {}", credentials.gateway(), credentials.username());
        Ok::<_, Error>(Response::new(login))
    });
    let client = GatewayAuthLayer::new(gateway.clone()).layer(transport);
    Ok(client.oneshot(leased(URL, lease)).await?.into_body())
}

#[tokio::test]
async fn a_rotating_request_takes_any_address() {
    let gateway = Gateway::without_login("http://a.test:{1..3}").unwrap();
    let gateway = gateway.or_address("https://b.test").unwrap();
    let mut seen = HashSet::new();
    for _ in 0..200 {
        seen.insert(login_for(&gateway, Lease::rotating()).await.unwrap());
    }
    let expected = [
        "http://a.test:1/ ",
        "http://a.test:2/ ",
        "http://a.test:3/ ",
        "https://b.test/ ",
    ];
    assert_eq!(seen, expected.map(String::from).into());
}

#[tokio::test(start_paused = true)]
async fn a_session_keeps_its_address_and_its_next_generation_gets_another() {
    let addresses = Arc::<Mutex<Vec<_>>>::default();
    let log = addresses.clone();
    let transport = tower::service_fn(move |mut request: Req| {
        let mut log = log.lock();
        log.push(Credentials::take(&mut request).unwrap().gateway().clone());
        let status = if log.len() == 3 { 403 } else { 200 };
        std::future::ready(Response::builder().status(status).body(String::new()))
    });
    // The template has no session, so the port must be what picks it.
    let gateway = Gateway::new("http://a.test:{1..2}", ACCOUNT, PASSWORD).unwrap();
    let client = EgressLayer::new(gateway.username_template("{account}").unwrap()).layer(transport);
    for _ in 0..4 {
        fetch(&client, leased(URL, Lease::sticky("s")))
            .await
            .unwrap();
    }
    let addresses = addresses.lock();
    let is_first: Vec<_> = addresses.iter().map(|it| *it == addresses[0]).collect();
    assert_eq!(is_first, [true, true, true, false, false]);
}

#[tokio::test]
async fn a_country_can_be_in_the_name_and_no_place_is_dropped() {
    let named = Gateway::without_login("socks5h://{country}.a.test:1").unwrap();
    let german = || Lease::rotating().country("de");
    assert_eq!(
        login_for(&named, german()).await.unwrap(),
        "socks5h://de.a.test:1/ "
    );
    for (gateway, lease, expected) in [
        (&named, Lease::rotating(), "this lease names none"),
        (&named, german().city("Bonn"), "`city`"),
        (
            &Gateway::without_login("http://a.test:1").unwrap(),
            german(),
            "`country`",
        ),
        (
            &Gateway::direct(),
            german(),
            "a direct request cannot have this lease's `country`",
        ),
    ] {
        let error = login_for(gateway, lease).await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

fn dead_address() -> String {
    format!("http://127.0.0.1:{}", free_port())
}

#[tokio::test]
async fn one_dead_address_of_several_is_no_outage() {
    let server = TestGateway::start(script([]));
    let gateway = server.login().or_address(&dead_address()).unwrap();
    let layer = EgressLayer::new(gateway.or_address(&dead_address()).unwrap());
    let client = layer.layer(server.transport());
    for n in 0..10 {
        let leases = [
            Lease::rotating(),
            Lease::sticky(n.to_string()),
            Lease::pooled("p"),
        ];
        let results = join_all(leases.map(|lease| fetch(&client, leased(URL, lease)))).await;
        assert!(results.iter().all(Result::is_ok), "{results:?}");
    }
    assert_eq!(
        layer.snapshot().gateway().unwrap().state(),
        auth::GatewayState::Up
    );
}

#[tokio::test]
async fn all_addresses_dead_are_an_outage() {
    let mut server = TestGateway::start(script([]));
    let gateway = server
        .login()
        .or_address(&dead_address())
        .unwrap()
        .wait_for_gateway(secs(0.5));
    let client = EgressLayer::new(gateway).layer(server.transport());
    fetch(&client, get(URL)).await.unwrap();
    server.stop().await;
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.reason()),
        (ErrorKind::Gateway, None),
        "{error}"
    );
}

async fn fetch_direct(gateway: Gateway, url: &str) -> Result<Response<Bytes>, Error> {
    let retry = IdentityRetryLayer::new().defaults(Retries::new().backoff(Duration::ZERO));
    let layer = EgressLayer::new(gateway).retry(retry);
    fetch(
        &layer.layer(GatewayClient::rustls_with(tls::client())),
        get(url),
    )
    .await
}

#[tokio::test]
async fn a_direct_request_reaches_a_private_address_only_if_that_is_allowed() {
    let site = Mock::script([]);
    let plain = site.listen(false).await;
    let secure = site.listen(true).await;
    let port = plain.port();
    let spellings =
        ["localhost", "[::ffff:127.0.0.1]", "127.1"].map(|it| format!("http://{it}:{port}/"));
    for url in [format!("http://{plain}/"), format!("https://{secure}/")]
        .iter()
        .chain(&spellings)
    {
        let error = fetch_direct(Gateway::direct(), url).await.unwrap_err();
        assert!(
            error.is_permanent() && error.to_string().contains("`allow_private`"),
            "{error}"
        );
    }
    assert_eq!(site.count(), 0);

    for url in [format!("http://{plain}/a"), format!("https://{secure}/a")] {
        let page = fetch_direct(Gateway::direct().allow_private(true), &url)
            .await
            .unwrap();
        assert_eq!(page.extensions().get::<Bill>().unwrap().cost(), Some(0.0));
    }
    assert!(
        site.hits()
            .iter()
            .all(|hit| !hit.headers.contains_key("proxy-authorization"))
    );
}

#[tokio::test]
async fn a_direct_failure_is_the_sites() {
    let direct = || Gateway::direct().allow_private(true);
    let error = fetch_direct(direct(), &dead_address()).await.unwrap_err();
    assert_eq!(
        (error.reason(), error.verdict().party()),
        (Some(Reason::Attempts), Party::Site)
    );

    let site = Mock::always(Reply::status(403));
    let url = format!("http://{}/", site.listen(false).await);
    let error = fetch_direct(direct(), &url).await.unwrap_err();
    assert_eq!(
        (error.reason(), site.count()),
        (Some(Reason::FixedIdentity), 1)
    );
}

#[tokio::test]
async fn no_failure_of_any_gateway_sends_a_request_direct() {
    let site = Mock::script([]);
    let urls = [
        format!("http://{}/", site.listen(false).await),
        format!("https://{}/", site.listen(true).await),
    ];
    let mut failing = vec![dead_address()];
    for reply in [
        &b""[..],
        b"nonsense",
        b"\x05\xff",
        b"HTTP/1.1 407 No\r\n\r\n",
        b"HTTP/1.1 403 No\r\n\r\n",
        b"HTTP/1.1 502 No\r\n\r\n",
    ] {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        failing.push(format!("http://{}", listener.local_addr().unwrap()));
        tokio::spawn(async move {
            use tokio::io::{AsyncReadExt, AsyncWriteExt};

            while let Ok((mut socket, _)) = listener.accept().await {
                socket.read_buf(&mut Vec::with_capacity(4096)).await.ok();
                socket.write_all(reply).await.ok();
            }
        });
    }
    let mut calls = Vec::new();
    for address in &failing {
        for scheme in ["http", "https", "socks5h"] {
            let gateway =
                Gateway::new(&address.replace("http", scheme), ACCOUNT, PASSWORD).unwrap();
            let gateway = gateway.wait_for_gateway(secs(0.2)).allow_private(true);
            for auth in [
                GatewayAuthLayer::new(gateway.clone()),
                GatewayAuthLayer::new(gateway.clone()).tier("dc", gateway),
            ] {
                let retries = Retries::new().backoff(Duration::ZERO).deadline(secs(3.0));
                let layer =
                    EgressLayer::with_auth(auth).retry(IdentityRetryLayer::new().defaults(retries));
                let client = layer.layer(GatewayClient::rustls_with(tls::client()));
                calls.extend(urls.iter().map(|url| fetch(&client, get(url))));
            }
        }
    }
    assert!(join_all(calls).await.iter().all(Result::is_err));
    assert_eq!(site.count(), 0);
}

#[tokio::test]
async fn an_outage_of_a_tier_moves_no_traffic_up() {
    let server = TestGateway::start(script([]));
    let mut cheap = TestGateway::start(script([]));
    let tier = cheap.login().wait_for_gateway(secs(0.3));
    let layer = EgressLayer::with_auth(GatewayAuthLayer::new(server.login()).tier("dc", tier));
    let client = layer.layer(server.transport());
    fetch(&client, get(URL)).await.unwrap();
    cheap.stop().await;
    for result in join_all((0..5).map(|_| fetch(&client, get(URL)))).await {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Gateway);
    }
    assert_eq!(server.count(), 0);
}

#[cfg(unix)]
#[tokio::test]
async fn crawl_runs_direct_with_no_account() {
    let crawl = crate::crawl::Crawl::new(script([]));
    let url = format!("http://{}/", Mock::script([]).listen(false).await);
    for (flags, expected) in [
        ("--direct", "\"terminal\""),
        ("--direct --allow-private", "\"ok\""),
    ] {
        let mut command = crawl.command(url.as_bytes(), &format!("--jobs jobs {flags}"));
        let output = command.env_clear().output().await.unwrap();
        assert!(
            String::from_utf8_lossy(&output.stdout).contains(expected),
            "{output:?}"
        );
    }
}
