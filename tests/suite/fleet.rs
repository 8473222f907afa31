//! What only a real Redis can show: outages, dead workers, clusters and costs.

use std::{collections::HashMap, process::Command};

use crate::{
    dead_letter::{assert_is_fixture, due, park},
    prelude::*,
    stores::handle,
    support::servers::{Process, RedisServer, role},
};

pub fn worker(redis: &Redis, config: &str, site: &Mock) -> Egress<Mock> {
    let config = Config::from_toml(&format!(
        "[defaults]\nbackoff = \"1ms\"\nwait_when_open = \"0s\"\n{config}"
    ))
    .unwrap();
    EgressLayer::new(gateway())
        .share(redis)
        .config(&config)
        .layer(site.clone())
}

pub async fn flood(workers: &[Egress<Mock>], count: usize) {
    let send = |n: usize| tokio::spawn(fetch(&workers[n % workers.len()], get(URL)));
    for result in join_all((0..count).map(send).collect::<Vec<_>>()).await {
        result.unwrap().unwrap();
    }
}

/// Touches every kind of key, on many hosts.
pub async fn exercise(redis: &Redis) {
    let site = Mock::new(|hit| {
        if hit.host.starts_with("down") {
            Reply::status(403)
        } else {
            Reply::page()
        }
        .after(0.01)
    });
    let queue = DeadLetterQueue::redis(redis, "q");
    let client = DeadLetterLayer::new(&queue).layer(worker(
        redis,
        "concurrency = 1\nfailures_in_a_row = 1",
        &site,
    ));
    let hosts = (0..20).flat_map(|n| {
        [
            format!("https://up{n}.test/"),
            format!("https://down{n}.test/"),
        ]
    });
    join_all(hosts.map(|url| fetch(&client, leased(&url, Lease::sticky(&url))))).await;
    redis.flush().await;
    assert_eq!(
        (queue.len().await.unwrap(), redis.is_connected()),
        (20, true)
    );
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn every_key_has_the_prefix_a_version_a_tag_and_an_expiry() {
    let server = RedisServer::start();
    exercise(
        &Redis::builder(&server.url())
            .prefix("mine")
            .timeout(secs(10.0))
            .connect()
            .await
            .unwrap(),
    )
    .await;
    let keys: Vec<String> = server.query("KEYS *");
    for kind in [
        "gate",
        "health:",
        "pace",
        "workers",
        "budget",
        "generation",
        "stream",
    ] {
        assert!(keys.iter().any(|key| key.ends_with(kind)), "no {kind}");
    }
    for key in keys {
        assert!(key.starts_with("mine:v1:{"), "{key}");
        assert_eq!(
            server.query::<i64>(&format!("PTTL {key}")) == -1,
            key.contains("{letters:"),
            "{key}"
        );
    }
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_three_node_cluster_works_from_any_one_url() {
    let nodes = RedisServer::cluster();
    let (one, other) = (handle(&nodes[0].url()).await, handle(&nodes[2].url()).await);
    exercise(&one).await;
    assert!(nodes.iter().all(|node| node.query::<u64>("DBSIZE") > 10));
    let site = Mock::always(Reply::page().after(0.02));
    flood(
        &[&one, &other].map(|redis| worker(redis, "concurrency = 2", &site)),
        30,
    )
    .await;
    assert_eq!(site.peak(), 2);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_password_and_tls_work_and_the_password_is_never_printed() {
    let (events, (certificate, key)) = (Events::capture(), tls::pem());
    let server = RedisServer::with(|folder, port| {
        std::fs::write(folder.join("cert.pem"), &certificate).unwrap();
        std::fs::write(folder.join("key.pem"), key).unwrap();
        let flags = [
            "--port 0",
            "--tls-cert-file cert.pem",
            "--tls-key-file key.pem",
            "--tls-auth-clients no",
            "--requirepass s3cret/1",
        ];
        flags
            .map(String::from)
            .into_iter()
            .chain([format!("--tls-port {port}")])
            .collect()
    });
    let builder = |password: &str| {
        Redis::builder(&format!("rediss://:{password}@127.0.0.1:{}", server.port))
            .timeout(secs(10.0))
    };
    let redis = builder("s3cret%2F1")
        .root_certificates(certificate.clone())
        .connect()
        .await
        .unwrap();
    exercise(&redis).await;

    let mut text = format!("{redis:?} {:?}", builder("s3cret"));
    let malformed = Redis::builder("redis://:s3cret@[");
    for wrong in [
        builder("s3cret-old").root_certificates(certificate),
        builder("s3cret%2F1"),
        malformed,
    ] {
        let error = wrong.connect().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        text += &format!("{error} {error:?}");
    }
    assert!(!(text + &events.text()).contains("s3cret"));
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn an_outage_costs_one_timeout_and_sharing_resumes_after_an_empty_restart() {
    let (events, mut server) = (Events::capture(), RedisServer::start());
    let redis = Redis::builder(&server.url())
        .timeout(secs(1.0))
        .connect()
        .await
        .unwrap();
    let site = Mock::always(Reply::page().after(0.01));
    let client = worker(&redis, "concurrency = 2\ndeadline = \"20s\"", &site);
    let sticky = || tokio::spawn(fetch(&client, leased(URL, Lease::sticky("s"))));
    sticky().await.unwrap().unwrap();

    // If each of these paid the timeout in turn, most would miss their deadline.
    server.process.signal("STOP");
    assert!(
        join_all((0..100).map(|_| sticky()))
            .await
            .into_iter()
            .all(|result| result.unwrap().is_ok())
    );
    assert_eq!((redis.is_connected(), site.peak()), (false, 2));

    server.restart();
    eventually("sharing resumes", || redis.is_connected()).await;
    flood(
        &[
            client.clone(),
            worker(&handle(&server.url()).await, "concurrency = 2", &site),
        ],
        40,
    )
    .await;
    assert_eq!(
        (
            site.peak(),
            events.named("store_lost").len(),
            events.named("store_resumed").len()
        ),
        (2, 1, 1)
    );
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn without_fallback_an_outage_refuses_requests_and_parks_nothing() {
    let mut server = RedisServer::start();
    server.process.kill();
    let redis = Redis::builder(&server.url())
        .fallback(false)
        .timeout(secs(10.0))
        .connect()
        .await
        .unwrap();
    let (site, queue) = (Mock::script([]), DeadLetterQueue::redis(&redis, "q"));
    let client = DeadLetterLayer::new(&queue).layer(worker(&redis, "", &site));
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(
        (
            error.kind(),
            error.to_string().contains("not parked"),
            site.count()
        ),
        (ErrorKind::Overloaded, true, 0)
    );
    server.restart();
    eventually("sharing starts", || redis.is_connected()).await;
    fetch(&client, get(URL)).await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_success_costs_two_round_trips_on_a_busy_route_and_a_queue_does_not_poll() {
    let server = RedisServer::start();
    let (redis, site) = (
        handle(&server.url()).await,
        Mock::always(Reply::page().after(0.0)),
    );
    let scripts_before_the_site = std::sync::Arc::new(std::sync::atomic::AtomicU64::new(0));
    let server = std::sync::Arc::new(server);
    let (watched, seen) = (server.clone(), scripts_before_the_site.clone());
    let watching = Mock::new(move |_| {
        seen.store(watched.scripts(), std::sync::atomic::Ordering::SeqCst);
        Reply::page()
    });
    let client = worker(&redis, "", &watching);
    // The first request also reads the route's health.
    for round_trips in [3, 2] {
        redis.flush().await;
        let before = server.scripts();
        let request = leased(URL, Lease::sticky("s").country("de"));
        fetch(&client, request).await.unwrap();
        let seen = scripts_before_the_site.load(std::sync::atomic::Ordering::SeqCst);
        assert_eq!(seen - before, round_trips);
    }

    let holder = worker(
        &handle(&server.url()).await,
        "concurrency = 1\nhead_only = true\ngrace = \"1h\"",
        &site,
    );
    let held = holder.oneshot(get(URL)).await.unwrap();
    let (before, start, waiter) = (
        server.scripts(),
        Instant::now(),
        worker(&redis, "concurrency = 1", &site),
    );
    let release = async {
        sleep(secs(1.5)).await;
        assert!((server.scripts() - before) as f64 <= 6.0 + 3.0 * since(start));
        assert_eq!(site.count(), 1);
        drop(held);
    };
    tokio::join!(flood(std::slice::from_ref(&waiter), 1000), release);
}

#[tokio::test]
#[ignore = "needs redis-server and faketime, which .ci/test installs"]
async fn workers_whose_clocks_are_30_seconds_apart_keep_one_rate() {
    if let Some(url) = role() {
        let client = worker(&handle(&url).await, "rate = 20", &Mock::script([]));
        flood(&[client], 20).await;
        return println!("say:{}", std::time::UNIX_EPOCH.elapsed().unwrap().as_secs());
    }
    let (server, start) = (RedisServer::start(), Instant::now());
    let mut workers = ["+0", "+30"].map(|offset| {
        let mut command = Command::new("faketime");
        command
            .args(["-f", offset])
            .arg(std::env::current_exe().unwrap())
            .env("TEST_ROLE", server.url());
        command.args([
            "fleet::workers_whose_clocks_are_30_seconds_apart_keep_one_rate",
            "--exact",
            "--ignored",
            "--nocapture",
        ]);
        Process::spawn(
            command
                .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
                .stdout(std::process::Stdio::piped()),
        )
    });
    let [ours, theirs] = workers
        .each_mut()
        .map(|worker| worker.hear().unwrap().parse::<f64>().unwrap());
    assert_within(theirs - ours, 20.0, 40.0);
    // Alone, each would take 1 s. A schedule on their own clocks would stall one for 30.
    assert_within(since(start), 1.95, 25.0);
    // Killing faketime would leave its child behind, so both are left to end by themselves.
    assert!(workers.iter_mut().all(|worker| worker.hear().is_none()));
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_dead_workers_leases_expire_and_a_live_ones_do_not() {
    const CONFIG: &str = "concurrency = 1\nmax_attempts = 1\nfailures_in_a_row = 1\ncooldown = \"0s\"\nmax_wait = \"200ms\"\n\
                          [hosts.\"probed.test\"]\nconcurrency = 2";
    let connect = async |url: &str| {
        Redis::builder(url)
            .claim_ttl(secs(1.5))
            .timeout(secs(10.0))
            .connect()
            .await
            .unwrap()
    };
    let slow = || {
        Mock::new(|hit| {
            if hit.path == "/down" {
                Reply::status(503)
            } else {
                Reply::page().after(hit.path[1..].parse().unwrap())
            }
        })
    };
    if let Some(url) = role() {
        let (redis, site) = (connect(&url).await, slow());
        let (client, queue) = (
            worker(&redis, CONFIG, &site),
            DeadLetterQueue::redis(&redis, "q"),
        );
        fetch(&client, get("https://probed.test/down"))
            .await
            .unwrap_err();
        park(&queue, get(URL)).await;
        redis.flush().await;
        let _letters = due(&queue).await;
        let holding = ["https://shop.test/5", "https://probed.test/99"]
            .map(|url| tokio::spawn(fetch(&client, get(url))));
        eventually("both are under way", || site.count() == 3).await;
        println!("say:holding");
        let [download, _] = holding;
        download.await.unwrap().unwrap();
        redis.flush().await;
        println!("say:released");
        return std::future::pending().await;
    }
    let server = RedisServer::start();
    let mut child = Process::myself(
        "fleet::a_dead_workers_leases_expire_and_a_live_ones_do_not",
        &server.url(),
    );
    let (redis, site) = (connect(&server.url()).await, slow());
    let (client, queue) = (
        worker(&redis, CONFIG, &site),
        DeadLetterQueue::redis(&redis, "q"),
    );
    let failure = async |url| {
        fetch(&client, get(url))
            .await
            .err()
            .map(|error| error.kind())
    };
    let state = async || {
        (
            failure("https://shop.test/0").await,
            failure("https://probed.test/0").await,
            due(&queue).await.len(),
        )
    };
    child.hear().unwrap();
    sleep(secs(2.5)).await;
    assert_eq!(
        state().await,
        (
            Some(ErrorKind::Overloaded),
            Some(ErrorKind::RouteUnavailable),
            0
        ),
        "while it lives"
    );

    child.signal("STOP");
    sleep(secs(1.6)).await;
    assert_eq!(state().await, (None, None, 1), "once it is silent");

    // It comes back, and releases a slot that is ours by now.
    let _ours = tokio::spawn(fetch(&client, get("https://shop.test/99")));
    eventually("we hold the slot", || site.count() == 3).await;
    child.signal("CONT");
    let _child = tokio::task::spawn_blocking(move || child.hear().map(|_| child))
        .await
        .unwrap()
        .unwrap();
    let third = worker(&connect(&server.url()).await, CONFIG, &site);
    assert_eq!(
        fetch(&third, get("https://shop.test/0"))
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Overloaded
    );
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn redis_state_of_format_version_1_opens() {
    let server = RedisServer::start();
    let fixture: HashMap<String, Vec<Vec<String>>> =
        serde_json::from_str(include_str!("../fixtures/redis-v1.json")).unwrap();
    for command in fixture.values().flatten() {
        redis::Cmd::new()
            .arg(command)
            .exec(&mut server.connection())
            .unwrap();
    }
    let (redis, site) = (handle(&server.url()).await, Mock::script([]));
    assert_is_fixture(&DeadLetterQueue::redis(&redis, "q")).await;

    let client = worker(&redis, "", &site);
    assert_eq!(
        verdict(&fetch(&client, leased(URL, Lease::sticky("job-42"))).await).session(),
        Some(SessionId::new("job-42", 3))
    );
    assert_eq!(
        fetch(&client, get("https://paused.test/"))
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Overloaded
    );
    let error = fetch(
        &client,
        leased("https://open.test/", Lease::rotating().country("de")),
    )
    .await
    .unwrap_err();
    assert!(
        error.to_string().ends_with("the site answered 503"),
        "{error}"
    );
    let spent = worker(&redis, "", &Mock::always(Reply::status(503)));
    assert_eq!(
        fetch(&spent, get("https://spent.test/"))
            .await
            .unwrap_err()
            .reason(),
        Some(Reason::Budget)
    );
    assert!(redis.is_connected());
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_restart_is_noticed_and_mended_while_no_request_is_made() {
    let (events, mut server) = (Events::capture(), RedisServer::start());
    let redis = handle(&server.url()).await;
    server.restart();
    eventually("sharing resumes", || {
        !events.named("store_resumed").is_empty()
    })
    .await;
    park(&DeadLetterQueue::redis(&redis, "q"), get(URL)).await;
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_redis_that_is_full_says_so_and_its_letters_can_be_drained() {
    let server = RedisServer::start();
    let first = DeadLetterQueue::redis(&handle(&server.url()).await, "q");
    park(&first, get(URL)).await;
    server.query::<()>("CONFIG SET maxmemory 1");
    let error = fetch(&crate::dead_letter::parker(&first), get(URL))
        .await
        .unwrap_err();
    assert!(error.to_string().contains("maxmemory"), "{error}");

    let redis = handle(&server.url()).await;
    let queue = DeadLetterQueue::redis(&redis, "q");
    queue.ack(&due(&queue).await[0]).await.unwrap();
    assert_eq!(
        (queue.len().await.unwrap(), redis.is_connected()),
        (0, false)
    );
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn settings_that_mean_never_and_a_request_with_no_host_are_no_outage() {
    let nodes = RedisServer::cluster();
    let redis = handle(&nodes[0].url()).await;
    let never = Breaker::new().failures_in_a_row(1).cooldown(Duration::MAX);
    let client = ServiceBuilder::new()
        .layer(
            HostLimitLayer::new()
                .defaults(Limit::new().max_pause(Duration::MAX))
                .share(&redis),
        )
        .layer(CircuitBreakerLayer::new().defaults(never).share(&redis))
        .service(Mock::script([Reply::status(503), Reply::rate("1e300")]));
    let events = Events::capture();
    for url in [URL, "https://other.test/", "/no-host"] {
        fetch(&client, get(url)).await.unwrap();
    }
    redis.flush().await;
    assert_eq!(events.named("store_lost").len(), 0, "{}", events.text());
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_breaker_on_another_prefix_takes_no_word_from_the_limiter() {
    let server = RedisServer::start();
    let limits = HostLimitLayer::new().share(&handle(&server.url()).await);
    let own = Redis::builder(&server.url())
        .prefix("own")
        .timeout(secs(10.0))
        .connect()
        .await
        .unwrap();
    let breaker = CircuitBreakerLayer::new()
        .defaults(Breaker::new().failures_in_a_row(1))
        .share(&own);
    let client = limits.layer(breaker.layer(Mock::always(Reply::status(503))));
    fetch(&client, get(URL)).await.unwrap();
    own.flush().await;
    assert_eq!(
        fetch(&client, get(URL)).await.unwrap_err().kind(),
        ErrorKind::RouteUnavailable
    );
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_letter_stays_taken_while_a_full_redis_is_drained() {
    let server = RedisServer::start();
    let other = DeadLetterQueue::redis(&handle(&server.url()).await, "q");
    park(&other, get(URL)).await;
    server.query::<()>("CONFIG SET maxmemory 1");
    let builder = Redis::builder(&server.url())
        .timeout(secs(10.0))
        .claim_ttl(secs(1.5));
    let taken = due(&DeadLetterQueue::redis(
        &builder.connect().await.unwrap(),
        "q",
    ))
    .await;
    sleep(secs(2.5)).await;
    assert_eq!((taken.len(), due(&other).await.len()), (1, 0));
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_letter_too_large_for_the_timeout_is_refused_and_is_no_outage() {
    let server = RedisServer::start();
    let upload = Request::put(URL)
        .body(Full::<Bytes>::from(vec![b'x'; 5 << 20]))
        .unwrap();
    for (timeout, fits) in [(2.0, false), (10.0, true)] {
        let redis = Redis::builder(&server.url())
            .timeout(secs(timeout))
            .connect()
            .await
            .unwrap();
        let client = crate::dead_letter::parker(&DeadLetterQueue::redis(&redis, "q"));
        let error = fetch(&client, upload.clone()).await.unwrap_err();
        let explained = error.to_string().contains("`timeout`");
        assert_eq!(
            (error.is_parked(), explained, redis.is_connected()),
            (fits, !fits, true),
            "{error}"
        );
    }
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_server_that_quotes_the_login_does_not_put_it_in_the_error() {
    let server = RedisServer::with(|folder, port| {
        std::fs::write(folder.join("more.conf"), "rename-command HELLO \"\"").unwrap();
        vec![format!("--port {port}"), "--include more.conf".into()]
    });
    let url = format!("redis://:s3cret@127.0.0.1:{}", server.port);
    let error = Redis::connect(&url).await.unwrap_err();
    let text = format!("{error} {error:?}");
    assert!(text.contains("HELLO") && !text.contains("s3cret"), "{text}");
}

#[tokio::test]
async fn a_redis_that_is_down_behind_a_tcp_proxy_is_an_outage() {
    let proxy = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("redis://{}", proxy.local_addr().unwrap());
    tokio::spawn(async move { while proxy.accept().await.is_ok() {} });
    assert!(!Redis::connect(&url).await.unwrap().is_connected());
}
