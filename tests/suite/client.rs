use std::sync::{Arc, Mutex};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::prelude::*;

type Transport = GatewayClient<client::RustlsClient<Full<Bytes>>>;

fn through(server: &TestGateway) -> auth::GatewayAuth<Transport> {
    GatewayAuthLayer::new(server.login()).layer(server.transport())
}

fn session(country: &str, name: &str) -> Req {
    leased(URL, Lease::sticky(name).country(country))
}

fn connections(server: &TestGateway) -> Vec<usize> {
    server.hits().iter().map(|hit| hit.connection).collect()
}

#[tokio::test]
async fn each_identity_has_its_own_tunnel_and_reuses_it() {
    for server in [
        TestGateway::start(script([])),
        TestGateway::start(script([])).with_http2(),
    ] {
        let client = through(&server);
        for (country, name) in [("de", "s1"), ("us", "s2"), ("de", "s1"), ("us", "s1")] {
            fetch(&client, session(country, name)).await.unwrap();
            // hyper hands an HTTP/1 connection back to its pool from a task of its own.
            sleep(secs(0.01)).await;
        }
        assert_eq!(connections(&server), [0, 1, 0, 2]);
    }
}

#[tokio::test]
async fn identities_at_once_never_mix_and_a_cold_http2_session_opens_one_tunnel() {
    for http2 in [false, true] {
        let server = TestGateway::start(|hit| {
            Reply::ok(hit.flag("country").unwrap().to_owned()).after(0.01)
        });
        let server = if http2 { server.with_http2() } else { server };
        let client = through(&server);
        let wanted: Vec<_> = ["de", "us"].into_iter().cycle().take(40).collect();
        let pages = join_all(
            wanted
                .iter()
                .map(|country| fetch(&client, session(country, country))),
        )
        .await;
        assert_eq!(
            pages
                .into_iter()
                .map(|page| page.unwrap().into_body())
                .collect::<Vec<_>>(),
            wanted
        );
        assert_eq!(server.hits()[0].version == http::Version::HTTP_2, http2);
        assert!(
            !http2 || server.connections() == 2,
            "{} tunnels",
            server.connections()
        );
    }
}

#[tokio::test]
async fn every_rotating_request_has_a_new_tunnel_which_then_closes() {
    for (url, http2) in [(URL, false), (URL, true), ("http://shop.test/", false)] {
        let server = TestGateway::start(script([]));
        let server = if http2 { server.with_http2() } else { server };
        let client = through(&server);
        for _ in 0..10 {
            fetch(&client, get(url)).await.unwrap();
        }
        assert_eq!(connections(&server), Vec::from_iter(0..10));
        eventually("the tunnels close", || server.open_connections() == 0).await;
    }
}

#[tokio::test]
async fn tls_is_resumed_within_an_identity_and_never_across() {
    let server = TestGateway::start(|_| Reply::page().header("connection", "close"));
    let client = through(&server);
    for request in [
        session("de", "a"),
        session("de", "b"),
        get(URL),
        get(URL),
        session("de", "a"),
    ] {
        fetch(&client, request).await.unwrap();
    }
    let resumed: Vec<_> = server.hits().iter().map(|hit| hit.resumed_tls).collect();
    assert_eq!(resumed, [false, false, false, false, true]);
}

#[tokio::test]
async fn the_cache_bounds_tunnels_and_lets_open_responses_finish() {
    let server = TestGateway::start(script([Reply::ok("a").chunk("b").drip(0.3)]));
    let client = GatewayAuthLayer::new(server.login()).layer(server.transport().max_cached(4));
    let slow = client.clone().oneshot(session("de", "slow")).await.unwrap();
    for n in 0..20 {
        // One session on many hosts counts as many sessions do.
        let url = format!("http://h{n}.sites.test/");
        fetch(&client, leased(&url, Lease::sticky(format!("s{}", n % 2))))
            .await
            .unwrap();
    }
    assert_eq!(slow.collect().await.unwrap().to_bytes(), "ab");
    eventually("all but four close", || server.open_connections() == 4).await;
}

#[tokio::test]
async fn idle_and_lapsed_sessions_close_their_tunnels() {
    let server = TestGateway::start(script([]));
    let client =
        GatewayAuthLayer::new(server.login()).layer(server.transport().idle_timeout(secs(0.1)));
    fetch(&client, session("de", "idle")).await.unwrap();
    eventually("the idle tunnel closes", || server.open_connections() == 0).await;

    let client = through(&server);
    let brief = || leased(URL, Lease::sticky("brief").ttl(secs(0.05)));
    fetch(&client, brief()).await.unwrap();
    sleep(secs(0.06)).await;
    fetch(&client, brief()).await.unwrap();
    assert_eq!(connections(&server), [0, 1, 2]);
}

#[tokio::test]
async fn a_refused_connect_is_the_gateways_error_with_its_status_and_headers() {
    use {Class::*, ErrorKind as Kind};
    let server = TestGateway::start(script([]));
    for (status, class, kind) in [
        (401, Terminal, Kind::Gateway),
        (402, Terminal, Kind::Gateway),
        (407, Terminal, Kind::Gateway),
        (509, Terminal, Kind::Gateway),
        (403, Transient, Kind::Transport),
        (408, Transient, Kind::Transport),
        (429, Rate, Kind::Transport),
        (502, Transient, Kind::Transport),
    ] {
        server.refuse_connect(Some(Reply::status(status).header("retry-after", "7")));
        let error = fetch(&through(&server), get(URL)).await.unwrap_err();
        let verdict = error.verdict();
        assert_eq!(
            (
                error.status().unwrap().as_u16(),
                verdict.class(),
                error.kind()
            ),
            (status, class, kind)
        );
        assert_eq!(
            (
                verdict.party(),
                verdict.may_have_been_sent(),
                verdict.wait()
            ),
            (Party::Gateway, false, Some(secs(7.0)))
        );
        assert_eq!(error.headers().unwrap()["retry-after"], "7");
    }
}

/// A gateway that reads a CONNECT and then leaves the socket to `reply`. It logs request lines.
async fn raw<F>(
    reply: impl Fn(TcpStream) -> F + Send + 'static,
) -> (auth::GatewayAuth<Transport>, Arc<Mutex<Vec<String>>>)
where
    F: Future<Output = std::io::Result<()>> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let gateway = Gateway::new(
        &format!("http://{}", listener.local_addr().unwrap()),
        ACCOUNT,
        PASSWORD,
    );
    let log = Arc::<Mutex<Vec<String>>>::default();
    let lines = log.clone();
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let mut head = Vec::new();
            while !head.ends_with(b"\r\n\r\n") {
                head.push(socket.read_u8().await.unwrap());
            }
            lines.lock().unwrap().extend(
                String::from_utf8(head)
                    .unwrap()
                    .lines()
                    .next()
                    .map(str::to_owned),
            );
            socket.set_nodelay(true).unwrap();
            tokio::spawn(reply(socket));
        }
    });
    let transport = GatewayClient::rustls_with(tls::client()).connect_timeout(secs(2.0));
    (
        GatewayAuthLayer::new(gateway.unwrap()).layer(transport),
        log,
    )
}

async fn open_tunnel(mut socket: TcpStream, reply: &str) -> std::io::Result<()> {
    for byte in reply.bytes() {
        socket.write_u8(byte).await?;
        tokio::task::yield_now().await;
    }
    let mut tls = tokio_rustls::TlsAcceptor::from(tls::server(false))
        .accept(socket)
        .await?;
    tls.read_u8().await?;
    tls.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")
        .await?;
    tls.read_to_end(&mut Vec::new()).await.map(drop)
}

#[tokio::test]
async fn any_2xx_opens_the_tunnel_however_it_arrives() {
    for reply in [
        "HTTP/1.0 200 Connection established\r\n\r\n",
        "HTTP/1.1 204 No Content\r\n\r\n",
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 40\r\nTransfer-Encoding: chunked\r\n\r\n",
        "HTTP/1.1 200\n\n",
    ] {
        let (client, _) = raw(move |socket| open_tunnel(socket, reply)).await;
        assert_eq!(
            fetch(&client, get(URL)).await.unwrap().body(),
            "hi",
            "{reply:?}"
        );
    }
}

#[tokio::test]
async fn the_connect_target_always_has_a_port_and_brackets() {
    let (client, log) = raw(|socket| open_tunnel(socket, "HTTP/1.1 200 OK\r\n\r\n")).await;
    for url in ["https://[2001:db8::1]/", "https://user:pw@shop.test:8443/a"] {
        fetch(&client, get(url)).await.unwrap();
    }
    assert_eq!(
        *log.lock().unwrap(),
        [
            "CONNECT [2001:db8::1]:443 HTTP/1.1",
            "CONNECT shop.test:8443 HTTP/1.1"
        ]
    );
}

#[tokio::test]
async fn a_gateway_that_never_finishes_its_reply_costs_one_dial() {
    let cases = [
        ("HTTP/1.1 2", None, 0.0, "hung up"),
        ("", Some(""), 60.0, "within 2s"),
        ("HTTP/1.1 200 OK\r\nX: ", Some("x"), 0.1, "within 2s"),
        (
            "HTTP/1.1 200 OK\r\nX: ",
            Some("xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx"),
            0.0,
            "no end",
        ),
        ("", Some("HTTP/1.1 100 Continue\r\n\r\n"), 0.0, "no end"),
        ("SSH-2.0-OpenSSH\r\n", None, 0.0, "not HTTP"),
    ];
    let check =
        async |(start, again, gap, why): (&'static str, Option<&'static str>, f64, &str)| {
            let (client, log) = raw(move |mut socket| async move {
                socket.write_all(start.as_bytes()).await?;
                while let Some(again) = again {
                    socket.write_all(again.as_bytes()).await?;
                    if gap > 0.0 {
                        sleep(secs(gap)).await;
                    }
                }
                Ok(())
            })
            .await;
            let error = fetch(&client, get(URL)).await.unwrap_err();
            let message = error.to_string();
            assert!(
                message.contains("CONNECT") && message.contains(why),
                "{message}"
            );
            assert_eq!(
                (
                    error.verdict().class(),
                    error.verdict().may_have_been_sent()
                ),
                (Class::Transient, false)
            );
            assert_eq!(log.lock().unwrap().len(), 1);
        };
    join_all(cases.map(check)).await;
}

#[tokio::test]
async fn a_tunnel_that_closes_as_it_is_reused_is_replaced_within_the_session() {
    let server = TestGateway::start(script([Reply::page(), Reply::reset()]));
    let client = IdentityRetryLayer::new()
        .defaults(Retries::new().backoff(secs(0.01)))
        .layer(through(&server));
    fetch(&client, session("de", "s")).await.unwrap();
    sleep(secs(0.01)).await;
    assert_eq!(
        fetch(&client, session("de", "s")).await.unwrap().body(),
        PAGE
    );
    assert_eq!(
        (connections(&server), exits(&server.hits())),
        (vec![0, 0, 1], vec![0, 0, 0])
    );
}

#[tokio::test]
async fn a_bad_certificate_is_terminal() {
    let server = TestGateway::start(script([]));
    let error = fetch(&through(&server), get("https://stranger.test/"))
        .await
        .unwrap_err();
    assert_eq!((error.kind(), server.count()), (ErrorKind::Terminal, 0));
    assert!(error.to_string().contains("certificate"), "{error}");
}

#[tokio::test]
async fn a_refused_http2_stream_was_never_applied() {
    let (client, _) = raw(async |mut socket| {
        socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        let tls = tokio_rustls::TlsAcceptor::from(tls::server(true))
            .accept(socket)
            .await?;
        let mut connection = h2::server::handshake(tls).await.unwrap();
        while let Some(Ok((request, mut respond))) = connection.accept().await {
            let refused = request.uri().path() == "/refused";
            respond.send_reset(if refused {
                h2::Reason::REFUSED_STREAM
            } else {
                h2::Reason::INTERNAL_ERROR
            });
        }
        Ok(())
    })
    .await;
    for (path, sent) in [("refused", false), ("failed", true)] {
        let error = fetch(&client, post(&format!("{URL}{path}"), ""))
            .await
            .unwrap_err();
        assert_eq!(
            (
                error.verdict().class(),
                error.verdict().may_have_been_sent()
            ),
            (Class::Transient, sent)
        );
    }
}

#[tokio::test]
async fn the_transport_without_the_auth_layer_sends_nothing() {
    let server = TestGateway::start(script([]));
    let error = fetch(&server.transport(), get(URL)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.to_string().contains("GatewayAuthLayer")),
        (ErrorKind::Config, true)
    );
}

#[tokio::test]
async fn the_users_own_connector_dials_the_gateway() {
    use hyper_util::{
        client::legacy::{Client, connect::HttpConnector},
        rt::TokioExecutor,
    };
    let server = TestGateway::start(script([]));
    let address = server.address;
    let resolver =
        tower::service_fn(move |_| std::future::ready(Ok::<_, BoxError>([address].into_iter())));
    let transport = GatewayClient::from_fn(move |tunnel| {
        let tunnel = tunnel.over(HttpConnector::new_with_resolver(resolver));
        Client::builder(TokioExecutor::new()).build(tls::over(tunnel))
    });
    let gateway = Gateway::new(
        &format!("http://gateway.test:{}", address.port()),
        ACCOUNT,
        PASSWORD,
    );
    let client = GatewayAuthLayer::new(gateway.unwrap()).layer(transport);
    assert_eq!(fetch(&client, get(URL)).await.unwrap().body(), PAGE);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_while_dialing_the_gateway_is_held_against_no_session() {
    type Socket = hyper_util::rt::TokioIo<TcpStream>;
    let transport = GatewayClient::from_fn(|tunnel| {
        let silent = tower::service_fn(|_| std::future::pending::<std::io::Result<Socket>>());
        hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new())
            .build(tunnel.over(silent))
    });
    let client = EgressLayer::new(gateway())
        .classify(ClassifyLayer::new().defaults(Rules::new().timeout(secs(1.0))))
        .layer(transport);
    let error = fetch(&client, session("de", "s")).await.unwrap_err();
    let last = error.verdict();
    assert_eq!(
        (last.attempt(), last.party(), last.session()),
        (4, Party::Gateway, Some(SessionId::new("s", 0)))
    );
}

#[tokio::test(start_paused = true)]
async fn a_client_that_needs_no_tunnel_is_not_made_to_take_turns() {
    let site = Mock::always(Reply::page().after(1.0));
    let client = auth().layer(GatewayClient::from_fn(move |tunnel| {
        tunnel.credentials();
        site.clone()
    }));
    fetch(&client, session("de", "s")).await.unwrap();
    let start = Instant::now();
    join_all([(); 4].map(|()| fetch(&client, session("de", "s")))).await;
    assert_eq!(since(start), 1.0);
}

#[tokio::test]
async fn an_https_gateway_is_reached_over_a_tls_connector_and_says_so_without_one() {
    use hyper_util::{
        client::legacy::{Client, connect::HttpConnector},
        rt::TokioExecutor,
    };

    let server = TestGateway::start(script([]));
    let front = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, back) = (
        format!("https://{}", front.local_addr().unwrap()),
        server.address,
    );
    tokio::spawn(async move {
        let acceptor = tokio_rustls::TlsAcceptor::from(tls::server(false));
        let mut outer = acceptor.accept(front.accept().await?.0).await?;
        let mut inner = tokio::net::TcpStream::connect(back).await?;
        tokio::io::copy_bidirectional(&mut outer, &mut inner).await
    });
    let layer = GatewayAuthLayer::new(Gateway::new(&url, ACCOUNT, PASSWORD).unwrap());
    let without_tls = GatewayClient::from_fn(|tunnel| {
        Client::builder(TokioExecutor::new()).build(tls::over(tunnel))
    });
    let error = fetch(&layer.layer(without_tls), get(URL))
        .await
        .unwrap_err();
    assert!(error.to_string().contains("Tunnel::over"), "{error}");

    let transport = GatewayClient::from_fn(|tunnel| {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        Client::builder(TokioExecutor::new()).build(tls::over(tunnel.over(tls::over(tcp))))
    });
    assert_eq!(
        fetch(&layer.layer(transport), get(URL))
            .await
            .unwrap()
            .body(),
        PAGE
    );
}

#[tokio::test]
async fn a_closure_that_ignores_its_tunnel_sends_nothing() {
    let site = Mock::script([]);
    let direct = site.clone();
    let client = auth().layer(GatewayClient::from_fn(move |_| direct.clone()));
    for lease in [Lease::rotating(), Lease::sticky("s"), Lease::sticky("s")] {
        let error = fetch(&client, leased("http://shop.test/", lease))
            .await
            .unwrap_err();
        assert_eq!((error.kind(), site.count()), (ErrorKind::Config, 0));
        assert!(error.to_string().contains("ignored its tunnel"), "{error}");
    }
}
