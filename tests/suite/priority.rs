//! Requests that go ahead of others.

use crate::{
    dead_letter::{due, park},
    dial_ahead::stack,
    prelude::*,
    support::exits::{Exit, Exits},
};

fn with_priority(url: &str, priority: i32) -> Req {
    let mut request = get(url);
    request.extensions_mut().insert(Priority(priority));
    request
}

fn paths(site: &Mock) -> Vec<String> {
    site.hits().into_iter().map(|hit| hit.path).collect()
}

#[tokio::test(start_paused = true)]
async fn higher_goes_first_and_equals_keep_their_order_within_the_rate() {
    let site = Mock::always(Reply::page());
    let limits = HostLimitLayer::new().defaults(Limit::new().rate(1.0));
    let client = limits.layer(site.clone());
    let priorities = [0, -1, 0, 2, 1, 2].into_iter().enumerate();
    let send = |(n, priority)| fetch(&client, with_priority(&format!("{URL}{n}"), priority));
    join_all(priorities.map(send)).await;
    assert_eq!(paths(&site), ["/0", "/3", "/5", "/4", "/2", "/1"]);
    assert!(site.gaps().iter().all(|gap| *gap > 0.99));
}

#[tokio::test(start_paused = true)]
async fn an_urgent_request_and_its_retry_pass_a_long_queue() {
    let mut has_failed = false;
    let site = Mock::new(move |hit| {
        let fails = hit.path == "/urgent" && !std::mem::replace(&mut has_failed, true);
        Reply::status(if fails { 500 } else { 200 }).after(0.5)
    });
    let exits = Exits::new(&site, |_| Exit::after(1.0));
    let (_, client) = stack(gateway(), &exits, "");
    for n in 0..5000 {
        tokio::spawn(fetch(&client, get(&format!("{URL}{n}"))));
    }
    sleep(secs(5.0)).await;

    let start = Instant::now();
    let result = fetch(&client, with_priority(&format!("{URL}urgent"), 1)).await;
    assert_eq!(verdict(&result).attempt(), 2);
    assert_within(since(start), 3.0, 6.0);
    assert_eq!(site.peak(), 8);
}

#[tokio::test(start_paused = true)]
async fn it_goes_first_in_the_gateways_queue_whatever_its_host() {
    let site = Mock::always(Reply::page().after(1.0));
    let client = GatewayAuthLayer::new(gateway().max_connections(1)).layer(site.clone());
    let requests = [("a", 0), ("b", 0), ("c", 0), ("a", 1), ("c", 2)];
    let send = |(host, priority)| {
        let url = format!("https://{host}.test/{host}{priority}");
        fetch(&client, with_priority(&url, priority))
    };
    join_all(requests.map(send)).await;
    assert_eq!(paths(&site), ["/a0", "/c2", "/a1", "/b0", "/c0"]);
}

#[tokio::test(start_paused = true)]
async fn a_letter_keeps_the_latest_priority_and_stays_one_letter() {
    let queue = DeadLetterQueue::memory();
    park(&queue, get(URL)).await;
    park(&queue, with_priority(URL, 7)).await;
    let letters = due(&queue).await;
    let priority = |letter: &dead_letter::Letter| {
        let request = letter.request::<Bytes>();
        request.extensions().get::<Priority>().copied()
    };
    let priorities: Vec<_> = letters.iter().map(priority).collect();
    assert_eq!(priorities, [Some(Priority(7))]);
}
