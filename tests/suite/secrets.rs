//! Secrets in URLs and headers, and what spans hold.

use http::HeaderValue;
use tower_egress::trace::Spans;

use crate::prelude::*;

const SECRET_URL: &str = "https://ann:hunter%32@shop.test/a?api_key=k3y-value&page=7";
/// `ann:hunter2`
const LOGIN: &str = "Basic YW5uOmh1bnRlcjI=";

#[track_caller]
fn assert_no_secret(text: &str) {
    for secret in ["hunter", "k3y-value", LOGIN] {
        assert!(!text.contains(secret), "{text}");
    }
}

#[tokio::test]
async fn a_404_logs_no_secret_and_no_error_and_its_span_has_opentelemetrys_fields() {
    let events = Events::capture();
    let server = TestGateway::start(script([Reply::status(403), Reply::status(404)]));
    let retry = IdentityRetryLayer::new().defaults(Retries::new().backoff(secs(0.001)));
    let client = EgressLayer::new(server.login())
        .retry(retry)
        .layer(server.transport());
    let error = fetch(&client, get(SECRET_URL)).await.unwrap_err();
    let log = events.text();
    assert_no_secret(&format!("{log} {error} {error:?}"));
    assert!(!log.contains("ERROR"), "{log}");
    let url = "https://REDACTED:REDACTED@shop.test/a?api_key=REDACTED&page=REDACTED";
    let failure = log
        .lines()
        .find(|line| line.contains("response failed"))
        .unwrap();
    for field in [
        &format!("method=GET uri={url} version=HTTP/1.1"),
        &format!("url.full={url}"),
        "otel.kind=\"client\"",
        "otel.status_code=\"error\"",
        "http.request.method=\"GET\"",
        "http.request.resend_count=1",
        "http.response.status_code=404",
        "server.address=\"shop.test\" server.port=443",
        "error.type=\"terminal\"",
    ] {
        assert!(failure.contains(field), "{field}: {failure}");
    }
}

#[tokio::test(start_paused = true)]
async fn another_crates_error_that_quotes_the_url_is_redacted() {
    let events = Events::capture();
    let transport = tower::service_fn(async |mut request: Req| {
        Credentials::take(&mut request);
        Err::<Response<String>, _>(std::io::Error::other(format!("cannot get {SECRET_URL}")))
    });
    let client = EgressLayer::new(gateway()).layer(transport);
    let error = fetch(&client, get(SECRET_URL)).await.unwrap_err();
    assert!(
        error.to_string().contains("shop.test/a?api_key=REDACTED"),
        "{error}"
    );
    assert_no_secret(&format!("{} {error} {error:?}", events.text()));
    assert!(events.text().contains("ERROR"));
}

#[tokio::test]
async fn query_values_are_shown_when_asked_for_in_code_or_in_a_file() {
    let all = Config::from_toml("[trace]\nshow_query = \"*\"").unwrap();
    for (egress, query) in [
        (
            EgressLayer::new(gateway()).spans(Spans::new().show_query("page")),
            "api_key=REDACTED&page=7",
        ),
        (
            EgressLayer::new(gateway()).config(&all),
            "api_key=k3y-value&page=7",
        ),
    ] {
        let events = Events::capture();
        fetch(&egress.layer(Mock::script([])), get(SECRET_URL))
            .await
            .unwrap();
        let log = events.text();
        assert!(
            log.contains(&format!("REDACTED@shop.test/a?{query} ")),
            "{log}"
        );
        assert!(
            log.contains("status_code=200 network.protocol.version=\"1.1\""),
            "{log}"
        );
    }
}

#[tokio::test]
async fn the_trace_layer_can_be_dropped_or_replaced() {
    let off = Config::from_toml("[trace]\nenabled = false").unwrap();
    let egress = EgressLayer::new(gateway());
    let site = Mock::always(Reply::status(404));
    let events = Events::capture();
    for layer in [egress.clone().without_trace(), egress.clone().config(&off)] {
        fetch(&layer.layer(site.clone()), get(URL))
            .await
            .unwrap_err();
    }
    assert!(!events.text().contains("tower_http"), "{}", events.text());

    let own = trace::layer().make_span_with(|_: &Req| tracing::info_span!("own"));
    fetch(&egress.traced_by(own).layer(site), get(URL))
        .await
        .unwrap_err();
    let log = events.text();
    assert!(
        log.contains("own:") && !log.contains("request{") && !log.contains("ERROR"),
        "{log}"
    );
    assert!(egress.snapshot().to_string().contains("shop.test"));
}

#[tokio::test]
async fn a_login_in_the_url_is_sent_as_authorization_on_both_protocols() {
    for server in [
        TestGateway::start(script([])),
        TestGateway::start(script([])).with_http2(),
    ] {
        let transport = server.transport();
        let spy = tower::service_fn(|mut request: Req| {
            let mut copy = request.clone();
            Credentials::take(&mut copy);
            assert_eq!(copy.uri().authority().unwrap(), "shop.test");
            assert!(request.headers_mut()["authorization"].is_sensitive());
            transport.clone().oneshot(request)
        });
        let client = GatewayAuthLayer::new(server.login()).layer(spy);
        fetch(&client, get(SECRET_URL)).await.unwrap();
        assert_eq!(server.hits()[0].headers["authorization"], LOGIN);
    }
}

#[tokio::test(start_paused = true)]
async fn a_login_and_sensitive_headers_follow_redirects_only_within_their_origin() {
    for elsewhere in [
        "https://www.shop.test/",
        "http://shop.test/",
        "https://shop.test:8443/",
    ] {
        let to = |location| Reply::status(302).header("location", location);
        let site = Mock::script([to("https://SHOP.test:443/b"), to(elsewhere), to(URL)]);
        let mut key = HeaderValue::from_static("k");
        key.set_sensitive(true);
        let request = Request::get(SECRET_URL)
            .header("x-key", key)
            .header("x-plain", "p");
        let client = EgressLayer::new(gateway()).layer(site.clone());
        fetch(&client, request.body(Full::<Bytes>::default()).unwrap())
            .await
            .unwrap();
        let hits = site.hits();
        let sent = |name| {
            hits.iter()
                .map(|hit| hit.headers.contains_key(name))
                .collect::<Vec<_>>()
        };
        assert_eq!(sent("authorization"), [true, true, false, true]);
        assert_eq!(sent("x-key"), [true, true, false, true]);
        assert_eq!(sent("x-plain"), [true; 4]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_keeps_a_login_only_as_a_sensitive_header() {
    for keep in [false, true] {
        let queue = DeadLetterQueue::memory();
        let parking = dead_letter::Parking::new()
            .replay_after(secs(0.0))
            .sensitive_headers(keep);
        let layer = DeadLetterLayer::new(&queue).defaults(parking);
        fetch(&layer.layer(Mock::always(Reply::reset())), get(SECRET_URL))
            .await
            .unwrap_err();
        let request: Req = queue.replay().next().await.unwrap().unwrap().request();
        assert_eq!(request.uri().authority().unwrap(), "shop.test");
        let login = request.headers().get("authorization");
        assert_eq!(login.map(|it| it.to_str().unwrap()), keep.then_some(LOGIN));
    }
}

#[tokio::test]
async fn a_port_that_cannot_be_is_a_config_error() {
    let site = Mock::script([]);
    let error = fetch(&auth().layer(site.clone()), get("https://shop.test:99999/"))
        .await
        .unwrap_err();
    assert_eq!((error.kind(), site.count()), (ErrorKind::Config, 0));
    assert!(error.to_string().contains("port"), "{error}");
}

#[tokio::test]
async fn the_trace_layer_alone_logs_no_secret() {
    let events = Events::capture();
    let client = trace::layer().layer(ClassifyLayer::new().layer(Mock::script([])));
    fetch(&client, get(SECRET_URL)).await.unwrap();
    assert!(events.text().contains("shop.test/a"));
    assert_no_secret(&events.text());
}

#[test]
fn debug_shows_no_credential_of_a_profile_or_a_config() {
    let name = http::HeaderName::from_static("x-api-key");
    let profile = Profile::new().header(name, HeaderValue::from_static("k3y-value"));
    let config = Config::from_toml("[defaults]\nheaders = { x-api-key = 'k3y-value' }");
    let layer = auth().defaults(profile.clone());
    assert_no_secret(&format!("{profile:?} {layer:?} {:?}", config.unwrap()));
}
