//! What a layer does beside others, and beside layers of a user's own.

use tower::{service_fn, util::BoxCloneSyncService};
use tower_egress::canary::Canary;

use crate::{
    prelude::*,
    support::exits::{Exit, Exits},
};

#[tokio::test(start_paused = true)]
async fn an_answer_from_below_the_limiter_does_not_end_dialling_ahead() {
    let site = Mock::always(Reply::page().after(0.25));
    let through = auth().layer(Exits::new(&site, |_| Exit::after(1.0)).transport());
    let cache = service_fn(move |request: Req| {
        let through = through.clone();
        async move {
            if request.uri().path() == "/cached" {
                return Ok(Response::new(Full::<Bytes>::default()));
            }
            Ok::<_, Error>(fetch(&through, request).await?.map(Full::new))
        }
    });
    let client = HostLimitLayer::new().layer(cache);
    fetch(&client, get(&format!("{URL}cached"))).await.unwrap();
    let start = Instant::now();
    let results = join_all((0..320).map(|_| fetch(&client, get(URL)))).await;
    assert!(results.iter().all(Result::is_ok));
    // With a dial in each slot, they would take 50 s.
    assert_within(since(start), 10.0, 15.0);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_breaks_its_promise_gets_its_slots_first_again() {
    let site = Mock::always(Reply::page().after(1.0));
    let sender = site.clone();
    let forgetful = service_fn(move |mut request: Req| {
        Attempt::of(&mut request).defer_slots(true);
        sender.clone().oneshot(request)
    });
    let client = HostLimitLayer::new().layer(forgetful);
    join_all((0..200).map(|_| fetch(&client, get(URL)))).await;
    let hits = site.hits();
    assert!(hits[100..].iter().all(|hit| hit.others_open < 8));
}

#[tokio::test(start_paused = true)]
async fn max_connections_holds_for_a_second_transport_of_one_layer() {
    let layer = GatewayAuthLayer::new(gateway().max_connections(2));
    let exits = Exits::new(&Mock::script([]), |_| Exit::after(0.0));
    let keeping = layer.layer(exits.transport());
    fetch(&keeping, leased(URL, Lease::sticky("s")))
        .await
        .unwrap();

    let site = Mock::always(Reply::page().after(1.0));
    let other = layer.layer(site.clone());
    join_all((0..10).map(|_| fetch(&other, leased(URL, Lease::sticky("t"))))).await;
    assert_eq!((site.count(), site.peak()), (10, 2));
}

fn overrule<B>(mut response: Response<B>) -> Response<B> {
    let class = match response.status() {
        StatusCode::FORBIDDEN => Class::Ok,
        _ => Class::Terminal,
    };
    let verdict = Verdict::new(class, Party::Site, "house rule");
    response.extensions_mut().insert(verdict);
    response
}

#[tokio::test(start_paused = true)]
async fn a_verdict_that_is_overruled_above_the_classifier_counts_against_nothing() {
    let site = Mock::always(Reply::status(403));
    let client = ServiceBuilder::new()
        .layer(IdentityRetryLayer::new())
        .layer(HostLimitLayer::new())
        .layer(CircuitBreakerLayer::new())
        .map_response(overrule)
        .layer(ClassifyLayer::new())
        .layer(auth())
        .service(site.clone());
    let start = Instant::now();
    for _ in 0..50 {
        fetch(&client, leased(URL, Lease::sticky("s")))
            .await
            .unwrap();
    }
    assert_eq!((exits(&site.hits()), since(start)), (vec![0; 50], 0.0));
}

#[tokio::test(start_paused = true)]
async fn a_verdict_from_below_the_classifier_stands() {
    let site = Mock::script([Reply::status(403), Reply::page()]);
    let transport = ServiceBuilder::new().map_response(overrule).service(site);
    let client = EgressLayer::new(gateway()).layer(transport);
    assert_eq!(fetch(&client, get(URL)).await.unwrap().status(), 403);
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(error.verdict().rule(), "house rule");
}

#[tokio::test(start_paused = true)]
async fn a_blocked_session_is_retired_with_no_other_layer() {
    let site = Mock::script([Reply::page(), Reply::status(403)]);
    let client = auth().layer(site.clone());
    for _ in 0..3 {
        fetch(&client, leased(URL, Lease::sticky("s")))
            .await
            .unwrap();
    }
    assert_eq!(exits(&site.hits()), [0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_sticky_canary_does_not_wait_for_a_gateway_that_refuses() {
    let exits = Exits::new(&Mock::script([]), |connect| match connect.number {
        0 => Exit::after(0.0),
        _ => Exit::after(0.1).status(407),
    });
    let client = EgressLayer::new(gateway()).layer(exits.transport());
    fetch(&client, leased(URL, Lease::sticky("s")))
        .await
        .unwrap();
    fetch(&client, get(URL)).await.unwrap_err();

    let dials = exits.dials();
    let canary = Canary::new(client.clone(), client);
    let request = Request::get(URL).extension(Lease::sticky("canary"));
    canary.check(request.body(()).unwrap()).await.unwrap();
    let is_canarys = |it: &&crate::support::exits::Connect| it.session().is_some();
    assert!(exits.connects()[dials..].iter().filter(is_canarys).count() > 0);
}

#[tokio::test(start_paused = true)]
async fn a_flows_ttl_does_not_run_while_its_first_step_waits_for_the_gateway() {
    let site = Mock::new(|hit| Reply::page().after(if hit.path == "/slow" { 20.0 } else { 0.0 }));
    let exits = Exits::new(&site, |_| Exit::after(0.0));
    let layer = || EgressLayer::new(gateway().max_connections(1));
    for client in [
        BoxCloneSyncService::new(layer().layer(site.clone())),
        BoxCloneSyncService::new(layer().layer(exits.transport())),
    ] {
        let client = &client;
        fetch(client, leased(URL, Lease::sticky("old")))
            .await
            .unwrap();
        tokio::spawn(fetch(client, get("https://www.sites.test/slow")));
        sleep(secs(1.0)).await;
        let mut runs = 0;
        let steps = flow(Lease::sticky("s").ttl(secs(10.0)), |lease| {
            runs += 1;
            fetch(client, leased(URL, lease))
        });
        steps.await.unwrap();
        assert_eq!(runs, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_waits_for_a_proven_session_holds_no_slot() {
    let site = Mock::script([Reply::page(), Reply::page().after(5.0), Reply::status(403)]);
    let config = Config::from_toml("[defaults]\nconcurrency = 2\nbackoff = '0s'").unwrap();
    let client = EgressLayer::new(gateway()).config(&config).layer(site);
    let pooled = || fetch(&client, leased(URL, Lease::pooled("p")));
    pooled().await.unwrap();
    tokio::spawn(pooled());
    tokio::spawn(pooled());
    sleep(secs(0.5)).await;

    let start = Instant::now();
    fetch(&client, get(URL)).await.unwrap();
    assert_eq!(since(start), 0.0);
}
