//! What the statistics say of whole requests, queues and streamed bodies.

use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::json;
use tower_egress::stats::Figures;

use crate::prelude::*;

fn stack(defaults: &str) -> EgressLayer {
    let config = Config::from_toml(&format!("[defaults]\n{defaults}")).unwrap();
    EgressLayer::new(gateway()).config(&config)
}

fn total(egress: &EgressLayer) -> Figures {
    egress.snapshot().hosts()[0].total().clone()
}

#[tokio::test(start_paused = true)]
async fn requests_that_an_open_route_refuses_are_counted_as_failed() {
    let egress = stack("");
    let client = egress.layer(Mock::always(Reply::status(503)));
    let results = join_all((0..300).map(|_| fetch(&client, get(URL)))).await;
    let errors = results.into_iter().map(Result::unwrap_err);
    let refused = errors
        .filter(|it| it.kind() == ErrorKind::RouteUnavailable)
        .count() as u64;

    let total = total(&egress);
    assert!(total.attempts() < 100 && refused > 200);
    assert_eq!((total.requests_ok(), total.requests_failed()), (0, 300));
    assert_eq!(
        total.requests_failed_with(ErrorKind::RouteUnavailable),
        refused
    );
    let table = egress.snapshot().to_string();
    assert!(
        table.contains(&format!("{refused} route_unavailable")),
        "{table}"
    );
}

#[tokio::test(start_paused = true)]
async fn queue_depth_follows_requests_that_join_leave_and_are_dropped() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let egress = stack("concurrency = 2");
    let client = egress.layer(Mock::always(Reply::page().after(2.0)));
    let assert_queued = |count: usize| {
        assert_eq!(egress.snapshot().hosts()[0].queued(), count);
        let series = format!("egress_queued_requests{{host=\"shop.test\",country=\"\"}} {count}\n");
        assert!(recorder.handle().render().contains(&series));
    };
    let mut all = Box::pin(join_all((0..10).map(|_| fetch(&client, get(URL)))));
    for (wait, queued) in [(1.0, 8), (2.0, 6)] {
        timeout(secs(wait), &mut all).await.unwrap_err();
        assert_queued(queued);
    }
    drop(all);
    assert_queued(0);
    let json = serde_json::to_value(total(&egress)).unwrap();
    assert_eq!(json["requests"], json!({"ok": 2, "cancelled": 8}));
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_serialises() {
    let egress = stack("rate = 5");
    let client = egress.layer(Mock::script([Reply::status(403)]));
    fetch(&client, leased(URL, Lease::rotating().country("de")))
        .await
        .unwrap();
    let json = serde_json::to_value(egress.snapshot()).unwrap();
    for (pointer, value) in [
        ("/gateway/state", json!("up")),
        ("/hosts/0/host", json!("shop.test")),
        ("/hosts/0/pace", json!(5.0)),
        ("/routes/0/country", json!("de")),
        ("/routes/0/state", json!("healthy")),
        ("/routes/0/total/attempts/identity", json!(1)),
        ("/routes/0/recent/requests", json!({"ok": 1})),
        ("/routes/0/total/retry_ratio", json!(1.0)),
    ] {
        assert_eq!(json.pointer(pointer), Some(&value), "{pointer}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_flows_restarts_count_as_retries_and_attempts() {
    let egress = stack("");
    let client = egress.layer(Mock::new(|hit| match hit.number % 2 {
        0 => Reply::status(403),
        _ => Reply::page(),
    }));
    for _ in 0..8 {
        let step = |lease| fetch(&client, leased(URL, lease));
        flow(Lease::rotating(), step).await.unwrap();
    }
    assert_eq!(total(&egress).retry_ratio_of(Class::Identity), Some(1.0));

    let client = stack("").layer(Mock::always(Reply::status(403)));
    let step = |lease| fetch(&client, leased(URL, lease));
    let error = flow(Lease::rotating(), step).await.unwrap_err();
    assert!(error.to_string().contains("after 4 attempts"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_streamed_body_is_a_page_unless_it_fails() {
    let egress = stack("body_limit = 4");
    let whole = Reply::dripping(0.1);
    let client = egress.layer(Mock::script([Reply::cut(), whole.clone(), whole]));
    fetch(&client, post(URL, "not resumed")).await.unwrap_err();
    let cut = total(&egress);
    assert_eq!((cut.pages(), cut.success_rate()), (0, Some(0.0)));
    assert_eq!(cut.requests_failed_with(ErrorKind::Transport), 1);

    fetch(&client, get(URL)).await.unwrap();
    drop(client.oneshot(get(URL)).await.unwrap());
    let total = total(&egress);
    assert_eq!(
        (total.attempts(), total.pages(), total.requests_ok()),
        (3, 2, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn body_timeout_ends_a_body_that_drips_or_stalls_and_spares_one_that_is_in_time() {
    let egress = stack("head_only = true\ntimeout = '20s'\nbody_timeout = '5s'");
    for reply in [Reply::dripping(1.0), Reply::stalled()] {
        let start = Instant::now();
        let mut request = get(URL);
        request.extensions_mut().insert(Rules::none());
        let error = fetch(&egress.layer(Mock::always(reply)), request)
            .await
            .unwrap_err();
        assert!(
            error.to_string().contains("`body_timeout` of 5s"),
            "{error}"
        );
        assert_within(since(start), 5.0, 5.01);
    }
    let client = egress.layer(Mock::always(Reply::dripping(0.1).after(10.0)));
    assert_eq!(fetch(&client, get(URL)).await.unwrap().body(), PAGE);
}

#[tokio::test(start_paused = true)]
async fn not_modified_has_a_count_of_its_own() {
    let egress = stack("");
    let client = egress.layer(Mock::always(Reply::status(304)));
    join_all((0..20).map(|_| fetch(&client, get(URL)))).await;
    let total = total(&egress);
    assert_eq!(
        (total.not_modified(), total.pages(), total.requests_ok()),
        (20, 0, 20)
    );
}

#[tokio::test(start_paused = true)]
async fn an_estimate_includes_a_rotating_requests_handshake_and_is_marked() {
    for (url, lease, least, most) in [
        (URL, Lease::rotating(), 6000.0, 8000.0),
        (URL, Lease::sticky("s"), 40.0, 500.0),
        ("http://shop.test/", Lease::rotating(), 40.0, 500.0),
    ] {
        let egress = stack("");
        let page = fetch(&egress.layer(Mock::script([])), leased(url, lease)).await;
        let billed = page.unwrap().extensions().get().map(Bill::bytes);
        assert_within(billed.unwrap() as f64, least, most);
        let total = total(&egress);
        assert_within(total.bytes() as f64, least, most);
        assert_eq!(total.estimated_bytes(), total.bytes());
        assert!(egress.snapshot().to_string().contains('~'));
    }
}

#[tokio::test(start_paused = true)]
async fn an_estimate_counts_a_compressed_page_as_it_was_sent() {
    let body = crate::classify::gzip(&[b'a'; 100_000]);
    let reply = Reply::ok(body.clone())
        .header("content-encoding", "gzip")
        .header("content-length", body.len().to_string());
    let egress = stack("");
    let client = egress.layer(Mock::always(reply));
    fetch(&client, get("http://shop.test/")).await.unwrap();
    let sent = body.len() as f64;
    assert_within(total(&egress).bytes() as f64, sent, sent + 200.0);
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_one_hosts_new_markup_outdates_is_named_once() {
    let events = Events::capture();
    let rules = ClassifyLayer::new().defaults(Rules::new().require("<article"));
    let client = rules.layer(Mock::new(|hit| match &*hit.host {
        "shop.test" if hit.number >= 10 => Reply::ok("<main>"),
        _ => Reply::page(),
    }));
    for _ in 0..40 {
        fetch(&client, get(URL)).await.unwrap();
        fetch(&client, get("https://other.test/")).await.unwrap();
    }
    let [event] = &events.named("rule_never_passes")[..] else {
        panic!("{}", events.text());
    };
    assert!(
        event.contains("shop.test") && event.contains("<article"),
        "{event}"
    );
}

#[tokio::test(start_paused = true)]
async fn metrics_return_after_the_exporter_has_dropped_them_as_idle() {
    let idle_timeout = Some(Duration::from_nanos(1));
    let builder =
        PrometheusBuilder::new().idle_timeout(metrics_util::MetricKindMask::ALL, idle_timeout);
    let recorder = builder.build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let client = stack("").layer(Mock::script([]));
    for _ in 0..2 {
        fetch(&client, get(URL)).await.unwrap();
        let text = recorder.handle().render();
        for name in [
            "requests_total",
            "attempts_total",
            "pages_total",
            "attempt_duration_seconds",
            "route_state",
            "gateway_state",
            "queued_requests",
        ] {
            assert!(
                text.contains(&format!("\negress_{name}{{")),
                "{name}: {text}"
            );
        }
        // The exporter has a clock of its own.
        std::thread::sleep(secs(0.01));
        assert!(!recorder.handle().render().contains("egress_"));
        sleep(secs(60.0)).await;
    }
}
