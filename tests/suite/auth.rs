use base64::{Engine, engine::general_purpose::STANDARD};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};

use crate::prelude::*;

async fn username(layer: &GatewayAuthLayer, lease: Lease) -> Result<String, Error> {
    let site = Mock::script([]);
    let result = fetch(&layer.layer(site.clone()), leased(URL, lease)).await;
    assert_eq!(
        site.count(),
        usize::from(result.is_ok()),
        "a bad lease must fail before any I/O"
    );
    result.map(|_| site.hits()[0].username.clone())
}

#[tokio::test]
async fn the_username_carries_every_flag_in_order() {
    let lease = Lease::sticky("job-42")
        .ttl(secs(89.5))
        .country("FR")
        .region("Île-de-France");
    let lease = lease.city("St. John's").asn(3215).strict(true);
    let id = SessionId::new("job-42", 0);
    assert_eq!(
        username(&auth(), lease).await.unwrap(),
        format!(
            "customer-acme-country-fr-region-ile_de_france-city-st_john_s-asn-3215-sid-{id}-ttl-90-strict-true"
        )
    );
    assert_eq!(
        username(&auth(), Lease::rotating().ttl(secs(5.0)))
            .await
            .unwrap(),
        "customer-acme"
    );
    assert!(
        username(&auth(), Lease::sticky(""))
            .await
            .unwrap()
            .ends_with("-ttl-600")
    );
}

#[tokio::test]
async fn the_prefix_is_added_once_and_an_account_adds_no_flag() {
    let with =
        |account| GatewayAuthLayer::new(Gateway::new("http://127.0.0.1:1", account, "x").unwrap());
    assert_eq!(
        username(&with("customer-my-co"), Lease::rotating())
            .await
            .unwrap(),
        "customer-my-co"
    );
    let error = username(&with("acme-country-us"), Lease::rotating())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("-country"), "{error}");
}

#[tokio::test]
async fn a_request_without_a_lease_gets_the_default() {
    let site = Mock::script([]);
    let client = auth()
        .default_lease(Lease::sticky("all").country("de"))
        .layer(site.clone());
    join_all([fetch(&client, get(URL)), fetch(&client, get(URL))]).await;
    assert_eq!(exits(&site.hits()), [0, 0]);
    assert_eq!(site.hits()[0].flag("country"), Some("de"));
}

/// These ids are a promise: a release that changed them would move every running session.
#[test]
fn session_ids_are_pinned() {
    let ids = [("job-42", 0), ("job-42", 1), ("", 0), ("Küche/7", 7)]
        .map(|(name, n)| SessionId::new(name, n).to_string());
    assert_eq!(
        ids,
        [
            "2310af7ad5e390c9ae495d1e",
            "f771e56fb9e9cfba9f0bd31c",
            "5049d74780a3e07d4202ab47",
            "fd0a048d2172738b39b4f201"
        ]
    );
    assert_eq!(format!("{:.8}", SessionId::new("job-42", 0)), ids[0][..8]);
    assert_eq!(
        format!("{:016x}", SessionId::new("job-42", 0).to_u64()),
        ids[0][..16]
    );
}

#[tokio::test]
async fn no_value_drops_or_adds_a_flag() {
    let sticky = username(&auth(), Lease::sticky("x-country-us"))
        .await
        .unwrap();
    assert!(!sticky.contains("country"), "{sticky}");
    for (city, slug) in [
        ("São Paulo", "sao_paulo"),
        (" x-country-us ", "x_country_us"),
        ("İzmir", "izmir"),
    ] {
        let name = username(&auth(), Lease::rotating().city(city))
            .await
            .unwrap();
        assert_eq!(name, format!("customer-acme-city-{slug}"));
    }
    let any = Lease::rotating;
    for (lease, named) in [
        (any().country("usa"), "\"usa\""),
        (any().country("UK"), "\"gb\""),
        (any().country(""), "country \"\""),
        (any().country("zz"), "\"zz\""),
        (any().country("d "), "\"d \""),
        (any().city("東京"), "東京"),
        (any().city("東京 1"), "東京"),
        (any().region("--"), "region"),
        (Lease::sticky("s").ttl(Duration::ZERO), "ttl"),
    ] {
        let error = username(&auth(), lease).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(named), "{error}");
    }
}

#[tokio::test]
async fn a_grammar_can_write_the_lease_into_the_password() {
    let server = TestGateway::start(script([]));
    server.set_password(&format!(
        "{PASSWORD}_country-br_session-{:.8}",
        SessionId::new("s", 0)
    ));
    let gateway = server.login().grammar(|login| {
        let (country, id) = login
            .lease()
            .get_country()
            .zip(login.session())
            .ok_or("be sticky")?;
        Ok((
            login.account().into(),
            format!(
                "{}_country-{country}_session-{id:.8}",
                login.expose_password()
            ),
        ))
    });
    let client = GatewayAuthLayer::new(gateway).layer(server.transport());
    fetch(&client, leased(URL, Lease::sticky("s").country("BR")))
        .await
        .unwrap();
    assert_eq!(server.hits()[0].username, ACCOUNT);
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.to_string().contains("be sticky")),
        (ErrorKind::Config, true)
    );
}

#[tokio::test]
async fn no_origin_sees_a_callers_proxy_authorization() {
    let server = TestGateway::start(script([]));
    let mut request = get(URL);
    request
        .headers_mut()
        .insert("proxy-authorization", "Basic eDp5".parse().unwrap());
    fetch(
        &auth().layer(Mock::new(|hit| Reply::ok(format!("{:?}", hit.headers)))),
        request.clone(),
    )
    .await
    .map(|seen| assert_eq!(seen.body(), "{}"))
    .unwrap();
    fetch(
        &GatewayAuthLayer::new(server.login()).layer(server.transport()),
        request,
    )
    .await
    .unwrap();
    assert!(!server.hits()[0].headers.contains_key("proxy-authorization"));
}

#[tokio::test]
async fn around_a_stock_client_nothing_is_sent() {
    let site = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    site.set_nonblocking(true).unwrap();
    let client = auth().layer(Client::builder(TokioExecutor::new()).build_http());
    let error = fetch(
        &client,
        get(&format!("http://{}/", site.local_addr().unwrap())),
    )
    .await
    .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains("GatewayClient"), "{error}");
    assert_eq!(
        site.accept().unwrap_err().kind(),
        std::io::ErrorKind::WouldBlock
    );
}

#[tokio::test]
async fn absolute_form_puts_a_header_on_plain_http_only() {
    let echo = tower::service_fn(async |request: Req| {
        let header = request
            .headers()
            .get("proxy-authorization")
            .map(|value| value.as_bytes().to_vec());
        Ok::<_, Error>(Response::new(Full::<Bytes>::from(
            header.unwrap_or_default(),
        )))
    });
    let gateway = Gateway::new("http://127.0.0.1:1", "x", "123£").unwrap();
    let gateway = gateway.grammar(|login| Ok(("test".into(), login.expose_password().into())));
    let client = GatewayAuthLayer::new(gateway)
        .absolute_form(true)
        .layer(echo);
    assert_eq!(
        fetch(&client, get("http://shop.test/"))
            .await
            .unwrap()
            .body(),
        "Basic dGVzdDoxMjPCow=="
    );
    assert_eq!(
        fetch(&client, get(URL)).await.unwrap_err().kind(),
        ErrorKind::Config
    );
}

#[tokio::test]
async fn a_bad_url_is_terminal() {
    for url in ["/path", "ftp://shop.test/", "shop.test:80"] {
        let error = fetch(&auth().layer(Mock::script([])), get(url))
            .await
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Terminal, "{url}");
    }
}

#[tokio::test]
async fn on_plain_http_a_marked_answer_is_the_gateways() {
    let gateway = gateway().error_header("x-ours".parse().unwrap());
    for (url, header, party) in [
        ("http://shop.test/", "x-squid-error", Party::Gateway),
        ("http://shop.test/", "x-ours", Party::Gateway),
        ("http://shop.test/", "x-other", Party::Site),
        (URL, "x-squid-error", Party::Site),
    ] {
        let site = Mock::always(Reply::status(403).header(header, "1"));
        let client = ClassifyLayer::new().layer(GatewayAuthLayer::new(gateway.clone()).layer(site));
        let result = fetch(&client, get(url)).await;
        let class = if party == Party::Site {
            Class::Identity
        } else {
            Class::Transient
        };
        assert_eq!(
            (verdict(&result).party(), verdict(&result).class()),
            (party, class),
            "{url} {header}"
        );
    }
}

#[tokio::test]
async fn the_password_is_in_no_message_or_span() {
    const SECRET: &str = "hunter2-Zq";
    let events = Events::capture();
    let mut server = TestGateway::start(script([]));
    let gateway = Gateway::new(&server.url(), ACCOUNT, SECRET).unwrap();
    let once = IdentityRetryLayer::new().defaults(Retries::new().max_attempts(1));
    let layer = EgressLayer::new(gateway).retry(once.clone());
    let client = layer.layer(server.transport());

    let mut errors = join_all([URL, "http://shop.test/"].map(|url| fetch(&client, get(url)))).await;
    server.set_password(SECRET);
    server.refuse_connect(Some(Reply::status(503)));
    // A refused account is not dialled again so soon.
    let gateway = Gateway::new(&server.url(), ACCOUNT, SECRET).unwrap();
    let layer = EgressLayer::new(gateway.wait_for_gateway(Duration::ZERO)).retry(once);
    let client = layer.layer(server.transport());
    errors.push(fetch(&client, get(URL)).await);
    server.stop().await;
    errors.push(fetch(&client, get(URL)).await);
    let mut errors: Vec<_> = errors.into_iter().map(Result::unwrap_err).collect();
    for url in [
        "http://a:S@",
        "a:S@h:1",
        "http://a:S@h:x",
        "socks5://a:S@h:1",
        "http://h:1:a:S",
        "http://a:S",
    ] {
        errors.push(Gateway::from_url(&url.replace('S', SECRET)).unwrap_err());
    }

    let mut text = format!("{layer:?} {client:?} {}", events.text());
    for error in &errors {
        let causes = std::iter::successors(Some(error as &dyn std::error::Error), |e| e.source());
        text.extend(causes.map(|cause| format!("{cause} {cause:?}")));
    }
    assert!(text.contains("407") && text.contains("503") && text.contains("cannot connect"));
    assert!(
        !text.contains(SECRET)
            && !text.contains(&STANDARD.encode(format!("customer-acme:{SECRET}")))
    );
}

#[tokio::test]
async fn one_session_name_goes_out_under_each_of_its_leases() {
    let layer = auth();
    for country in ["de", "de", "de", "us", "de"] {
        let sent = username(&layer, Lease::sticky("s").country(country))
            .await
            .unwrap();
        assert!(sent.contains(&format!("-country-{country}-")), "{sent}");
    }
}

#[tokio::test]
async fn a_retry_layer_below_this_one_sends_nothing_and_names_the_order() {
    let server = TestGateway::start(script([]));
    let retry = IdentityRetryLayer::new().layer(server.transport());
    let client = GatewayAuthLayer::new(server.login()).layer(retry);
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!((error.kind(), server.connections()), (ErrorKind::Config, 0));
    assert!(error.to_string().contains("directly above"), "{error}");
}
