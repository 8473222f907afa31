use tower_egress::canary::{Canary, Diagnosis};

use crate::prelude::*;

#[tokio::test]
async fn one_call_tells_the_four_cases_apart_even_on_an_open_route() {
    let mut server = TestGateway::start(|hit| match (&*hit.path, hit.flag("country")) {
        ("/down", _) | ("/picky", Some("de")) => Reply::status(503),
        _ => Reply::page(),
    });
    let queue = DeadLetterQueue::memory();
    let breaker = CircuitBreakerLayer::new().defaults(Breaker::new().failures_in_a_row(1));
    let retry = impatient().defaults(Retries::new().backoff(Duration::ZERO));
    let layer = EgressLayer::new(server.login())
        .breaker(breaker)
        .retry(retry)
        .dead_letter(DeadLetterLayer::new(&queue));
    let (client, german) = (
        layer.layer(server.transport()),
        Lease::rotating().country("de"),
    );
    let is_open = async || {
        fetch(&client, leased(&format!("{URL}down"), german.clone()))
            .await
            .unwrap_err()
            .kind()
            == ErrorKind::RouteUnavailable
    };
    assert!(is_open().await);

    let canary = Canary::new(client.clone(), client.clone())
        .reference_lease(Lease::rotating().country("us"));
    let check = async |path| {
        canary
            .check(leased(&format!("{URL}{path}"), german.clone()).map(drop))
            .await
            .unwrap()
            .diagnosis()
    };
    assert_eq!(check("").await, Diagnosis::Healthy);
    assert_eq!(check("picky").await, Diagnosis::RouteDegraded);
    assert_eq!(check("down").await, Diagnosis::TargetDown);
    assert_eq!(server.count(), 1 + 1 + 2 + 2, "a canary is not retried");
    server.set_password("another");
    assert_eq!(check("").await, Diagnosis::GatewayDown);
    server.stop().await;
    assert_eq!(check("").await, Diagnosis::GatewayDown);

    assert_eq!((is_open().await, queue.len().await.unwrap()), (true, 1));
    let error = canary
        .check(leased(URL, Lease::rotating().country("uk")).map(drop))
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
}

#[tokio::test(start_paused = true)]
async fn both_fetches_have_the_requests_rules_and_only_the_first_its_lease() {
    let site = Mock::script([Reply::status(403), Reply::ok("User-agent: *")]);
    let classify = ClassifyLayer::new().defaults(Rules::new().require("<article"));
    let client = EgressLayer::new(gateway())
        .classify(classify)
        .layer(site.clone());
    let request = Request::get(URL)
        .extension(Lease::rotating().country("de"))
        .extension(Rules::none());
    let canary = Canary::new(client.clone(), client);
    let report = canary
        .check::<Full<Bytes>, _, _>(request.body(()).unwrap())
        .await
        .unwrap();
    assert_eq!(report.diagnosis(), Diagnosis::RouteDegraded);
    let hits = site.hits();
    assert_eq!(
        [hits[0].flag("country"), hits[1].flag("country")],
        [Some("de"), None]
    );
}
