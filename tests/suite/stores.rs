//! One suite for both stores, so that a fleet behaves as one process does.
//!
//! Each test has two workers. In memory they share layers, and on Redis nothing but the server.
//! Redis has its own clock, so these run in real time, and assert only what a slow machine keeps.

use tower_egress::dead_letter::Parking;

use crate::{
    dead_letter::{due, park},
    prelude::*,
    support::servers::RedisServer,
};

pub struct Store(Option<RedisServer>);

pub async fn handle(url: &str) -> Redis {
    // A loaded test machine must not be taken for an outage.
    Redis::builder(url)
        .timeout(secs(10.0))
        .connect()
        .await
        .unwrap()
}

/// For how many seconds a worker trusts its copy of a route's health.
const ROUTE_LAG: f64 = 0.25;

struct Pair {
    workers: [Egress<Mock>; 2],
    layers: [EgressLayer; 2],
    handles: Vec<Redis>,
}

impl Store {
    async fn pair(&self, config: &str, site: &Mock) -> Pair {
        let config = Config::from_toml(&format!(
            "[defaults]\nbackoff = \"1ms\"\nwait_when_open = \"0s\"\n{config}"
        ))
        .unwrap();
        let new_layer = |()| EgressLayer::new(gateway()).config(&config);
        let mut handles = Vec::new();
        // Without Redis, clones stand for the workers.
        let mut layers = [(); 2].map(new_layer);
        if self.0.is_none() {
            layers[1] = layers[0].clone();
        }
        for (layer, server) in layers.iter_mut().zip(self.0.iter().cycle()) {
            handles.push(handle(&server.url()).await);
            *layer = layer.clone().share(&handles[handles.len() - 1]);
        }
        Pair {
            workers: layers.each_ref().map(|layer| layer.layer(site.clone())),
            layers,
            handles,
        }
    }

    async fn queues(&self) -> [DeadLetterQueue; 2] {
        let Some(server) = &self.0 else {
            return [(); 2].map({
                let queue = DeadLetterQueue::memory();
                move |()| queue.clone()
            });
        };
        [
            DeadLetterQueue::redis(&handle(&server.url()).await, "q"),
            DeadLetterQueue::redis(&handle(&server.url()).await, "q"),
        ]
    }
}

impl Pair {
    /// One request, whose result the store has taken by the time this returns.
    async fn send(&self, worker: usize, request: Req) -> Result<Response<Bytes>, Error> {
        let result = fetch(&self.workers[worker % 2], request).await;
        join_all(self.handles.iter().map(Redis::flush)).await;
        result
    }

    async fn flood(&self, count: usize) -> usize {
        let send =
            |n: usize| tokio::spawn(fetch(&self.workers[n % 2], get(&format!("{URL}{}", n % 2))));
        join_all((0..count).map(send).collect::<Vec<_>>())
            .await
            .into_iter()
            .filter(|r| r.as_ref().unwrap().is_ok())
            .count()
    }

    async fn is_open(&self, worker: usize, path: &str) -> bool {
        let result = self.send(worker, get(&format!("{URL}{path}"))).await;
        result.is_err_and(|error| error.kind() == ErrorKind::RouteUnavailable)
    }
}

fn by_path() -> Mock {
    Mock::new(|hit| {
        Reply::status(hit.path[1..4].parse().unwrap()).after(if hit.path.ends_with("slow") {
            0.5
        } else {
            0.0
        })
    })
}

macro_rules! on_both {
    ($($name:ident)*) => {
        mod memory {
            $(#[tokio::test] async fn $name() { super::$name(super::Store(None)).await })*
        }
        mod redis {
            $(
                #[tokio::test]
                #[ignore = "needs redis-server, which .ci/test installs"]
                async fn $name() { super::$name(super::Store(Some(super::RedisServer::start()))).await }
            )*
        }
    };
}

on_both! {
    slots_are_shared_and_no_worker_starves cancelled_requests_leave_no_slot_behind the_rate_is_shared
    a_pause_is_shared a_very_long_pause_refuses_all_workers the_adaptive_pace_is_one_estimate
    a_stated_quota_is_shared a_refused_request_uses_none_of_the_pace budgets_are_shared
    routes_open_by_a_run_or_by_share routes_have_one_probe_and_close_together
    blocks_of_one_generation_count_once only_rate_opens_a_route session_generations_are_shared
    a_letter_holds_all_that_a_replay_needs a_letter_leaves_only_when_acknowledged
    workers_never_take_the_same_letter letters_wait_until_due_and_safe
    limits_change_while_a_request_waits a_quota_that_is_no_longer_followed_holds_nothing_back
    a_long_wait_that_has_ended_does_not_lengthen_the_next a_groups_slots_are_shared
}

async fn slots_are_shared_and_no_worker_starves(store: Store) {
    let site = Mock::always(Reply::page().after(0.05));
    assert_eq!(
        store.pair("concurrency = 3", &site).await.flood(60).await,
        60
    );
    assert_eq!(site.peak(), 3);
    let firsts = site.hits()[..30]
        .iter()
        .filter(|hit| hit.path == "/0")
        .count();
    assert!((10..=20).contains(&firsts), "{firsts} of the first 30");
}

async fn cancelled_requests_leave_no_slot_behind(store: Store) {
    let (site, mut dice) = (
        Mock::always(Reply::page().after(0.01)),
        fastrand::Rng::with_seed(1),
    );
    let pair = store
        .pair("concurrency = 2\nmax_wait = \"5s\"", &site)
        .await;
    for n in 0..100 {
        let both = join_all([n, n + 1, n].map(|n| fetch(&pair.workers[n % 2], get(URL))));
        timeout(Duration::from_micros(dice.u64(..3000)), both)
            .await
            .ok();
    }
    assert_eq!((pair.flood(10).await, site.peak()), (10, 2));
}

async fn the_rate_is_shared(store: Store) {
    let site = Mock::script([]);
    let (pair, start) = (
        store.pair("rate = 40\nburst = 5", &site).await,
        Instant::now(),
    );
    assert_eq!(pair.flood(45).await, 45);
    assert!(since(start) >= 0.99);
}

async fn a_pause_is_shared(store: Store) {
    let site = Mock::script([Reply::rate("1")]);
    let pair = store
        .pair("max_attempts = 1\nadaptive = false", &site)
        .await;
    pair.send(0, get(URL)).await.unwrap_err();
    pair.send(1, get(URL)).await.unwrap();
    assert!(site.gaps()[0] >= 1.0);
}

async fn a_very_long_pause_refuses_all_workers(store: Store) {
    let pair = store
        .pair(
            "",
            &Mock::script([Reply::rate("3600"), Reply::rate("3600")]),
        )
        .await;
    pair.send(0, get(URL)).await.unwrap_err();
    let error = pair.send(1, get(URL)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Overloaded);
    assert_within(error.retry_after().unwrap().as_secs_f64(), 3500.0, 3600.0);
}

async fn the_adaptive_pace_is_one_estimate(store: Store) {
    let site = Mock::new(|hit| {
        if [19, 25, 26, 27, 28, 29].contains(&hit.number) {
            Reply::status(429)
        } else {
            Reply::page()
        }
    });
    let (pair, mut paces) = (store.pair("max_attempts = 1", &site).await, Vec::new());
    for n in 0..30 {
        pair.send(n, get(URL)).await.ok();
        paces.push(pair.layers[n % 2].snapshot().hosts()[0].pace());
    }
    // A first step, growth by half a request a reply, and a second step at the fifth strike.
    let first = paces[19].unwrap();
    assert!(paces[18].is_none() && first <= 19.0 + 1e-9);
    assert_within(paces[24].unwrap() - first, 2.499, 2.501);
    assert_eq!(paces[28], paces[24]);
    assert_within(paces[29].unwrap() / paces[24].unwrap(), 0.2, 0.7);
}

async fn a_stated_quota_is_shared(store: Store) {
    let left = |n: usize| Reply::page().header("ratelimit", format!("q;r={n};t=1"));
    let site = Mock::script([left(2), left(1).after(0.1), left(0).after(0.1)]);
    let pair = store.pair("", &site).await;
    pair.send(0, get(URL)).await.unwrap();
    assert_eq!(pair.flood(4).await, 4);
    assert!(site.hits()[3].at - site.hits()[0].at >= secs(1.0));
}

async fn a_refused_request_uses_none_of_the_pace(store: Store) {
    let pair = store
        .pair(
            "rate = 1\nfailures_in_a_row = 1\nmax_attempts = 1\nmax_wait = \"10s\"",
            &by_path(),
        )
        .await;
    assert!(!pair.is_open(0, "503").await);
    let refusals = join_all((0..30).map(|_| fetch(&pair.workers[1], get(URL)))).await;
    assert!(
        refusals
            .into_iter()
            .all(|result| result.unwrap_err().kind() == ErrorKind::RouteUnavailable)
    );
}

async fn budgets_are_shared(store: Store) {
    let config = "reserve = 3\nreserve_refill = 0\ntransient_budget = 0.25\nidentity_budget = 0\nmax_attempts = 99\n\
                  max_backoff = \"1ms\"\nfailures_in_a_row = 99\nopen_below = 0\nadaptive = false";
    let pair = store.pair(config, &by_path()).await;
    for _ in 0..16 {
        pair.send(0, get(&format!("{URL}200"))).await.unwrap();
    }
    for (worker, status, retries) in [(1, 503, 4 + 3), (0, 503, 0), (0, 403, 3), (1, 403, 0)] {
        let error = pair
            .send(worker, get(&format!("{URL}{status}")))
            .await
            .unwrap_err();
        assert_eq!(
            (error.reason(), error.attempts().len() - 1),
            (Some(Reason::Budget), retries)
        );
    }
}

async fn routes_open_by_a_run_or_by_share(store: Store) {
    let pair = store
        .pair(
            "max_attempts = 1\nadaptive = false\nmax_pause = \"1ms\"\nhealth_window = 30\nopen_below = 0.5",
            &by_path(),
        )
        .await;
    for (host, warm, paths, passing) in [
        ("a", 0, &["502", "403", "429", "403"][..], 13),
        ("b", 0, &["200", "403", "403"], 20),
        ("c", 40, &["403", "403", "200"], 23),
    ] {
        for (n, path) in ["200"]
            .repeat(warm)
            .iter()
            .chain(paths.iter().cycle().take(passing + 1))
            .enumerate()
        {
            if n + 1 >= warm + passing {
                sleep(secs(ROUTE_LAG)).await;
            }
            let error = pair
                .send(n, get(&format!("https://{host}.test/{path}?{n}")))
                .await
                .err();
            let refusal = error.filter(|error| error.kind() == ErrorKind::RouteUnavailable);
            assert_eq!(
                refusal.is_some(),
                n == warm + passing,
                "{host}, request {n}"
            );
            assert!(refusal.is_none_or(|error| error.to_string().ends_with("answered 403")));
        }
    }
    pair.send(
        0,
        leased("https://a.test/200", Lease::rotating().country("us")),
    )
    .await
    .unwrap();
}

async fn routes_have_one_probe_and_close_together(store: Store) {
    let site = by_path();
    let pair = store
        .pair(
            "max_attempts = 1\nadaptive = false\nmax_pause = \"1ms\"\nfailures_in_a_row = 2\ncooldown = \"1s\"",
            &site,
        )
        .await;
    let crowd = async |path| {
        join_all((0..6).map(|n| pair.is_open(n, path)))
            .await
            .iter()
            .filter(|open| !**open)
            .count()
    };
    assert!(!pair.is_open(0, "503").await && !pair.is_open(1, "503").await);
    sleep(secs(ROUTE_LAG)).await;
    assert_eq!(crowd("200").await, 0);
    sleep(secs(1.0)).await;
    timeout(secs(0.2), pair.is_open(0, "200-slow"))
        .await
        .unwrap_err();
    join_all(pair.handles.iter().map(Redis::flush)).await;
    assert_eq!(
        [
            crowd("429-slow").await,
            crowd("503-slow").await,
            crowd("200").await
        ],
        [1, 1, 0]
    );
    sleep(secs(1.0)).await;
    assert_eq!(
        [
            crowd("200-slow").await,
            crowd("200-slow").await,
            crowd("200-slow").await
        ],
        [1, 1, 6]
    );
}

async fn blocks_of_one_generation_count_once(store: Store) {
    let pair = store
        .pair(
            "max_attempts = 1\nadaptive = false\nfailures_in_a_row = 2",
            &by_path(),
        )
        .await;
    let blocked = |n| pair.send(n, leased(&format!("{URL}403-slow"), Lease::sticky("s")));
    join_all((0..6).map(blocked)).await;
    assert_eq!(blocked(0).await.unwrap_err().kind(), ErrorKind::Exhausted);
    // After failures in a crowd, a fleet sends one more request before it opens a route.
    blocked(0).await.unwrap_err();
    assert!(pair.is_open(1, "200").await);
}

async fn only_rate_opens_a_route(store: Store) {
    let pair = store
        .pair(
            "max_attempts = 1\nadaptive = false\nrate_patience = \"500ms\"",
            &by_path(),
        )
        .await;
    assert_eq!(
        [
            pair.is_open(0, "429").await,
            pair.is_open(1, "429").await,
            pair.is_open(0, "200").await
        ],
        [false, false, true]
    );
}

async fn session_generations_are_shared(store: Store) {
    let site = Mock::script([Reply::status(403).after(0.3), Reply::status(403).after(0.3)]);
    let pair = store.pair("max_attempts = 1", &site).await;
    let sticky = |n| pair.send(n, leased(URL, Lease::sticky("s")));
    join_all([sticky(0), sticky(0)]).await;
    for worker in [1, 0] {
        assert_eq!(
            verdict(&sticky(worker).await).session(),
            Some(SessionId::new("s", 1))
        );
    }
}

async fn a_letter_holds_all_that_a_replay_needs(store: Store) {
    let [ours, theirs] = store.queues().await;
    let lease = Lease::sticky("Küche")
        .ttl(secs(90.0))
        .country("br")
        .region("SP")
        .city("São Paulo")
        .asn(1)
        .strict(true);
    let request = Request::patch("https://shop.test/a?b=c")
        .header("accept", "a")
        .header("accept", &b"\xe9"[..]);
    let request = request
        .extension(lease.clone())
        .extension(Repeatable::new())
        .body(Bytes::from_static(b"\xff\0"))
        .unwrap();
    park(&ours, request.clone().map(Full::new)).await;
    let letter = due(&theirs).await.remove(0);
    let replayed = letter.request::<Bytes>();
    assert_eq!(format!("{replayed:?}"), format!("{request:?}"));
    assert_eq!(
        (replayed.extensions().get(), replayed.extensions().get()),
        (Some(&lease), Some(&Repeatable::new()))
    );
    assert_eq!(
        (letter.kind(), letter.attempts(), letter.count()),
        (Some(ErrorKind::Exhausted), 1, 1)
    );
    assert!(letter.error().contains("503"));
}

async fn a_letter_leaves_only_when_acknowledged(store: Store) {
    let [queue, _] = store.queues().await;
    park(&queue, get(URL)).await;
    park(&queue, get(URL)).await;
    drop(due(&queue).await);
    let mut replay = queue.replay();
    let first = replay.next().await.unwrap().unwrap();
    sleep(secs(0.01)).await;

    // It fails again, though the caller has added a header. A late acknowledgement must not lose it.
    let mut request: Req = first.request();
    request.headers_mut().insert("x-trace", 2.into());
    park(&queue, request).await;
    queue.ack(&first).await.unwrap();
    assert!(replay.next().await.unwrap().is_none());
    let second = due(&queue).await.remove(0);
    assert_eq!(
        (
            first.count(),
            second.count(),
            second.key(),
            queue.len().await.unwrap()
        ),
        (2, 3, first.key(), 1)
    );
    assert!(second.due() > first.due());
    queue.ack(&second).await.unwrap();
    assert_eq!(queue.len().await.unwrap(), 0);
}

async fn workers_never_take_the_same_letter(store: Store) {
    let queues = store.queues().await;
    join_all((0..250).map(|n| park(&queues[n % 2], get(&format!("{URL}{n}"))))).await;
    let taken = join_all(queues.iter().map(due)).await;
    let keys: std::collections::HashSet<_> =
        taken.iter().flatten().map(|letter| letter.key()).collect();
    assert_eq!(
        (
            taken.iter().flatten().count(),
            keys.len(),
            due(&queues[0]).await.len()
        ),
        (250, 250, 0)
    );
}

async fn letters_wait_until_due_and_safe(store: Store) {
    let [queue, _] = store.queues().await;
    let later = DeadLetterLayer::new(&queue)
        .defaults(Parking::new())
        .layer(Mock::always(Reply::reset()));
    join_all((0..150).map(|n| fetch(&later, get(&format!("{URL}{n}"))))).await;
    park(&queue, post(URL, "order=1")).await;
    assert!(queue.replay().next().await.unwrap().is_none());
    assert_eq!(
        due(&queue)
            .await
            .iter()
            .map(|letter| letter.may_have_been_applied())
            .collect::<Vec<_>>(),
        [true]
    );
    let (mut early, mut taken) = (queue.replay().include_early(true), 0);
    while early.next().await.unwrap().is_some() {
        taken += 1;
    }
    assert_eq!(taken, 150);
}

async fn limits_change_while_a_request_waits(store: Store) {
    for (config, first, change) in [
        ("rate = 0.001\nburst = 2", 200, Limit::new().rate(100.0)),
        ("max_attempts = 1", 429, Limit::new().adaptive(false)),
    ] {
        let site = Mock::script([Reply::status(first), Reply::status(first)]);
        let (pair, url) = (
            store.pair(config, &site).await,
            format!("https://h{first}.test/"),
        );
        for _ in 0..2 {
            pair.send(0, get(&url)).await.ok();
        }
        let waiting = tokio::spawn(join_all(
            (0..200).map(|_| fetch(&pair.workers[0], get(&url))),
        ));
        sleep(secs(0.1)).await;
        pair.layers[0].get_limit().update_defaults(change).unwrap();
        timeout(secs(10.0), waiting).await.expect(config).unwrap();
    }
}

async fn a_quota_that_is_no_longer_followed_holds_nothing_back(store: Store) {
    let nearly_spent = Reply::page().header("ratelimit", "q;r=2;t=100");
    let pair = store
        .pair("max_wait = \"5s\"", &Mock::script([nearly_spent]))
        .await;
    pair.send(0, get(URL)).await.unwrap();
    for layer in &pair.layers {
        let ignore = Limit::new().follow_quota(false);
        layer.get_limit().update_defaults(ignore).unwrap();
    }
    assert_eq!(pair.flood(10).await, 10);
}

async fn a_long_wait_that_has_ended_does_not_lengthen_the_next(store: Store) {
    let site = Mock::script([Reply::rate("86400"), Reply::page(), Reply::rate("301")]);
    let config = "max_attempts = 1\nadaptive = false\nmax_pause = \"1s\"";
    let pair = store.pair(config, &site).await;
    pair.send(0, get(URL)).await.unwrap_err();
    sleep(secs(1.1)).await;
    pair.send(0, get(URL)).await.unwrap();
    pair.send(0, get(URL)).await.unwrap_err();
    let error = pair.send(1, get(URL)).await.unwrap_err();
    assert_within(error.retry_after().unwrap().as_secs_f64(), 299.0, 301.0);
}

async fn a_groups_slots_are_shared(store: Store) {
    let site = Mock::always(Reply::page().after(0.05));
    let pair = store.pair("group = \"all\"\nconcurrency = 3", &site).await;
    let send = |n: usize| fetch(&pair.workers[n % 2], get(&format!("https://h{n}.test/")));
    assert!(join_all((0..30).map(send)).await.iter().all(Result::is_ok));
    assert_eq!(site.peak(), 3);
}
