//! Which exit a session has, what a response tells of it, and what happens when it is swapped.

use client::ConnectReply;
use redirect::RequestUri;

use crate::{
    dial_ahead::stack,
    prelude::*,
    stores::handle,
    support::{
        exits::{EXIT_HEADER, Exit, Exits, address_of},
        servers::RedisServer,
    },
};

#[tokio::test(start_paused = true)]
async fn a_response_tells_its_final_url_its_session_and_the_reply_to_connect() {
    for lease in [Lease::rotating(), Lease::sticky("s"), Lease::pooled("p")] {
        let site = Mock::script([Reply::status(302).header("location", "/final")]);
        let exits = Exits::new(&site, |_| Exit::after(0.1).address(7));
        let (_, client) = stack(gateway(), &exits, "");
        let page = fetch(&client, leased(URL, lease)).await.unwrap();

        let RequestUri(url) = page.extensions().get().unwrap();
        assert_eq!(url, "https://shop.test/final");
        let session = page.extensions().get::<Verdict>().unwrap().session();
        let session = session.map(|id| id.to_string());
        assert_eq!(session.as_deref(), exits.connects()[0].session());
        let reply: &ConnectReply = page.extensions().get().unwrap();
        assert_eq!(reply.headers()[EXIT_HEADER], "7");
    }
}

/// Runs a flow of three steps, with `pause` between them and a new tunnel for each. The gateway
/// swaps the exit after the first. Returns the step and address of each request.
async fn swapped_flow(toml: &str, lease: Lease, pause: f64) -> String {
    let site = Mock::always(Reply::page().header("connection", "close"));
    let exits = Exits::new(&site, |it| {
        Exit::after(0.1).address(it.number.min(1) as u32)
    });
    let (_, client) = &stack(gateway(), &exits, toml);
    let mut pauses = [pause].into_iter();
    let steps = |lease: Lease| {
        let pause = secs(pauses.next().unwrap_or(0.0));
        async move {
            for step in ["a", "b", "c"] {
                fetch(client, leased(&format!("{URL}{step}"), lease.clone())).await?;
                sleep(pause).await;
            }
            Ok::<_, Error>(())
        }
    };
    flow(lease, steps).await.unwrap();
    let describe = |hit: &Hit| format!("{}{} ", &hit.path[1..], address_of(hit));
    site.hits().iter().map(describe).collect()
}

#[tokio::test(start_paused = true)]
async fn a_swap_that_the_gateway_lets_us_notice_restarts_a_flow() {
    let header = format!("[gateway]\nexit_header = \"{EXIT_HEADER}\"");
    let idle = "[gateway]\nidle_expiry = \"30s\"";
    for lease in [Lease::sticky("s"), Lease::pooled("p")] {
        let run = |toml, pause| swapped_flow(toml, lease.clone(), pause);
        assert_eq!(run("", 40.0).await, "a0 b1 c1 ");
        assert_eq!(run(&header, 0.0).await, "a0 a1 b1 c1 ");
        assert_eq!(run(idle, 40.0).await, "a0 a1 b1 c1 ");
        assert_eq!(run(idle, 20.0).await, "a0 b1 c1 ");
    }
}

#[tokio::test(start_paused = true)]
async fn a_post_that_meets_a_swap_is_sent_once_from_a_new_session() {
    let events = Events::capture();
    let site = Mock::always(Reply::page().header("connection", "close"));
    let exits = Exits::new(&site, |it| Exit::after(0.1).address(it.number as u32));
    let gateway = gateway().exit_header(EXIT_HEADER.parse().unwrap());
    let (_, client) = stack(gateway, &exits, "[lease]\nsession = \"s\"");
    for _ in 0..2 {
        fetch(&client, post(URL, "order")).await.unwrap();
    }
    assert_eq!(site.count(), 2);
    assert!(events.named("session_retired")[0].contains("swapped"));
}

fn in_country(country: &str) -> Req {
    leased(URL, Lease::sticky("shop").country(country))
}

#[tokio::test(start_paused = true)]
async fn one_name_in_two_places_is_two_sessions_and_the_first_keeps_its_id() {
    let site = Mock::new(|hit| Reply::status(if hit.number == 4 { 403 } else { 200 }));
    let client = EgressLayer::new(gateway()).layer(site.clone());
    for country in ["de", "jp", "DE", "jp", "jp", "de"] {
        fetch(&client, in_country(country)).await.unwrap();
    }
    let hits = site.hits();
    assert_eq!(exits(&hits), [0, 1, 0, 1, 1, 2, 0]);
    assert_eq!(hits[0].exit(), SessionId::new("shop", 0).to_string());
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_fleet_agrees_on_which_place_has_the_name() {
    let server = RedisServer::start();
    let site = Mock::always(Reply::page());
    for countries in [["de", "jp"], ["jp", "de"]] {
        let layer = EgressLayer::new(gateway()).share(&handle(&server.url()).await);
        let worker = layer.layer(site.clone());
        for country in countries {
            fetch(&worker, in_country(country)).await.unwrap();
        }
    }
    assert_eq!(exits(&site.hits()), [0, 1, 1, 0]);
}
