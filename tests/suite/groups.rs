//! Hosts that share one limit.

use crate::prelude::*;

const BLOGS: &str = "[hosts.\"*.blog.test\"]\ngroup = \"blogs\"\n";

fn stack(toml: &str, site: &Mock) -> (EgressLayer, Egress<Mock>) {
    let layer = EgressLayer::new(gateway()).config(&Config::from_toml(toml).unwrap());
    let client = layer.layer(site.clone());
    (layer, client)
}

/// Fetches one page from each of `count` blogs. Returns the seconds that it took.
async fn crawl(client: &Egress<Mock>, count: usize) -> f64 {
    let start = Instant::now();
    let send = |n| fetch(client, get(&format!("https://u{n}.blog.test/")));
    for result in join_all((0..count).map(send)).await {
        result.unwrap();
    }
    since(start)
}

#[tokio::test(start_paused = true)]
async fn they_share_the_slots_and_the_rate_and_other_hosts_do_not() {
    let site = Mock::always(Reply::page().after(1.0));
    let (_, client) = stack(&format!("{BLOGS}rate = 5\nconcurrency = 3"), &site);
    crawl(&client, 30).await;
    assert_eq!(site.peak(), 3);
    assert!(site.gaps().iter().all(|gap| *gap > 0.195));

    let other = async {
        sleep(secs(2.0)).await;
        let start = Instant::now();
        fetch(&client, get(URL)).await.unwrap();
        since(start)
    };
    let (_, took) = tokio::join!(crawl(&client, 30), other);
    assert_within(took, 1.0, 1.01);
}

#[tokio::test(start_paused = true)]
async fn a_pause_that_one_asks_for_holds_for_all() {
    let site = Mock::script([Reply::rate("20"), Reply::page()]);
    let (_, client) = stack(&format!("{BLOGS}max_attempts = 1"), &site);
    let refused = fetch(&client, get("https://first.blog.test/")).await;
    refused.unwrap_err();
    assert_within(crawl(&client, 1).await, 20.0, 23.0);
}

#[tokio::test(start_paused = true)]
async fn one_that_is_down_does_not_slow_the_others() {
    let site = Mock::new(|hit| match &*hit.host {
        "down.blog.test" => Reply::status(503).after(0.1),
        _ => Reply::page().after(0.1),
    });
    let (_, client) = stack(&format!("{BLOGS}wait_when_open = \"0s\""), &site);
    let start = Instant::now();
    let send = |n: usize| {
        let host = if n % 4 == 3 { "down" } else { "up" };
        fetch(&client, get(&format!("https://{host}.blog.test/{n}")))
    };
    let results = join_all((0..2000).map(send)).await;
    assert_eq!(results.iter().flatten().count(), 1500);
    // The slots allow 80 a second.
    assert_within(since(start), 18.0, 28.0);
}

#[tokio::test(start_paused = true)]
async fn a_change_at_run_time_reaches_the_groups_queue() {
    let site = Mock::always(Reply::page());
    let (layer, client) = stack(&format!("{BLOGS}rate = 0.01"), &site);
    let change = async {
        sleep(secs(1.0)).await;
        let limits = layer.get_limit();
        limits.update_host("*.blog.test", Limit::new().rate(10.0))
    };
    let (took, changed) = tokio::join!(crawl(&client, 21), change);
    changed.unwrap();
    assert_within(took, 2.8, 3.2);
}

#[tokio::test(start_paused = true)]
async fn different_limits_in_one_group_and_bad_names_are_errors() {
    let site = Mock::always(Reply::page());
    let toml = format!("{BLOGS}rate = 5\n[hosts.\"shop.test\"]\ngroup = \"blogs\"");
    let error = fetch(&stack(&toml, &site).1, get(URL)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains("group:blogs"), "{error}");

    for name in ["\"a.b\"", "\"80\"", "7"] {
        let error = Config::from_toml(&format!("[defaults]\ngroup = {name}")).unwrap_err();
        assert!(error.to_string().contains("line 2"), "{error}");
    }
}
