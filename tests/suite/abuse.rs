//! The whole stack under random replies, delays and drops, on a paused clock.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use crate::prelude::*;

const HOSTS: [&str; 3] = ["a.test", "b.test", "c.test"];
const RESERVE: f64 = 5.0;

/// With `calm`, nothing happens that may change a session, and plenty of rate limits do.
fn random_reply(dice: &mut fastrand::Rng, calm: bool) -> (Class, Reply) {
    let long = || Reply::ok(PAGE).chunk(PAGE).chunk(PAGE).drip(0.2);
    let (class, reply) = match dice.u8(..if calm { 16 } else { 22 }) {
        0..8 => (Class::Ok, Reply::page()),
        8 | 9 => (Class::Ok, long()),
        10 => (Class::Ok, long().fault(Fault::Stall)),
        11 => (Class::Rate, Reply::status(429)),
        12 => (
            Class::Rate,
            Reply::rate(dice.choice(["0.5", "2", "soon"]).unwrap()),
        ),
        13 => (
            Class::Rate,
            Reply::status(403).header("retry-after", if dice.u8(..20) == 0 { "999" } else { "1" }),
        ),
        14 => (Class::Terminal, Reply::status(404)),
        15 => (Class::Transient, Reply::status(503).chunk(PAGE)),
        16 => (Class::Transient, Reply::reset()),
        17 => (Class::Transient, Reply::ok("<article").fault(Fault::Cut)),
        18 => return (Class::Transient, Reply::page().after(9.0)),
        19 => (Class::Identity, Reply::status(403)),
        20 => (Class::Identity, Reply::ok("a wall")),
        _ => (
            Class::Identity,
            Reply::page().header("cf-mitigated", "challenge"),
        ),
    };
    (
        class,
        reply.header("x-class", class.as_str()).after(dice.f64()),
    )
}

async fn run(seed: u64) {
    fastrand::seed(seed);
    let mut dice = fastrand::Rng::with_seed(seed);
    let (calm, slots, cap, rate) = (
        seed.is_multiple_of(3),
        dice.usize(1..5),
        dice.usize(1..5),
        dice.f64() * 20.0 + 1.0,
    );
    let adaptive = seed % 4 < 2;
    let config = format!(
        "[defaults]\nconcurrency = {slots}\nmax_attempts = {cap}\nrate = {rate}\ntimeout = \"3s\"\ncooldown = \"5s\"\n\
         wait_when_open = \"{}s\"\nmax_queue = {}\nreserve = {RESERVE}\nreserve_refill = 0\nbody_limit = 50\n\
         require = [\"<article\"]\nfailures_in_a_row = 4\ngrace = \"1h\"\nadaptive = {adaptive}",
        dice.u8(..20),
        dice.usize(5..60),
    );
    // The site keeps, for each request, the class of each reply; and for each host, what is open.
    let (log, mut site_dice) = (
        Arc::<Mutex<HashMap<String, Vec<Class>>>>::default(),
        dice.fork(),
    );
    let sites = HOSTS.map(|_| {
        let (log, mut dice) = (log.clone(), site_dice.fork());
        Mock::new(move |hit| {
            let last = hit.path == "/last";
            let (class, reply) = if last {
                (Class::Ok, Reply::page().after(2.0))
            } else {
                random_reply(&mut dice, calm)
            };
            log.lock()
                .entry(format!("{}{}", hit.host, hit.path))
                .or_default()
                .push(class);
            reply
        })
    });
    let layer = EgressLayer::new(gateway()).config(&Config::from_toml(&config).unwrap());
    let clients = sites.each_ref().map(|site| layer.layer(site.clone()));

    let calls = (0..150).map(|n| {
        let (host, method) = (
            dice.usize(..HOSTS.len()),
            if n % 7 == 0 { "POST" } else { "GET" },
        );
        let lease = if dice.bool() {
            Lease::sticky(format!("s{}", n % 3))
        } else {
            Lease::rotating()
        };
        let request = Request::builder()
            .method(method)
            .uri(format!("https://{}/{n}", HOSTS[host]));
        let call = clients[host].clone().oneshot(
            request
                .extension(lease)
                .body(Full::<Bytes>::default())
                .unwrap(),
        );
        let patience = |dice: &mut fastrand::Rng| {
            secs(if dice.u8(..4) == 0 {
                dice.f64() * 3.0
            } else {
                1e6
            })
        };
        let (start, for_head, for_body) = (
            secs(dice.f64() * 60.0),
            patience(&mut dice),
            patience(&mut dice),
        );
        tokio::spawn(async move {
            sleep(start).await;
            if let Ok(Ok(response)) = timeout(for_head, call).await {
                assert_eq!(
                    response.headers()["x-class"],
                    "ok",
                    "a failure was returned as a success"
                );
                timeout(for_body, response.collect()).await.ok();
            }
        })
    });
    let ended = timeout(secs(1e5), join_all(calls.collect::<Vec<_>>()))
        .await
        .expect("a call never ended");
    ended.into_iter().for_each(Result::unwrap);

    for (host, site) in HOSTS.iter().zip(&sites) {
        assert!(
            site.peak() <= slots && site.gaps().iter().all(|gap| *gap >= 1.0 / rate - 0.006),
            "a limit was exceeded"
        );
        let log = log.lock();
        let requests: Vec<_> = log
            .iter()
            .filter(|(url, _)| url.starts_with(host))
            // A download that is resumed is another request.
            .flat_map(|(_, classes)| classes.split_inclusive(|it| *it == Class::Ok))
            .collect();
        assert!(
            requests
                .iter()
                .all(|classes| classes.iter().filter(|it| **it != Class::Rate).count() <= cap),
            "the cap was exceeded"
        );
        for (class, share) in [
            (Class::Transient, 0.1),
            (Class::Identity, 0.3),
            (Class::Terminal, -1.0),
            (Class::Ok, -1.0),
        ] {
            // A refusal that is put down to the pace is retried at no cost to the budget.
            if adaptive && share > 0.0 {
                continue;
            }
            let retries = requests
                .iter()
                .flat_map(|classes| &classes[..classes.len() - 1])
                .filter(|c| **c == class);
            assert!(
                retries.count() as f64 <= (RESERVE + share * requests.len() as f64).max(0.0),
                "{class} retries"
            );
        }
        let first = |hit: &Hit| {
            (0..3).any(|n| SessionId::new(&format!("s{n}"), 0).to_string() == hit.exit())
        };
        assert!(
            !calm
                || site
                    .hits()
                    .iter()
                    .filter(|hit| hit.method == "GET")
                    .all(|hit| hit.flag("sid").is_none() || first(hit)),
            "a session changed"
        );
    }

    sleep(secs(1000.0)).await;
    for ((host, site), client) in HOSTS.iter().zip(&sites).zip(&clients) {
        assert_eq!(site.open_requests(), 0);
        let before = site.count();
        join_all((0..slots).map(|_| fetch(client, get(&format!("https://{host}/last"))))).await;
        let together = site.hits()[before..]
            .iter()
            .map(|hit| hit.others_open + 1)
            .max();
        assert!(
            together >= Some(slots.min((2.0 * rate) as usize)),
            "a slot was lost"
        );
    }
}

#[test]
fn the_stack_keeps_its_promises_whatever_happens() {
    for seed in 0..std::env::var("ABUSE_SEEDS").map_or(60, |seeds| seeds.parse().unwrap()) {
        println!("seed {seed}");
        tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
            .block_on(run(seed));
    }
}
