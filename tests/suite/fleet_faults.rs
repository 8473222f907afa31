//! A fleet whose Redis is damaged, restricted, lost, or written by an older release.

use crate::{
    dead_letter::parker,
    fleet::{flood, worker},
    prelude::*,
    stores::handle,
    support::servers::RedisServer,
};

/// Runs Lua on a packed table, which it calls `state`. Returns what the Lua leaves in `result`.
fn edit_state(server: &RedisServer, key: &str, lua: &str) -> String {
    let script = format!(
        "local state, result = cmsgpack.unpack(redis.call('GET', KEYS[1])), nil
        {lua}
        redis.call('SET', KEYS[1], cmsgpack.pack(state), 'KEEPTTL')
        return tostring(result)"
    );
    let mut command = redis::cmd("EVAL");
    command.arg(script).arg(1).arg(format!("egress:v1:{key}"));
    command.query(&mut server.connection()).unwrap()
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_damaged_key_is_reset_and_no_other_is_touched() {
    let events = Events::capture();
    let server = RedisServer::start();
    let redis = handle(&server.url()).await;
    let site = Mock::script([Reply::rate("3600"), Reply::rate("3600")]);
    let client = worker(&redis, "", &site);
    fetch(&client, get("https://paused.test/"))
        .await
        .unwrap_err();
    fetch(&client, get(URL)).await.unwrap();
    redis.flush().await;

    edit_state(&server, "{shop.test}:gate", "state.pace.pace = nil");
    for damage in [
        "PING",
        "SET egress:v1:{shop.test}:gate garbage",
        "SET egress:v1:{shop.test}:slots garbage",
        "SET egress:v1:{shop.test}:health: garbage",
        "SET egress:v1:{shop.test}:pace garbage",
    ] {
        server.query::<()>(damage);
        let before = events.named("store_key_reset").len();
        flood(&[worker(&redis, "", &site)], 1).await;
        redis.flush().await;
        assert_eq!(
            events.named("store_key_reset").len(),
            before + 1,
            "{damage}"
        );
    }
    assert_eq!(events.named("store_lost").len(), 0);
    let other = worker(&redis, "", &site);
    let refused = fetch(&other, get("https://paused.test/")).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Overloaded);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn parking_many_large_letters_at_once_is_no_outage() {
    let server = RedisServer::start();
    let redis = Redis::connect(&server.url()).await.unwrap();
    let client = parker(&DeadLetterQueue::redis(&redis, "q"));
    let body = Bytes::from(vec![b'x'; 100_000]);
    let park = |n| {
        let request = Request::put(format!("{URL}{n}")).body(Full::new(body.clone()));
        tokio::spawn(fetch(&client, request.unwrap()))
    };
    for result in join_all((0..1000).map(park).collect::<Vec<_>>()).await {
        let error = result.unwrap().unwrap_err();
        assert!(error.is_parked(), "{error}");
    }
    assert!(redis.is_connected());
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn the_documented_acl_works_and_so_does_one_without_dangerous_commands() {
    let manual = include_str!("../../docs/fleets.md");
    let documented = manual
        .split("ACL SETUSER crawler on >PASSWORD")
        .nth(1)
        .unwrap();
    let documented = documented.split("```").next().unwrap();
    let documented = documented.split_whitespace().collect::<Vec<_>>().join(" ");
    for rules in [&*documented, "~* &* +@all -@dangerous"] {
        let server = RedisServer::start();
        server.query::<()>(&format!("ACL SETUSER crawler on >secret {rules}"));
        let url = format!("redis://crawler:secret@127.0.0.1:{}", server.port);
        let redis = handle(&url).await;
        crate::fleet::exercise(&redis).await;
        let site = Mock::script([Reply::rate("0.01").after(0.01)]);
        flood(&[worker(&redis, "concurrency = 1", &site)], 5).await;
        let queue = DeadLetterQueue::redis(&redis, "q");
        let letter = queue.replay().include_early(true).next().await.unwrap();
        queue.ack(&letter.unwrap()).await.unwrap();
        redis.flush().await;
        let denied: Vec<redis::Value> = server.query("ACL LOG");
        assert_eq!(denied, [], "{rules}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_sentinels_address_is_an_error_that_says_so() {
    let server = RedisServer::sentinel();
    let error = Redis::connect(&server.url()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains("it is a Sentinel"), "{error}");
}

/// Three workers that have fetched `pages` together, and have then lost Redis.
async fn without_redis(settings: &str, site: &Mock, pages: usize) -> Vec<Egress<Mock>> {
    let mut server = RedisServer::start();
    let mut handles = Vec::new();
    for _ in 0..3 {
        handles.push(handle(&server.url()).await);
    }
    let start_worker = |redis| worker(redis, settings, site);
    let workers: Vec<_> = handles.iter().map(start_worker).collect();
    flood(&workers, pages).await;

    server.process.kill();
    eventually("Redis is lost", || !handles.iter().any(Redis::is_connected)).await;
    workers
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn when_redis_is_lost_the_workers_together_keep_to_the_limits() {
    let site = Mock::always(Reply::page().after(0.2));
    let workers = without_redis("concurrency = 6\nrate = 60", &site, 45).await;
    flood(&workers, 30).await;
    assert_eq!(site.peak(), 6);

    // A host that is new gets the same share.
    let send = |n: usize| tokio::spawn(fetch(&workers[n % 3], get("https://new.test/")));
    join_all((0..30).map(send).collect::<Vec<_>>()).await;
    assert_eq!((site.count(), site.peak()), (105, 6));
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn another_workers_pause_holds_a_request_that_already_has_its_slot() {
    let server = RedisServer::start();
    let site = Mock::script([Reply::rate("2")]);
    let redis = handle(&server.url()).await;
    let refused = worker(&redis, "max_attempts = 1", &site);

    let dialled = std::sync::Arc::new(tokio::sync::Barrier::new(2));
    let slow_dial = tower::service_fn(|mut request: Req| {
        let (dialled, site) = (dialled.clone(), site.clone());
        async move {
            dialled.wait().await;
            dialled.wait().await;
            Attempt::of(&mut request).ready_to_send().await?;
            site.oneshot(request).await.map_err(Error::new)
        }
    });
    let limits = HostLimitLayer::new().share(&handle(&server.url()).await);
    let pause = async {
        dialled.wait().await;
        fetch(&refused, get(URL)).await.unwrap_err();
        redis.flush().await;
        sleep(secs(0.5)).await;
        dialled.wait().await;
    };
    let (held, ()) = tokio::join!(fetch(&limits.layer(slow_dial), get(URL)), pause);
    held.unwrap();
    assert!(site.gaps()[0] >= 2.0);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_pace_that_0_1_0_stored_in_the_gate_is_kept() {
    const GATE: &str = "{shop.test}:gate";
    let server = RedisServer::start();
    server.query::<()>(&format!(
        "EVAL redis.call('SET',KEYS[1],cmsgpack.pack({{}})) 1 egress:v1:{GATE}"
    ));
    let stored = "state.pace = { pace = 50, sent = 40, base = 52, stepped_at = 32 }";
    edit_state(&server, GATE, stored);

    let redis = handle(&server.url()).await;
    let layer = EgressLayer::new(gateway()).share(&redis);
    let client = layer.layer(Mock::script([]));
    // Enough answers for the controller to be written.
    for _ in 0..20 {
        fetch(&client, get(URL)).await.unwrap();
    }
    redis.flush().await;

    assert!(server.query::<bool>("EXISTS egress:v1:{shop.test}:pace"));
    assert_within(layer.snapshot().hosts()[0].pace().unwrap(), 49.0, 65.0);
    let enforced = edit_state(&server, GATE, "result = state.pace.pace");
    assert_within(enforced.parse().unwrap(), 49.0, 65.0);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn the_failures_that_0_1_0_stored_still_count() {
    let server = RedisServer::start();
    let key = "{shop.test}:health:";
    server.query::<()>(&format!(
        "EVAL redis.call('SET',KEYS[1],cmsgpack.pack({{}})) 1 egress:v1:{key}"
    ));
    edit_state(&server, key, "state.window = '111111111'; state.streak = 9");

    let redis = handle(&server.url()).await;
    let client = worker(
        &redis,
        "max_attempts = 1",
        &Mock::always(Reply::status(503)),
    );
    fetch(&client, get(URL)).await.unwrap_err();
    redis.flush().await;
    let refusal = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::RouteUnavailable);
}

/// Fetches 300 pages from a site that allows 25 a second, and refuses the rest with 503. Returns
/// how many requests that took.
async fn requests_under_a_silent_limit(fleet_size: usize) -> f64 {
    let server = RedisServer::start();
    let mut full_at = Instant::now();
    let site = Mock::new(move |hit| {
        if full_at > hit.at + secs(0.5) {
            return Reply::status(503).after(0.002);
        }
        full_at = full_at.max(hit.at) + secs(1.0 / 25.0);
        Reply::page().after(0.05)
    });
    let mut workers = Vec::new();
    for _ in 0..fleet_size {
        let layer = EgressLayer::new(gateway()).share(&handle(&server.url()).await);
        workers.push(layer.layer(site.clone()));
    }
    let send = |n: usize| {
        let request = get(&format!("{URL}{n}"));
        tokio::spawn(fetch(&workers[n % fleet_size], request))
    };
    for result in join_all((0..300).map(send).collect::<Vec<_>>()).await {
        result.unwrap().unwrap();
    }
    site.count() as f64
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_fleet_finds_a_limit_that_does_not_say_429_and_loses_no_page() {
    assert_within(requests_under_a_silent_limit(3).await, 301.0, 400.0);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_fleet_finds_a_limit_though_no_worker_sees_enough_refusals_by_itself() {
    // Twenty workers take longer than three to collect their evidence.
    assert_within(requests_under_a_silent_limit(20).await, 301.0, 500.0);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn an_idle_worker_does_not_open_a_route_that_has_recovered() {
    let server = RedisServer::start();
    let failures = std::iter::repeat_n(Reply::status(503), 10);
    let site = Mock::script([Reply::page()].into_iter().chain(failures));
    let handles = [handle(&server.url()).await, handle(&server.url()).await];
    let breaker = |redis| CircuitBreakerLayer::new().share(redis).layer(site.clone());
    let [idle, busy] = handles.each_ref().map(breaker);
    for n in 0..11 {
        fetch(&idle, get(&format!("{URL}{n}"))).await.unwrap();
    }
    handles[0].flush().await;
    assert_eq!(fetch(&busy, get(URL)).await.unwrap().status(), 200);
    handles[1].flush().await;

    // A failing route waits for good news for five seconds.
    sleep(secs(5.0)).await;
    assert_eq!(fetch(&idle, get(URL)).await.unwrap().status(), 200);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_damaged_gate_does_not_cost_the_learned_pace() {
    let events = Events::capture();
    let server = RedisServer::start();
    let redis = handle(&server.url()).await;
    let client = worker(&redis, "", &Mock::script([Reply::status(429)]));
    fetch(&client, get(URL)).await.unwrap();
    redis.flush().await;
    // The result is published a moment after its slot is freed, and so meets the damage first.
    fetch(&client, get(URL)).await.unwrap();
    let start = Instant::now();
    while server.query::<u32>("ZCARD egress:v1:{shop.test}:slots") > 0 {
        assert!(since(start) < 20.0, "the slot was never freed");
        tokio::task::yield_now().await;
    }
    server.query::<()>("SET egress:v1:{shop.test}:gate garbage");
    redis.flush().await;
    flood(&[client], 1).await;

    let [reset] = &events.named("store_key_reset")[..] else {
        panic!("{}", events.text());
    };
    assert!(reset.contains(":gate"), "{reset}");
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn when_redis_is_lost_the_workers_divide_the_rate() {
    let workers = without_redis("rate = 30", &Mock::always(Reply::page()), 15).await;
    let start = Instant::now();
    flood(&workers, 33).await;
    // Each worker has ten gaps of a tenth of a second.
    assert!(since(start) >= 0.95, "{}", since(start));
}
