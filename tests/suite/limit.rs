use futures_util::FutureExt;

use crate::prelude::*;

fn limited(limit: Limit, site: &Mock) -> limit::HostLimit<Mock> {
    HostLimitLayer::new().defaults(limit).layer(site.clone())
}

async fn many(
    client: &limit::HostLimit<Mock>,
    count: usize,
) -> Vec<Result<Response<Bytes>, Error>> {
    let tasks: Vec<_> = (0..count)
        .map(|n| tokio::spawn(fetch(client, get(&format!("{URL}{n}")))))
        .collect();
    join_all(tasks)
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

#[tokio::test(start_paused = true)]
async fn hosts_compare_in_one_form_and_the_most_specific_setting_wins() {
    let layer = HostLimitLayer::new()
        .host("*.test", Limit::new().concurrency(5))
        .host("*.a.test", Limit::new().concurrency(3))
        .host("Shop.Test.", Limit::new().concurrency(2))
        .host("shop.test:8080", Limit::new().concurrency(1))
        .host("x.a.test", Limit::new().max_queue(99));
    for (urls, peak) in [
        (
            &[
                "https://SHOP.test:443/",
                "http://shop.test.:80/",
                "https://u@shop.test/",
            ][..],
            2,
        ),
        (&["http://shop.test:8080/"], 1),
        (&["http://shop.test:81/"], 2),
        (&["https://x.a.test/"], 3),
        (&["https://a.test/"], 5),
        (&["https://x.a.test/", "https://y.a.test/"], 6),
        (&["https://contest/"], 8),
    ] {
        let site = Mock::always(Reply::page().after(1.0));
        let client = layer.layer(site.clone());
        join_all(
            urls.iter()
                .cycle()
                .take(24)
                .map(|url| fetch(&client, get(url))),
        )
        .await;
        assert_eq!(site.peak(), peak, "{urls:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_first_come_first_served_and_a_retry_keeps_its_place() {
    let site = Mock::new(|hit| {
        if hit.number == 0 {
            Reply::status(503)
        } else {
            Reply::page()
        }
        .after(1.0)
    });
    let retry = IdentityRetryLayer::new().defaults(Retries::new().backoff(secs(0.5)));
    let client = retry.layer(limited(Limit::new().concurrency(1), &site));
    join_all((0..5).map(|n| tokio::spawn(fetch(&client, get(&format!("{URL}{n}")))))).await;
    assert_eq!(
        site.hits()
            .iter()
            .map(|hit| &hit.path[1..])
            .collect::<String>(),
        "010234"
    );
}

#[tokio::test(start_paused = true)]
async fn waiting_holds_none_of_the_inner_services_capacity() {
    let site = Mock::script([Reply::rate("100")]);
    let client = HostLimitLayer::new().layer(tower::limit::ConcurrencyLimit::new(site, 1));
    let mut idle = vec![client.clone(); 100];
    join_all(
        idle.iter_mut()
            .map(|clone| ServiceExt::<Req>::ready(clone).map(drop)),
    )
    .await;
    fetch(&client, get(URL)).await.unwrap();
    let _waiting: Vec<_> = (0..1000)
        .map(|_| tokio::spawn(fetch(&client, get(URL))))
        .collect();
    sleep(secs(1.0)).await;
    timeout(Duration::ZERO, fetch(&client, get("https://other.test/")))
        .await
        .unwrap()
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_slot_lasts_to_the_last_byte_and_survives_any_drop() {
    // Each chunk takes longer than the grace of a body that nobody reads.
    let site = Mock::always(Reply::ok("a").chunk("b").after(1.0).drip(5.0));
    let client = limited(Limit::new().concurrency(2), &site);
    many(&client, 10).await;
    let mut dice = fastrand::Rng::with_seed(28);
    let dropped = (0..1000).map(|_| {
        let (start, lasts, request) = (
            secs(dice.f64() * 500.0),
            secs(dice.f64() * 15.0),
            fetch(&client, get(URL)),
        );
        tokio::spawn(sleep(start).then(move |()| timeout(lasts, request)))
    });
    join_all(dropped.collect::<Vec<_>>()).await;
    assert_eq!((site.peak(), site.open_requests()), (2, 0));
    let start = Instant::now();
    many(&client, 2).await;
    assert_eq!(since(start), 11.0);
}

#[tokio::test(start_paused = true)]
async fn collecting_responses_before_reading_any_does_not_hang() {
    let (client, start) = (limited(Limit::new(), &Mock::script([])), Instant::now());
    let responses = join_all((0..100).map(|_| client.clone().oneshot(get(URL)))).await;
    assert_within(since(start), 24.0, 24.1);
    for response in responses {
        assert_eq!(response.unwrap().collect().await.unwrap().to_bytes(), PAGE);
    }

    // A body that has been judged is in memory, and needs no grace.
    let (client, start) = (
        HostLimitLayer::new().layer(ClassifyLayer::new().layer(Mock::script([]))),
        Instant::now(),
    );
    let _responses = join_all((0..100).map(|_| client.clone().oneshot(get(URL)))).await;
    assert_eq!(since(start), 0.0);
}

#[tokio::test(start_paused = true)]
async fn a_rate_is_even_from_a_cold_start_and_after_idling() {
    for (burst, gaps) in [(1, [1.0, 1.0, 1.0]), (3, [0.0, 0.0, 1.0])] {
        let site = Mock::script([]);
        let client = limited(Limit::new().rate(1.0).burst(burst), &site);
        many(&client, 4).await;
        sleep(secs(120.0)).await;
        many(&client, 4).await;
        assert_eq!(site.gaps(), [&gaps[..], &[120.0], &gaps].concat());
    }
}

#[tokio::test(start_paused = true)]
async fn a_fast_rate_loses_nothing_to_the_timers_grain() {
    let (client, start) = (
        limited(Limit::new().rate(3000.0), &Mock::script([])),
        Instant::now(),
    );
    many(&client, 3001).await;
    assert_within(since(start), 1.0, 1.002);
}

#[tokio::test(start_paused = true)]
async fn time_in_the_queue_is_not_a_failure() {
    let site = Mock::always(Reply::page().after(1.0));
    let limit = HostLimitLayer::new().defaults(Limit::new().concurrency(1));
    let ours = limit.layer(
        ClassifyLayer::new()
            .defaults(Rules::new().timeout(secs(2.0)))
            .layer(site.clone()),
    );
    assert!(
        join_all((0..20).map(|_| fetch(&ours, get(URL))))
            .await
            .iter()
            .all(Result::is_ok)
    );
    let towers = limit.layer(tower::timeout::Timeout::new(site, secs(2.0)));
    assert!(
        join_all((0..20).map(|_| fetch(&towers, get(URL))))
            .await
            .iter()
            .all(Result::is_ok)
    );
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_429s_is_one_pause_and_one_step_for_one_host() {
    let events = Events::capture();
    let site = Mock::new(|hit| match hit.number {
        // A shorter pause never replaces a longer one.
        0..8 => Reply::rate(if hit.number == 3 { "10" } else { "2" }).after(0.1),
        _ => Reply::page(),
    });
    let (client, start) = (
        crate::retry::stack(Retries::new(), Limit::new(), &site),
        Instant::now(),
    );
    let all: Vec<_> = (0..12)
        .map(|_| tokio::spawn(fetch(&client, leased(URL, Lease::sticky("s")))))
        .collect();
    sleep(secs(1.0)).await;
    timeout(Duration::ZERO, fetch(&client, get("https://other.test/")))
        .await
        .unwrap()
        .unwrap();
    assert!(
        join_all(all)
            .await
            .into_iter()
            .all(|result| result.unwrap().is_ok())
    );

    let hits: Vec<_> = site
        .hits()
        .into_iter()
        .filter(|hit| hit.host == "shop.test")
        .collect();
    assert_within((hits[8].at - start).as_secs_f64(), 10.1, 10.11);
    assert_eq!(exits(&hits), [0; 20]);
    assert_eq!(
        (
            events.named("host_paused").len(),
            events.named("host_slowed").len()
        ),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn only_the_sites_rate_verdicts_pause_a_host() {
    let gateways = Reply::rate("60").header("x-squid-error", "1");
    for reply in [Reply::status(502).header("retry-after", "60"), gateways] {
        let site = Mock::script([reply]);
        let limit = HostLimitLayer::new().defaults(Limit::new().concurrency(1));
        let client = limit.layer(auth().layer(site.clone()));
        join_all([0, 1].map(|_| fetch(&client, get("http://shop.test/")))).await;
        assert_eq!(site.gaps(), [0.0]);
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_gateway_in_the_stack_every_answer_is_the_sites() {
    let site = Mock::script([Reply::rate("60").header("x-error-message", "slow down")]);
    let client = limited(Limit::new().concurrency(1), &site);
    join_all([0, 1].map(|_| fetch(&client, get("http://shop.test/")))).await;
    assert_eq!(site.gaps(), [60.0]);
}

#[tokio::test(start_paused = true)]
async fn a_very_long_pause_refuses_the_queue_and_holds_nothing() {
    let (site, start) = (
        Mock::script([Reply::rate("3600").after(1.0)]),
        Instant::now(),
    );
    let client = limited(Limit::new().concurrency(1), &site);
    for error in many(&client, 50)
        .await
        .into_iter()
        .skip(1)
        .map(Result::unwrap_err)
    {
        assert_eq!(
            (error.kind(), error.retry_after()),
            (ErrorKind::Overloaded, Some(secs(3600.0)))
        );
    }
    assert_eq!(since(start), 1.0);
    sleep(secs(299.0)).await;
    assert!(fetch(&client, get(URL)).await.is_err());
    sleep(secs(1.0)).await;
    assert!(fetch(&client, get(URL)).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_queue_has_a_bound_and_a_longest_wait() {
    let site = Mock::always(Reply::page().after(2.0));
    for limit in [Limit::new().max_queue(2), Limit::new().max_wait(secs(5.0))] {
        let kinds: Vec<_> = many(&limited(limit.concurrency(1), &site), 5)
            .await
            .into_iter()
            .map(|r| r.err().map(|e| e.kind()))
            .collect();
        assert_eq!(
            kinds,
            [
                None,
                None,
                None,
                Some(ErrorKind::Overloaded),
                Some(ErrorKind::Overloaded)
            ]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_refused_below_uses_none_of_the_pace() {
    let breaker = CircuitBreakerLayer::new().defaults(Breaker::new().failures_in_a_row(1));
    let client = HostLimitLayer::new()
        .defaults(Limit::new().rate(1.0))
        .layer(breaker.layer(Mock::always(Reply::status(503))));
    let start = Instant::now();
    let results = join_all((0..20).map(|_| fetch(&client, get(URL)))).await;
    assert_eq!(
        (
            results.iter().filter(|result| result.is_err()).count(),
            since(start)
        ),
        (19, 1.0)
    );
}

#[tokio::test(start_paused = true)]
async fn limits_change_for_requests_that_are_already_queued() {
    let site = Mock::always(Reply::page().after(1.0));
    let layer = HostLimitLayer::new().defaults(Limit::new().concurrency(1).rate(0.01));
    let (client, start) = (layer.layer(site.clone()), Instant::now());
    let change = async {
        sleep(secs(2.0)).await;
        assert!(
            layer
                .update_host("shop.test", Limit::new().concurrency(0))
                .is_err()
        );
        layer
            .update_host("*.test", Limit::new().concurrency(5))
            .unwrap();
        layer
            .update_defaults(Limit::new().rate(f64::INFINITY))
            .unwrap();
    };
    tokio::join!(many(&client, 11), change);
    assert_eq!((site.peak(), since(start)), (5, 4.0));
}

#[tokio::test(start_paused = true)]
async fn the_adaptive_pace_stays_under_a_set_rate_and_can_be_turned_off() {
    let site = Mock::script([Reply::status(429)]);
    many(&limited(Limit::new().rate(2.0), &site), 200).await;
    assert!(site.gaps().iter().all(|gap| *gap >= 0.495) && site.gaps()[190] <= 0.5);

    let site = Mock::script([Reply::status(429)]);
    many(
        &limited(Limit::new().concurrency(1).adaptive(false), &site),
        4,
    )
    .await;
    assert_eq!(site.gaps(), [1.0, 0.0, 0.0]);
}

#[tokio::test(start_paused = true)]
async fn a_stated_quota_is_followed_before_any_429() {
    for (size, standard) in [(20, true), (20, false), (9, true), (100, false)] {
        let (start, mut dice) = (Instant::now(), fastrand::Rng::with_seed(size));
        let mut window = (0, 0);
        let site = Mock::new(move |hit| {
            let now = (hit.at - start).as_secs_f64();
            let number = (now / 10.0) as u64;
            window = (number, if number == window.0 { window.1 + 1 } else { 1 });
            let (left, reset) = (size.saturating_sub(window.1), (10.0 - now % 10.0).ceil());
            // Uneven delays make answers overtake each other.
            let reply = if window.1 > size {
                Reply::status(429)
            } else {
                Reply::page()
            }
            .after(dice.f64() * 0.3);
            match standard {
                true => reply.header("ratelimit", format!(r#""default";r={left};t={reset}"#)),
                false => reply
                    .header("x-ratelimit-remaining", left.to_string())
                    .header("x-ratelimit-reset", reset.to_string()),
            }
        });
        let results = many(&limited(Limit::new(), &site), 10 * size as usize).await;
        assert!(
            results
                .iter()
                .all(|result| result.as_ref().unwrap().status() == 200),
            "{size}"
        );
        assert_within(since(start), 90.0, 100.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_that_answers_429_for_ever_ends_its_queue() {
    for reply in [Reply::status(429), Reply::rate("20")] {
        let (site, start) = (Mock::always(reply), Instant::now());
        many(&limited(Limit::new(), &site), 5000).await;
        assert_within(since(start), 600.0, 650.0);

        let (client, start) = (EgressLayer::new(gateway()).layer(site), Instant::now());
        let results = join_all((0..2000).map(|_| tokio::spawn(fetch(&client, get(URL))))).await;
        assert!(results.into_iter().all(|result| result.unwrap().is_err()));
        // The route opens after 5 minutes, and is waited for as long.
        assert_within(since(start), 600.0, 660.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_higher_rate_pays_off_a_burst_at_the_new_rate() {
    let layer = HostLimitLayer::new().defaults(Limit::new().rate(0.1).burst(10));
    let (client, start) = (layer.layer(Mock::script([])), Instant::now());
    many(&client, 10).await;
    layer.update_defaults(Limit::new().rate(10.0)).unwrap();
    many(&client, 10).await;
    assert_within(since(start), 0.9, 1.1);
}

#[tokio::test(start_paused = true)]
async fn a_refused_host_gives_the_time_to_come_back_even_with_no_queue() {
    let client = limited(
        Limit::new().max_queue(0),
        &Mock::script([Reply::rate("3600")]),
    );
    fetch(&client, get(URL)).await.unwrap();
    assert_eq!(
        fetch(&client, get(URL)).await.unwrap_err().retry_after(),
        Some(secs(3600.0))
    );
}

#[tokio::test(start_paused = true)]
async fn the_pace_is_measured_by_when_requests_left_and_not_by_when_they_began() {
    let site = Mock::script(std::iter::repeat_n(Reply::page(), 300).chain([Reply::status(429)]));
    let stats = StatsLayer::new();
    let client = ServiceBuilder::new()
        .layer(IdentityRetryLayer::new().defaults(Retries::new().max_attempts(1)))
        .buffer(1000)
        .rate_limit(1, secs(0.1))
        .layer(HostLimitLayer::new())
        .layer(&stats)
        .service(site);
    join_all((0..301).map(|_| fetch(&client, get(URL)))).await;
    let pace = stats.snapshot().hosts()[0].pace().unwrap();
    assert!((8.0..=10.0).contains(&pace), "{pace}");
}

#[tokio::test(start_paused = true)]
async fn a_refused_or_queued_retry_holds_none_of_the_inner_services_capacity() {
    let client = ServiceBuilder::new()
        .layer(IdentityRetryLayer::new())
        .buffer(10)
        .layer(HostLimitLayer::new())
        .layer(auth())
        .concurrency_limit(1)
        .service(Mock::script([Reply::rate("100")]));
    tokio::spawn(fetch(&client, get(URL)));
    sleep(secs(1.0)).await;
    let bad = leased("https://other.test/", Lease::rotating().country("nowhere"));
    assert_eq!(
        fetch(&client, bad).await.unwrap_err().kind(),
        ErrorKind::Config
    );
    tokio::spawn(fetch(&client, get(URL)));
    sleep(secs(1.0)).await;
    timeout(secs(1.0), fetch(&client, get("https://other.test/")))
        .await
        .unwrap()
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_quota_in_a_cached_response_is_ignored() {
    for (age, gap) in [("3600", 0.0), ("0", 100.0)] {
        let spent = Reply::page().header("ratelimit", "q;r=0;t=100");
        let site = Mock::script([spent.header("age", age)]);
        many(&limited(Limit::new().concurrency(1), &site), 2).await;
        assert_eq!(site.gaps(), [gap]);
    }
}

/// Serves `most` requests in each second, and refuses the rest with 503.
fn silently_limited(most: usize) -> Mock {
    let start = Instant::now();
    let mut counts = std::collections::HashMap::new();
    Mock::new(move |hit| {
        let count: &mut usize = counts.entry((hit.at - start).as_secs()).or_default();
        *count += 1;
        if *count > most {
            return Reply::status(503).after(0.005);
        }
        Reply::page().after(0.05)
    })
}

#[tokio::test(start_paused = true)]
async fn events_and_the_snapshot_say_what_limit_was_found() {
    let events = Events::capture();
    let layer = EgressLayer::new(gateway());
    let client = layer.layer(silently_limited(20));
    let send = |n| tokio::spawn(fetch(&client, get(&format!("{URL}{n}"))));
    let results = join_all((0..2000).map(send).collect::<Vec<_>>()).await;
    assert!(results.into_iter().all(|result| result.unwrap().is_ok()));

    let snapshot = layer.snapshot();
    let limit = snapshot.hosts()[0].learned_limit().unwrap();
    assert_within(limit.rate().unwrap(), 18.0, 21.0);
    assert!(
        snapshot
            .to_string()
            .ends_with(" a second; refuses with 503")
    );
    assert!(events.named("host_limit_found")[0].contains("refuses with 503"));
    assert!(events.named("host_slowed")[0].contains("cause=503"));
}

#[tokio::test(start_paused = true)]
async fn without_adaptive_silent_refusals_change_neither_the_pace_nor_the_order() {
    let site = silently_limited(20);
    let start = Instant::now();
    let results = many(&limited(Limit::new().adaptive(false), &site), 200).await;
    let scope = |result| verdict(result).scope();
    assert!(
        results[20..]
            .iter()
            .map(scope)
            .all(|scope| scope == Scope::Route)
    );
    let paths = site.hits().into_iter().map(|hit| hit.path);
    assert!(paths.eq((0..200).map(|n| format!("/{n}"))));
    assert!(since(start) < 0.5);
}
