//! What release 0.1.1 stored opens, and takes effect.
//!
//! That release wrote the fixtures. Only their times are changed: those that must still bind are far
//! in the future, and the rest are in the past. Packed values are percent-encoded.

use std::collections::HashMap;

use crate::{
    dead_letter::{due, park},
    fleet::{flood, worker},
    prelude::*,
    stores::handle,
    support::servers::RedisServer,
};

async fn stored_file() -> (tempfile::TempDir, DeadLetterQueue) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("letters.jsonl");
    std::fs::write(&path, include_str!("../fixtures/dead-letters-0.1.1.jsonl")).unwrap();
    (folder, DeadLetterQueue::file(path).await.unwrap())
}

async fn stored_redis() -> (RedisServer, Redis) {
    let server = RedisServer::start();
    let fixture: HashMap<String, Vec<Vec<String>>> =
        serde_json::from_str(include_str!("../fixtures/redis-0.1.1.json")).unwrap();
    let mut connection = server.connection();
    for command in fixture.values().flatten() {
        let mut replayed = redis::Cmd::new();
        replayed.arg(command).exec(&mut connection).unwrap();
    }
    let redis = handle(&server.url()).await;
    (server, redis)
}

/// Both stores hold these five letters. A sixth was acknowledged.
async fn assert_has_the_letters(queue: &DeadLetterQueue) {
    let letters = due(queue).await;
    let paths: Vec<_> = letters.iter().map(|letter| letter.uri().path()).collect();
    let expected = [
        "/pooled",
        "/shutdown",
        "/no-lease",
        "/empty-lease",
        "/country",
    ];
    assert_eq!(paths, expected);
    let lease = |at: usize| {
        letters[at]
            .request::<Bytes>()
            .extensions()
            .get::<Lease>()
            .cloned()
    };

    let pooled = lease(0).unwrap();
    assert_eq!(pooled.get_pool(), Some("shelf"));
    assert_eq!(pooled.get_max_uses(), Some(5));
    assert_eq!(pooled.get_ttl(), Some(secs(600.0)));
    assert_eq!(pooled.get_country(), Some("de"));

    assert_eq!(letters[1].kind(), Some(ErrorKind::Shutdown));
    assert_eq!(lease(1).unwrap().get_session(), Some("cart"));
    assert!(lease(2).is_none());
    for (at, country) in [(3, None), (4, Some("jp"))] {
        let lease = lease(at).unwrap();
        assert_eq!((lease.get_session(), lease.get_pool()), (None, None));
        assert_eq!(lease.get_country(), country);
    }
}

#[tokio::test]
async fn a_file_opens_whole() {
    let (_folder, queue) = stored_file().await;
    assert_eq!(queue.damaged().await.unwrap(), 0);
    assert_has_the_letters(&queue).await;
}

#[tokio::test]
async fn a_letter_is_sent_under_its_lease() {
    let (_folder, queue) = stored_file().await;
    let site = Mock::script([]);
    let client = EgressLayer::new(gateway()).layer(site.clone());
    for letter in due(&queue).await {
        let request: Req = letter.request();
        fetch(&client, request).await.unwrap();
    }
    let hits = site.hits();
    let countries: Vec<_> = hits.iter().map(|hit| hit.flag("country")).collect();
    assert_eq!(countries, [Some("de"), None, None, None, Some("jp")]);
    let sticky: Vec<_> = hits.iter().map(|hit| hit.flag("sid").is_some()).collect();
    assert_eq!(sticky, [true, true, false, false, false]);
    assert_eq!(hits[1].exit(), SessionId::new("cart", 0).to_string());
}

#[tokio::test]
async fn the_same_request_is_parked_as_the_same_letter() {
    let (_folder, queue) = stored_file().await;
    // No lease of that release inherited a ttl or a place.
    let in_full = |lease: Lease| lease.anywhere().ttl(secs(600.0));
    let pooled = in_full(Lease::pooled("shelf")).max_uses(5).country("de");
    for (path, lease) in [
        ("pooled", pooled),
        ("shutdown", in_full(Lease::sticky("cart"))),
        ("empty-lease", Lease::rotating().anywhere()),
        ("country", Lease::rotating().anywhere().country("jp")),
    ] {
        let url = format!("https://shop.example/{path}");
        park(&queue, leased(&url, lease)).await;
        assert_eq!(queue.len().await.unwrap(), 5, "{path}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_queue_on_redis_opens_whole() {
    let (_server, redis) = stored_redis().await;
    assert_has_the_letters(&DeadLetterQueue::redis(&redis, "q")).await;
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_letter_on_redis_keeps_its_count() {
    let (_server, redis) = stored_redis().await;
    let queue = DeadLetterQueue::redis(&redis, "q");
    park(&queue, get("https://shop.example/no-lease")).await;
    let counts: Vec<_> = due(&queue).await.iter().map(|it| it.count()).collect();
    assert_eq!(counts, [1, 1, 1, 1, 2]);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn no_key_is_taken_for_damaged_or_evicted() {
    let events = Events::capture();
    let (_server, redis) = stored_redis().await;
    let client = worker(&redis, "", &Mock::script([]));
    for host in ["narrow", "open", "paused", "shop", "spent"] {
        let url = format!("https://{host}.test/");
        for lease in [Lease::rotating(), Lease::sticky("job-42").country("de")] {
            fetch(&client, leased(&url, lease)).await.ok();
        }
    }
    redis.flush().await;
    assert_eq!(events.named("store_key_reset"), [""; 0]);
    assert_eq!(events.named("store_lost"), [""; 0]);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_gate_keeps_its_pause() {
    let (_server, redis) = stored_redis().await;
    let client = worker(&redis, "", &Mock::script([]));
    let result = fetch(&client, get("https://paused.test/")).await;
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Overloaded);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_controller_keeps_its_pace() {
    let (_server, redis) = stored_redis().await;
    let layer = EgressLayer::new(gateway()).share(&redis);
    let client = layer.layer(Mock::script([]));
    fetch(&client, get("https://narrow.test/")).await.unwrap();
    redis.flush().await;
    // The stored pace is 51.6, and an answer can raise it.
    assert_within(layer.snapshot().hosts()[0].pace().unwrap(), 51.0, 65.0);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn the_workers_are_counted() {
    let (mut server, redis) = stored_redis().await;
    let site = Mock::always(Reply::page().after(0.1));
    let client = [worker(&redis, "concurrency = 10", &site)];
    flood(&client, 1).await;
    server.process.kill();
    flood(&client, 10).await;
    // Four are stored, and this is the fifth.
    assert_eq!(site.peak(), 2);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn the_spent_bytes_count_against_the_cap() {
    const SPENT: u64 = 107_024;
    let (_server, redis) = stored_redis().await;
    for (cap, refusal) in [(SPENT, Some(ErrorKind::Gateway)), (SPENT + 1, None)] {
        let auth = GatewayAuthLayer::new(gateway().max_bytes(cap)).share(&redis);
        let result = auth.layer(Mock::script([])).oneshot(get(URL)).await;
        assert_eq!(result.err().map(|error| error.kind()), refusal);
    }
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_session_keeps_its_generation_in_its_place() {
    let (_server, redis) = stored_redis().await;
    let client = worker(&redis, "", &Mock::script([]));
    for (country, is_stored) in [("jp", false), ("de", true)] {
        let lease = Lease::sticky("job-42").country(country);
        let session = verdict(&fetch(&client, leased(URL, lease)).await).session();
        assert_eq!(session == Some(SessionId::new("job-42", 1)), is_stored);
    }
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_route_stays_open() {
    let (_server, redis) = stored_redis().await;
    let client = worker(&redis, "", &Mock::script([]));
    let request = leased("https://open.test/", Lease::rotating().country("de"));
    let error = fetch(&client, request).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::RouteUnavailable);
    assert!(error.to_string().ends_with("answered 503"), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_retry_budget_stays_spent() {
    let (_server, redis) = stored_redis().await;
    let client = worker(&redis, "", &Mock::always(Reply::status(503)));
    let result = fetch(&client, get("https://spent.test/")).await;
    assert_eq!(result.unwrap_err().reason(), Some(Reason::Budget));
}
