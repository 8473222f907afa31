//! Sites that bend HTTP and TLS, on real sockets.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower_egress::client::RustlsClient;

use crate::{
    classify::gzip,
    prelude::*,
    support::raw::{End, RawGateway},
};

type Client = Egress<GatewayClient<RustlsClient<Full<Bytes>>>>;

fn client(gateway: Gateway, rules: Rules) -> Client {
    EgressLayer::new(gateway)
        .retry(IdentityRetryLayer::new().defaults(Retries::new().backoff(secs(0.001))))
        .classify(ClassifyLayer::new().defaults(rules))
        .layer(GatewayClient::rustls_with(tls::client()))
}

fn ok(lines: &str, body: &[u8]) -> Vec<u8> {
    [b"HTTP/1.1 200 OK\r\n", lines.as_bytes(), b"\r\n", body].concat()
}

fn page_with(lines: &str) -> Vec<u8> {
    ok(
        &format!("{lines}Content-Length: {}\r\n", PAGE.len()),
        PAGE.as_bytes(),
    )
}

fn chunked(body: &[u8]) -> Vec<u8> {
    [
        format!("{:x}\r\n", body.len()).as_bytes(),
        body,
        b"\r\n0\r\n\r\n",
    ]
    .concat()
}

async fn fetch_raw(reply: Vec<u8>, end: End, rules: Rules) -> Result<Response<Bytes>, Error> {
    let server = RawGateway::start(move |_| (reply.clone(), end)).await;
    fetch(&client(server.login(), rules), get(URL)).await
}

#[track_caller]
fn assert_unreadable(error: &Error, why: &str) {
    assert!(error.to_string().contains(why), "{why}: {error}");
    assert_eq!(
        (error.kind(), error.attempts().len()),
        (ErrorKind::Terminal, 2),
        "{error}"
    );
    assert!(
        error
            .attempts()
            .iter()
            .all(|it| it.scope() == Scope::Request)
    );
}

#[tokio::test]
async fn malformed_folded_and_long_heads_are_read() {
    let lines = "Warning in line 3: oops\r\nno colon\r\nX-Spaced : a\r\nX-Folded: b\r\n\tc\r\n";
    let page = fetch_raw(page_with(lines), End::CloseNotify, Rules::new())
        .await
        .unwrap();
    assert_eq!(page.headers()["x-spaced"], "a");
    assert_eq!(page.headers()["x-folded"], "b c");

    let cookies = format!("Set-Cookie: a={}\r\n", "b".repeat(84)).repeat(3000);
    let page = fetch_raw(page_with(&cookies), End::CloseNotify, Rules::new())
        .await
        .unwrap();
    assert_eq!(page.headers().get_all("set-cookie").iter().count(), 3000);
    assert_eq!(page.body(), PAGE);
}

#[tokio::test]
async fn a_head_over_http2_is_read_up_to_300_kb_and_a_far_longer_one_is_a_clear_error() {
    let server = TestGateway::start(|hit| {
        let count = hit.path[1..].parse().unwrap();
        (0..count).fold(Reply::page(), |reply, _| {
            reply.header("link", "a".repeat(10_000))
        })
    });
    let server = server.with_http2();
    let client = client(server.login(), Rules::new());
    assert_eq!(
        fetch(&client, get(&format!("{URL}30")))
            .await
            .unwrap()
            .body(),
        PAGE
    );
    for count in [45, 200] {
        let error = fetch(&client, get(&format!("{URL}{count}")))
            .await
            .unwrap_err();
        assert_unreadable(&error, "too large");
    }
}

#[tokio::test]
async fn a_reply_that_can_never_be_read_is_tried_twice_and_the_error_says_why() {
    let page = PAGE.as_bytes();
    for (reply, why) in [
        (
            page_with(&format!("Link: {}\r\n", "a".repeat(1 << 20))),
            "too large",
        ),
        (page_with(&"A: b\r\n".repeat(5000)), "too large"),
        (b"220 mail.test ready\r\n".to_vec(), "invalid HTTP version"),
        (page_with("Content-Length: 1\r\n"), "content-length"),
        (
            page_with("Content-Encoding: gzip\r\n"),
            "gzip stream is corrupt",
        ),
        (ok("Transfer-Encoding: chunked\r\n", page), "chunk size"),
        (
            ok(
                "Transfer-Encoding: chunked, gzip\r\n",
                &gzip(&chunked(page)),
            ),
            "not the last",
        ),
        (
            ok("Transfer-Encoding: chunked, identity\r\n", &chunked(page)),
            "not the last",
        ),
        (
            ok("Transfer-Encoding: packed, chunked\r\n", &chunked(page)),
            "\"packed\"",
        ),
    ] {
        let error = fetch_raw(reply, End::CloseNotify, Rules::new())
            .await
            .unwrap_err();
        assert_unreadable(&error, why);
    }
}

#[tokio::test(start_paused = true)]
async fn unreadable_replies_move_to_another_exit_and_cost_no_route_or_budget() {
    let garbled = || Reply::page().header("content-encoding", "gzip");
    let site = Mock::new(move |hit| {
        if hit.path == "/" {
            Reply::page()
        } else {
            garbled()
        }
    });
    let client = EgressLayer::new(gateway()).layer(site.clone());
    for n in 0..60 {
        let request = leased(&format!("{URL}{n}"), Lease::sticky(n.to_string()));
        assert_unreadable(&fetch(&client, request).await.unwrap_err(), "gzip");
    }
    assert_eq!(exits(&site.hits()), Vec::from_iter(0..120));
    fetch(&client, get(URL)).await.unwrap();

    let one_bad_exit = EgressLayer::new(gateway()).layer(Mock::script([garbled()]));
    assert_eq!(fetch(&one_bad_exit, get(URL)).await.unwrap().body(), PAGE);
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_reply_restarts_a_flow_once_and_never_repeats_a_post() {
    let site = Mock::always(Reply::page().header("content-encoding", "gzip"));
    let client = EgressLayer::new(gateway()).layer(site.clone());
    let steps = flow(Lease::sticky("f"), |lease| {
        fetch(&client, leased(URL, lease))
    });
    assert_eq!(steps.await.unwrap_err().kind(), ErrorKind::Terminal);
    assert_eq!(exits(&site.hits()), [0, 1]);

    for _ in 0..2 {
        let mut request = post(URL, "a");
        request.extensions_mut().insert(Lease::sticky("p"));
        let error = fetch(&client, request).await.unwrap_err();
        assert_eq!(error.reason(), Some(Reason::UnsafeToRepeat));
    }
    assert_eq!(exits(&site.hits()), [0, 1, 2, 2]);
}

#[tokio::test]
async fn a_transfer_coding_is_decoded_or_else_an_error() {
    let zipped = gzip(PAGE.as_bytes());
    for reply in [
        ok("Transfer-Encoding: gzip, chunked\r\n", &chunked(&zipped)),
        ok("Transfer-Encoding: gzip\r\n", &zipped),
        ok(
            "Content-Encoding: gzip\r\nTransfer-Encoding: gzip, chunked\r\n",
            &chunked(&gzip(&zipped)),
        ),
        ok(
            &"Transfer-Encoding: chunked\r\n".repeat(2),
            &chunked(PAGE.as_bytes()),
        ),
    ] {
        assert_eq!(
            fetch_raw(reply, End::CloseNotify, Rules::new())
                .await
                .unwrap()
                .body(),
            PAGE
        );
    }
    let undecoded = Mock::always(Reply::ok(zipped).header("transfer-encoding", "gzip, chunked"));
    let error = fetch(&ClassifyLayer::new().layer(undecoded), get(URL))
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("\"gzip\" was not decoded"),
        "{error}"
    );
}

#[tokio::test]
async fn with_no_close_notify_a_body_passes_only_if_it_shows_that_it_is_whole() {
    const GZIP: &str = "Content-Encoding: gzip\r\n";
    let page = PAGE.as_bytes();
    let zipped = gzip(b"{}");
    let with_length = format!("{GZIP}Content-Length: 999\r\n");
    let unended = chunked(page).strip_suffix(b"0\r\n\r\n").unwrap().to_vec();
    // Whether it passes by default, and with `trust_eof`.
    for (what, reply, expected) in [
        ("a page", ok("", page), [true, true]),
        ("a whole stream", ok(GZIP, &zipped), [true, true]),
        ("half a page", ok("", &page[..20]), [false, true]),
        (
            "no HTML",
            ok("Content-Type: text/plain\r\n", page),
            [false, true],
        ),
        ("half a stream", ok(GZIP, &zipped[..12]), [false, false]),
        (
            "short of its length",
            ok("Content-Length: 999\r\n", page),
            [false, false],
        ),
        (
            "a member short of its length",
            ok(&with_length, &zipped),
            [false, false],
        ),
        (
            "no last chunk",
            ok("Transfer-Encoding: chunked\r\n", &unended),
            [false, false],
        ),
    ] {
        for (trust_eof, passes) in [false, true].into_iter().zip(expected) {
            for streams in [false, true] {
                let rules = Rules::new().trust_eof(trust_eof).head_only(streams);
                let result = fetch_raw(reply.clone(), End::Abrupt, rules).await;
                assert_eq!(
                    result.is_ok(),
                    passes,
                    "{what}, {trust_eof}, {streams}: {result:?}"
                );
                // A cut is the exit's doing, so the URL is not dead.
                assert!(
                    result
                        .err()
                        .is_none_or(|error| error.kind() != ErrorKind::Terminal)
                );
            }
        }
    }
    let error = fetch_raw(ok("", b"{}"), End::Abrupt, Rules::new())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("`trust_eof`"), "{error}");
}

#[tokio::test]
async fn a_location_that_is_not_utf8_is_followed_byte_for_byte() {
    let server = RawGateway::start(|head| {
        let reply = if head.starts_with("GET /caf%E9%20x?q=%FC ") {
            page_with("")
        } else {
            b"HTTP/1.1 301 Moved\r\nLocation: /caf\xe9 x?q=\xfc\r\n\r\n".to_vec()
        };
        (reply, End::CloseNotify)
    });
    let client = client(server.await.login(), Rules::new());
    assert_eq!(fetch(&client, get(URL)).await.unwrap().body(), PAGE);
}

#[tokio::test(start_paused = true)]
async fn a_redirects_body_never_matters() {
    let moved = || Reply::status(302).header("location", "/b");
    for hop in [
        moved().chunk("plain").header("content-encoding", "gzip"),
        moved()
            .chunk("plain")
            .header("content-encoding", "compress"),
        moved().chunk("half").fault(Fault::Cut),
        moved().chunk("half").fault(Fault::Stall),
        moved().chunk("more").fault(Fault::Endless),
        moved().chunk(vec![b'x'; 5000]),
        moved().chunk(CHALLENGE),
    ] {
        let site = Mock::script([hop.clone()]);
        let rules = ClassifyLayer::new().defaults(Rules::new().max_response(1000));
        let client = EgressLayer::new(gateway())
            .classify(rules)
            .layer(site.clone());
        let start = Instant::now();
        assert_eq!(fetch(&client, get(URL)).await.unwrap().body(), PAGE);
        assert_eq!(site.hits()[1].path, "/b", "{hop:?}");
        assert_within(since(start), 0.0, 0.3);
    }
}

#[tokio::test]
async fn an_empty_post_or_put_has_a_length_and_a_get_has_none() {
    let server = TestGateway::start(script([]));
    let bare = GatewayAuthLayer::new(server.login()).layer(server.transport());
    let mock = Mock::script([]);
    let stack = EgressLayer::new(gateway()).layer(mock.clone());
    for method in ["POST", "PUT", "GET"] {
        let request = || {
            Request::builder()
                .method(method)
                .uri(URL)
                .body(Full::default())
        };
        fetch(&bare, request().unwrap()).await.unwrap();
        fetch(&stack, request().unwrap()).await.unwrap();
    }
    for hit in [server.hits(), mock.hits()].concat() {
        let length = hit.headers.get("content-length").map(|it| it.as_bytes());
        assert_eq!(length, (hit.method != "GET").then_some(&b"0"[..]));
    }
}

/// A site that answers each handshake with `refusal`, while `refusing` is set.
async fn refusing_site(refusal: &'static [u8], refusing: Arc<AtomicBool>) -> RawGateway {
    let site = move |mut socket: tokio::net::TcpStream| {
        let refuses = refusing.load(Relaxed);
        async move {
            if refuses {
                socket.read_u8().await.ok();
                socket.write_all(refusal).await.ok();
                socket.read_to_end(&mut Vec::new()).await.ok();
                return;
            }
            let acceptor = tokio_rustls::TlsAcceptor::from(tls::server(false));
            let mut stream = acceptor.accept(socket).await.unwrap();
            raw::read_head(&mut stream).await;
            stream.write_all(&page_with("")).await.unwrap();
            stream.shutdown().await.ok();
        }
    };
    RawGateway::with_tunnels(site).await
}

/// A TLS record with the fatal alert `handshake_failure`.
const ALERT: &[u8] = &[21, 3, 3, 0, 2, 2, 40];

#[tokio::test]
async fn a_handshake_that_every_exit_is_refused_is_terminal_and_was_never_sent() {
    for refusal in [ALERT, b"HTTP/1.1 400 Bad Request\r\n\r\n"] {
        let server = refusing_site(refusal, Arc::new(true.into())).await;
        let client = client(server.login(), Rules::new());
        for _ in 0..15 {
            let error = fetch(&client, post(URL, "a")).await.unwrap_err();
            assert_unreadable(&error, "the TLS handshake failed");
            assert!(!error.verdict().may_have_been_sent());
        }
    }
}

#[tokio::test]
async fn refused_handshakes_of_a_site_that_has_worked_drop_no_url() {
    let refusing = Arc::new(AtomicBool::new(false));
    let server = refusing_site(ALERT, refusing.clone()).await;
    let client = client(server.login(), Rules::new());
    fetch(&client, get(URL)).await.unwrap();
    refusing.store(true, Relaxed);
    assert_eq!(
        fetch(&client, get(URL)).await.unwrap_err().kind(),
        ErrorKind::Exhausted
    );
}

#[tokio::test(start_paused = true)]
async fn a_206_that_nobody_asked_for_passes_only_as_a_whole_page() {
    let stack = |reply| {
        let rules = ClassifyLayer::new().defaults(Rules::new().reject("Denied"));
        let layer = EgressLayer::new(gateway()).classify(rules);
        layer.layer(Mock::always(reply))
    };
    let partial = |range: &str| Reply::status(206).header("content-range", range);
    for range in ["bytes 0-3/900", "bytes 896-899/900", "bytes 0-3/*"] {
        let client = stack(partial(range).chunk("page"));
        let error = fetch(&client, get(URL)).await.unwrap_err();
        assert!(error.to_string().contains("no `Range`"), "{range}: {error}");

        let mut request = get(URL);
        request
            .headers_mut()
            .insert("range", "bytes=0-3".parse().unwrap());
        assert_eq!(fetch(&client, request).await.unwrap().body(), "page");
    }

    let whole = |text: &str| {
        let body = zstd::encode_all(text.as_bytes(), 0).unwrap();
        let range = format!("bytes 0-{}/{}", body.len() - 1, body.len());
        stack(
            partial(&range)
                .header("content-encoding", "zstd")
                .chunk(body),
        )
    };
    let response = fetch(&whole("page"), get(URL)).await.unwrap();
    assert_eq!(response.body(), "page");
    let error = fetch(&whole("Denied"), get(URL)).await.unwrap_err();
    assert_eq!(error.verdict().class(), Class::Identity);
}
