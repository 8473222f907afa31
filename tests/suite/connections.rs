//! What `GatewayClient::rustls` writes on a connection, and which connection it takes.

use http::{Method, Version};

use crate::{
    prelude::*,
    support::{
        exits::{Exit, Exits},
        raw::{End, RawGateway},
    },
};

type Client = auth::GatewayAuth<GatewayClient<client::RustlsClient<Full<Bytes>>>>;

/// Each dial is the request's own, so that dials can be counted.
fn through(gateway: Gateway) -> Client {
    let transport = GatewayClient::rustls_with(tls::client()).race_budget(0.0);
    GatewayAuthLayer::new(gateway).layer(transport)
}

fn sticky(path: &str) -> Req {
    leased(&format!("https://shop.test{path}"), Lease::sticky("s"))
}

/// The number of the dial that carried each request.
fn dials_of(site: &Mock, exits: &Exits) -> Vec<usize> {
    let hits = site.hits();
    let dial_of = |hit| exits.connect_of(hit).number;
    hits.iter().map(dial_of).collect()
}

/// Returns the head that a site receives for `request`.
async fn head_of(request: Req) -> String {
    let gateway = RawGateway::start(|head| {
        let length = head.len();
        let reply = format!("HTTP/1.1 404 Not Found\r\ncontent-length: {length}\r\n\r\n{head}");
        (reply.into_bytes(), End::CloseNotify)
    })
    .await;
    let response = fetch(&through(gateway.login()), request).await.unwrap();
    String::from_utf8(response.into_body().into()).unwrap()
}

#[tokio::test]
async fn a_request_in_a_tunnel_names_its_path_and_its_host() {
    for (url, target, host) in [
        ("https://shop.test", "/", "shop.test"),
        ("https://shop.test#top", "/", "shop.test"),
        ("https://shop.test?q=1", "/?q=1", "shop.test"),
        ("https://shop.test/a?q=1", "/a?q=1", "shop.test"),
        ("https://shop.test:443/a", "/a", "shop.test"),
        ("https://shop.test:80/a", "/a", "shop.test:80"),
        ("https://user@shop.test:8443/a", "/a", "shop.test:8443"),
    ] {
        let head = head_of(get(url)).await;
        let line = format!("GET {target} HTTP/1.1\r\n");
        assert!(head.starts_with(&line), "{url}: {head}");
        assert!(head.contains(&format!("\nHost: {host}\r")), "{url}: {head}");
    }
}

#[tokio::test]
async fn the_callers_host_header_and_version_are_kept() {
    let request = Request::get(URL)
        .version(Version::HTTP_10)
        .header("host", "other.test");
    let head = head_of(request.body(Full::default()).unwrap()).await;
    assert!(
        head.starts_with("GET / HTTP/1.0\r\nHost: other.test\r\n"),
        "{head}"
    );
}

#[tokio::test]
async fn a_version_that_cannot_be_spoken_is_terminal_and_reaches_no_site() {
    let server = TestGateway::start(script([]));
    for version in [Version::HTTP_09, Version::HTTP_2, Version::HTTP_3] {
        let mut request = get(URL);
        *request.version_mut() = version;
        let error = fetch(&through(server.login()), request).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Terminal, "{error}");
        assert!(error.to_string().contains("HTTP/"), "{error}");
    }
    assert_eq!(server.count(), 0);
}

#[tokio::test]
async fn a_session_dials_only_while_all_of_its_connections_are_in_use() {
    let site = Mock::always(Reply::page().after(0.1));
    let exits = Exits::new(&site, |_| Exit::after(0.0));
    let client = through(exits.listen().await);
    for _ in 0..3 {
        for page in join_all(["/a", "/b"].map(|path| fetch(&client, sticky(path)))).await {
            assert_eq!(page.unwrap().body(), PAGE);
        }
    }
    assert_eq!(exits.dials(), 2);
}

#[tokio::test]
async fn a_connection_takes_no_request_until_its_body_has_been_read() {
    let streamed = Reply::ok("first").chunk("second").drip(0.3);
    let site = Mock::script([Reply::page(), streamed]);
    let exits = Exits::new(&site, |_| Exit::after(0.0));
    let client = through(exits.listen().await);
    fetch(&client, sticky("/")).await.unwrap();

    let slow = client.clone().oneshot(sticky("/slow")).await.unwrap();
    let (slow, next) = tokio::join!(slow.collect(), fetch(&client, sticky("/next")));
    assert_eq!(slow.unwrap().to_bytes(), "firstsecond");
    assert_eq!(next.unwrap().body(), PAGE);
    assert_eq!(dials_of(&site, &exits), [0, 0, 1]);
}

#[tokio::test]
async fn a_busy_session_closes_the_connections_that_it_no_longer_needs() {
    let site = Mock::always(Reply::page().after(0.2));
    let exits = Exits::new(&site, |_| Exit::after(0.0));
    let transport = GatewayClient::rustls_with(tls::client()).idle_timeout(secs(1.0));
    let client = GatewayAuthLayer::new(exits.listen().await).layer(transport.race_budget(0.0));
    join_all((0..3).map(|_| fetch(&client, sticky("/")))).await;
    assert!(exits.open() > 1);

    for _ in 0..10 {
        fetch(&client, sticky("/")).await.unwrap();
    }
    assert_eq!(exits.open(), 1);
}

#[tokio::test]
async fn a_connection_that_closed_while_idle_costs_no_attempt() {
    let site = Mock::always(Reply::page());
    let exits = Exits::new(&site, |_| Exit::after(0.0).closes_after(0.5));
    let client = through(exits.listen().await);
    fetch(&client, sticky("/")).await.unwrap();
    eventually("the tunnel closes", || exits.open() == 0).await;
    sleep(secs(0.05)).await;

    let mut request = sticky("/");
    *request.method_mut() = Method::POST;
    assert_eq!(fetch(&client, request).await.unwrap().body(), PAGE);
    assert_eq!(dials_of(&site, &exits), [0, 1]);
}

#[tokio::test]
async fn a_request_has_the_usual_headers_in_title_case() {
    let head = head_of(get(URL)).await;
    let name = concat!("\nUser-Agent: tower-egress/", env!("CARGO_PKG_VERSION"));
    assert!(
        head.contains("\nAccept: */*\r") && head.contains(name),
        "{head}"
    );

    let own = Request::get(URL).header("accept", "text/html");
    let head = head_of(own.body(Full::default()).unwrap()).await;
    assert!(
        head.contains("\nAccept: text/html\r") && !head.contains("*/*"),
        "{head}"
    );
}
