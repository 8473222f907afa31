//! `GatewayClient::reqwest`, on real sockets.

use std::{io::Write, process::Command};

use reqwest::{ClientBuilder, NoProxy, Proxy, redirect::Policy};
use tower_egress::client::ReqwestClient;

use crate::{
    prelude::*,
    support::raw::{End, RawGateway},
};

pub type Transport = GatewayClient<ReqwestClient>;

pub fn transport() -> Transport {
    configured(|builder| builder)
}

pub fn configured(
    configure: impl Fn(ClientBuilder) -> ClientBuilder + Send + Sync + 'static,
) -> Transport {
    let trusting = move |builder| configure(builder).tls_backend_preconfigured(trusted());
    GatewayClient::reqwest(trusting).unwrap()
}

fn trusted() -> rustls::ClientConfig {
    let mut tls = tls::client();
    tls.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
    tls
}

pub fn egress(gateway: Gateway) -> EgressLayer {
    let retries = Retries::new().backoff(secs(0.001));
    EgressLayer::new(gateway).retry(IdentityRetryLayer::new().defaults(retries))
}

fn one_attempt(gateway: Gateway, transport: Transport) -> auth::GatewayAuth<Transport> {
    GatewayAuthLayer::new(gateway).layer(transport)
}

/// Asks for a site that could be reached directly, and checks that only the gateway hears of it.
async fn assert_goes_through_the_gateway(transport: Transport) {
    let server = TestGateway::start(script([]));
    let client = egress(server.login()).layer(transport);
    let site = Mock::always(Reply::page());
    for (scheme, secure) in [("http", false), ("https", true)] {
        let url = format!("{scheme}://localhost:{}/", site.listen(secure).await.port());
        fetch(&client, get(&url)).await.unwrap();
    }
    assert_eq!((server.count(), site.hits().len()), (2, 0));
}

#[tokio::test]
async fn a_closure_cannot_choose_another_proxy_or_none() {
    let other = TestGateway::start(script([]));
    let proxy = Proxy::all(other.url()).unwrap();
    let exempting = proxy.clone().no_proxy(NoProxy::from_string("*"));
    for proxy in [proxy, exempting] {
        assert_goes_through_the_gateway(configured(move |it| it.proxy(proxy.clone()))).await;
    }
    assert_goes_through_the_gateway(configured(ClientBuilder::no_proxy)).await;
    assert_eq!(other.connections(), 0);
}

/// The environment belongs to the process, so the test runs itself in another.
#[tokio::test]
async fn the_environment_cannot_choose_another_proxy_or_none() {
    const IS_CHILD: &str = "EGRESS_TEST_PROXY_ENVIRONMENT";
    if std::env::var_os(IS_CHILD).is_some() {
        return assert_goes_through_the_gateway(transport()).await;
    }
    let other = TestGateway::start(script([]));
    for exempt in ["", "*", "localhost"] {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child
            .arg("the_environment_cannot_choose_another_proxy_or_none")
            .envs([(IS_CHILD, "1"), ("NO_PROXY", exempt), ("no_proxy", exempt)])
            .envs(["ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, other.url())));
        let output = tokio::process::Command::from(child).output().await.unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(printed.contains("ok. 1 passed"), "{printed}");
    }
    assert_eq!(other.connections(), 0);
}

#[tokio::test]
async fn nothing_is_sent_while_the_gateway_is_down() {
    let site = Mock::always(Reply::page());
    let url = format!("http://{}/", site.listen(false).await);
    let mut server = TestGateway::start(script([]));
    server.stop().await;
    let client = one_attempt(server.login(), transport());
    let error = fetch(&client, get(&url)).await.unwrap_err();
    assert_eq!(error.verdict().scope(), Scope::Gateway, "{error:?}");
    assert_eq!(site.hits().len(), 0);
}

#[tokio::test]
async fn what_would_bypass_the_gateway_is_a_config_error() {
    let server = TestGateway::start(script([]));
    let mut request = get(URL);
    *request.version_mut() = http::Version::HTTP_3;
    let client = one_attempt(server.login(), transport());
    let error = fetch(&client, request).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config, "{error:?}");
    assert_eq!(server.connections(), 0);

    #[cfg(unix)]
    {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let error = GatewayClient::reqwest(move |it| it.unix_socket(path.clone())).unwrap_err();
        assert!(error.to_string().contains("unix_socket"), "{error}");
    }
}

#[test]
fn bad_settings_fail_at_start_up() {
    let error = GatewayClient::reqwest(|builder| builder.user_agent("a\nb")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains("header value"), "{error}");
}

#[tokio::test]
async fn reqwest_neither_follows_redirects_nor_retries() {
    let redirect = Reply::status(302).header("location", "/next");
    let server = TestGateway::start(script([redirect, Reply::status(503)]));
    let eager = configured(|builder| {
        let always = reqwest::retry::for_host("shop.test").classify_fn(|it| it.retryable());
        builder
            .redirect(Policy::limited(5))
            .retry(always.no_budget())
    });
    let client = one_attempt(server.login(), eager);
    for (status, hits) in [(302, 1), (503, 2)] {
        let response = fetch(&client, get(URL)).await.unwrap();
        assert_eq!((response.status().as_u16(), server.count()), (status, hits));
    }
}

#[tokio::test]
async fn each_rotating_request_gets_a_tunnel_and_a_session_keeps_its_own() {
    for url in [URL, "http://shop.test/"] {
        for (lease, tunnels) in [
            (Lease::rotating(), 5),
            (Lease::sticky("job"), 1),
            (Lease::pooled("pages"), 1),
        ] {
            let server = TestGateway::start(script([]));
            let client = egress(server.login()).layer(transport());
            for _ in 0..5 {
                fetch(&client, leased(url, lease.clone())).await.unwrap();
                // reqwest returns a connection to its pool in another task.
                sleep(secs(0.01)).await;
            }
            assert_eq!(server.connections(), tunnels, "{url} {lease:?}");
        }
    }
}

#[tokio::test]
async fn rotating_tunnels_are_closed_and_never_shared_over_http2() {
    let server = TestGateway::start(script([])).with_http2();
    let client = egress(server.login()).layer(transport());
    for response in join_all((0..4).map(|_| fetch(&client, get(URL)))).await {
        assert_eq!(response.unwrap().version(), http::Version::HTTP_2);
    }
    assert_eq!(server.connections(), 4);
    eventually("the tunnels close", || server.open_connections() == 0).await;
}

#[tokio::test]
async fn a_sessions_first_requests_share_an_http2_tunnel_without_waiting_for_an_answer() {
    let server = TestGateway::start(|_| Reply::page().after(3600.0)).with_http2();
    let client = one_attempt(server.login(), transport());
    for _ in 0..4 {
        tokio::spawn(fetch(&client, leased(URL, Lease::sticky("job"))));
    }
    eventually("all are sent", || server.count() == 4).await;
    assert_eq!(server.connections(), 1);
}

#[tokio::test]
async fn a_block_moves_a_session_to_a_new_tunnel() {
    let server = TestGateway::start(script([Reply::challenge()]));
    let client = egress(server.login()).layer(configured(|it| it.user_agent("acme/1")));
    let request = leased(URL, Lease::sticky("job").country("de"));
    assert_eq!(fetch(&client, request).await.unwrap().body(), PAGE);
    let hits = server.hits();
    assert_eq!((exits(&hits), server.connections()), (vec![0, 1], 2));
    assert_eq!(hits[1].flag("country"), Some("de"));
    assert_eq!(hits[1].headers["user-agent"], "acme/1");
    assert!(!hits[1].headers.contains_key("proxy-authorization"));
}

#[tokio::test]
async fn a_refused_connect_is_judged_as_with_hyper() {
    for status in [402, 403, 407, 429, 502, 503] {
        let server = TestGateway::start(script([]));
        server.refuse_connect(Some(Reply::status(status)));
        let hyper = GatewayAuthLayer::new(server.login()).layer(server.transport());
        let expected = fetch(&hyper, get(URL)).await.unwrap_err();

        let client = one_attempt(server.login(), transport());
        let error = fetch(&client, get(URL)).await.unwrap_err();
        let judged = |error: &Error| (error.kind(), error.status(), error.verdict().scope());
        assert_eq!(judged(&error), judged(&expected), "{status}: {error:?}");
        assert_eq!(error.verdict().party(), Party::Gateway, "{status}");
        assert!(!error.verdict().may_have_been_sent(), "{status}");
    }
}

#[tokio::test]
async fn a_spent_account_stops_the_job_with_the_gateways_reason() {
    let server = TestGateway::start(script([]));
    let client = egress(server.login()).layer(transport());
    // A refusal of a host that was never served could be a bar on that host.
    let urls = [URL, "https://www.shop.test/", "https://localhost/"];
    for url in urls {
        fetch(&client, get(url)).await.unwrap();
    }
    let refusal = Reply::status(402).header("x-brd-error", "no traffic is left");
    server.refuse_connect(Some(refusal));
    for result in join_all(urls.map(|url| fetch(&client, get(url)))).await {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Gateway, "{error:?}");
        assert!(error.to_string().contains("no traffic is left"), "{error}");
    }
}

#[tokio::test]
async fn a_post_whose_connect_hangs_was_never_sent_whichever_timeout_ends_it() {
    let server = TestGateway::start(script([]));
    server.refuse_connect(Some(Reply::status(502).after(3600.0)));
    let (short, long) = (secs(0.2), secs(3600.0));
    for (name, transport, attempt_timeout) in [
        ("the attempt's", transport(), short),
        ("the transport's", transport().connect_timeout(short), long),
        ("reqwest's", configured(move |it| it.timeout(short)), long),
        (
            "its dial's",
            configured(move |it| it.connect_timeout(short)),
            long,
        ),
    ] {
        let classify = ClassifyLayer::new().defaults(Rules::new().timeout(attempt_timeout));
        let client = classify.layer(one_attempt(server.login(), transport));
        let result = timeout(secs(10.0), fetch(&client, post(URL, "q=tea"))).await;
        let error = result.expect(name).unwrap_err();
        assert!(!error.verdict().may_have_been_sent(), "{name}: {error:?}");
    }
}

#[tokio::test]
async fn a_pause_that_begins_during_a_dial_holds_its_request() {
    let server = TestGateway::start(script([Reply::rate("3600").after(0.3)]));
    let client = HostLimitLayer::new().layer(one_attempt(server.login(), transport()));
    let first = tokio::spawn(fetch(&client, leased(URL, Lease::sticky("s"))));
    eventually("the first is sent", || server.count() == 1).await;
    server.refuse_connect(Some(Reply::status(200).after(1.0)));
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Overloaded, "{error:?}");
    assert_eq!(first.await.unwrap().unwrap().status(), 429);
    assert_eq!(server.count(), 1);
}

#[tokio::test]
async fn a_post_that_gets_no_answer_is_not_sent_twice() {
    let server = TestGateway::start(|_| Reply::page().after(3600.0));
    let client = egress(server.login()).layer(configured(|it| it.timeout(secs(1.0))));
    let error = fetch(&client, post(URL, "q=tea")).await.unwrap_err();
    assert_eq!(error.reason(), Some(Reason::UnsafeToRepeat), "{error:?}");
    assert_eq!(server.count(), 1);
}

#[tokio::test]
async fn bodies_are_sent_with_their_length() {
    let server = TestGateway::start(script([]));
    let client = one_attempt(server.login(), transport());
    for request in [post(URL, "q=tea"), post(URL, ""), get(URL)] {
        fetch(&client, request).await.unwrap();
    }
    let hits = server.hits();
    assert_eq!(hits[0].body, "q=tea");
    for (hit, expected) in hits.iter().zip([Some("5"), Some("0"), None]) {
        let length = hit.headers.get("content-length");
        assert_eq!(length.map(|it| it.to_str().unwrap()), expected);
        assert!(!hit.headers.contains_key("transfer-encoding"));
    }
}

#[tokio::test]
async fn a_sloppy_head_and_a_gzip_body_in_two_members_are_read() {
    let mut reply = b"HTTP/1.1 200 OK\r\nno colon\r\nContent-Encoding : gzip\r\n".to_vec();
    reply.extend(b"Set-Cookie: a=b\r\n".repeat(200));
    reply.extend(b"\r\n");
    for member in ["first ", "second"] {
        let mut encoder = flate2::write::GzEncoder::new(&mut reply, Default::default());
        encoder.write_all(member.as_bytes()).unwrap();
    }
    let server = RawGateway::start(move |_| (reply.clone(), End::Abrupt)).await;
    let client = egress(server.login()).layer(transport());
    let response = fetch(&client, get(URL)).await.unwrap();
    assert_eq!(response.body(), "first second");
}

#[tokio::test]
async fn no_cause_of_an_error_shows_the_query() {
    let server = TestGateway::start(|_| Reply::reset());
    let client = one_attempt(server.login(), transport());
    let request = get("https://shop.test/?key=hunter2");
    let error = fetch(&client, request).await.unwrap_err();
    let outermost: &dyn std::error::Error = &error;
    let causes: Vec<_> = std::iter::successors(Some(outermost), |it| it.source()).collect();
    assert!(causes.iter().any(|it| it.to_string().contains("sending")));
    assert!(!format!("{causes:?}").contains("hunter2"), "{causes:?}");
}

#[tokio::test]
async fn a_prepared_tls_config_resumes_no_session_across_exits() {
    let server = TestGateway::start(script([]));
    let transport = GatewayClient::reqwest_with_tls(trusted(), |builder| builder).unwrap();
    let client = one_attempt(server.login(), transport);
    for _ in 0..3 {
        fetch(&client, get(URL)).await.unwrap();
    }
    assert!(server.hits().iter().all(|hit| !hit.resumed_tls));
}

#[test]
fn a_credential_that_reqwest_would_send_to_every_host_is_refused() {
    let error = GatewayClient::reqwest(|builder| {
        let key = ("x-api-key".parse().unwrap(), "k".parse().unwrap());
        builder.default_headers(http::HeaderMap::from_iter([key]))
    });
    let error = error.unwrap_err().to_string();
    assert!(error.contains("`x-api-key`"), "{error}");
}
