//! A pause and a set rate hold at the moment of writing, whichever connection a request gets.

use crate::{
    dial_ahead::stack,
    prelude::*,
    support::exits::{Exit, Exits, HyperClient},
};

async fn crawl(client: &Egress<GatewayClient<HyperClient>>, pages: usize, lease: Lease) {
    let send = |n| fetch(client, leased(&format!("{URL}{n}"), lease.clone()));
    for result in join_all((0..pages).map(send)).await {
        result.unwrap();
    }
}

/// The first dial is quick, and the others take `seconds`.
fn slow_after_the_first(site: &Mock, seconds: f64) -> Exits {
    Exits::new(site, move |connect| match connect.number {
        0 => Exit::after(0.0),
        _ => Exit::after(seconds),
    })
}

/// How many requests came during the `wait` that the hit with this number got after `latency`.
fn sent_in_pause(site: &Mock, number: usize, latency: f64, wait: f64) -> usize {
    let hits = site.hits();
    let begins = hits[number].at + secs(latency);
    let is_early = |hit: &&Hit| hit.at > begins && hit.at < begins + secs(wait);
    hits.iter().filter(is_early).count()
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_on_a_connection_that_becomes_free() {
    let site = Mock::script([Reply::page().after(0.4), Reply::rate("5").after(0.4)]);
    let (_, client) = stack(gateway(), &slow_after_the_first(&site, 4.0), "");
    crawl(&client, 30, Lease::sticky("s")).await;
    assert_eq!(sent_in_pause(&site, 1, 0.4, 5.0), 0);
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_on_a_connection_that_opens_during_it() {
    let refusal = Reply::rate("5").header("connection", "close").after(0.3);
    let site = Mock::script([Reply::page(), refusal]);
    let (_, client) = stack(gateway(), &slow_after_the_first(&site, 1.5), "");
    crawl(&client, 30, Lease::sticky("s")).await;
    assert_eq!(sent_in_pause(&site, 1, 0.3, 5.0), 0);
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_on_a_tunnel_that_is_dialled_again() {
    let refusal = Reply::rate("12").after(0.01);
    let site = Mock::script([refusal.clone(), refusal]);
    let exits = Exits::new(&site, |it| Exit::after(0.1 + 0.35 * (it.number % 8) as f64));
    let (_, client) = stack(gateway(), &exits, "[transport]\nrace_budget = 0");
    crawl(&client, 8, Lease::rotating()).await;
    let early = [0, 1].map(|number| sent_in_pause(&site, number, 0.01, 12.0));
    assert_eq!(early, [0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_after_a_handshake_of_the_users_own_client() {
    let site = Mock::script([Reply::page(), Reply::rate("5").after(1.0)]);
    let exits = Exits::new(&site, |connect| match connect.number {
        // Its tunnel opens before the refusal, and its handshake ends after it.
        2 => Exit::after(0.0).round_trip(2.0),
        _ => Exit::after(0.0),
    });
    let (_, client) = stack(gateway(), &exits, "");
    crawl(&client, 1, Lease::rotating()).await;
    crawl(&client, 2, Lease::rotating()).await;
    assert_eq!(sent_in_pause(&site, 1, 1.0, 5.0), 0);
}

#[tokio::test(start_paused = true)]
async fn a_set_rate_holds_for_requests_that_have_waited_for_one_connection() {
    let site = Mock::script([Reply::page(), Reply::page().after(3.5)]);
    let (_, client) = stack(gateway(), &slow_after_the_first(&site, 6.0), "rate = 2");
    crawl(&client, 12, Lease::sticky("s")).await;
    let gaps = site.gaps();
    assert!(gaps.iter().all(|gap| *gap > 0.495), "{gaps:?}");
}

#[tokio::test(start_paused = true)]
async fn a_site_that_closes_every_connection_gets_the_whole_of_a_set_rate() {
    let site = Mock::always(Reply::page().header("connection", "close").after(0.3));
    let exits = Exits::new(&site, |_| Exit::after(0.5));
    let (_, client) = stack(gateway(), &exits, "rate = 4");
    let start = Instant::now();
    crawl(&client, 100, Lease::sticky("s")).await;
    assert_within(since(start), 24.75, 28.0);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_has_dialled_is_not_sent_from_an_exit_that_was_blocked_meanwhile() {
    let site = Mock::script([Reply::page(), Reply::status(403).after(0.3)]);
    let exits = slow_after_the_first(&site, 1.5);
    let (_, client) = stack(gateway(), &exits, "");
    crawl(&client, 1, Lease::sticky("s")).await;
    crawl(&client, 4, Lease::sticky("s")).await;
    let blocked = SessionId::new("s", 0).to_string();
    let is_blocked = |hit: &&Hit| exits.connect_of(hit).session() == Some(&blocked);
    assert_eq!(site.hits().iter().filter(is_blocked).count(), 2);
}
