use std::io;

use http_body_util::combinators::BoxBody;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;

use crate::prelude::*;

type Stack = retry::IdentityRetry<limit::HostLimit<classify::Classify<auth::GatewayAuth<Mock>>>>;

pub fn stack(retries: Retries, limit: Limit, site: &Mock) -> Stack {
    ServiceBuilder::new()
        .layer(IdentityRetryLayer::new().defaults(retries))
        .layer(HostLimitLayer::new().defaults(limit))
        .layer(ClassifyLayer::new().defaults(Rules::new().reject("WALL")))
        .layer(auth())
        .service(site.clone())
}

fn plain(site: &Mock) -> Stack {
    stack(Retries::new(), Limit::new(), site)
}

fn sticky() -> Req {
    leased(URL, Lease::sticky("s").country("de"))
}

#[tokio::test(start_paused = true)]
async fn a_transient_failure_keeps_the_session_and_a_block_changes_it() {
    let site = Mock::script([Reply::status(503), Reply::status(403)]);
    let result = fetch(&plain(&site), sticky()).await;
    assert_eq!(exits(&site.hits()), [0, 0, 1]);
    assert!(
        site.hits()
            .iter()
            .all(|hit| hit.flag("country") == Some("de"))
    );
    assert_eq!(
        (verdict(&result).attempt(), verdict(&result).session()),
        (3, Some(SessionId::new("s", 1)))
    );
}

#[tokio::test(start_paused = true)]
async fn all_classes_share_one_cap_and_each_attempt_passes_the_limiter() {
    let site = Mock::new(|hit| Reply::status([429, 403, 503][hit.number % 3]));
    let client = stack(
        Retries::new().backoff(Duration::ZERO),
        Limit::new().rate(0.05),
        &site,
    );
    let error = fetch(&client, sticky()).await.unwrap_err();
    let classes: Vec<_> = error.attempts().iter().map(Verdict::class).collect();
    assert_eq!(
        classes,
        [Class::Rate, Class::Identity, Class::Transient, Class::Rate]
    );
    assert_eq!(
        (error.reason(), site.gaps()),
        (Some(Reason::Attempts), vec![20.0; 3])
    );
    assert_eq!(exits(&site.hits()), [0, 0, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_block_page_on_the_last_attempt_is_an_error_that_names_the_rule() {
    let site = Mock::always(Reply::ok("WALL ".repeat(1000)).header("x-id", "7"));
    let client = stack(
        Retries::new().terminal_as_response(true),
        Limit::new(),
        &site,
    );
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.status()),
        (ErrorKind::Exhausted, Some(StatusCode::OK))
    );
    assert_eq!(
        (&error.headers().unwrap()["x-id"], error.body().len()),
        (&7.into(), 5000)
    );
    let message =
        r#"the site answered 200 (reject "WALL"); gave up after 4 attempts: no attempts are left"#;
    assert_eq!(error.to_string(), message);
}

#[tokio::test(start_paused = true)]
async fn a_terminal_status_ends_at_once_or_comes_back_as_a_response() {
    let site = Mock::always(Reply::status(404).chunk("gone"));
    let error = fetch(&plain(&site), get(URL)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.body(), site.count()),
        (ErrorKind::Terminal, &b"gone"[..], 1)
    );
    let lenient = stack(
        Retries::new().terminal_as_response(true),
        Limit::new(),
        &site,
    );
    assert_eq!(fetch(&lenient, get(URL)).await.unwrap().status(), 404);
}

#[tokio::test(start_paused = true)]
async fn a_post_is_repeated_only_when_that_is_safe() {
    let with = |change: fn(&mut Req)| {
        let mut request = post(URL, "order=1");
        change(&mut request);
        request
    };
    for (request, first, repeated) in [
        (with(|_| ()), Reply::status(503), false),
        (with(|_| ()), Reply::status(403), false),
        (
            with(|_| ()),
            Reply::status(503).header("retry-after", "1"),
            false,
        ),
        (with(|_| ()), Reply::page().after(31.0), false),
        (with(|_| ()), Reply::status(429), true),
        (with(|_| ()), Reply::status(421), true),
        (
            with(|r| drop(r.headers_mut().insert("idempotency-key", 1.into()))),
            Reply::reset(),
            true,
        ),
        (
            with(|r| _ = r.extensions_mut().insert(Repeatable::new())),
            Reply::reset(),
            true,
        ),
        (
            with(|r| *r.method_mut() = http::Method::PUT),
            Reply::reset(),
            true,
        ),
    ] {
        let site = Mock::script([first.clone()]);
        let reason = fetch(&plain(&site), request)
            .await
            .err()
            .and_then(|error| error.reason());
        assert_eq!(
            reason,
            (!repeated).then_some(Reason::UnsafeToRepeat),
            "{first:?}"
        );
        assert_eq!(site.count(), 1 + usize::from(repeated));
        assert!(site.hits().iter().all(|hit| hit.body == "order=1"));
    }
}

#[tokio::test]
async fn a_post_is_retried_after_a_failed_connect_and_not_after_a_hang_up() {
    let server = TestGateway::start(script([Reply::reset()]));
    let retry = IdentityRetryLayer::new().defaults(Retries::new().backoff(secs(0.001)));
    let client = retry.layer(GatewayAuthLayer::new(server.login()).layer(server.transport()));
    let error = fetch(&client, post(URL, "order=1")).await.unwrap_err();
    assert_eq!(
        (error.reason(), error.verdict().may_have_been_sent()),
        (Some(Reason::UnsafeToRepeat), true)
    );
    assert_eq!(server.count(), 1);

    server.refuse_connect(Some(Reply::status(502)));
    let error = fetch(&client, post(URL, "order=1")).await.unwrap_err();
    assert_eq!(
        (error.reason(), server.connections()),
        (Some(Reason::Attempts), 5)
    );
}

#[tokio::test(start_paused = true)]
async fn a_streamed_upload_is_replayed_whole_or_not_at_all() {
    type Upload = BoxBody<Bytes, std::convert::Infallible>;
    let again: CopyFn<Upload> = |_| Some(Full::from("the upload").boxed());
    for (copy, bodies) in [(again, 2), (|_| None, 1)] {
        let site = Mock::script([Reply::status(503)]);
        let client = IdentityRetryLayer::new()
            .copy_body(copy)
            .layer(site.clone());
        let result = fetch(
            &client,
            Request::put(URL)
                .body(Full::from("the upload").boxed())
                .unwrap(),
        )
        .await;
        assert_eq!(
            result.err().and_then(|e| e.reason()),
            (bodies == 1).then_some(Reason::BodyNotCopied)
        );
        assert_eq!(
            site.hits().iter().map(|hit| &hit.body).collect::<Vec<_>>(),
            vec!["the upload"; bodies]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn budgets_are_per_host_and_a_quiet_client_keeps_its_retries() {
    let mut seen = std::collections::HashSet::new();
    let site = Mock::new(move |hit| {
        let fails = hit.host == "down.test" || seen.insert(hit.path.clone());
        if fails {
            Reply::status(503)
        } else {
            Reply::page()
        }
    });
    let (client, start) = (
        IdentityRetryLayer::new().layer(site.clone()),
        Instant::now(),
    );
    let mut flood = Vec::new();
    for _ in 0..10_000 {
        flood.push(tokio::spawn(fetch(&client, get("https://down.test/"))));
    }
    let quiet = join_all((0..6).map(|n| fetch(&client, get(&format!("{URL}{n}"))))).await;
    assert!(quiet.iter().all(Result::is_ok));
    let mut reasons = join_all(flood)
        .await
        .into_iter()
        .map(|result| result.unwrap().unwrap_err().reason());
    assert!(reasons.any(|reason| reason == Some(Reason::Budget)));
    assert_within(
        (site.count() - 10_012) as f64,
        1019.0,
        1020.0 + since(start),
    );
}

#[tokio::test(start_paused = true)]
async fn credit_is_capped_the_reserve_refills_and_rate_retries_are_free() {
    let site = Mock::new(|hit| Reply::status(hit.path[1..].parse().unwrap()));
    let retries = Retries::new()
        .max_attempts(100_000)
        .max_backoff(Duration::ZERO)
        .inner_rotates(true);
    let client = IdentityRetryLayer::new().defaults(retries).layer(site);
    let retries_of = async |status| {
        fetch(&client, get(&format!("{URL}{status}")))
            .await
            .unwrap_err()
            .attempts()
            .len()
            - 1
    };
    join_all((0..5000).map(|_| fetch(&client, get(&format!("{URL}200"))))).await;
    assert_eq!(
        (
            retries_of(503).await,
            retries_of(403).await,
            retries_of(503).await
        ),
        (120, 320, 0)
    );
    sleep(secs(5.0)).await;
    assert_eq!(retries_of(503).await, 5);

    let none = Retries::new()
        .reserve(0)
        .transient_budget(0.0)
        .identity_budget(0.0);
    let client = IdentityRetryLayer::new()
        .defaults(none)
        .layer(Mock::script([Reply::status(429)]));
    assert_eq!(verdict(&fetch(&client, get(URL)).await).attempt(), 2);
}

#[tokio::test(start_paused = true)]
async fn backoff_has_full_jitter_and_a_stated_wait_is_never_cut_short() {
    fastrand::seed(7);
    for (reply, ceilings, floor) in [
        (Reply::status(503), [1.0, 2.0, 4.0], 0.0),
        (Reply::status(429), [2.0, 4.0, 8.0], 0.0),
        (Reply::rate("0"), [2.0, 4.0, 8.0], 0.0),
        (Reply::rate("5"), [5.5; 3], 5.0),
    ] {
        let mut runs = Vec::new();
        for _ in 0..200 {
            let site = Mock::always(reply.clone());
            fetch(&IdentityRetryLayer::new().layer(site.clone()), get(URL))
                .await
                .unwrap_err();
            runs.push(site.gaps());
        }
        for (retry, ceiling) in ceilings.into_iter().enumerate() {
            runs.iter()
                .for_each(|gaps| assert_within(gaps[retry], floor, ceiling + 0.002));
            let mean = runs.iter().map(|gaps| gaps[retry]).sum::<f64>() / 200.0;
            assert_within((mean - floor) / (ceiling - floor), 0.42, 0.58);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_slot_is_held_during_a_backoff() {
    let site = Mock::script([
        Reply::status(503)
            .header("retry-after", "0")
            .chunk("a")
            .chunk("b"),
        Reply::status(502)
            .header("retry-after", "1")
            .chunk("a")
            .fault(Fault::Stall),
    ]);
    let limit = HostLimitLayer::new().defaults(
        Limit::new()
            .concurrency(1)
            .adaptive(false)
            .grace(secs(999.0)),
    );
    let client = IdentityRetryLayer::new().layer(limit.layer(site.clone()));
    let both = join_all([fetch(&client, get(URL)), fetch(&client, get(URL))]);
    assert!(
        timeout(secs(10.0), both)
            .await
            .unwrap()
            .iter()
            .all(Result::is_ok)
    );
    assert_eq!(site.count(), 4);
}

#[tokio::test(start_paused = true)]
async fn requests_that_are_blocked_together_retire_their_session_once() {
    let events = Events::capture();
    let burnt = SessionId::new("s", 0).to_string();
    let site = Mock::new(move |hit| {
        if hit.exit() == burnt {
            Reply::status(403).after(0.1)
        } else {
            Reply::page()
        }
    });
    let client = stack(Retries::new(), Limit::new().concurrency(10), &site);
    assert!(
        join_all((0..50).map(|_| tokio::spawn(fetch(&client, sticky()))))
            .await
            .into_iter()
            .all(|r| r.unwrap().is_ok())
    );
    assert_eq!(exits(&site.hits()), [[0; 10].as_slice(), &[1; 50]].concat());
    assert_eq!(
        (
            events.named("session_retired").len(),
            events.named("retry").len()
        ),
        (1, 10)
    );
}

#[tokio::test(start_paused = true)]
async fn three_transport_failures_in_a_row_retire_a_session_and_a_5xx_does_not() {
    let (reset, late, down) = (
        Reply::reset,
        || Reply::page().after(31.0),
        || Reply::status(500),
    );
    for (replies, expected) in [
        ([reset(), late(), reset(), down()], [0, 0, 0, 1, 1]),
        ([reset(), reset(), down(), reset()], [0; 5]),
        ([down(), down(), down(), down()], [0; 5]),
    ] {
        let site = Mock::script(replies);
        fetch(
            &stack(Retries::new().max_attempts(5), Limit::new(), &site),
            sticky(),
        )
        .await
        .unwrap();
        assert_eq!(exits(&site.hits()), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn strikes_can_be_raised_and_a_session_is_forgotten_one_ttl_after_its_last_use() {
    let blocked = || Reply::status(403);
    let site = Mock::script([blocked(), Reply::page(), blocked(), blocked()]);
    let client = stack(Retries::new().blocks_to_retire(2), Limit::new(), &site);
    for pause in [0.0, 599.0, 599.0, 601.0, 0.0] {
        fetch(&client, sticky()).await.unwrap();
        sleep(secs(pause)).await;
    }
    assert_eq!(exits(&site.hits()), [0, 0, 0, 0, 1, 1, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_long_retry_after_returns_at_once_with_the_time_to_come_back() {
    let (site, start) = (Mock::always(Reply::rate("3600")), Instant::now());
    let error = fetch(&plain(&site), leased(URL, Lease::sticky("s")))
        .await
        .unwrap_err();
    assert_eq!(
        (error.reason(), error.retry_after(), since(start)),
        (Some(Reason::WaitTooLong), Some(secs(3600.0)), 0.0)
    );
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_attempts_waits_and_the_queue() {
    let within = |site: &Mock| {
        stack(
            Retries::new().deadline(secs(5.0)),
            Limit::new().rate(0.1),
            site,
        )
    };
    let (client, start) = (
        within(&Mock::always(Reply::page().after(20.0))),
        Instant::now(),
    );
    let errors = join_all([fetch(&client, post(URL, "")), fetch(&client, post(URL, ""))]).await;
    let seen = errors
        .into_iter()
        .map(Result::unwrap_err)
        .map(|e| (e.reason().unwrap(), e.verdict().may_have_been_sent()));
    assert_eq!(
        (seen.collect(), since(start)),
        (
            vec![(Reason::Deadline, true), (Reason::Deadline, false)],
            5.0
        )
    );

    let error = fetch(&within(&Mock::always(Reply::rate("6"))), get(URL))
        .await
        .unwrap_err();
    assert_eq!(
        (error.reason(), since(start)),
        (Some(Reason::Deadline), 5.0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_block_is_retried_only_if_the_identity_can_change() {
    for rotates in [false, true] {
        let layer = IdentityRetryLayer::new().defaults(Retries::new().inner_rotates(rotates));
        let result = fetch(&layer.layer(Mock::script([Reply::status(403)])), get(URL)).await;
        assert_eq!(
            result.err().and_then(|error| error.reason()),
            (!rotates).then_some(Reason::FixedIdentity)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_exit_that_hangs_is_retired_even_if_the_deadline_comes_before_the_timeout() {
    let site = Mock::always(Reply::page().after(99.0));
    let client = stack(Retries::new().deadline(secs(5.0)), Limit::new(), &site);
    for _ in 0..4 {
        assert_eq!(
            fetch(&client, sticky()).await.unwrap_err().reason(),
            Some(Reason::Deadline)
        );
    }
    assert_eq!(exits(&site.hits()), [0, 0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn an_error_that_usually_comes_from_dialing_proves_nothing_once_connected() {
    for kind in [
        io::ErrorKind::AddrNotAvailable,
        io::ErrorKind::ConnectionRefused,
    ] {
        for (connects, reason) in [(false, Reason::Attempts), (true, Reason::UnsafeToRepeat)] {
            let hyper = tower::service_fn(async |request: Req| -> Result<_, BoxError> {
                if !connects {
                    return Err(io::Error::from(kind).into());
                }
                let io = tokio_test::io::Builder::new()
                    .write(b"POST / HTTP/1.1\r\ncontent-length: 5\r\n\r\norder")
                    .read_error(kind.into())
                    .build();
                let (mut sender, connection) = http1::handshake(TokioIo::new(io)).await?;
                tokio::spawn(connection);
                Ok(sender
                    .send_request(Request::post("/").body(request.into_body())?)
                    .await?)
            });
            let client = IdentityRetryLayer::new().layer(hyper);
            let error = client.oneshot(post(URL, "order")).await.unwrap_err();
            assert_eq!(error.reason(), Some(reason), "{kind}: {error}");
        }
    }
}
