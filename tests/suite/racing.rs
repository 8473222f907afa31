//! Rivals for slow dials.

use attempt::DialOutcome;

use crate::{
    prelude::*,
    support::exits::{Exit, Exits, HyperClient},
};

/// A stack with no limiter, which has timed 40 dials of 1 s. Later dials go as `later` says.
async fn warmed_up(
    budget: f64,
    mut later: impl FnMut(usize) -> Exit + Send + 'static,
) -> (Mock, Exits, StatsLayer, Client) {
    let site = Mock::always(Reply::page());
    let exits = Exits::new(&site, move |connect| match connect.number {
        ..40 => Exit::after(1.0),
        number => later(number - 40),
    });
    let stats = StatsLayer::new();
    let client = stats.layer(auth().layer(exits.transport().race_budget(budget)));
    for _ in 0..40 {
        fetch(&client, get(URL)).await.unwrap();
    }
    assert_eq!(exits.dials(), 40);
    (site, exits, stats, client)
}

type Client = stats::Stats<auth::GatewayAuth<GatewayClient<HyperClient>>>;

/// Seconds for one request, which must succeed.
async fn time(client: &Client, request: Req) -> f64 {
    let start = Instant::now();
    fetch(client, request).await.unwrap();
    since(start)
}

#[tokio::test(start_paused = true)]
async fn a_slow_dial_gets_a_rival_and_the_request_is_sent_once() {
    let exit = |number| Exit::after([9.0, 1.0][number]);
    let (site, exits, stats, client) = warmed_up(0.1, exit).await;
    assert_within(time(&client, post(URL, "order")).await, 2.5, 2.7);
    sleep(secs(0.01)).await;
    assert_eq!((site.count(), exits.dials(), exits.open()), (41, 42, 0));
    let snapshot = stats.snapshot();
    let total = snapshot.hosts()[0].total();
    assert_eq!(
        (total.raced_dials(), total.dials_of(DialOutcome::Wasted)),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn whichever_dial_is_ready_first_wins_and_a_failure_does_not() {
    let hanging = Exit::hanging();
    let failing = |after| Exit::after(after).status(502);
    let usual = Exit::after(1.0);
    for (dials, expected) in [
        (vec![Exit::after(2.0), hanging], 2.0),
        (vec![failing(2.0), usual], 2.5),
        (vec![hanging, failing(0.5), usual], 3.0),
        (vec![hanging, hanging, usual], 4.0),
    ] {
        let count = dials.len();
        let (_, exits, _, client) = warmed_up(0.1, move |number| dials[number]).await;
        assert_within(time(&client, get(URL)).await, expected, expected + 0.3);
        sleep(secs(0.01)).await;
        assert_eq!((exits.dials(), exits.open()), (40 + count, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rival_is_raced_sooner_than_a_first_dial() {
    let site = Mock::always(Reply::page());
    let exits = Exits::new(&site, |connect| match connect.number {
        // The median is 1 s, and a quarter take 2.5 s.
        ..40 if connect.number % 4 == 0 => Exit::after(2.5),
        40 | 41 => Exit::hanging(),
        _ => Exit::after(1.0),
    });
    let client = StatsLayer::new().layer(auth().layer(exits.transport()));
    let warm_up = |n| leased(URL, Lease::sticky(format!("never-raced-{n}")));
    join_all((0..40).map(|n| time(&client, warm_up(n)))).await;
    assert_eq!(exits.dials(), 40);
    assert_within(time(&client, get(URL)).await, 5.0, 5.3);
}

#[tokio::test(start_paused = true)]
async fn a_sticky_dial_is_not_raced_and_nor_is_any_without_a_budget() {
    for (budget, lease) in [
        (0.1, Lease::sticky("s")),
        (0.0, Lease::rotating()),
        (f64::NAN, Lease::rotating()),
    ] {
        let (_, exits, _, client) = warmed_up(budget, |_| Exit::after(9.0)).await;
        assert_within(time(&client, leased(URL, lease)).await, 9.0, 9.1);
        assert_eq!(exits.dials(), 41);
    }
}

#[tokio::test(start_paused = true)]
async fn when_every_exit_turns_slow_the_rivals_stay_within_the_budget() {
    let (_, exits, _, client) = warmed_up(0.1, |_| Exit::after(9.0)).await;
    join_all((0..200).map(|_| time(&client, get(URL)))).await;
    // A tenth of 240 dials, and the 10 that the budget starts with.
    assert_within((exits.dials() - 240) as f64, 20.0, 34.0);
}

#[tokio::test(start_paused = true)]
async fn in_a_cold_burst_the_budget_goes_to_the_dials_that_stall() {
    let site = Mock::always(Reply::page());
    let mut dice = fastrand::Rng::with_seed(3);
    let exits = Exits::new(&site, move |connect| match connect.number % 20 {
        19 => Exit::hanging(),
        _ => Exit::after(0.2 + dice.f64()),
    });
    let client = auth().layer(exits.transport().race_budget(0.1));
    let start = Instant::now();
    let send = |n| fetch(&client, get(&format!("https://h{n}.sites.test/")));
    assert!(join_all((0..300).map(send)).await.iter().all(Result::is_ok));
    assert!(since(start) < 5.0, "{}", since(start));
    assert!(exits.dials() <= 340, "{}", exits.dials());
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_race_leaves_nothing_behind() {
    let (_, exits, _, client) = warmed_up(0.1, |_| Exit::hanging()).await;
    timeout(secs(2.0), fetch(&client, get(URL)))
        .await
        .unwrap_err();
    sleep(secs(0.01)).await;
    assert_eq!((exits.dials(), exits.open()), (42, 0));
}

#[tokio::test]
async fn with_rustls_a_tunnel_that_opens_and_carries_nothing_is_raced() {
    let site = Mock::always(Reply::page());
    let exits = Exits::new(&site, |connect| match connect.number {
        0 => Exit::after(0.0).silent_after(0.0),
        _ => Exit::after(0.0),
    });
    let layer = GatewayAuthLayer::new(exits.listen().await);
    let client = layer.layer(GatewayClient::rustls_with(tls::client()));
    let result = timeout(secs(60.0), fetch(&client, get(URL))).await;
    assert_eq!(result.unwrap().unwrap().body(), PAGE);
    eventually("both tunnels close", || exits.open() == 0).await;
}
