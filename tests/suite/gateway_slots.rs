//! What becomes of a host's slots while its requests wait for the gateway.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use tower::{service_fn, util::BoxCloneSyncService};

use crate::{fake_gateway::*, prelude::*, support::servers::RedisServer};

const SLOTS: usize = 4;

type Client = BoxCloneSyncService<Req, Response<String>, Error>;

fn limits() -> HostLimitLayer {
    HostLimitLayer::new().defaults(Limit::new().concurrency(SLOTS))
}

/// Counts the requests that are at a site, whichever way they came.
#[derive(Clone, Default)]
struct Load {
    requests: Arc<AtomicUsize>,
    peak: Arc<AtomicUsize>,
}

/// A request at the site. It ends when it is answered or cancelled.
struct Visit(Arc<AtomicUsize>);

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Load {
    /// A transport whose pages take this many seconds.
    fn transport(&self, seconds: f64) -> Client {
        let load = self.clone();
        BoxCloneSyncService::new(service_fn(move |mut request: Req| {
            Credentials::take(&mut request);
            let load = load.clone();
            async move {
                load.peak
                    .fetch_max(load.requests.fetch_add(1, SeqCst) + 1, SeqCst);
                let _visit = Visit(load.requests);
                sleep(secs(seconds)).await;
                Ok(Response::new(PAGE.to_owned()))
            }
        }))
    }

    fn peak(&self) -> usize {
        self.peak.load(SeqCst)
    }
}

/// A gateway with one connection, which a request to another host takes for `seconds`.
async fn full_for(seconds: f64) -> GatewayAuthLayer {
    let auth = GatewayAuthLayer::new(gateway().max_connections(1));
    let other = auth.layer(Load::default().transport(seconds));
    tokio::spawn(fetch(&other, get("https://other.test/")));
    sleep(secs(0.01)).await;
    auth
}

#[tokio::test(start_paused = true)]
async fn a_service_that_needs_no_gateway_gets_the_slots_and_the_limit_holds() {
    let (load, limits, start) = (Load::default(), limits(), Instant::now());
    let auth = full_for(10.0).await;
    let proxied = limits.layer(auth.layer(load.transport(1.0)));
    let direct = limits.layer(load.transport(0.3));
    let waiting = tokio::spawn(async move { crawl(&proxied, 1, 1000).await });
    sleep(secs(1.0)).await;

    assert_eq!(pages(&crawl(&direct, 1, 10 * SLOTS).await), 10 * SLOTS);
    assert_within(since(start), 4.0, 4.1);
    // These are still under way when the gateway has room again.
    assert_eq!(pages(&crawl(&direct, 1, 200).await), 200);
    assert_eq!(pages(&waiting.await.unwrap()), 1000);
    assert_eq!(load.peak(), SLOTS);
}

#[tokio::test(start_paused = true)]
async fn requests_that_would_wait_too_stay_in_the_hosts_queue() {
    let leases: [fn(usize) -> Lease; 3] = [
        |_| Lease::rotating(),
        |_| Lease::sticky("one"),
        |number| Lease::sticky(number.to_string()),
    ];
    for lease in leases {
        let load = Load::default();
        let auth = full_for(10.0).await;
        let admitted = Arc::new(AtomicUsize::new(0));
        let counter = admitted.clone();
        let client = ServiceBuilder::new()
            .layer(limits())
            .map_request(move |request: Req| {
                counter.fetch_add(1, SeqCst);
                request
            })
            .layer(auth)
            .service(load.transport(0.1));
        let send = |number| tokio::spawn(fetch(&client, leased(URL, lease(number))));
        let tasks: Vec<_> = (0..100).map(send).collect();

        sleep(secs(9.0)).await;
        assert_eq!(admitted.load(SeqCst), SLOTS);
        for task in tasks {
            task.await.unwrap().unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn max_wait_holds_for_all_but_those_that_were_passed_on() {
    let limit = Limit::new().concurrency(SLOTS).rate(0.1);
    let limits = HostLimitLayer::new().defaults(limit.max_wait(secs(15.0)));
    let auth = full_for(1.0).await;
    let client = limits.layer(auth.layer(Load::default().transport(0.1)));
    assert_eq!(pages(&crawl(&client, 1, 20).await), SLOTS);
}

#[tokio::test(start_paused = true)]
async fn those_that_queued_meanwhile_are_not_overtaken_afterwards() {
    const CALLERS: usize = 100;
    // Until the login has worked, the gateway gets fewer dials than this.
    let limits = HostLimitLayer::new().defaults(Limit::new().concurrency(20));
    let auth = GatewayAuthLayer::new(gateway());
    let client = limits.layer(auth.layer(Load::default().transport(0.1)));
    let mut callers = tokio::task::JoinSet::new();
    for _ in 0..CALLERS {
        let client = client.clone();
        callers.spawn(async move {
            for _ in 0..20 {
                let start = Instant::now();
                fetch(&client, get(URL)).await.unwrap();
                assert_within(since(start), 0.0, 0.8);
            }
        });
    }
    callers.join_all().await;
}

#[tokio::test(start_paused = true)]
async fn a_request_that_waits_for_a_slot_does_not_keep_the_connection_from_other_hosts() {
    let (load, limits, start) = (Load::default(), limits(), Instant::now());
    let auth = full_for(2.0).await;
    let proxied = limits.layer(auth.layer(load.transport(0.1)));
    let direct = limits.layer(load.transport(20.0));
    let waiting = tokio::spawn(fetch(&proxied, get("https://h0.test/")));
    sleep(secs(0.1)).await;
    let others = tokio::spawn(async move { crawl(&direct, 1, SLOTS).await });
    sleep(secs(2.4)).await;

    fetch(&proxied, get(URL)).await.unwrap();
    assert_within(since(start), 3.0, 3.2);
    waiting.await.unwrap().unwrap();
    assert_within(since(start), 20.1, 20.3);
    assert_eq!(pages(&others.await.unwrap()), SLOTS);
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_does_not_refuse_a_request_that_can_get_through() {
    let load = Load::default();
    let limits = HostLimitLayer::new().defaults(Limit::new().concurrency(1).max_queue(1));
    let proxied = limits.layer(full_for(5.0).await.layer(load.transport(0.1)));
    let direct = limits.layer(load.transport(0.1));
    let waiting = tokio::spawn(async move { crawl(&proxied, 1, 3).await });
    sleep(secs(1.0)).await;

    assert_eq!(pages(&crawl(&direct, 1, 1).await), 1);
    assert_eq!(failed(&waiting.await.unwrap(), ErrorKind::Overloaded), 1);
}

#[tokio::test(start_paused = true)]
async fn slots_are_left_under_a_quota_and_those_who_return_keep_to_what_is_left() {
    let start = Instant::now();
    let limits = limits();
    // Three requests are allowed until second 30.
    let sent = Arc::new(AtomicUsize::new(0));
    let site = service_fn(move |mut request: Req| {
        Credentials::take(&mut request);
        let left = 2_usize.saturating_sub(sent.fetch_add(1, SeqCst));
        let mut response = Response::builder();
        if since(start) < 30.0 {
            response = response
                .header("x-ratelimit-remaining", left)
                .header("x-ratelimit-reset", 30 - since(start) as u64);
        }
        std::future::ready(response.body(PAGE.to_owned()).map_err(Error::new))
    });
    let proxied = limits.layer(full_for(5.0).await.layer(site.clone()));
    let direct = limits.layer(site);
    crawl(&direct, 1, 1).await;
    let waiting = tokio::spawn(async move { crawl(&proxied, 1, 2).await });
    sleep(secs(1.0)).await;

    assert_eq!(pages(&crawl(&direct, 1, 2).await), 2);
    assert_within(since(start), 1.0, 1.1);
    assert_eq!(pages(&waiting.await.unwrap()), 2);
    assert_within(since(start), 30.0, 32.0);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_request_leaves_no_claim_on_its_slot() {
    let (load, limits) = (Load::default(), limits());
    let auth = full_for(5.0).await;
    let proxied = limits.layer(auth.layer(load.transport(1.0)));
    let impatient = (0..SLOTS).map(|_| timeout(secs(1.0), fetch(&proxied, get(URL))));
    assert!(join_all(impatient).await.iter().all(Result::is_err));

    let later = (0..SLOTS).map(|_| timeout(secs(9.0), fetch(&proxied, get(URL))));
    assert!(join_all(later).await.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_a_layer_has_moved_to_another_task_keeps_its_slot() {
    let (load, limits) = (Load::default(), limits());
    let inner = full_for(2.0).await.layer(load.transport(1.0));
    let spawning = service_fn(move |request: Req| {
        let task = tokio::spawn(inner.clone().oneshot(request));
        async move { task.await.unwrap() }
    });
    let proxied = limits.layer(spawning);
    let direct = limits.layer(load.transport(5.0));
    // Joined futures are polled whenever one of them is woken.
    let others = async {
        sleep(secs(0.5)).await;
        crawl(&direct, 1, SLOTS).await
    };
    let (waiting, others) = tokio::join!(fetch(&proxied, get("https://h0.test/")), others);
    waiting.unwrap();
    assert_eq!((pages(&others), load.peak()), (SLOTS, SLOTS));
}

#[tokio::test(start_paused = true)]
async fn under_any_mix_of_services_leases_and_cancellations_the_limit_holds_and_all_work_ends() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let load = Load::default();
        let slots = rng.usize(1..=SLOTS);
        let rate = if rng.bool() { 5.0 } else { f64::INFINITY };
        let limits = HostLimitLayer::new().defaults(Limit::new().concurrency(slots).rate(rate));
        let gateways = [1, 2].map(|count| GatewayAuthLayer::new(gateway().max_connections(count)));
        let mut tasks = Vec::new();
        for _ in 0..100 {
            let auth = &gateways[rng.usize(..gateways.len())];
            let other_host = auth.layer(Load::default().transport(0.02 + rng.f64()));
            tokio::spawn(fetch(&other_host, get("https://other.test/")));

            let client = limits.layer(auth.layer(load.transport(0.02 + 3.0 * rng.f64())));
            let lease = match rng.u8(..4) {
                0 => Lease::rotating(),
                name => Lease::sticky(name.to_string()),
            };
            let is_impatient = rng.u8(..4) == 0;
            let patience = if is_impatient {
                0.01 + 5.0 * rng.f64()
            } else {
                1000.0
            };
            let request = timeout(secs(patience), fetch(&client, leased(URL, lease)));
            tasks.push((is_impatient, tokio::spawn(request)));
            sleep(secs(rng.f64())).await;
        }
        for (is_impatient, task) in tasks {
            let has_page = task.await.unwrap().is_ok_and(|page| page.is_ok());
            assert!(has_page || is_impatient, "seed {seed}");
        }
        assert!(load.peak() <= slots, "seed {seed}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_worker_that_waits_for_its_gateway_leaves_the_fleets_slots_to_the_others() {
    let server = RedisServer::start();
    let worker = async |gateway: Gateway, fake: &Fake| {
        let redis = Redis::connect(&server.url()).await.unwrap();
        let layer = unforgiving(gateway).limit(limits()).share(&redis);
        layer.layer(fake.transport.clone())
    };
    let healthy = Fake::new(|_| Page(0.05));
    let progress = healthy.clone();
    let troubled = Fake::new(move |dial| {
        let has_recovered = dial.number == 0 || progress.dials().len() > 40;
        if has_recovered {
            Page(0.02)
        } else {
            Unreachable
        }
    });
    let first = worker(gateway(), &troubled).await;
    let second = worker(gateway(), &healthy).await;
    assert_eq!(pages(&crawl(&first, 1, 1).await), 1);
    let waiting = tokio::spawn(async move { crawl(&first, 1, 20).await });
    sleep(secs(1.0)).await;

    assert_eq!(pages(&crawl(&second, 1, 41).await), 41);
    assert_eq!(healthy.peak(), SLOTS);
    assert_eq!(pages(&waiting.await.unwrap()), 20);
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_fleet_gets_every_slot_of_a_worker_whose_gateway_is_full_and_keeps_its_limit() {
    let server = RedisServer::start();
    let shared_limits = async || limits().share(&Redis::connect(&server.url()).await.unwrap());
    let load = Load::default();
    let (first, second) = (shared_limits().await, shared_limits().await);
    let first = first.layer(full_for(2.0).await.layer(load.transport(0.05)));
    let second = second.layer(load.transport(0.05));
    let waiting = tokio::spawn(async move { crawl(&first, 1, 10).await });
    sleep(secs(0.5)).await;

    assert_eq!(pages(&crawl(&second, 1, 3 * SLOTS).await), 3 * SLOTS);
    assert_eq!(load.peak(), SLOTS);
    // These are still under way when the gateway has room again.
    assert_eq!(pages(&crawl(&second, 1, 40 * SLOTS).await), 40 * SLOTS);
    assert_eq!(pages(&waiting.await.unwrap()), 10);
    assert_eq!(load.peak(), SLOTS);
}
