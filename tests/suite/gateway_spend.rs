//! The spending cap, the largest response, and the bill.

use crate::{prelude::*, support::servers::RedisServer};

const CAP: u64 = 500_000;

fn billed<B>(response: &Response<B>) -> u64 {
    response.extensions().get().map(Bill::bytes).unwrap()
}

fn endless() -> Reply {
    Reply::ok(vec![b'a'; 16_000]).fault(Fault::Endless)
}

fn with_rules(gateway: Gateway, rules: Rules) -> EgressLayer {
    EgressLayer::new(gateway).classify(ClassifyLayer::new().defaults(rules))
}

#[tokio::test]
async fn the_cap_holds_with_a_long_queue_and_the_rest_is_parked() {
    for lease in [Lease::rotating(), Lease::sticky("s")] {
        let events = Events::capture();
        let server = TestGateway::start(|_| Reply::ok(vec![b'a'; 10_000]));
        let queue = DeadLetterQueue::memory();
        let layer = EgressLayer::new(server.login().max_bytes(CAP))
            .dead_letter(DeadLetterLayer::new(&queue));
        let client = layer.layer(server.transport());
        let page = |n| fetch(&client, leased(&format!("{URL}{n}"), lease.clone()));
        let results = join_all((0..500).map(page)).await;

        let errors: Vec<_> = results.into_iter().filter_map(Result::err).collect();
        assert!(errors.iter().all(|it| it.kind() == ErrorKind::Gateway));
        assert_eq!(queue.len().await.unwrap(), errors.len());
        assert_within(errors.len() as f64, 450.0, 475.0);
        // Each of the eight connections can have one page on its way.
        assert_within(
            server.bytes() as f64,
            CAP as f64,
            CAP as f64 + 8.0 * 12_000.0,
        );
        assert_eq!(events.named("gateway_changed").len(), 1);
        assert!(events.named("route_changed").is_empty());
    }
}

#[tokio::test]
async fn the_cap_stops_a_download_whether_it_is_buffered_or_streamed() {
    for (http2, head_only) in [(false, false), (false, true), (true, false), (true, true)] {
        let server = TestGateway::start(|_| endless().drip(0.002));
        let server = if http2 { server.with_http2() } else { server };
        let gateway = server.login().max_bytes(CAP);
        let layer = with_rules(gateway, Rules::new().head_only(head_only));
        let error = fetch(&layer.layer(server.transport()), get(URL))
            .await
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Gateway, "{error}");
        assert!(error.verdict().may_have_been_sent());
        eventually("the tunnel closes", || server.open_connections() == 0).await;
        assert_within(server.bytes() as f64, CAP as f64, 1.5 * CAP as f64);
        let snapshot = layer.snapshot();
        assert_eq!(
            snapshot.gateway().unwrap().state(),
            auth::GatewayState::Spent
        );
    }
}

#[tokio::test]
async fn the_cap_stops_a_download_with_no_other_layer() {
    let server = TestGateway::start(|_| endless());
    let client = GatewayAuthLayer::new(server.login().max_bytes(CAP)).layer(server.transport());
    for _ in 0..2 {
        let error = fetch(&client, get(URL)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Gateway, "{error}");
    }
    assert_eq!(server.connections(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_cap_holds_by_estimates_if_the_transport_counts_no_bytes() {
    let site = Mock::always(Reply::ok(vec![b'a'; 10_000]));
    let client = GatewayAuthLayer::new(gateway().max_bytes(CAP)).layer(site.clone());
    while fetch(&client, get(URL)).await.is_ok() {}
    // Each page costs its 10 KB, and 7 KB for a handshake.
    assert_eq!(site.count(), 30);

    let client = EgressLayer::new(gateway().max_bytes(CAP)).layer(Mock::always(endless()));
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Gateway);
    assert_within(
        error.billed_bytes() as f64,
        CAP as f64,
        CAP as f64 + 16_000.0,
    );
}

#[tokio::test(start_paused = true)]
async fn the_cap_holds_for_the_body_of_a_forked_attempt() {
    let auth = GatewayAuthLayer::new(gateway().max_bytes(CAP)).layer(Mock::always(endless()));
    let forking = auth.map_request(|mut request: Req| {
        tower_egress::Attempt::of(&mut request).fork(&mut request);
        request
    });
    // If the cap were missed, this would end the body with another kind of error.
    let rules = Rules::new().max_response(2 * CAP);
    let client = ClassifyLayer::new().defaults(rules).layer(forking);
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Gateway);
}

#[tokio::test(start_paused = true)]
async fn a_response_that_declares_too_long_a_body_is_refused_unread() {
    let long = || Reply::ok(vec![b'a'; 1001]).drip(20.0);
    for (reply, head_only) in [
        (long(), false),
        (long(), true),
        (long().header("content-encoding", "gzip"), false),
    ] {
        let site = Mock::always(reply);
        let rules = Rules::new().max_response(1000).head_only(head_only);
        let (client, start) = (
            with_rules(gateway(), rules).layer(site.clone()),
            Instant::now(),
        );
        let error = fetch(&client, get(URL)).await.unwrap_err();
        assert_eq!((error.kind(), since(start)), (ErrorKind::Terminal, 0.0));
        assert_eq!((site.count(), site.open_requests()), (1, 0));
        assert!(error.to_string().contains("1001 bytes"), "{error}");

        let head = Request::head(URL).body(Full::<Bytes>::default()).unwrap();
        assert!(client.oneshot(head).await.is_ok());
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_of_unknown_length_is_cut_off_at_the_largest_response() {
    let bomb =
        Reply::ok(crate::classify::gzip(&[b'a'; 200_000])).header("content-encoding", "gzip");
    for (reply, body_limit) in [(endless(), 1 << 20), (endless(), 1000), (bomb, 1 << 20)] {
        let rules = Rules::new().max_response(100_000).body_limit(body_limit);
        let client = with_rules(gateway(), rules).layer(Mock::always(reply));
        let error = fetch(&client, get(URL)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Terminal, "{error}");
        assert!(error.to_string().contains("`max_response`"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_stays_a_refusal_however_long_its_page() {
    let site = Mock::script([Reply::status(503).chunk(vec![b'a'; 5000])]);
    let rules = Rules::new().max_response(PAGE.len() as u64);
    let result = fetch(&with_rules(gateway(), rules).layer(site), get(URL)).await;
    assert_eq!((verdict(&result).attempt(), result.is_ok()), (2, true));
}

#[tokio::test]
async fn a_bill_covers_every_attempt_and_hop() {
    let server = TestGateway::start(script([
        Reply::status(503).chunk(vec![b'a'; 5000]),
        Reply::status(302).header("location", "https://www.shop.test/"),
        Reply::ok(vec![b'a'; 300_000]),
        Reply::status(302).header("location", "/gone"),
        Reply::status(404),
    ]));
    let layer = with_rules(server.login(), Rules::new().body_limit(1000))
        .retry(IdentityRetryLayer::new().defaults(Retries::new().backoff(Duration::ZERO)));
    let client = layer.layer(server.transport());
    // A TLS close_notify that crosses a closing socket is counted by one side only.
    let assert_close =
        |ours: u64, theirs: u64| assert!(ours.abs_diff(theirs) <= 200, "{ours} {theirs}");

    let page = fetch(&client, get(URL)).await.unwrap();
    eventually("the tunnels close", || server.open_connections() == 0).await;
    let so_far = server.bytes();
    assert_close(billed(&page), so_far);

    let error = fetch(&client, get(URL)).await.unwrap_err();
    eventually("the tunnels close", || server.open_connections() == 0).await;
    assert_close(error.billed_bytes(), server.bytes() - so_far);
}

#[tokio::test]
async fn requests_of_one_session_each_pay_for_their_own_page() {
    let server = TestGateway::start(|hit| {
        let length: usize = hit.path[1..].parse().unwrap();
        Reply::ok(vec![b'a'; length]).after(0.02)
    });
    let client = EgressLayer::new(server.login()).layer(server.transport());
    let page = |n: usize| leased(&format!("{URL}{}", n % 5 * 50_000), Lease::sticky("s"));
    for page in join_all((0..30).map(|n| fetch(&client, page(n)))).await {
        let page = page.unwrap();
        let length = page.body().len() as f64;
        assert_within(billed(&page) as f64, length + 50.0, length + 10_000.0);
    }
}

#[tokio::test(start_paused = true)]
async fn the_snapshot_prices_a_thousand_pages_with_their_failures() {
    let transport = tower::service_fn(async |mut request: Req| {
        Credentials::take(&mut request).unwrap();
        let attempt = Attempt::of(&mut request);
        attempt.record_bytes(50_000);
        let status = if attempt.number() == 1 { 503 } else { 200 };
        Response::builder().status(status).body(String::new())
    });
    let layer = EgressLayer::new(gateway().price_per_gigabyte(4.0));
    assert_eq!(layer.snapshot().cost_per_thousand_pages(), None);
    for _ in 0..5 {
        let page = fetch(&layer.layer(transport), get(URL)).await.unwrap();
        assert_eq!(billed(&page), 100_000);
    }
    let snapshot = layer.snapshot();
    assert_within(snapshot.cost_per_thousand_pages().unwrap(), 0.3999, 0.4001);
    let line = "\ncost: 0.0020; 0.4000 for a thousand pages";
    assert!(snapshot.to_string().ends_with(line), "{snapshot}");
}

/// A worker of a fleet, whose every request costs a hundredth of the cap.
fn worker(
    redis: &Redis,
    account: &str,
) -> impl Service<Req, Response = Response<String>, Error = Error> + Clone + use<> {
    let transport = tower::service_fn(async |mut request: Req| {
        Credentials::take(&mut request).unwrap();
        Attempt::of(&mut request).record_bytes(CAP / 100);
        sleep(secs(0.02)).await;
        Ok::<_, Error>(Response::new(String::new()))
    });
    let gateway = Gateway::new("http://127.0.0.1:1", account, PASSWORD).unwrap();
    let auth = GatewayAuthLayer::new(gateway.max_bytes(CAP)).share(redis);
    auth.layer(transport)
}

/// Sends up to `most` requests, and returns how many there were before the cap stopped them.
async fn spend<S>(worker: &S, most: usize) -> usize
where
    S: Service<Req, Response = Response<String>, Error = Error> + Clone,
{
    for sent in 0..most {
        if let Err(error) = fetch(worker, get(URL)).await {
            assert_eq!(error.kind(), ErrorKind::Gateway, "{error}");
            return sent;
        }
    }
    most
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_fleet_shares_one_cap_for_each_account() {
    let server = RedisServer::start();
    let connect = async || Redis::connect(&server.url()).await.unwrap();
    let run = async |_| spend(&worker(&connect().await, ACCOUNT), 200).await;
    let sent: usize = join_all((0..4).map(run)).await.iter().sum();
    assert_within(sent as f64, 100.0, 100.0 + 4.0 * 3.0);

    assert_eq!(run(0).await, 0, "a worker that joins late sends nothing");
    assert_eq!(spend(&worker(&connect().await, "other"), 5).await, 5);
    let keys: Vec<String> = server.query("KEYS *:spend");
    assert_eq!(keys.len(), 2);
    for key in keys {
        assert!(key.contains(":v1:") && !key.contains(ACCOUNT), "{key}");
        assert_within(server.query(&format!("TTL {key}")), 86_000.0, 86_400.0);
    }
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn the_fleets_count_survives_the_loss_of_redis() {
    let mut server = RedisServer::start();
    let redis = Redis::connect(&server.url()).await.unwrap();
    let first = worker(&redis, ACCOUNT);
    spend(&first, 30).await;
    server.process.kill();
    spend(&first, 40).await;
    redis.flush().await;
    server.restart();
    let has_count = || !server.query::<Vec<String>>("KEYS *:spend").is_empty();
    eventually("the idle worker has reported", has_count).await;
    assert_eq!(spend(&worker(&redis, ACCOUNT), 200).await, 30);
}
