//! Memory, sockets and tasks stay bounded as hosts and sessions come and go.
//!
//! These read process-wide counters, so they are one test, in a binary of their own.

mod support;

use support::{Mock, Reply, TestGateway, eventually, fetch, get, leased, secs, usage};
use tower::Layer;
use tower_egress::{
    Breaker, CircuitBreakerLayer, EgressLayer, ErrorKind, Gateway, GatewayAuthLayer, Lease,
    Profile, Retries, Site,
};

#[global_allocator]
static ALLOCATOR: usage::Allocator = usage::ALLOCATOR;

async fn a_million_hosts_are_bounded_and_no_pause_or_open_route_is_forgotten() {
    let site = Mock::new(|hit| match &*hit.host {
        "paused.test" => Reply::rate("3600"),
        "open.test" => Reply::status(503),
        _ => Reply::page(),
    });
    let breaker = CircuitBreakerLayer::new().defaults(Breaker::new().failures_in_a_row(1));
    let layer = EgressLayer::new(Gateway::new("http://127.0.0.1:1", "acme", "x").unwrap())
        .breaker(breaker)
        .defaults(Site::new().retries(Retries::new().wait_when_open(secs(0.0))));
    let client = layer.layer(site.without_log());
    let kind = async |url| fetch(&client, get(url)).await.unwrap_err().kind();
    kind("https://open.test/").await;
    kind("https://paused.test/").await;

    let before = usage::heap();
    for n in 0..1_000_000 {
        fetch(&client, get(&format!("https://h{n}.test/")))
            .await
            .unwrap();
        assert!(usage::heap() - before < 48e6, "at {n} hosts");
    }
    assert_eq!(kind("https://paused.test/").await, ErrorKind::Overloaded);
    assert_eq!(
        kind("https://open.test/").await,
        ErrorKind::RouteUnavailable
    );
    assert_eq!(layer.snapshot().routes().len(), 501);
}

async fn pools_and_their_jars_are_bounded_over_many_hosts() {
    let site = Mock::always(Reply::page().header("set-cookie", "a=1")).without_log();
    let auth = GatewayAuthLayer::new(Gateway::new("http://127.0.0.1:1", "acme", "x").unwrap());
    let client = auth.defaults(Profile::new().cookies(true)).layer(site);
    let before = usage::heap();
    for n in 0..100_000 {
        let request = leased(&format!("https://h{n}.test/"), Lease::pooled("p"));
        fetch(&client, request).await.unwrap();
        assert!(usage::heap() - before < 60e6, "at {n} pools");
    }
}

async fn a_hundred_thousand_sessions_stay_under_the_bound() {
    let server = TestGateway::start(|_| Reply::page()).without_log();
    let client = EgressLayer::new(server.login()).layer(server.transport().idle_timeout(secs(2.0)));
    let (heap, tasks) = (usage::heap(), usage::tasks());
    for n in 0..100_000 {
        fetch(
            &client,
            leased("http://shop.test/", Lease::sticky(n.to_string())),
        )
        .await
        .unwrap();
        // The gateway is in this process, so tasks and memory count both ends of each socket.
        assert!(
            server.open_connections() <= 520 && usage::tasks() <= tasks + 1100,
            "at {n} sessions"
        );
        assert!(usage::heap() - heap < 40e6, "at {n} sessions");
    }
    eventually("all is swept", || {
        server.open_connections() == 0 && usage::tasks() == tasks
    })
    .await;
}

#[test]
#[ignore = "slow; .ci/simulate runs it, optimised"]
fn growth_is_bounded() {
    let runtime = |paused| {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .start_paused(paused)
            .build()
            .unwrap()
    };
    runtime(true).block_on(a_million_hosts_are_bounded_and_no_pause_or_open_route_is_forgotten());
    runtime(true).block_on(pools_and_their_jars_are_bounded_over_many_hosts());
    runtime(false).block_on(a_hundred_thousand_sessions_stay_under_the_bound());
}
