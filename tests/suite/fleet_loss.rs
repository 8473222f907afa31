//! A fleet whose Redis evicts its keys, stalls, or is gone.

use crate::{
    dead_letter::{due, park, parker},
    fleet::{flood, worker},
    prelude::*,
    stores::handle,
    support::servers::RedisServer,
};

const SLOTS: &str = "egress:v1:{shop.test}:slots";
const GATE: &str = "egress:v1:{shop.test}:gate";
const WORKERS: &str = "egress:v1:{shop.test}:workers";
/// Longer than a worker waits after an eviction.
const HOLD_OFF: f64 = 31.0;
/// Longer than a worker waits between two censuses.
const CENSUS_INTERVAL: f64 = 0.6;

/// Moves the workers' clock, and not Redis's.
async fn skip(seconds: f64) {
    tokio::time::pause();
    tokio::time::advance(secs(seconds)).await;
    tokio::time::resume();
}

/// A site whose path `/slow` outlasts any test.
fn site() -> Mock {
    Mock::new(|hit| Reply::page().after(if hit.path == "/slow" { 3600.0 } else { 0.1 }))
}

/// Takes a slot, and keeps it.
async fn hold_a_slot(client: &Egress<Mock>, site: &Mock) {
    let before = site.count();
    tokio::spawn(fetch(client, get(&format!("{URL}slow"))));
    eventually("the slot is taken", || site.count() > before).await;
}

struct Member {
    redis: Redis,
    client: Egress<Mock>,
}

impl Member {
    async fn join(server: &RedisServer, settings: &str, site: &Mock) -> Self {
        let redis = handle(&server.url()).await;
        let client = worker(&redis, settings, site);
        Self { redis, client }
    }

    async fn fetch_one(&self) {
        fetch(&self.client, get(URL)).await.unwrap();
        self.redis.flush().await;
    }

    async fn notice_an_eviction(&self, server: &RedisServer) {
        self.fetch_one().await;
        server.query::<()>(&format!("DEL {GATE} {WORKERS}"));
        self.fetch_one().await;
        assert!(!self.redis.is_connected());
    }

    /// The most requests that it sends at once.
    async fn concurrency(&self, site: &Mock) -> usize {
        flood(std::slice::from_ref(&self.client), 12).await;
        site.peak()
    }
}

/// The last of three workers that share six slots. It has counted the other two.
async fn one_of_three(server: &RedisServer, site: &Mock) -> Member {
    for _ in 0..2 {
        Member::join(server, "", site).await.fetch_one().await;
    }
    let member = Member::join(server, "concurrency = 6", site).await;
    member.fetch_one().await;
    member
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn an_evicted_slot_is_reported_with_its_cure() {
    let (events, server, site) = (Events::capture(), RedisServer::start(), site());
    let member = Member::join(&server, "", &site).await;
    hold_a_slot(&member.client, &site).await;
    server.query::<()>(&format!("DEL {SLOTS}"));
    member.fetch_one().await;
    let [lost] = &events.named("store_lost")[..] else {
        panic!("{}", events.text());
    };
    assert!(lost.contains("maxmemory-policy noeviction"), "{lost}");
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_worker_with_no_slot_learns_of_the_eviction_that_another_found() {
    let (server, site) = (RedisServer::start(), site());
    let idle = Member::join(&server, "", &site).await;
    let busy = Member::join(&server, "", &site).await;
    idle.fetch_one().await;
    hold_a_slot(&busy.client, &site).await;
    server.query::<()>(&format!("DEL {SLOTS}"));
    busy.fetch_one().await;
    idle.fetch_one().await;
    assert!(!idle.redis.is_connected());
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_server_that_really_evicts_leaves_a_worker_its_share() {
    let (server, site) = (RedisServer::start(), site());
    let member = one_of_three(&server, &site).await;
    server.query::<()>("CONFIG SET maxmemory-policy volatile-ttl");
    server.query::<()>("CONFIG SET maxmemory 1");
    eventually("all is evicted", || server.query::<u32>("DBSIZE") == 0).await;
    server.query::<()>("CONFIG SET maxmemory 0");
    assert_eq!(member.concurrency(&site).await, 2);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_busy_fleet_keeps_its_limit_while_its_keys_keep_vanishing() {
    let (server, site) = (RedisServer::start(), site());
    let mut workers = Vec::new();
    for _ in 0..3 {
        workers.push(Member::join(&server, "concurrency = 6", &site).await.client);
    }
    let evict = async {
        eventually("all have counted each other", || site.count() >= 60).await;
        while site.count() < 180 {
            server.query::<()>("FLUSHALL");
            sleep(secs(0.02)).await;
        }
    };
    tokio::join!(flood(&workers, 180), evict);
    // At worst, one worker has all six slots when the other two start on their shares.
    assert_within(site.peak() as f64, 6.0, 10.0);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_census_that_has_just_dropped_does_not_raise_a_workers_share() {
    let (mut server, site) = (RedisServer::start(), site());
    let member = one_of_three(&server, &site).await;
    server.query::<()>(&format!("DEL {WORKERS}"));
    sleep(secs(CENSUS_INTERVAL)).await;
    member.fetch_one().await;
    server.process.kill();
    assert_eq!(member.concurrency(&site).await, 2);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_census_that_stays_lower_is_believed() {
    let (mut server, site) = (RedisServer::start(), site());
    let member = one_of_three(&server, &site).await;
    server.query::<()>(&format!("DEL {WORKERS}"));
    for _ in 0..2 {
        skip(11.0).await;
        member.fetch_one().await;
    }
    server.process.kill();
    assert_eq!(member.concurrency(&site).await, 6);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_second_eviction_leaves_a_worker_the_same_share() {
    let (server, site) = (RedisServer::start(), site());
    let member = one_of_three(&server, &site).await;
    server.query::<()>(&format!("DEL {WORKERS}"));
    sleep(secs(CENSUS_INTERVAL)).await;
    member.notice_an_eviction(&server).await;
    skip(HOLD_OFF).await;
    eventually("sharing resumes", || member.redis.is_connected()).await;
    member.notice_an_eviction(&server).await;
    assert_eq!(member.concurrency(&site).await, 2);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn sharing_does_not_resume_right_after_an_eviction() {
    let server = RedisServer::start();
    let member = Member::join(&server, "", &site()).await;
    member.notice_an_eviction(&server).await;
    sleep(secs(2.0)).await;
    assert!(!member.redis.is_connected());
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn an_empty_restart_is_not_also_taken_for_an_eviction() {
    let (events, mut server, site) = (Events::capture(), RedisServer::start(), site());
    let member = Member::join(&server, "", &site).await;
    hold_a_slot(&member.client, &site).await;
    server.restart();
    let has_resumed = || !events.named("store_resumed").is_empty();
    eventually("sharing resumes", has_resumed).await;
    member.fetch_one().await;
    assert_eq!(events.named("store_lost").len(), 1);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_key_that_the_worker_reset_is_not_taken_for_an_eviction() {
    let (server, site) = (RedisServer::start(), site());
    let member = Member::join(&server, "", &site).await;
    for key in [SLOTS, GATE] {
        hold_a_slot(&member.client, &site).await;
        server.query::<()>(&format!("SET {key} garbage"));
        member.fetch_one().await;
        assert!(member.redis.is_connected(), "{key}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_slot_that_expired_is_not_taken_for_an_eviction() {
    let (server, site) = (RedisServer::start(), site());
    let builder = Redis::builder(&server.url()).timeout(secs(10.0));
    let redis = builder.claim_ttl(secs(0.2)).connect().await.unwrap();
    let client = worker(&redis, "", &site);
    hold_a_slot(&client, &site).await;
    // This blocks the runtime, so nothing renews the slot.
    std::thread::sleep(secs(0.6));
    fetch(&client, get(URL)).await.unwrap();
    assert!(redis.is_connected());
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_request_is_parked_after_an_eviction() {
    let server = RedisServer::start();
    let member = Member::join(&server, "", &site()).await;
    member.notice_an_eviction(&server).await;
    park(&DeadLetterQueue::redis(&member.redis, "q"), get(URL)).await;
}

/// Parks `count` requests while the server is stopped for a second. Returns the queue.
async fn park_during_a_stall(server: &RedisServer, count: usize) -> DeadLetterQueue {
    let redis = Redis::connect(&server.url()).await.unwrap();
    let queue = DeadLetterQueue::redis(&redis, "q");
    // The server now has the script, so it runs the calls that it finds when it continues.
    queue.len().await.unwrap();
    server.process.signal("STOP");
    let parking = join_all((0..count).map(|n| park(&queue, get(&format!("{URL}{n}")))));
    let stall = async {
        sleep(secs(1.0)).await;
        server.process.signal("CONT");
    };
    tokio::join!(parking, stall);
    DeadLetterQueue::redis(&handle(&server.url()).await, "q")
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_stall_leaves_no_request_unparked() {
    let server = RedisServer::start();
    let queue = park_during_a_stall(&server, 200).await;
    assert_eq!(queue.len().await.unwrap(), 200);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_letter_that_was_sent_twice_counts_once() {
    let server = RedisServer::start();
    let queue = park_during_a_stall(&server, 1).await;
    assert_eq!(due(&queue).await[0].count(), 1);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn many_requests_give_up_parking_together() {
    let server = RedisServer::start();
    let redis = Redis::connect(&server.url()).await.unwrap();
    let client = parker(&DeadLetterQueue::redis(&redis, "q"));
    server.process.signal("STOP");
    let start = Instant::now();
    // If each batch of them waited for a timeout, they would take 40 s.
    join_all((0..5000).map(|n| tokio::spawn(fetch(&client, get(&format!("{URL}{n}")))))).await;
    assert_within(since(start), 5.0, 25.0);
}

const CAP: u64 = 1_000_000;

/// A worker whose every request costs a hundredth of the cap.
fn spender(
    redis: &Redis,
) -> impl Service<Req, Response = Response<String>, Error = Error> + Clone + use<> {
    let transport = tower::service_fn(async |mut request: Req| {
        Credentials::take(&mut request).unwrap();
        Attempt::of(&mut request).record_bytes(CAP / 100);
        Ok::<_, Error>(Response::new(String::new()))
    });
    let auth = GatewayAuthLayer::new(gateway().max_bytes(CAP));
    auth.share(redis).layer(transport)
}

/// Four workers send a request each, and lose Redis. Returns the last one, how many more requests
/// it could send, and the error that stopped it.
async fn spend_a_share(
    server: &mut RedisServer,
    redis: &Redis,
) -> (
    impl Service<Req, Response = Response<String>, Error = Error> + Clone + use<>,
    usize,
    Error,
) {
    let workers = [(); 4].map(|()| spender(redis));
    for worker in &workers {
        fetch(worker, get(URL)).await.unwrap();
        redis.flush().await;
    }
    server.process.kill();
    eventually("Redis is lost", || !redis.is_connected()).await;
    let [.., last] = workers;
    for sent in 0..100 {
        if let Err(error) = fetch(&last, get(URL)).await {
            return (last, sent, error);
        }
    }
    panic!("the cap never stopped it");
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn without_redis_a_worker_spends_its_share_of_what_was_left() {
    let mut server = RedisServer::start();
    let redis = handle(&server.url()).await;
    let (_, sent, _) = spend_a_share(&mut server, &redis).await;
    assert_eq!(sent, 96 / 4);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn the_error_of_a_spent_share_names_redis() {
    let mut server = RedisServer::start();
    let redis = handle(&server.url()).await;
    let (.., error) = spend_a_share(&mut server, &redis).await;
    assert_eq!(error.kind(), ErrorKind::Gateway);
    assert!(error.to_string().contains("Redis"), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_worker_that_spent_its_share_goes_on_when_redis_is_back() {
    let mut server = RedisServer::start();
    let redis = handle(&server.url()).await;
    let (worker, ..) = spend_a_share(&mut server, &redis).await;
    server.restart();
    eventually("sharing resumes", || redis.is_connected()).await;
    fetch(&worker, get(URL)).await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn every_script_is_given_a_key() {
    let server = RedisServer::start();
    server.query::<()>("CONFIG SET slowlog-log-slower-than 0");
    server.query::<()>("CONFIG SET slowlog-max-len 100000");
    let builder = Redis::builder(&server.url()).timeout(secs(10.0));
    let redis = builder.claim_ttl(secs(0.6)).connect().await.unwrap();
    crate::fleet::exercise(&redis).await;
    // The clock is read with each renewal.
    sleep(secs(1.0)).await;
    for entry in server.query::<Vec<redis::Value>>("SLOWLOG GET 100000") {
        let command = entry.as_sequence().unwrap()[3].clone();
        let words: Vec<Vec<u8>> = redis::from_redis_value(command).unwrap();
        assert!(!words[0].starts_with(b"EVAL") || words[2] != b"0");
    }
}
