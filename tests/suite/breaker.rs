use futures_util::FutureExt;

use crate::prelude::*;

/// The path says what the site does: a status, and perhaps seconds of delay after a dash. The query
/// only makes URLs differ.
fn site() -> Mock {
    Mock::new(|hit| {
        let path = hit.path[1..].split('?').next().unwrap();
        let (status, delay) = path.split_once('-').unwrap_or((path, "0"));
        Reply::status(status.parse().unwrap()).after(delay.parse().unwrap())
    })
}

type Client = breaker::CircuitBreaker<auth::GatewayAuth<Mock>>;

fn client(breaker: Breaker) -> Client {
    CircuitBreakerLayer::new()
        .defaults(breaker)
        .layer(auth().layer(site()))
}

/// Whether the request was let through.
fn passes(client: &Client, path: &str) -> impl Future<Output = bool> + use<> {
    let url = format!("{URL}{path}?{}", fastrand::u64(..));
    fetch(client, get(&url)).map(|result| result.is_ok())
}

async fn count_passing(client: &Client, paths: &[&str], tries: usize) -> usize {
    let mut passed = 0;
    for path in paths.iter().cycle().take(tries) {
        passed += usize::from(passes(client, path).await);
    }
    passed
}

async fn ready_to_probe() -> Client {
    let client = client(Breaker::new());
    assert_eq!(count_passing(&client, &["503"], 11).await, 10);
    sleep(secs(30.0)).await;
    client
}

#[tokio::test(start_paused = true)]
async fn a_route_is_degraded_under_70_percent_and_opens_under_30() {
    let events = Events::capture();
    assert_eq!(
        count_passing(
            &client(Breaker::new()),
            &["200", "200", "200", "200", "403"],
            500
        )
        .await,
        500
    );
    assert_eq!(events.named("route_changed").len(), 0);
    assert_eq!(
        count_passing(&client(Breaker::new()), &["200", "200", "503"], 500).await,
        500
    );
    assert!(events.named("route_changed")[0].contains("state=degraded"));
    assert_eq!(
        count_passing(&client(Breaker::new()), &["200", "503", "503", "503"], 500).await,
        20
    );
    assert_eq!(
        count_passing(
            &client(Breaker::new().open_when_degraded(true)),
            &["200", "503"],
            500
        )
        .await,
        10
    );
}

#[tokio::test(start_paused = true)]
async fn old_results_leave_the_window() {
    let client = client(Breaker::new().open_below(0.5));
    count_passing(&client, &["200"], 1000).await;
    // 26 failures of the last 50 take 39 results.
    assert_eq!(
        count_passing(&client, &["503", "503", "200"], 100).await,
        38
    );
}

#[tokio::test(start_paused = true)]
async fn a_refusal_names_the_commonest_failure_and_the_time_to_come_back() {
    let client = client(Breaker::new());
    count_passing(&client, &["502", "403", "403", "403", "500"], 10).await;
    sleep(secs(0.5)).await;
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.retry_after()),
        (ErrorKind::RouteUnavailable, Some(secs(1.5)))
    );
    assert_eq!(
        error.to_string(),
        "the route to shop.test is open; its commonest failure: the site answered 403"
    );
}

#[tokio::test(start_paused = true)]
async fn two_probes_close_a_route_with_a_clean_window_and_a_failed_one_reopens_it() {
    let client = ready_to_probe().await;
    assert_eq!(count_passing(&client, &["200", "503", "200"], 3).await, 2);
    sleep(secs(30.0)).await;
    assert_eq!(count_passing(&client, &["200"], 2).await, 2);
    assert_eq!(count_passing(&client, &["503"], 20).await, 10);
}

#[tokio::test(start_paused = true)]
async fn one_probe_goes_at_a_time_and_a_lost_one_frees_its_place() {
    let client = ready_to_probe().await;
    let crowd = async |path| {
        join_all((0..100).map(|_| passes(&client, path)))
            .await
            .iter()
            .filter(|p| **p)
            .count()
    };
    assert_eq!(crowd("429-1").await, 1);

    timeout(secs(1.0), passes(&client, "200-9"))
        .await
        .unwrap_err();
    assert_eq!(crowd("429-1").await, 1, "after a dropped probe");

    let doomed = passes(&client, "200-9");
    let panics = async {
        timeout(secs(1.0), doomed)
            .await
            .expect("the probe's task is meant to panic")
    };
    assert!(tokio::spawn(panics).await.unwrap_err().is_panic());
    assert_eq!(crowd("429-1").await, 1, "after a panic");

    let _hung = tokio::spawn(passes(&client, "200-9999"));
    sleep(secs(59.0)).await;
    assert_eq!(crowd("429-1").await, 0);
    sleep(secs(1.1)).await;
    assert_eq!(crowd("429-1").await, 1, "after a hang");
}

#[tokio::test(start_paused = true)]
async fn results_from_before_the_trip_change_nothing() {
    for slow in ["503-20", "200-36"] {
        let client = client(Breaker::new());
        let stale: Vec<_> = (0..15)
            .map(|_| tokio::spawn(passes(&client, slow)))
            .collect();
        tokio::task::yield_now().await;
        // The last of these waits to hear from the slow ones, and is then refused.
        assert_eq!(count_passing(&client, &["503"], 11).await, 10);
        sleep(secs(30.0)).await;
        let probe = tokio::spawn(passes(&client, "200-5"));
        join_all(stale).await;
        sleep(secs(0.1)).await;
        assert!(
            !passes(&client, "200").await,
            "{slow}: they were taken for the probe"
        );
        assert!(probe.await.unwrap(), "{slow}: they made the break longer");
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_is_a_country_and_a_host_and_dead_links_open_nothing() {
    for per_country in [true, false] {
        let client = client(Breaker::new().per_country(per_country));
        assert_eq!(count_passing(&client, &["404", "429"], 200).await, 200);
        let from = |country, n: usize| {
            leased(
                &format!("{URL}503"),
                Lease::sticky(format!("s{}", n % 5)).country(country),
            )
        };
        for n in 0..10 {
            fetch(&client, from("de", n)).await.unwrap();
        }
        assert!(fetch(&client, from("DE", 0)).await.is_err());
        assert_eq!(fetch(&client, from("us", 0)).await.is_ok(), per_country);
        assert!(
            fetch(
                &client,
                leased("https://other.test/200", Lease::rotating().country("de"))
            )
            .await
            .is_ok()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_blocks_of_one_generation_count_once() {
    let client = client(Breaker::new());
    let blocked = |name: usize| {
        fetch(
            &client,
            leased(&format!("{URL}403-1"), Lease::sticky(name.to_string())),
        )
    };
    // All are sent before the first answer retires a session.
    for result in join_all((0..90).map(|n| blocked(n % 9))).await {
        result.unwrap();
    }
    blocked(9).await.unwrap();
    assert!(blocked(9).await.is_err());
}

#[tokio::test]
async fn a_gateway_that_cannot_be_reached_counts_against_no_route_or_session() {
    let mut server = TestGateway::start(script([]));
    let retry = IdentityRetryLayer::new().defaults(Retries::new().backoff(Duration::ZERO));
    let client = EgressLayer::new(server.login())
        .retry(retry)
        .layer(server.transport());
    server.stop().await;
    for _ in 0..15 {
        assert_eq!(
            fetch(&client, leased(URL, Lease::sticky("s")))
                .await
                .unwrap_err()
                .kind(),
            ErrorKind::Exhausted
        );
    }
    server.listen();
    assert_eq!(
        verdict(&fetch(&client, leased(URL, Lease::sticky("s"))).await).session(),
        Some(SessionId::new("s", 0))
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_may_wait_for_an_open_route_without_spending_attempts() {
    for (wait, delivered) in [(100.0, true), (40.0, false), (0.0, false)] {
        let start = Instant::now();
        let site = Mock::new(move |hit| {
            if hit.at - start < secs(45.0) {
                Reply::status(503)
            } else {
                Reply::page()
            }
            .after(0.1)
        });
        let breaker = CircuitBreakerLayer::new().layer(site.clone());
        join_all((0..10).map(|_| fetch(&breaker, get(URL)))).await;
        let client = IdentityRetryLayer::new()
            .defaults(Retries::new().max_attempts(2).wait_when_open(secs(wait)))
            .layer(breaker);
        for result in join_all((0..200).map(|_| tokio::spawn(fetch(&client, get(URL))))).await {
            assert_eq!(
                result.unwrap().err().map(|error| error.kind()),
                (!delivered).then_some(ErrorKind::RouteUnavailable)
            );
        }
        assert_within(
            since(start),
            if delivered { 60.0 } else { 0.0 },
            wait.min(62.0) + 0.2,
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_from_before_a_route_opened_does_not_reopen_it_once_it_has_closed() {
    let site = Mock::script([Reply::status(503).after(100.0), Reply::status(503)]);
    let settings = Breaker::new().failures_in_a_row(1).probes(1);
    let client = CircuitBreakerLayer::new().defaults(settings).layer(site);
    let slow = tokio::spawn(fetch(&client, get(URL)));
    for (wait, passes) in [(1.0, true), (0.0, false), (31.0, true)] {
        sleep(secs(wait)).await;
        assert_eq!(fetch(&client, get(URL)).await.is_ok(), passes);
    }
    assert_eq!(slow.await.unwrap().unwrap().status(), 503);
    assert_eq!(fetch(&client, get(URL)).await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_route_is_in_use_while_requests_leave_a_long_queue_for_it() {
    let client = ServiceBuilder::new()
        .layer(IdentityRetryLayer::new().defaults(Retries::new().max_attempts(1)))
        .layer(HostLimitLayer::new().defaults(Limit::new().rate(0.01)))
        .layer(CircuitBreakerLayer::new())
        .service(Mock::always(Reply::status(503)));
    join_all((0..9).map(|_| fetch(&client, get(URL)))).await;
    sleep(secs(100.0)).await;
    let events = Events::capture();
    fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(events.named("route_changed").len(), 1);
}

/// Crawls `count` URLs with all the layers, 1,000 at a time. Returns how each ended.
async fn crawl(site: &Mock, config: &str, lease: Lease, count: usize) -> Vec<Option<ErrorKind>> {
    use futures_util::StreamExt;

    let config = Config::from_toml(&format!("[defaults]\n{config}")).unwrap();
    let client = EgressLayer::new(gateway())
        .config(&config)
        .layer(site.clone());
    let send = |n| tokio::spawn(fetch(&client, leased(&format!("{URL}{n}"), lease.clone())));
    let results = futures_util::stream::iter(0..count)
        .map(send)
        .buffer_unordered(1000);
    let kinds = results.map(|result| result.unwrap().err().map(|error| error.kind()));
    kinds.collect().await
}

#[tokio::test(start_paused = true)]
async fn one_exit_that_resets_many_requests_at_once_opens_no_route() {
    let first_exit = SessionId::new("s", 0).to_string();
    let site = Mock::new(
        move |hit| match hit.number >= 40 && hit.exit() == first_exit {
            true => Reply::reset().after(0.1),
            false => Reply::page().after(0.1),
        },
    );
    let ends = crawl(&site, "concurrency = 16", Lease::sticky("s"), 200).await;
    assert_eq!(ends, [None; 200]);
    assert_eq!(exits(&site.hits()).into_iter().max(), Some(1));
}

#[tokio::test(start_paused = true)]
async fn dead_links_prove_that_a_route_works() {
    fastrand::seed(18);
    let mut dice = fastrand::Rng::with_seed(18);
    let site = Mock::new(move |hit| {
        let is_dead = hit.path.ends_with(['0', '2', '4', '6', '8']);
        match (dice.u8(..5), is_dead) {
            (0, _) => Reply::status(403),
            (_, true) => Reply::status(404),
            (_, false) => Reply::page(),
        }
        .after(0.1)
    });
    let ends = crawl(&site.without_log(), "", Lease::rotating(), 10_000).await;
    assert!(!ends.contains(&Some(ErrorKind::RouteUnavailable)));
    assert!(ends.iter().filter(|end| end.is_none()).count() >= 4950);
}

#[tokio::test(start_paused = true)]
async fn the_breaker_alone_hears_from_slow_pages_before_it_opens() {
    let client = client(Breaker::new());
    let paths = ["200-1"; 100].into_iter().chain(["500"; 15]);
    let sent: Vec<_> = paths
        .map(|path| tokio::spawn(passes(&client, path)))
        .collect();
    sleep(secs(0.5)).await;
    let start = Instant::now();
    assert!(passes(&client, "200").await);
    assert_eq!(since(start), 0.5);
    assert!(join_all(sent).await.into_iter().all(Result::unwrap));
}

#[tokio::test(start_paused = true)]
async fn a_route_that_fails_beside_a_healthy_one_opens_and_slows_nobody() {
    let site = Mock::new(|hit| match hit.flag("country") {
        Some("de") if hit.number > 100 => Reply::status(503).after(0.01),
        _ => Reply::page().after(0.1),
    });
    let client = EgressLayer::new(gateway())
        .retry(impatient())
        .layer(site.clone());
    let start = Instant::now();
    let send = |n: usize| {
        let lease = Lease::rotating().country(["de", "us"][n % 2]);
        tokio::spawn(fetch(&client, leased(&format!("{URL}{n}"), lease)))
    };
    let results = join_all((0..2000).map(send).collect::<Vec<_>>()).await;
    assert!(
        results
            .iter()
            .skip(1)
            .step_by(2)
            .all(|us| us.as_ref().unwrap().is_ok())
    );
    assert_within(since(start), 13.0, 15.0);
    assert!(site.count() <= 1000 + 50 + 25, "{}", site.count());
}

#[tokio::test]
async fn replies_that_can_never_be_read_count_against_no_route() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            assert!(socket.read(&mut [0; 1024]).await.unwrap() > 0);
            socket
                .write_all(b"HTTP/1.1 two hundred\r\n\r\n")
                .await
                .unwrap();
        }
    });
    let executor = hyper_util::rt::TokioExecutor::new();
    let stock = hyper_util::client::legacy::Client::builder(executor).build_http();
    let bad_head = CircuitBreakerLayer::new().layer(stock);
    let not_gzip = Mock::always(Reply::page().header("content-encoding", "gzip"));
    let retry = IdentityRetryLayer::new().defaults(Retries::new().max_attempts(1));
    let bad_body = EgressLayer::new(gateway()).retry(retry).layer(not_gzip);
    for n in 0..30 {
        let request = || get(&format!("{url}{n}"));
        for result in [
            fetch(&bad_head, request()).await,
            fetch(&bad_body, request()).await,
        ] {
            let error = result.unwrap_err();
            assert_eq!(error.verdict().scope(), Scope::Request, "{error}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_that_is_down_from_the_start_does_not_slow_the_hosts_other_route() {
    let site = Mock::new(|hit| match hit.flag("country") {
        Some("de") => Reply::status(503).after(0.01),
        _ => Reply::page().after(0.05),
    });
    // As on several threads, refusals are judged while the others still hold their slots.
    let client = ServiceBuilder::new()
        .layer(IdentityRetryLayer::new())
        .layer(HostLimitLayer::new())
        .then(async |result: Result<_, Error>| {
            sleep(secs(0.001)).await;
            result
        })
        .layer(CircuitBreakerLayer::new())
        .layer(ClassifyLayer::new())
        .layer(auth())
        .service(site);
    let send = |(n, country)| {
        let request = leased(&format!("{URL}{n}"), Lease::rotating().country(country));
        tokio::spawn(fetch(&client, request))
    };
    let countries = ["de"; 100].into_iter().chain(["us"; 200]);
    let mut tasks: Vec<_> = countries.enumerate().map(send).collect();

    let start = Instant::now();
    for task in tasks.split_off(100) {
        task.await.unwrap().unwrap();
    }
    // Alone, they take 1.3 s. A new host that only refuses is held back for a second.
    assert_within(since(start), 1.3, 3.0);
}
