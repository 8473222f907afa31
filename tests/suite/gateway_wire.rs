//! The gateway's faults, on real sockets.

use std::{
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf, copy_bidirectional},
    net::{TcpListener, TcpStream, tcp::OwnedReadHalf},
};
use tower::util::BoxCloneSyncService;
use tower_egress::{auth::GatewayState, test_util::TestCertificate};

use crate::prelude::*;

const PLAIN: &str = "http://shop.test/";

enum Door {
    /// Relay the connection to this gateway.
    Relay(SocketAddr),
    Answer(String),
    Reset,
    Close,
    Hang,
}

/// A gateway's front door. `choose` sees each request's head, and how many connections are relayed.
async fn front(choose: impl Fn(&str, usize) -> Door + Send + Sync + 'static) -> Gateway {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let shared = Arc::new((choose, AtomicUsize::new(0)));
    let serve = async move |mut client: TcpStream| {
        let (choose, relayed) = &*shared;
        client.set_nodelay(true)?;
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(client.read_u8().await?);
        }
        match choose(&String::from_utf8_lossy(&head), relayed.load(SeqCst)) {
            Door::Relay(address) => {
                relayed.fetch_add(1, SeqCst);
                let mut gateway = TcpStream::connect(address).await?;
                gateway.set_nodelay(true)?;
                gateway.write_all(&head).await?;
                copy_bidirectional(&mut client, &mut gateway).await.ok();
                relayed.fetch_sub(1, SeqCst);
            }
            Door::Answer(head) => {
                let reply = format!("HTTP/1.1 {head}\r\nContent-Length: 0\r\n\r\n");
                client.write_all(reply.as_bytes()).await?;
            }
            Door::Reset => client.set_zero_linger()?,
            Door::Close => {}
            Door::Hang => drop(client.read_u8().await),
        }
        std::io::Result::Ok(())
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let serve = serve.clone();
            tokio::spawn(async move { serve(client).await });
        }
    });
    Gateway::new(&url, ACCOUNT, PASSWORD).unwrap()
}

/// The username in a request's head, if it has one.
fn username(head: &str) -> Option<String> {
    let token = head.split_once("Basic ")?.1.lines().next()?;
    let login = String::from_utf8(STANDARD.decode(token).ok()?).ok()?;
    Some(login.split_once(':')?.0.to_owned())
}

fn stack(gateway: Gateway) -> EgressLayer {
    let retries = Retries::new().backoff(Duration::ZERO);
    EgressLayer::new(gateway).retry(IdentityRetryLayer::new().defaults(retries))
}

fn site(number: usize) -> String {
    format!("https://h{number}.sites.test/")
}

#[tokio::test]
async fn a_gateway_that_resets_or_ignores_each_connection_is_down() {
    for (url, hangs) in [(URL, false), (PLAIN, false), (URL, true)] {
        let events = Events::capture();
        let server = TestGateway::start(|_| Reply::page().header("connection", "close"));
        let broken = Arc::new(AtomicBool::new(false));
        let (address, is_broken) = (server.address, broken.clone());
        let gateway = front(move |_, _| match (is_broken.load(SeqCst), hangs) {
            (true, false) => Door::Reset,
            (true, true) => Door::Hang,
            (false, _) => Door::Relay(address),
        });
        let transport = server.transport().connect_timeout(secs(1.0));
        let client = stack(gateway.await).layer(transport);
        let page = |n: usize| fetch(&client, leased(url, Lease::sticky(format!("s{}", n % 8))));
        page(0).await.unwrap();

        broken.store(true, SeqCst);
        let recover = async {
            eventually("the outage", || !events.named("gateway_changed").is_empty()).await;
            broken.store(false, SeqCst);
        };
        let (results, ()) = tokio::join!(join_all((0..40).map(page)), recover);
        assert!(results.iter().all(|result| verdict(result).attempt() == 1));
        assert!(results.iter().all(Result::is_ok));
        assert!(events.named("gateway_changed")[0].contains("state=down"));
        assert!(events.named("route_changed").is_empty());
        assert!(events.named("session_retired").is_empty());
    }
}

#[tokio::test]
async fn a_session_goes_on_through_its_open_tunnel_while_others_wait_for_the_gateway() {
    const SLOTS: usize = 4;
    for stuck in [Lease::rotating(), Lease::sticky("new")] {
        let server = TestGateway::start(|_| Reply::ok(PAGE));
        let (address, is_down) = (server.address, Arc::new(AtomicBool::new(false)));
        let resets = is_down.clone();
        let door = move |_: &str, _| match resets.load(SeqCst) {
            true => Door::Reset,
            false => Door::Relay(address),
        };
        let limits = HostLimitLayer::new().defaults(Limit::new().concurrency(SLOTS));
        let layer = stack(front(door).await).limit(limits);
        let client = layer.layer(server.transport());
        let send = |lease: &Lease| tokio::spawn(fetch(&client, leased(URL, lease.clone())));
        let open = Lease::sticky("open");
        send(&open).await.unwrap().unwrap();
        // Once the gateway has allowed more connections, this one need not close to make room.
        join_all((0..SLOTS).map(|_| send(&Lease::rotating()))).await;

        is_down.store(true, SeqCst);
        let waiting: Vec<_> = (0..3 * SLOTS).map(|_| send(&stuck)).collect();
        let carry_on = async {
            let mut pages_while_down = 0;
            while pages_while_down < 20 {
                send(&open).await.unwrap().unwrap();
                if layer.snapshot().gateway().unwrap().state() == GatewayState::Down {
                    pages_while_down += 1;
                    sleep(secs(0.05)).await;
                }
            }
        };
        timeout(secs(20.0), carry_on).await.unwrap();

        is_down.store(false, SeqCst);
        for task in waiting {
            task.await.unwrap().unwrap();
        }
    }
}

#[tokio::test]
async fn requests_that_follow_a_sessions_first_dial_leave_their_slots_with_it() {
    let server = TestGateway::start(|hit| match hit.path.as_str() {
        "/slow" => Reply::page().after(2.0),
        _ => Reply::page(),
    });
    let limits = HostLimitLayer::new().defaults(Limit::new().concurrency(3));
    let layer = stack(server.login().max_connections(1)).limit(limits.clone());
    let client = layer.layer(server.transport());
    // Once the transport keeps sessions, their requests wait for the gateway inside it.
    let first_session = leased(&site(0), Lease::sticky("old"));
    fetch(&client, first_session).await.unwrap();
    let blocker = tokio::spawn(fetch(&client, get(&format!("{}slow", site(0)))));
    eventually("the gateway is full", || server.count() == 2).await;
    let send = |_| tokio::spawn(fetch(&client, leased(URL, Lease::sticky("new"))));
    let session: Vec<_> = (0..3).map(send).collect();
    sleep(secs(0.2)).await;

    let direct = Mock::always(Reply::page().after(0.1));
    let other_service = limits.layer(direct.clone());
    join_all((0..3).map(|_| fetch(&other_service, get(URL)))).await;
    assert_eq!(direct.peak(), 3);
    assert!(!blocker.is_finished());
    for task in session.into_iter().chain([blocker]) {
        task.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn a_hang_up_by_a_gateway_that_is_up_is_the_exits_fault() {
    for url in [URL, PLAIN] {
        let server = TestGateway::start(script([]));
        let (address, gone) = (server.address, SessionId::new("s", 0).to_string());
        let gateway = front(move |head, _| match username(head) {
            Some(name) if name.contains(&gone) => Door::Reset,
            _ => Door::Relay(address),
        });
        let client = stack(gateway.await).layer(server.transport());
        let result = fetch(&client, leased(url, Lease::sticky("s"))).await;
        assert_eq!(verdict(&result).session(), Some(SessionId::new("s", 1)));
        assert_eq!((result.is_ok(), server.count()), (true, 1));
    }
}

#[tokio::test]
async fn a_limit_on_tunnels_is_found_whether_it_says_429_503_or_407() {
    for status in ["429 Slow Down", "503 Busy", "407 THREADS_EXHAUSTED"] {
        let server = TestGateway::start(|_| Reply::page().after(0.1));
        let refusals = Arc::new(AtomicUsize::new(0));
        let (address, refused) = (server.address, refusals.clone());
        let gateway = front(move |_, open| {
            if open < 12 {
                return Door::Relay(address);
            }
            refused.fetch_add(1, SeqCst);
            Door::Answer(status.to_owned())
        });
        let layer = stack(gateway.await);
        let client = layer.layer(server.transport());
        let results = join_all((0..240).map(|n| fetch(&client, get(&site(n % 6))))).await;
        assert!(results.iter().all(Result::is_ok), "{status}");
        assert!(refusals.load(SeqCst) < 120, "{status}: {refusals:?}");
        let snapshot = layer.snapshot();
        assert_eq!(snapshot.gateway().unwrap().state(), GatewayState::Full);
    }
}

#[tokio::test]
async fn max_connections_counts_idle_tunnels_and_closes_them_for_others() {
    for (scheme, http2) in [("https", false), ("https", true), ("http", false)] {
        let server = TestGateway::start(|_| Reply::page().after(0.01));
        let server = if http2 { server.with_http2() } else { server };
        let peak = Arc::new(AtomicUsize::new(0));
        let transport = counting_sockets(peak.clone());
        let client = stack(server.login().max_connections(4)).layer(transport);
        let page = |n: usize| {
            let lease = match n % 3 {
                0 => Lease::rotating(),
                _ => Lease::sticky(format!("s{}", n % 10)),
            };
            fetch(
                &client,
                leased(&format!("{scheme}://h{}.sites.test/", n % 2), lease),
            )
        };
        let results = join_all((0..90).map(page)).await;
        assert!(results.iter().all(|result| verdict(result).attempt() == 1));
        assert_eq!((server.count(), peak.load(SeqCst)), (90, 4));
    }
}

/// Half of a socket, and a mark that lasts as long as it does.
struct Marked(
    OwnedReadHalf,
    #[expect(dead_code, reason = "it is only counted")] Arc<()>,
);

impl AsyncRead for Marked {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<std::io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

/// A transport that notes the most sockets that it had open at once.
fn counting_sockets(
    peak: Arc<AtomicUsize>,
) -> BoxCloneSyncService<Req, Response<client::ResponseBody<hyper::body::Incoming>>, Error> {
    use hyper_util::{
        client::legacy::Client,
        rt::{TokioExecutor, TokioIo},
    };
    let open = Arc::new(Arc::new(()));
    let dialer = tower::service_fn(move |gateway: http::Uri| {
        let socket = Arc::clone(&*open);
        peak.fetch_max(Arc::strong_count(&socket) - 1, SeqCst);
        async move {
            let stream = TcpStream::connect(gateway.authority().unwrap().as_str()).await?;
            stream.set_nodelay(true)?;
            let (read, write) = stream.into_split();
            std::io::Result::Ok(TokioIo::new(tokio::io::join(Marked(read, socket), write)))
        }
    });
    let mut config = tls::client();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    BoxCloneSyncService::new(GatewayClient::from_fn(move |tunnel| {
        let connector = (tunnel.over(dialer.clone()), config.clone());
        Client::builder(TokioExecutor::new()).build(hyper_rustls::HttpsConnector::from(connector))
    }))
}

#[tokio::test]
async fn a_session_at_the_limit_reuses_its_tunnels() {
    for http2 in [false, true] {
        let server = TestGateway::start(|_| Reply::page().after(0.01));
        let server = if http2 { server.with_http2() } else { server };
        let client = stack(server.login().max_connections(2)).layer(server.transport());
        fetch(&client, leased(URL, Lease::sticky("s")))
            .await
            .unwrap();
        let page = |_| fetch(&client, leased(URL, Lease::sticky("s")));
        assert!(join_all((0..60).map(page)).await.iter().all(Result::is_ok));
        assert_eq!(server.connections(), if http2 { 1 } else { 2 });
    }
}

#[tokio::test]
async fn a_session_that_is_never_idle_still_makes_room_for_another_host() {
    let server = TestGateway::start(|_| Reply::page().after(0.05)).with_http2();
    let client = stack(server.login().max_connections(1)).layer(server.transport());
    let busy = async |offset: f64| {
        sleep(secs(offset)).await;
        loop {
            fetch(&client, leased(URL, Lease::sticky("s")))
                .await
                .unwrap();
        }
    };
    let other = async {
        eventually("the session is busy", || server.count() > 10).await;
        timeout(secs(20.0), fetch(&client, get(&site(1)))).await
    };
    tokio::select! {
        _ = join_all([0.0, 0.2, 0.215, 0.23].map(busy)) => unreachable!(),
        page = other => assert_eq!(page.unwrap().unwrap().body(), PAGE),
    }
}

#[tokio::test]
async fn an_error_has_the_gateways_own_words_and_no_secret() {
    let gateway = front(|head, _| {
        let token = head.split_once("Basic ").unwrap().1.lines().next().unwrap();
        Door::Answer(format!(
            "407 Plan Spent\r\nX-Brd-Error: top up; {PASSWORD} {token}\r\nX-Other: noise"
        ))
    });
    let gateway = gateway.await;
    for url in [URL, PLAIN] {
        let client = stack(gateway.clone()).layer(GatewayClient::rustls_with(tls::client()));
        // The second request is refused with no I/O, in the same words.
        for _ in 0..2 {
            let message = fetch(&client, get(url)).await.unwrap_err().to_string();
            let expected = "the gateway answered 407 (Plan Spent; x-brd-error: top up; … …";
            assert!(message.starts_with(expected), "{message}");
            assert!(!message.contains("noise"), "{message}");
        }
    }
}

#[tokio::test]
async fn an_error_on_plain_http_is_the_gateways_only_if_the_gateway_marked_it() {
    use Party::{Gateway, Site};
    let denied = "error=http_request_denied";
    type Headers<'a> = &'a [(&'a str, &'a str)];
    let cases: &[(u16, Headers<'_>, Party)] = &[
        (502, &[("x-soax-error", "no exit")], Gateway),
        (
            520,
            &[("zyte-error-type", "/download/temporary-error")],
            Gateway,
        ),
        (
            403,
            &[("proxy-status", &format!("gw-7; {denied}"))],
            Gateway,
        ),
        (
            403,
            &[(
                "proxy-status",
                &format!("SomeCDN, gw-7;{denied}; details=\"a, b\""),
            )],
            Gateway,
        ),
        (
            403,
            &[
                ("proxy-status", &format!("127.0.0.1; {denied}")),
                ("cf-ray", "1"),
            ],
            Gateway,
        ),
        (
            403,
            &[("proxy-status", &format!("edge; {denied}, gw-7"))],
            Site,
        ),
        (
            403,
            &[("proxy-status", &format!("ExampleCDN; {denied}"))],
            Site,
        ),
        (
            502,
            &[("proxy-status", "edge; error=dns_timeout"), ("cf-ray", "1")],
            Site,
        ),
        (404, &[("proxy-status", "gw-7; received-status=404")], Site),
        (522, &[("x-error-message", "no exit")], Gateway),
        (401, &[("x-error-message", "log in")], Site),
        (404, &[("x-error-description", "no such item")], Site),
        (429, &[("x-error-message", "slow down")], Site),
    ];
    for (status, headers, party) in cases {
        let add = |reply: Reply, (name, value): &(&str, &str)| reply.header(name, value);
        let site = Mock::always(headers.iter().fold(Reply::status(*status), add));
        let result = fetch(&ClassifyLayer::new().layer(auth().layer(site)), get(PLAIN)).await;
        assert_eq!(verdict(&result).party(), *party, "{status} {headers:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_unmarked_bad_gateway_on_plain_http_counts_against_the_session() {
    for (url, status, generation) in [
        (PLAIN, 502, 1),
        (PLAIN, 595, 1),
        (PLAIN, 500, 0),
        (URL, 502, 0),
    ] {
        let site = Mock::script(vec![Reply::status(status); 3]);
        let result = fetch(
            &stack(gateway()).layer(site),
            leased(url, Lease::sticky("s")),
        )
        .await;
        let session = verdict(&result).session();
        assert_eq!(
            session,
            Some(SessionId::new("s", generation)),
            "{url} {status}"
        );
    }
}

fn with_reqwest() -> BoxCloneSyncService<Req, Response<client::ResponseBody<reqwest::Body>>, Error>
{
    BoxCloneSyncService::new(GatewayClient::from_fn(|tunnel| {
        let credentials = tunnel.credentials();
        let proxy = reqwest::Proxy::all(credentials.gateway().to_string()).unwrap();
        let client = reqwest::Client::builder()
            .proxy(proxy.custom_http_auth(credentials.proxy_authorization().clone()))
            .tls_backend_preconfigured(tls::client())
            .build()
            .unwrap();
        tower::service_fn(move |request: Req| {
            let response = client.get(request.uri().to_string()).send();
            async { response.await.map(Response::from) }
        })
    }))
}

/// reqwest hides the types of its errors, so this pins each text that the crate matches on.
#[tokio::test]
async fn reqwests_failures_are_blamed_on_the_right_party() {
    use {ErrorKind as Kind, Scope::*};
    let server = TestGateway::start(script([]));
    let at = |url: &str, password| tower_egress::Gateway::new(url, ACCOUNT, password).unwrap();
    let closed = format!("http://127.0.0.1:{}", servers::free_port());
    let no_exit = front(|_, _| Door::Answer("502 Bad Gateway".to_owned())).await;
    let cases = [
        (at(&server.url(), "wrong"), URL, Kind::Gateway, Gateway),
        (at(&server.url(), "wrong"), PLAIN, Kind::Gateway, Gateway),
        (at(&closed, PASSWORD), URL, Kind::Transport, Gateway),
        (at(&closed, PASSWORD), PLAIN, Kind::Transport, Gateway),
        (
            front(|_, _| Door::Reset).await,
            URL,
            Kind::Transport,
            Gateway,
        ),
        (
            front(|_, _| Door::Close).await,
            URL,
            Kind::Transport,
            Gateway,
        ),
        (no_exit, URL, Kind::Transport, Exit),
        (
            server.login(),
            "https://stranger.test/",
            Kind::Terminal,
            Request,
        ),
    ];
    for (gateway, url, kind, scope) in cases {
        let client = GatewayAuthLayer::new(gateway).layer(with_reqwest());
        let error = fetch(&client, get(url)).await.unwrap_err();
        let verdict = error.verdict();
        assert_eq!((error.kind(), verdict.scope()), (kind, scope), "{error:?}");
        assert!(!verdict.may_have_been_sent(), "{error:?}");
    }
}

#[tokio::test]
async fn a_name_that_does_not_resolve_is_a_gateway_that_cannot_be_reached() {
    use hyper_util::client::legacy::{Client, connect::HttpConnector};
    let resolver = tower::service_fn(|_| {
        std::future::ready(Err::<std::vec::IntoIter<SocketAddr>, _>("no such name"))
    });
    let to_gateway = Client::builder(hyper_util::rt::TokioExecutor::new())
        .build(HttpConnector::new_with_resolver(resolver));
    let client = auth().absolute_form(true).layer(to_gateway);
    let error = fetch(&client, get(PLAIN)).await.unwrap_err();
    assert_eq!(error.verdict().scope(), Scope::Gateway, "{error:?}");
}

/// These texts have no type to go by, and no other test would notice if they changed.
#[tokio::test]
async fn hypers_errors_still_have_the_words_that_are_matched() {
    use hyper_util::{client::legacy::Client, rt};
    let causes = |error: &dyn std::error::Error| {
        let causes = std::iter::successors(Some(error), |cause| cause.source());
        causes.map(ToString::to_string).collect::<Vec<_>>()
    };
    let client = Client::builder(rt::TokioExecutor::new()).build_http();
    let closed = format!("http://127.0.0.1:{}/", servers::free_port());
    let error = client.request(get(&closed)).await.unwrap_err();
    assert_eq!(
        causes(&error)[..2],
        ["client error (Connect)", "tcp connect error"]
    );

    let site = Mock::always(Reply::reset()).listen(false).await;
    let error = client.request(get(&format!("http://{site}/"))).await;
    assert_eq!(error.unwrap_err().to_string(), "client error (SendRequest)");

    // The connection's task is lost with a request under way, which is not the caller's fault.
    let (ours, _theirs) = tokio::io::duplex(1024);
    let handshake = hyper::client::conn::http1::handshake(rt::TokioIo::new(ours));
    let (mut sender, connection) = handshake.await.unwrap();
    let response = sender.send_request(get("/"));
    timeout(secs(0.01), connection).await.unwrap_err();
    let error = response.await.unwrap_err();
    assert!(error.is_user(), "{error}");
    assert_eq!(Error::new(error).verdict().class(), Class::Transient);
}

#[tokio::test]
#[ignore = "needs openssl, which .ci/test installs"]
async fn openssls_words_for_a_bad_certificate_are_recognised() {
    let site = Mock::script([]).listen(true).await;
    let mut command = tokio::process::Command::new("openssl");
    command.args([
        "s_client",
        "-verify_return_error",
        "-connect",
        &site.to_string(),
    ]);
    let output = command
        .stdin(std::process::Stdio::null())
        .output()
        .await
        .unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(
        Error::new(&*message).kind(),
        ErrorKind::Terminal,
        "{message}"
    );
}

/// A gateway whose exits intercept TLS when `intercepts` says so, given the dial's number and username.
async fn intercepting(
    intercepts: impl Fn(usize, &str) -> bool + Send + Sync + 'static,
) -> (Gateway, TestGateway, test_util::TestGateway) {
    let genuine = TestGateway::start(script([]));
    let forged = TestCertificate::new(["shop.test"]).unwrap();
    let impostor = test_util::TestGateway::start(script([])).unwrap();
    let impostor = impostor.with_certificate(forged);
    let (good, bad, dials) = (genuine.address, impostor.address(), AtomicUsize::new(0));
    let gateway = front(move |head, _| {
        let intercepted = intercepts(dials.fetch_add(1, SeqCst), &username(head).unwrap());
        Door::Relay(if intercepted { bad } else { good })
    });
    (gateway.await, genuine, impostor)
}

#[tokio::test]
async fn a_bad_certificate_is_tried_on_another_exit_and_nothing_is_sent_through_it() {
    // Once the site has shown a good certificate, three bad exits in a row do not condemn it.
    let (gateway, genuine, impostor) = intercepting(|dial, _| matches!(dial, 0 | 5..8)).await;
    let retries = Retries::new().reserve(0).transient_budget(0.0);
    let layer = EgressLayer::new(gateway).retry(IdentityRetryLayer::new().defaults(retries));
    let client = layer.layer(genuine.transport());
    for _ in 0..10 {
        fetch(&client, post(URL, "order=1")).await.unwrap();
    }
    assert_eq!(
        (genuine.count(), impostor.connections(), impostor.count()),
        (10, 4, 0)
    );
}

#[tokio::test]
async fn a_session_whose_exit_shows_a_bad_certificate_moves_on_once() {
    let first = SessionId::new("s", 0).to_string();
    let (gateway, genuine, impostor) = intercepting(move |_, name| name.contains(&first)).await;
    let client = stack(gateway).layer(genuine.transport());
    let results = join_all((0..20).map(|_| fetch(&client, leased(URL, Lease::sticky("s"))))).await;
    for result in &results {
        assert_eq!(verdict(result).session(), Some(SessionId::new("s", 1)));
    }
    assert_eq!((genuine.count(), impostor.count()), (20, 0));
}

#[tokio::test]
async fn a_certificate_that_two_exits_agree_on_is_terminal_and_costs_no_more_exits() {
    let events = Events::capture();
    let (gateway, genuine, impostor) = intercepting(|_, _| true).await;
    let client = stack(gateway.clone()).layer(genuine.transport());
    for _ in 0..30 {
        let error = fetch(&client, leased(URL, Lease::sticky("s")))
            .await
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Terminal, "{error}");
    }
    assert_eq!(
        (
            impostor.connections(),
            events.named("session_retired").len()
        ),
        (31, 1)
    );

    let client = stack(gateway).layer(genuine.transport());
    let step = flow(Lease::rotating(), |lease| {
        fetch(&client, leased(URL, lease))
    });
    assert_eq!(step.await.unwrap_err().kind(), ErrorKind::Terminal);
}
