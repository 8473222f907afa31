use futures_util::FutureExt;

use crate::prelude::*;

/// The path says what the site does: a status, and perhaps seconds of delay after a dash.
fn site() -> Mock {
    Mock::new(|hit| {
        let (status, delay) = hit.path[1..]
            .split_once('-')
            .unwrap_or((&hit.path[1..], "0"));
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
    fetch(client, get(&format!("{URL}{path}"))).map(|result| result.is_ok())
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
async fn a_route_is_degraded_under_70_percent_and_opens_under_50() {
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
        count_passing(&client(Breaker::new()), &["200", "503", "503"], 500).await,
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
    let client = client(Breaker::new());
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
    sleep(secs(12.0)).await;
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.retry_after()),
        (ErrorKind::RouteUnavailable, Some(secs(18.0)))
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
    assert_eq!(crowd("404-1").await, 1);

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
    assert_eq!(crowd("404-1").await, 1, "after a panic");

    let _hung = tokio::spawn(passes(&client, "200-9999"));
    sleep(secs(59.0)).await;
    assert_eq!(crowd("404-1").await, 0);
    sleep(secs(1.1)).await;
    assert_eq!(crowd("404-1").await, 1, "after a hang");
}

#[tokio::test(start_paused = true)]
async fn results_from_before_the_trip_change_nothing() {
    for slow in ["503-20", "200-31"] {
        let client = client(Breaker::new());
        let stale: Vec<_> = (0..15)
            .map(|_| tokio::spawn(passes(&client, slow)))
            .collect();
        tokio::task::yield_now().await;
        count_passing(&client, &["503"], 10).await;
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
            leased(&format!("{URL}403"), Lease::sticky(name.to_string())),
        )
    };
    for n in 0..90 {
        blocked(n % 9).await.unwrap();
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
    for wait in [1.0, 31.0] {
        sleep(secs(wait)).await;
        fetch(&client, get(URL)).await.unwrap();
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
