//! Redirects and tracing, in the whole stack.

use crate::prelude::*;

fn to(status: u16, location: &str) -> Reply {
    Reply::status(status).header("location", location)
}

#[tokio::test(start_paused = true)]
async fn a_redirect_to_another_host_keeps_the_lease_and_drops_the_secrets() {
    let site = Mock::script([
        to(302, "https://www.shop.test/"),
        Reply::ok("no rule of the host's"),
    ]);
    let request = Request::get(URL)
        .header("cookie", "a=1")
        .header("host", "shop.test");
    let request = request
        .extension(Lease::sticky("s").country("de"))
        .extension(Rules::new().require("<article"));
    let page = fetch(
        &EgressLayer::new(gateway()).layer(site.clone()),
        request.body(Full::<Bytes>::default()).unwrap(),
    )
    .await;
    assert_eq!(page.unwrap().body(), PAGE);
    let hits = site.hits();
    assert_eq!(
        (&*hits[1].host, &hits[1].username),
        ("www.shop.test", &hits[0].username)
    );
    assert!(!hits[1].headers.contains_key("cookie") && !hits[1].headers.contains_key("host"));
}

#[tokio::test(start_paused = true)]
async fn a_307_keeps_the_body_and_a_loop_is_an_error() {
    let site = Mock::script([to(307, "/a"), to(308, "/b"), to(303, "/c")]);
    fetch(
        &EgressLayer::new(gateway()).layer(site.clone()),
        post(URL, "x=1"),
    )
    .await
    .unwrap();
    assert_eq!(
        site.hits().iter().map(|hit| &hit.body).collect::<Vec<_>>(),
        ["x=1", "x=1", "x=1", ""]
    );

    let site = Mock::always(to(302, "/"));
    let error = fetch(&EgressLayer::new(gateway()).layer(site.clone()), get(URL))
        .await
        .unwrap_err();
    assert_eq!(
        (
            error.kind(),
            error.to_string().contains("loop"),
            site.count()
        ),
        (ErrorKind::Terminal, true, 11)
    );
}

#[tokio::test(start_paused = true)]
async fn each_event_is_inside_the_requests_span_with_its_fields() {
    let events = Events::capture();
    let site = Mock::new(|hit| match hit.number {
        0 => Reply::rate("2"),
        _ => Reply::status(403),
    });
    let breaker = CircuitBreakerLayer::new().defaults(Breaker::new().failures_in_a_row(1));
    let client = EgressLayer::new(gateway()).breaker(breaker).layer(site);
    let send = |path| {
        fetch(
            &client,
            leased(&format!("{URL}{path}"), Lease::sticky("s").country("de")),
        )
    };
    let error = send("a").await.unwrap_err();
    // Only a first attempt's refusal counts against the route.
    send("b").await.unwrap_err();
    for (event, fields) in [
        (
            "retry",
            "host=shop.test attempt=1 class=rate status=429 rule=\"status\" wait_ms=2",
        ),
        ("host_paused", "host=shop.test wait_ms=2000"),
        ("host_slowed", "host=shop.test pace="),
        (
            "session_retired",
            "generation=0 cause=the site answered 403",
        ),
        (
            "route_changed",
            "host=shop.test country=\"de\" from=healthy state=open cause=",
        ),
    ] {
        let lines = events.named(event);
        let line = lines.first().expect(event);
        assert!(
            line.contains(fields) && line.contains("request{method=GET uri=https://shop.test/"),
            "{line}"
        );
    }
    assert!(
        events
            .text()
            .contains(&format!("classification={}: {error}", error.kind()))
    );
}

#[tokio::test(start_paused = true)]
async fn below_the_retries_a_challenge_with_status_200_is_traced_as_a_failure() {
    let events = Events::capture();
    let client = ServiceBuilder::new()
        .layer(IdentityRetryLayer::new().defaults(Retries::new().inner_rotates(true)))
        .layer(trace::layer())
        .layer(ClassifyLayer::new().defaults(Rules::new().reject("WALL")))
        .service(Mock::script([Reply::ok("WALL")]));
    fetch(&client, get(URL)).await.unwrap();
    assert_eq!(
        events.text().matches("started processing request").count(),
        2
    );
    assert_eq!(
        events
            .text()
            .matches("classification=identity: the site answered 200")
            .count(),
        1
    );
}

#[tokio::test(start_paused = true)]
async fn a_post_that_was_redirected_counts_as_sent_whatever_the_next_hop_does() {
    let client = EgressLayer::new(gateway()).layer(Mock::script([
        Reply::rate("3600"),
        Reply::rate("3600"),
        to(303, "https://paused.test/"),
    ]));
    fetch(&client, get("https://paused.test/"))
        .await
        .unwrap_err();
    let error = fetch(&client, post(URL, "x=1")).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.verdict().may_have_been_sent()),
        (ErrorKind::Overloaded, true)
    );
}

#[tokio::test]
async fn with_no_hops_allowed_a_redirect_is_the_response() {
    let site = Mock::always(to(302, "/home").header("set-cookie", "a=1"));
    let layer = EgressLayer::new(gateway()).redirect(redirect::RedirectPolicy::new().max_hops(0));
    let response = fetch(&layer.layer(site), post(URL, "login")).await.unwrap();
    assert_eq!(response.headers()["set-cookie"], "a=1");
}

#[tokio::test(start_paused = true)]
async fn a_config_keeps_what_was_set_in_code_and_reaches_a_later_dead_letter_layer() {
    let config = Config::from_toml("[defaults]\nmax_attempts = 2\nreplay_after = \"0s\"").unwrap();
    let rules = Rules::new().validate(|_, _| Err(Rejection::retry("never good")));
    let egress =
        || EgressLayer::new(gateway()).classify(ClassifyLayer::new().defaults(rules.clone()));
    let queues = [DeadLetterQueue::memory(), DeadLetterQueue::memory()];
    let layers = [
        egress()
            .config(&config)
            .dead_letter(DeadLetterLayer::new(&queues[0])),
        egress()
            .dead_letter(DeadLetterLayer::new(&queues[1]))
            .config(&config),
    ];
    for (layer, queue) in layers.iter().zip(&queues) {
        let error = fetch(&layer.layer(Mock::script([])), get(URL))
            .await
            .unwrap_err();
        assert_eq!(
            (error.attempts().len(), error.verdict().rule()),
            (2, "never good")
        );
        assert!(queue.replay().next().await.unwrap().is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_transport_of_your_own_can_report_a_refusal_and_an_odd_encoding() {
    let transport = tower::service_fn(async |mut request: Req| {
        if Credentials::take(&mut request).unwrap().session().is_some() {
            let status = http::StatusCode::PAYMENT_REQUIRED;
            return Err(Error::connect_refused(status, http::HeaderMap::new()));
        }
        let body = Full::<Bytes>::from(zstd::encode_all(PAGE.as_bytes(), 0).unwrap());
        let response = Response::builder().header("content-encoding", "ZSTD");
        Ok(normalize_encoding(response.body(body).unwrap()))
    });
    let client = EgressLayer::new(gateway()).layer(transport);
    assert_eq!(fetch(&client, get(URL)).await.unwrap().body(), PAGE);
    let error = fetch(&client, leased(URL, Lease::sticky("s")))
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.attempts().len()),
        (ErrorKind::Gateway, 1)
    );
}
