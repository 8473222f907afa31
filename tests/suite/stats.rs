use crate::{dead_letter::parker, prelude::*, stores::handle, support::servers::RedisServer};

/// Whether the exporter's text has a series of this name, with or without labels.
fn exports(text: &str, name: &str) -> bool {
    let mut names = text
        .lines()
        .filter_map(|line| line.split(['{', ' ']).next());
    names.any(|exported| exported == name)
}

#[tokio::test(start_paused = true)]
async fn figures_are_kept_per_route_and_per_host() {
    let failures = [Reply::status(503), Reply::status(403), Reply::status(403)];
    let site = Mock::new(move |hit| {
        failures
            .get(hit.number)
            .cloned()
            .unwrap_or(Reply::page())
            .after(0.01 * (hit.number + 1) as f64)
    });
    let layer =
        EgressLayer::new(gateway()).limit(HostLimitLayer::new().defaults(Limit::new().rate(50.0)));
    let client = layer.layer(site);
    for n in 0..17 {
        fetch(
            &client,
            leased(
                URL,
                Lease::rotating().country(if n < 7 { "de" } else { "us" }),
            ),
        )
        .await
        .unwrap();
    }
    let snapshot = layer.snapshot();
    let ([host], [german, _]) = (snapshot.hosts(), snapshot.routes()) else {
        panic!("{snapshot}")
    };
    assert_eq!(
        (
            german.country(),
            german.total().success_rate(),
            german.state()
        ),
        (Some("de"), Some(0.7), Some(RouteState::Healthy))
    );
    let all = host.total();
    assert_eq!(
        (
            all.attempts(),
            all.pages(),
            all.attempts_of(Class::Identity),
            host.pace()
        ),
        (20, 17, 2, Some(50.0))
    );
    assert_eq!(
        (all.retry_ratio(), all.retry_ratio_of(Class::Identity)),
        (Some(3.0 / 17.0), Some(2.0 / 17.0))
    );
    assert_within(all.p50().unwrap().as_secs_f64(), 0.099, 0.102);
    assert_within(all.p95().unwrap().as_secs_f64(), 0.188, 0.193);
    let table = snapshot.to_string();
    assert_eq!(table.lines().count(), 5);
    assert!(
        table
            .lines()
            .nth(1)
            .unwrap()
            .split_whitespace()
            .take(5)
            .eq(["shop.test", "all", "20", "17", "85.0%"]),
        "{table}"
    );
}

#[tokio::test(start_paused = true)]
async fn recent_figures_show_trouble_that_the_totals_hide() {
    let fixed = HostLimitLayer::new().defaults(Limit::new().adaptive(false));
    let layer = EgressLayer::new(gateway()).limit(fixed).retry(impatient());
    let client = layer.layer(Mock::new(|hit| {
        if hit.number < 1000 {
            Reply::page()
        } else {
            Reply::status(503)
        }
    }));
    join_all((0..1000).map(|_| fetch(&client, get(URL)))).await;
    sleep(secs(61.0)).await;
    join_all((0..9).map(|_| fetch(&client, get(URL)))).await;
    fetch(&client, get(URL)).await.unwrap_err();
    let host = layer.snapshot().hosts()[0].clone();
    assert_eq!(host.recent().success_rate(), Some(0.0));
    assert_eq!(host.recent().retry_ratio(), Some(2.7));
    assert_within(host.total().success_rate().unwrap(), 0.96, 1.0);
    assert_eq!(host.state(), Some(RouteState::Open));
}

#[tokio::test(start_paused = true)]
async fn rows_are_bounded_and_no_attempt_goes_uncounted() {
    let stats = StatsLayer::new().max_routes(10);
    let client = stats.layer(Mock::script([]));
    for n in 0..1000 {
        fetch(&client, get(&format!("https://h{n}.test/")))
            .await
            .unwrap();
    }
    sleep(secs(61.0)).await;
    fetch(&client, get(URL)).await.unwrap();
    let rows: Vec<_> = stats
        .snapshot()
        .hosts()
        .iter()
        .map(|row| (row.host().to_owned(), row.total().attempts()))
        .collect();
    assert_eq!(rows, [("(other)".into(), 1000), ("shop.test".into(), 1)]);
}

#[tokio::test]
async fn bytes_are_what_the_gateways_socket_carried() {
    let server = TestGateway::start(|hit| match hit.number {
        1 => Reply::status(403).chunk(vec![b'x'; 5000]),
        _ => Reply::ok(crate::classify::gzip(&[b'x'; 100_000])).header("content-encoding", "gzip"),
    });
    let retry = IdentityRetryLayer::new().defaults(Retries::new().backoff(Duration::ZERO));
    let layer = EgressLayer::new(server.login()).retry(retry);
    let client = layer.layer(server.transport());
    for url in [URL, URL, "http://shop.test/", "https://www.shop.test/"] {
        fetch(&client, leased(url, Lease::sticky("s")))
            .await
            .unwrap();
    }
    server.refuse_connect(Some(Reply::status(403)));
    fetch(&client, get(URL)).await.unwrap_err();
    drop(client);
    eventually("the tunnels close", || server.open_connections() == 0).await;

    // A TLS close_notify that crosses a closing socket is counted by one side only.
    let counted: u64 = layer
        .snapshot()
        .hosts()
        .iter()
        .map(|host| host.total().bytes())
        .sum();
    assert!(
        counted > 10_000 && counted.abs_diff(server.bytes()) <= 3 * 24,
        "{counted} against {}",
        server.bytes()
    );
}

#[tokio::test]
async fn metric_labels_are_bounded() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let client = StatsLayer::new()
        .max_routes(3)
        .window(Duration::ZERO)
        .layer(Mock::script([]));
    for n in 0..100 {
        fetch(&client, get(&format!("https://h{n}.test/")))
            .await
            .unwrap();
    }
    let text = recorder.handle().render();
    assert_eq!(
        text.lines()
            .filter(|line| line.starts_with("egress_pages_total{"))
            .count(),
        4
    );
    assert!(
        text.contains(r#"egress_pages_total{host="(other)",country=""} 97"#),
        "{text}"
    );
}

#[tokio::test]
async fn a_request_that_is_not_parked_is_counted_from_zero() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let queue = DeadLetterQueue::memory();
    let client = StatsLayer::new().layer(Mock::script([]));
    fetch(&client, get(URL)).await.unwrap();
    let shows = |line| recorder.handle().render().lines().any(|it| it == line);
    assert!(shows("egress_not_parked_total 0"));

    let too_large = Request::put(URL).body(Full::<Bytes>::from(vec![0; 64 << 20]));
    let error = fetch(&parker(&queue), too_large.unwrap()).await;
    assert!(!error.unwrap_err().is_parked());
    assert!(shows("egress_not_parked_total 1"));
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn the_loss_of_redis_is_counted_from_zero() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let mut server = RedisServer::start();
    let redis = handle(&server.url()).await;
    let shows = |line| recorder.handle().render().lines().any(|it| it == line);
    assert!(shows(r#"egress_store_lost_total{prefix="egress"} 0"#));
    assert!(shows(r#"egress_store_connected{prefix="egress"} 1"#));

    server.process.kill();
    eventually("Redis is lost", || !redis.is_connected()).await;
    assert!(shows(r#"egress_store_lost_total{prefix="egress"} 1"#));
    assert!(shows(r#"egress_store_connected{prefix="egress"} 0"#));
}

#[tokio::test]
#[ignore = "needs promtool and redis-server, which .ci/test installs"]
async fn promtool_accepts_the_metrics_and_the_suggested_alerts() {
    let builder = metrics_exporter_prometheus::PrometheusBuilder::new()
        .set_buckets(&[0.1, 1.0])
        .unwrap();
    let recorder = builder.build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let store = RedisServer::start();
    let _redis = handle(&store.url()).await;
    let client =
        EgressLayer::new(gateway()).layer(Mock::script([Reply::rate("0.1"), Reply::status(403)]));
    fetch(&client, leased(URL, Lease::rotating().country("de")))
        .await
        .unwrap();
    let (text, file) = (
        recorder.handle().render(),
        tempfile::NamedTempFile::new().unwrap(),
    );
    std::fs::write(&file, &text).unwrap();

    for arguments in [
        "check metrics",
        "check rules docs/alerts.yml",
        "test rules tests/fixtures/alerts-test.yml",
    ] {
        let mut promtool = std::process::Command::new("promtool");
        let output = promtool
            .args(arguments.split(' '))
            .stdin(file.reopen().unwrap())
            .output()
            .unwrap();
        assert!(output.status.success(), "{arguments}: {output:?}");
    }
    let rules =
        include_str!("../../docs/alerts.yml").split(|c: char| !c.is_alphanumeric() && c != '_');
    for name in rules.filter(|word| word.starts_with("egress_")) {
        assert!(
            exports(&text, name),
            "the alerts use {name}, which is not exported"
        );
    }
    assert!(
        text.contains(r#"egress_retries_total{host="shop.test",country="de",class="identity"} 1"#),
        "{text}"
    );
}

#[tokio::test(start_paused = true)]
async fn routes_that_were_left_open_give_their_rows_up() {
    let layer = EgressLayer::new(gateway())
        .stats(StatsLayer::new().max_routes(1))
        .retry(impatient())
        .breaker(CircuitBreakerLayer::new().defaults(Breaker::new().failures_in_a_row(1)));
    let client = layer.layer(Mock::script([Reply::status(503)]));
    fetch(&client, get("https://dead.test/")).await.unwrap_err();
    sleep(secs(3600.0)).await;
    fetch(&client, get(URL)).await.unwrap();
    assert!(
        layer
            .snapshot()
            .hosts()
            .iter()
            .any(|row| row.host() == "shop.test")
    );
}

#[tokio::test(start_paused = true)]
async fn a_route_keeps_its_row_while_its_first_request_is_under_way() {
    let stats = StatsLayer::new().max_routes(10);
    let client = stats.layer(Mock::always(Reply::page().after(1.0)));
    join_all((0..100).map(|n| fetch(&client, get(&format!("https://h{n}.test/"))))).await;
    let snapshot = stats.snapshot();
    let attempts: Vec<_> = snapshot
        .routes()
        .iter()
        .map(|row| row.total().attempts())
        .collect();
    assert_eq!((attempts.len(), attempts.iter().sum()), (11, 100_u64));
}

#[tokio::test]
#[ignore = "needs promtool and redis-server, which .ci/test installs"]
async fn each_query_of_the_dashboard_names_real_metrics_and_passes_promtool() {
    let builder = metrics_exporter_prometheus::PrometheusBuilder::new();
    let recorder = builder.set_buckets(&[0.1, 1.0]).unwrap().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let store = RedisServer::start();
    let _redis = handle(&store.url()).await;
    let server = TestGateway::start(script([]));
    let client = EgressLayer::new(server.login()).layer(server.transport());
    fetch(&client, get(URL)).await.unwrap();
    let exported = recorder.handle().render();

    let dashboard = include_str!("../../docs/dashboard.json");
    let dashboard: serde_json::Value = serde_json::from_str(dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let mut rules = Vec::new();
    for target in targets {
        let query = target["expr"].as_str().unwrap();
        let words = query.split(|c: char| !c.is_alphanumeric() && c != '_');
        let names: Vec<_> = words.filter(|word| word.starts_with("egress_")).collect();
        assert!(!names.is_empty(), "{query}");
        for name in names {
            assert!(exports(&exported, name), "{name} is not exported");
        }
        let query = query.replace("$__rate_interval", "5m");
        rules.push(serde_json::json!({"record": format!("query_{}", rules.len()), "expr": query}));
    }
    assert!(rules.len() >= 10);

    // JSON is YAML too.
    let file = tempfile::NamedTempFile::new().unwrap();
    let groups = serde_json::json!({"groups": [{"name": "dashboard", "rules": rules}]});
    std::fs::write(&file, groups.to_string()).unwrap();
    let mut promtool = std::process::Command::new("promtool");
    let output = promtool
        .args(["check", "rules"])
        .arg(file.path())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}
