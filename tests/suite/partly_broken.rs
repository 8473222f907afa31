//! Sites that are partly broken, overloaded or briefly down.

use crate::{
    prelude::*,
    support::{
        exits::{Exit, Exits},
        pages::lot,
    },
};

fn stack(toml: &str, site: &Mock) -> Egress<Mock> {
    let config = Config::from_toml(&format!("[defaults]\n{toml}")).unwrap();
    EgressLayer::new(gateway())
        .config(&config)
        .layer(site.clone())
}

async fn crawl(client: &Egress<Mock>, count: usize) -> Vec<Result<Response<Bytes>, Error>> {
    let send = |n| tokio::spawn(fetch(client, get(&format!("{URL}{n}"))));
    let ended = join_all((0..count).map(send)).await;
    ended.into_iter().map(Result::unwrap).collect()
}

async fn pages(client: &Egress<Mock>, count: usize) -> usize {
    crawl(client, count).await.iter().flatten().count()
}

#[tokio::test(start_paused = true)]
async fn urls_that_always_fail_cost_no_other_page() {
    let is_broken = |path: &str| lot(path) < 0.2;
    let good = (0..2000).filter(|n| !is_broken(&format!("/{n}"))).count();
    for broken in [Reply::status(403), Reply::status(500), Reply::ok("sold")] {
        let site = Mock::new(move |hit| match is_broken(&hit.path) {
            true => broken.clone().after(0.05),
            false => Reply::page().after(0.1),
        });
        assert_eq!(
            pages(&stack("require = \"<article\"", &site), 2000).await,
            good
        );
    }
}

#[tokio::test(start_paused = true)]
async fn urls_that_use_up_the_budget_leave_a_blocked_page_its_retries() {
    let is_broken = |path: &str| lot(path) < 0.2;
    let good = (0..2000).filter(|n| !is_broken(&format!("/{n}"))).count();
    let mut dice = fastrand::Rng::with_seed(1);
    let site = Mock::new(move |hit| match is_broken(&hit.path) || dice.f64() < 0.1 {
        true => Reply::status(403).after(0.05),
        false => Reply::page().after(0.1),
    });
    let lost = good - pages(&stack("", &site), 2000).await;
    // One good page in 100 is blocked twice.
    assert!(lost <= good / 200, "{lost} of {good}");
}

#[tokio::test(start_paused = true)]
async fn one_broken_url_does_not_slow_a_sequential_loop() {
    let site = Mock::new(|hit| match &*hit.path {
        "/7" => Reply::status(500),
        _ => Reply::page().after(0.1),
    });
    let client = stack("", &site);
    let start = Instant::now();
    for n in 0..600 {
        assert_eq!(
            fetch(&client, get(&format!("{URL}{n}"))).await.is_ok(),
            n != 7
        );
    }
    // The pages take 60 s, and the backoffs at most 7.
    assert_within(since(start), 59.0, 68.0);
}

#[tokio::test(start_paused = true)]
async fn requests_wait_out_an_outage_of_under_five_minutes() {
    for (from, to, expected) in [(0.0, 1.0, 2000), (5.0, 155.0, 2000), (0.0, 900.0, 0)] {
        let start = Instant::now();
        let site = Mock::new(move |_| match (from..to).contains(&since(start)) {
            true => Reply::status(503).after(0.05),
            false => Reply::page().after(0.1),
        });
        assert_eq!(pages(&stack("", &site), 2000).await, expected);
        assert!(since(start) < to.min(300.0) + 70.0, "{}", since(start));
    }
}

#[tokio::test(start_paused = true)]
async fn broken_urls_that_probe_an_open_route_do_not_fail_the_other_work() {
    // The outage opens the route, and the next five URLs then take all of its probes for 5 minutes.
    for status in [403, 503] {
        let site = Mock::new(move |hit| match hit.path[1..].parse().unwrap() {
            0..10 => Reply::status(503),
            10..15 => Reply::status(status),
            _ => Reply::page(),
        });
        let client = stack("", &site);
        let start = Instant::now();
        for n in 0..50 {
            let result = fetch(&client, get(&format!("{URL}{n}"))).await;
            assert_eq!(result.is_ok(), n >= 15, "{n} after {status}");
        }
        assert_eq!(since(start) < 240.0, status == 403);
    }
}

#[tokio::test(start_paused = true)]
async fn a_few_requests_outlast_a_short_outage_at_the_start() {
    let start = Instant::now();
    let site = Mock::new(move |_| match since(start) < 4.0 {
        true => Reply::status(503).after(0.02),
        false => Reply::page(),
    });
    assert_eq!(pages(&stack("", &site), 8).await, 8);
}

#[tokio::test(start_paused = true)]
async fn a_site_with_one_worker_and_a_queue_gives_every_page() {
    let mut free_at = Instant::now();
    let site = Mock::new(move |hit| {
        free_at = free_at.max(hit.at) + secs(1.0);
        Reply::page().after((free_at - hit.at).as_secs_f64())
    });
    assert_eq!(pages(&stack("timeout = \"6s\"", &site), 100).await, 100);
    assert!(site.count() <= 125, "{}", site.count());
}

#[tokio::test(start_paused = true)]
async fn a_long_wait_on_one_new_exit_does_not_stop_the_host() {
    let site = Mock::new(|hit| match hit.number % 100 {
        50 => Reply::rate("3600"),
        _ => Reply::page().after(0.1),
    });
    assert_eq!(pages(&stack("", &site), 1000).await, 1000);
}

#[tokio::test(start_paused = true)]
async fn a_long_wait_that_the_probe_gets_too_stops_the_host() {
    let site = Mock::always(Reply::rate("3600").after(0.1));
    assert_eq!(pages(&stack("concurrency = 4", &site), 100).await, 0);
    assert_eq!(site.count(), 4 + 1);
}

fn quota(allowed: u32, window: f64) -> Mock {
    let start = Instant::now();
    let mut used = (0, 0);
    Mock::new(move |_| {
        let number = (since(start) / window) as u32;
        used = (number, if used.0 == number { used.1 + 1 } else { 1 });
        let reply = if used.1 <= allowed {
            Reply::page()
        } else {
            Reply::status(429)
        };
        reply.after(0.1)
    })
}

#[tokio::test(start_paused = true)]
async fn a_quota_that_refills_within_five_minutes_loses_no_page() {
    for window in [60.0, 240.0] {
        assert_eq!(pages(&stack("", &quota(20, window)), 200).await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn past_a_longer_quota_the_error_says_what_rate_would_fit() {
    let results = crawl(&stack("", &quota(20, 3600.0)), 200).await;
    let errors: Vec<_> = results.into_iter().filter_map(Result::err).collect();
    assert_eq!(errors.len(), 180);
    assert!(!errors.iter().any(Error::is_permanent));
    let advice = "allowed 20 requests";
    let advised = errors.iter().filter(|it| it.to_string().contains(advice));
    assert!(advised.count() >= 150, "{}", errors[179]);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_trickles_is_fetched_from_another_exit() {
    let page = || (0..30).fold(Reply::status(200), |page, _| page.chunk(vec![b'x'; 1000]));
    let site = Mock::new(move |hit| match hit.number % 33 {
        32 => page().after(0.2).drip(0.5),
        _ => page().after(0.2),
    });
    let start = Instant::now();
    assert_eq!(pages(&stack("concurrency = 4", &site), 660).await, 660);
    // With no slow exit it takes 33 s, and waiting for each would add 75.
    assert_within(since(start), 33.0, 45.0);
}

/// Pages a second, for 33 KB pages, where one exit in `slow_one_in` carries 5 KB a second.
async fn speed_with_slow_exits(slow_one_in: usize) -> f64 {
    const PAGES: usize = 600;
    let site = Mock::always(Reply::ok("x".repeat(33_000)).after(0.2));
    let exits = Exits::new(&site, move |connect| {
        let is_slow = (connect.number + 1) % slow_one_in == 0;
        Exit::after(0.3).bandwidth(if is_slow { 5e3 } else { 5e5 })
    });
    let client = EgressLayer::new(gateway()).layer(exits.transport());
    let start = Instant::now();
    let send = |n| tokio::spawn(fetch(&client, get(&format!("{URL}{n}"))));
    for page in join_all((0..PAGES).map(send)).await {
        assert_eq!(page.unwrap().unwrap().body().len(), 33_000);
    }
    PAGES as f64 / since(start)
}

#[tokio::test(start_paused = true)]
async fn a_few_slow_exits_do_not_set_the_speed() {
    let usual = speed_with_slow_exits(usize::MAX).await;
    let hindered = speed_with_slow_exits(33).await;
    assert_within(hindered / usual, 0.8, 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_site_that_thinks_for_long_is_not_asked_again() {
    let site = Mock::new(|hit| {
        let thinks = if hit.number % 20 == 19 { 10.0 } else { 0.1 };
        Reply::ok("x".repeat(33_000)).after(thinks)
    });
    let exits = Exits::new(&site, |_| Exit::after(0.3).bandwidth(5e5));
    let client = EgressLayer::new(gateway()).layer(exits.transport());
    for n in 0..100 {
        fetch(&client, get(&format!("{URL}{n}"))).await.unwrap();
    }
    assert_eq!(site.count(), 100);
}
