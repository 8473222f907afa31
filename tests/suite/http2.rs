//! HTTP/2 connections that refuse streams, or fall silent. `nginx.rs` has GOAWAY.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use crate::{
    prelude::*,
    support::{
        exits::{Exit, Exits, HyperClient},
        raw::{RawGateway, read_head},
    },
};

fn transport(exits: &Exits) -> GatewayClient<HyperClient> {
    let exits = exits.clone();
    GatewayClient::from_fn(move |tunnel| {
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls::client())
            .https_only()
            .enable_all_versions()
            .wrap_connector(tunnel.over(exits.clone()));
        Client::builder(TokioExecutor::new()).build(connector)
    })
}

fn sticky() -> Req {
    leased(URL, Lease::sticky("s"))
}

/// The first tunnel falls silent after 2 s.
fn vanishing(site: &Mock) -> Exits {
    Exits::http2(site, |connect| match connect.number {
        0 => Exit::after(0.0).silent_after(2.0),
        _ => Exit::after(0.0),
    })
}

/// A site that refuses its first streams. Returns its port, and its count of streams.
async fn refusing(refusals: usize) -> (u16, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let streams = Arc::new(AtomicUsize::new(0));
    let count = streams.clone();
    tokio::spawn(async move {
        let (socket, _) = listener.accept().await.unwrap();
        let tls = tokio_rustls::TlsAcceptor::from(tls::server(true));
        let socket = tls.accept(socket).await.unwrap();
        let mut connection = h2::server::handshake(socket).await.unwrap();
        while let Some(Ok((_, mut respond))) = connection.accept().await {
            if count.fetch_add(1, SeqCst) < refusals {
                respond.send_reset(h2::Reason::REFUSED_STREAM);
            } else {
                respond.send_response(Response::new(()), true).unwrap();
            }
        }
    });
    (port, streams)
}

#[tokio::test]
async fn a_refused_stream_is_sent_again_at_no_cost_up_to_a_bound() {
    for (refusals, streams, is_served) in [(10, 11, true), (999, 33, false)] {
        let (port, count) = refusing(refusals).await;
        let exits = Exits::before_port(port, |_| Exit::after(0.0));
        let retries = Retries::new().max_attempts(1).backoff(secs(60.0));
        let client = ServiceBuilder::new()
            .layer(IdentityRetryLayer::new().defaults(retries))
            .layer(auth())
            .service(transport(&exits));
        let result = fetch(&client, sticky()).await;
        assert_eq!((result.is_ok(), count.load(SeqCst)), (is_served, streams));
        let verdict = verdict(&result);
        assert_eq!(verdict.attempt(), 1);
        assert_eq!(verdict.session(), Some(SessionId::new("s", 0)));
    }
}

/// A site that prefers HTTP/2 in its handshake, and serves only HTTP/1.1.
async fn requiring_http1(with_goaway: bool) -> RawGateway {
    RawGateway::with_tunnels(move |socket| async move {
        let mut config = rustls::ServerConfig::clone(&tls::server(true));
        config.alpn_protocols.push("http/1.1".into());
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let mut socket = acceptor.accept(socket).await.unwrap();
        if socket.get_ref().1.alpn_protocol() != Some(b"h2") {
            while read_head(&mut socket).await.is_some() {
                let reply = b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\npage";
                socket.write_all(reply).await.unwrap();
            }
            return;
        }
        if with_goaway {
            // The request comes first. The GOAWAY's last stream is 0, and its code 13.
            sleep(secs(0.1)).await;
            let settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
            let goaway = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 13];
            socket
                .write_all(&[&settings[..], &goaway].concat())
                .await
                .unwrap();
            tokio::io::copy(&mut socket, &mut tokio::io::sink())
                .await
                .ok();
            return;
        }
        let mut connection = h2::server::handshake(socket).await.unwrap();
        while let Some(Ok((_request, mut respond))) = connection.accept().await {
            respond.send_reset(h2::Reason::HTTP_1_1_REQUIRED);
        }
    })
    .await
}

#[tokio::test]
async fn a_site_that_requires_http1_gets_it_at_no_cost_from_then_on() {
    for with_goaway in [false, true] {
        for (lease, tunnels) in [(Lease::rotating(), 4), (Lease::sticky("s"), 2)] {
            let server = requiring_http1(with_goaway).await;
            let client = EgressLayer::new(server.login())
                .retry(IdentityRetryLayer::new().defaults(Retries::new().max_attempts(1)))
                .layer(GatewayClient::rustls_with(tls::client()));
            for _ in 0..3 {
                let mut request = post(URL, "");
                request.extensions_mut().insert(lease.clone());
                assert_eq!(fetch(&client, request).await.unwrap().body(), "page");
                // hyper returns a connection to its pool in another task.
                sleep(secs(0.01)).await;
            }
            assert_eq!(server.connects().len(), tunnels, "{lease:?}");
        }
    }
}

#[tokio::test]
async fn reqwest_falls_back_to_http1_too() {
    rustls::crypto::aws_lc_rs::default_provider()
        .install_default()
        .ok();
    let root = reqwest::Certificate::from_pem(tls::pem().0.as_bytes()).unwrap();
    let transport = GatewayClient::reqwest(move |it| it.tls_certs_only([root.clone()]));
    let server = requiring_http1(false).await;
    let client = EgressLayer::new(server.login()).layer(transport.unwrap());
    assert_eq!(fetch(&client, get(URL)).await.unwrap().body(), "page");
    assert_eq!(server.connects().len(), 2);
}

#[tokio::test]
async fn a_client_that_insists_on_http2_gets_a_terminal_error_that_says_so() {
    let server = requiring_http1(false).await;
    let transport = GatewayClient::from_fn(|tunnel| {
        let mut tls = tls::client();
        tls.alpn_protocols = vec!["h2".into()];
        let connector = hyper_rustls::HttpsConnector::from((tunnel, tls));
        Client::builder(TokioExecutor::new()).build(connector)
    });
    let client = EgressLayer::new(server.login()).layer(transport);
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Terminal, "{error:?}");
    assert!(error.to_string().contains("requires HTTP/1.1"), "{error}");
    assert_eq!(server.connects().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_connection_on_which_a_request_timed_out_is_replaced() {
    let site = Mock::always(Reply::page());
    let exits = vanishing(&site);
    let rules = ClassifyLayer::new().defaults(Rules::new().timeout(secs(0.5)));
    let client = rules.layer(auth().layer(transport(&exits)));
    fetch(&client, sticky()).await.unwrap();
    sleep(secs(3.0)).await;
    fetch(&client, sticky()).await.unwrap_err();
    fetch(&client, sticky()).await.unwrap();
    sleep(secs(0.1)).await;
    assert_eq!((exits.dials(), exits.open()), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn so_it_is_after_the_callers_own_timeout_but_not_after_a_quick_cancellation() {
    let site = Mock::always(Reply::page().after(0.5));
    let exits = vanishing(&site);
    let client = auth().layer(transport(&exits));
    timeout(secs(0.2), fetch(&client, sticky()))
        .await
        .unwrap_err();
    fetch(&client, sticky()).await.unwrap();
    assert_eq!(exits.dials(), 1);
    sleep(secs(3.0)).await;
    timeout(secs(5.0), fetch(&client, sticky()))
        .await
        .unwrap_err();
    timeout(secs(5.0), fetch(&client, sticky()))
        .await
        .unwrap()
        .unwrap();
}

#[tokio::test]
async fn a_ping_finds_a_silent_connection_before_any_timeout() {
    let site = Mock::always(Reply::page());
    let exits = Exits::http2(&site, |connect| match connect.number {
        0 => Exit::after(0.0).silent_after(20.0),
        _ => Exit::after(0.0),
    });
    let transport = GatewayClient::rustls_with(tls::client()).idle_timeout(secs(600.0));
    let client = GatewayAuthLayer::new(exits.listen().await).layer(transport);
    fetch(&client, sticky()).await.unwrap();

    // Nothing more crosses the sockets, so the clock can be paused.
    tokio::time::pause();
    sleep(secs(21.0)).await;
    let result = timeout(secs(20.0), fetch(&client, sticky())).await;
    assert_eq!(
        result.unwrap().unwrap_err().verdict().class(),
        Class::Transient
    );
    tokio::time::resume();
    fetch(&client, sticky()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_idle_tunnel_is_closed_before_a_gateway_would_close_it() {
    let site = Mock::always(Reply::page());
    let exits = Exits::http2(&site, |_| Exit::after(0.0));
    let client = auth().layer(transport(&exits));
    fetch(&client, sticky()).await.unwrap();
    sleep(secs(24.0)).await;
    assert_eq!(exits.open(), 1);
    sleep(secs(5.0)).await;
    assert_eq!(exits.open(), 0);
}

#[test]
fn the_site_is_asked_to_compress_its_certificate() {
    let offered = tls::client().cert_decompressors;
    let algorithms: Vec<_> = offered.iter().map(|it| it.algorithm()).collect();
    use rustls::CertificateCompressionAlgorithm::{Brotli, Zlib};
    assert_eq!(algorithms, [Brotli, Zlib]);
}

#[tokio::test(start_paused = true)]
async fn what_arrived_before_a_tunnel_closed_is_read_even_after_a_write_fails() {
    let dialer = tower::service_fn(async |_| {
        let (near, mut far) = tokio::io::duplex(1024);
        tokio::spawn(async move {
            far.read_u8().await.unwrap();
            far.write_all(b"HTTP/1.1 200 OK\r\n\r\nlast words").await
        });
        Ok::<_, std::io::Error>(TokioIo::new(near))
    });
    let transport = GatewayClient::from_fn(move |tunnel| {
        let tunnel = tunnel.over(dialer);
        tower::service_fn(move |request: Req| {
            let opening = tunnel.clone().oneshot(request.uri().clone());
            async move {
                let mut stream = TokioIo::new(opening.await.unwrap());
                stream.write_all(b"too late").await?;
                let mut read = Vec::new();
                let end = stream.read_to_end(&mut read).await.unwrap_err();
                assert_eq!(end.kind(), std::io::ErrorKind::BrokenPipe);
                Ok::<_, std::io::Error>(Response::new(Full::new(Bytes::from(read))))
            }
        })
    });
    let response = fetch(&auth().layer(transport), get(URL)).await.unwrap();
    assert_eq!(response.body(), "last words");
}
