use crate::{prelude::*, retry::stack};

/// Three steps. The first sets a cookie, which the others send back.
async fn listing<S, B>(
    client: &S,
    lease: Lease,
    first: fn() -> Req,
    think: f64,
) -> Result<(), Error>
where
    S: Service<Req, Response = Response<B>, Error = Error> + Clone,
    B: http_body::Body<Error = Error>,
{
    flow(lease, |lease| async move {
        let mut cookie = None;
        for step in 1..=3 {
            let mut request = if step == 1 {
                first()
            } else {
                get(&format!("{URL}{step}"))
            };
            request.extensions_mut().insert(lease.clone());
            request
                .headers_mut()
                .extend(cookie.clone().map(|value| (http::header::COOKIE, value)));
            cookie = cookie.or(fetch(client, request)
                .await?
                .headers()
                .get("set-cookie")
                .cloned());
            sleep(secs(think)).await;
        }
        Ok(())
    })
    .await
}

fn open() -> Req {
    get(&format!("{URL}1"))
}

fn site(mut answer: impl FnMut(&Hit) -> Reply + Send + 'static) -> Mock {
    Mock::new(move |hit| answer(hit).header("set-cookie", hit.exit()))
}

fn steps(site: &Mock) -> String {
    site.hits().iter().map(|hit| &hit.path[1..]).collect()
}

#[tokio::test(start_paused = true)]
async fn a_block_starts_the_flow_again_on_a_new_exit_and_no_cookie_crosses() {
    for lease in [Lease::sticky("cart"), Lease::rotating()] {
        let site = site(script([Reply::page(), Reply::ok("WALL")]));
        listing(
            &stack(Retries::new(), Limit::new(), &site),
            lease,
            open,
            0.0,
        )
        .await
        .unwrap();
        assert_eq!(
            (steps(&site), exits(&site.hits())),
            ("12123".into(), vec![0, 0, 1, 1, 1])
        );
        for hit in site.hits() {
            assert_eq!(
                hit.headers
                    .get("cookie")
                    .map(|c| c.to_str().unwrap().to_owned()),
                (hit.path != "/1").then(|| hit.exit())
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_ttl_that_lapses_starts_the_flow_again() {
    let site = site(script([]));
    let (client, lease) = (
        stack(Retries::new(), Limit::new(), &site),
        Lease::sticky("s").ttl(secs(60.0)),
    );
    // The gateway's clock for this exit starts here, before the flow does.
    fetch(&client, leased(&format!("{URL}0"), lease.clone()))
        .await
        .unwrap();
    sleep(secs(45.0)).await;
    listing(&client, lease, open, 10.0).await.unwrap();
    assert_eq!(
        (steps(&site), exits(&site.hits())),
        ("01123".into(), vec![0, 0, 1, 1, 1])
    );
}

#[tokio::test(start_paused = true)]
async fn steps_and_restarts_share_one_cap_and_the_budget() {
    let (ok, down, blocked) = (Reply::page, || Reply::status(503), || Reply::status(403));
    let site = site(script([
        down(),
        ok(),
        blocked(),
        ok(),
        down(),
        ok(),
        blocked(),
    ]));
    let error = listing(
        &stack(Retries::new(), Limit::new(), &site),
        Lease::sticky("s"),
        open,
        0.0,
    )
    .await
    .unwrap_err();
    assert_eq!(
        (error.reason(), steps(&site)),
        (Some(Reason::Attempts), "1121223".into())
    );

    let (site, poor) = (Mock::always(blocked()), Retries::new().reserve(1));
    let error = listing(
        &stack(poor, Limit::new(), &site),
        Lease::sticky("s"),
        open,
        0.0,
    )
    .await
    .unwrap_err();
    assert_eq!((error.reason(), site.count()), (Some(Reason::Budget), 2));
}

#[tokio::test(start_paused = true)]
async fn an_applied_post_stops_a_restart_unless_it_is_marked() {
    let order: fn() -> Req = || post(&format!("{URL}1"), "");
    let login: fn() -> Req = || {
        Request::post(format!("{URL}1"))
            .extension(Repeatable::new())
            .body(Full::default())
            .unwrap()
    };
    for (first, reason, expected) in [
        (order, Some(Reason::UnsafeToRepeat), "12"),
        (login, None, "12123"),
    ] {
        let site = site(script([Reply::page(), Reply::status(403)]));
        let result = listing(
            &stack(Retries::new(), Limit::new(), &site),
            Lease::sticky("s"),
            first,
            0.0,
        )
        .await;
        assert_eq!(
            (result.err().and_then(|error| error.reason()), steps(&site)),
            (reason, expected.into())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn steps_that_are_blocked_together_cost_one_restart() {
    let site = Mock::new(|hit| {
        if hit.number < 5 {
            Reply::status(403).after(0.1)
        } else {
            Reply::page()
        }
    });
    let client = &stack(Retries::new().max_attempts(2), Limit::new(), &site);
    let pages = flow(Lease::sticky("s"), |lease| async move {
        join_all((0..5).map(|_| fetch(client, leased(URL, lease.clone()))))
            .await
            .into_iter()
            .collect::<Result<Vec<_>, _>>()
    });
    assert_eq!((pages.await.unwrap().len(), site.count()), (5, 10));
}

#[tokio::test(start_paused = true)]
async fn a_started_flow_ends_within_its_ttl_behind_5000_requests() {
    let site = site(|_| Reply::page().after(1.0));
    let (client, start) = (stack(Retries::new(), Limit::new(), &site), Instant::now());
    let flowing = client.clone();
    let flowing = tokio::spawn(async move {
        listing(&flowing, Lease::sticky("s").ttl(secs(60.0)), open, 0.0).await
    });
    tokio::task::yield_now().await;
    let _queue: Vec<_> = (0..5000)
        .map(|_| tokio::spawn(fetch(&client, get(URL))))
        .collect();
    flowing.await.unwrap().unwrap();
    assert_within(since(start), 3.0, 6.0);
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_was_refused_does_not_start_its_sessions_ttl() {
    let site = Mock::script([]);
    let client = EgressLayer::new(gateway()).layer(site.clone());
    let bad = Lease::sticky("s").country("nowhere");
    fetch(&client, leased(URL, bad)).await.unwrap_err();
    sleep(secs(500.0)).await;
    fetch(&client, leased(URL, Lease::sticky("s")))
        .await
        .unwrap();
    sleep(secs(200.0)).await;
    // The gateway lets go of the exit between the two steps, so the flow must start again.
    flow(Lease::sticky("s"), async |lease| {
        fetch(&client, leased(URL, lease.clone())).await?;
        sleep(secs(450.0)).await;
        fetch(&client, leased(URL, lease)).await
    })
    .await
    .unwrap();
    assert_eq!(site.count(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_flow_on_a_dead_exit_makes_its_last_attempt_on_a_new_one() {
    let site = site(script(vec![Reply::reset(); 3]));
    let client = stack(Retries::new(), Limit::new(), &site);
    let result = listing(&client, Lease::sticky("s"), open, 0.0).await;
    assert_eq!(
        (steps(&site), exits(&site.hits())),
        ("111123".into(), vec![0, 0, 0, 1, 1, 1])
    );
    result.unwrap();

    let dead = Mock::always(Reply::reset());
    let client = stack(Retries::new(), Limit::new(), &dead);
    let result = listing(&client, Lease::sticky("s"), open, 0.0).await;
    assert_eq!(
        (result.unwrap_err().reason(), exits(&dead.hits())),
        (Some(Reason::Attempts), vec![0, 0, 0, 1])
    );
}

#[tokio::test(start_paused = true)]
async fn an_idempotency_key_allows_a_steps_retry_but_no_restart() {
    let order = || {
        Request::post(format!("{URL}1"))
            .header("idempotency-key", "made inside the closure")
            .body(Full::default())
            .unwrap()
    };
    let site = site(script([
        Reply::status(500),
        Reply::page(),
        Reply::status(403),
    ]));
    let client = stack(Retries::new(), Limit::new(), &site);
    let result = listing(&client, Lease::sticky("s"), order, 0.0).await;
    assert_eq!(
        (result.err().and_then(|error| error.reason()), steps(&site)),
        (Some(Reason::UnsafeToRepeat), "112".into())
    );
}
