//! Block pages that no rule names.

use std::collections::HashMap;

use tower_egress::attempt::LookalikeEvent;

use crate::{
    prelude::*,
    support::pages::{article, html, in_template, lot, words},
};

const PAGES: usize = 400;

#[derive(Debug, Default)]
struct Totals {
    right: usize,
    wrong: usize,
    marked: usize,
    failed: usize,
}

fn stack(toml: &str) -> EgressLayer {
    EgressLayer::new(gateway()).config(&Config::from_toml(toml).unwrap())
}

async fn crawl(layer: &EgressLayer, site: &Mock, truth: impl Fn(&str) -> String) -> Totals {
    let client = layer.layer(site.clone());
    let send = |n| tokio::spawn(fetch(&client, get(&format!("{URL}{n}"))));
    let mut totals = Totals::default();
    for (n, result) in join_all((0..PAGES).map(send)).await.into_iter().enumerate() {
        let result = result.unwrap();
        totals.marked += usize::from(verdict(&result).is_lookalike());
        match result {
            Ok(page) if *page.body() == truth(&format!("/{n}")) => totals.right += 1,
            Ok(_) => totals.wrong += 1,
            Err(_) => totals.failed += 1,
        }
    }
    totals
}

fn notice(hit: &Hit) -> String {
    format!("<p>{} is closed to you. Reference {}", hit.path, hit.number)
}

fn blocking(seed: u64, share: f64, block: fn(&Hit) -> String) -> Mock {
    Mock::new(move |hit| match lot((seed, hit.exit())) < share {
        true => html(block(hit)),
        false => html(article(&hit.path)),
    })
}

#[tokio::test(start_paused = true)]
async fn a_notice_for_some_exits_is_learned() {
    for seed in 0..4 {
        for block in [notice, |hit: &Hit| in_template(&notice(hit))] {
            let site = blocking(seed, 0.2, block);
            let totals = crawl(&stack("[defaults]\nmax_attempts = 8"), &site, article).await;
            assert!(totals.wrong <= 2 && totals.failed == 0, "{totals:?}");
            assert!(site.count() < PAGES * 14 / 10, "{}", site.count());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn what_was_learned_is_reported_and_protects_sticky_sessions() {
    let events = Events::capture();
    let layer = stack("[defaults]\nadaptive = false");
    crawl(
        &layer,
        &blocking(1, 0.2, |hit| in_template(&notice(hit))),
        article,
    )
    .await;
    let learned = events.named("block_page_learned");
    assert!(
        learned.len() == 1 && learned[0].contains("delivered=\"/"),
        "{learned:?}"
    );
    let snapshot = layer.snapshot();
    assert_eq!(
        snapshot.hosts()[0]
            .total()
            .lookalikes(LookalikeEvent::Learned),
        1
    );
    assert!(
        snapshot
            .to_string()
            .contains("shop.test: lookalikes: 1 learned")
    );

    let site = Mock::new(|hit| match hit.number {
        0 => html(in_template(&notice(hit))),
        _ => html(article(&hit.path)),
    });
    let request = leased(&format!("{URL}cart"), Lease::sticky("s"));
    let page = fetch(&layer.layer(site.clone()), request).await.unwrap();
    assert_eq!(*page.body(), article("/cart"));
    assert_eq!(exits(&site.hits()), [0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_pool_whose_exits_wear_out_together_asks_a_new_one() {
    let mut served = HashMap::<String, u32>::new();
    let site = Mock::new(move |hit| {
        let count = served.entry(hit.exit()).or_default();
        *count += 1;
        html(if *count > 15 {
            in_template(&notice(hit))
        } else {
            article(&hit.path)
        })
    });
    let totals = crawl(&stack("[lease]\npool = \"p\""), &site, article).await;
    assert!(totals.wrong <= 1 && totals.failed <= 2, "{totals:?}");
}

#[tokio::test(start_paused = true)]
async fn a_wall_for_every_exit_is_a_failure() {
    let site = Mock::new(|hit| match hit.number {
        ..100 => html(article(&hit.path)),
        _ => html(in_template(&notice(hit))),
    });
    let totals = crawl(&stack(""), &site, article).await;
    assert_eq!((totals.right, totals.wrong), (100, 1));
}

#[tokio::test(start_paused = true)]
async fn pages_that_only_look_alike_are_delivered_at_little_cost() {
    let shell: fn(&str) -> String = |_| "<html><div id=app></div></html>".to_owned();
    let price: fn(&str) -> String =
        |path| in_template(&format!("Item {} costs 9.{}", &path[1..], path.len()));
    let search: fn(&str) -> String = |path| match path.ends_with('3') {
        true => in_template("No results"),
        false => article(path),
    };
    let stub: fn(&str) -> String = |path| match path.ends_with('3') {
        true => format!("<p>See {}", words(path, 2)),
        false => article(path),
    };
    for (page, marked) in [
        (article as fn(&str) -> String, 0),
        (shell, 399),
        (price, 399),
        (search, 39),
        (stub, 0),
    ] {
        let site = Mock::new(move |hit| html(page(&hit.path)));
        let totals = crawl(&stack(""), &site, page).await;
        assert_eq!(totals.right, PAGES);
        assert!(
            totals.marked >= marked && totals.marked <= marked + 30,
            "{totals:?}"
        );
        assert!(site.count() <= PAGES * 106 / 100, "{}", site.count());
    }
}

#[tokio::test(start_paused = true)]
async fn a_word_that_changes_on_every_page_of_numbers_is_no_wall() {
    for changes_at in [2, 3, 5, 9, 30, 200] {
        let site = Mock::new(move |hit| {
            let greeting = if hit.number < changes_at {
                "Morning"
            } else {
                "Noon"
            };
            html(in_template(&format!(
                "{greeting}! Item {} costs 9",
                &hit.path[1..]
            )))
        });
        assert_eq!(
            crawl(&stack(""), &site, article).await.failed,
            0,
            "{changes_at}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_doubted_page_is_delivered_if_the_question_fails() {
    for failure in [
        Reply::status(500),
        Reply::status(404),
        Reply::status(403),
        Reply::reset(),
    ] {
        let site = Mock::new(move |hit| match hit.number {
            ..2 => html("<p>Hello"),
            _ => failure.clone(),
        });
        let client = stack("").layer(site);
        fetch(&client, get(&format!("{URL}a"))).await.unwrap();
        let doubted = fetch(&client, get(&format!("{URL}b"))).await;
        assert!(verdict(&doubted).is_lookalike());
        assert_eq!(doubted.unwrap().body(), "<p>Hello");
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_asked_where_it_is_off_or_a_rule_proves_the_page() {
    for toml in ["lookalikes = false", "require = \"<p>\""] {
        let site = Mock::always(html("<p>Hello"));
        let totals = crawl(&stack(&format!("[defaults]\n{toml}")), &site, article).await;
        assert_eq!((site.count(), totals.marked), (PAGES, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_other_exit_to_ask_a_page_is_only_marked() {
    let site = Mock::always(html("<p>Hello"));
    let alone = ClassifyLayer::new().layer(site.clone());
    let with_retries = IdentityRetryLayer::new().layer(ClassifyLayer::new().layer(site.clone()));
    let whole = stack("").layer(site.clone());
    for (path, is_marked) in [("a", false), ("b", true)] {
        let url = format!("{URL}{path}");
        for result in [
            fetch(&alone, get(&url)).await,
            fetch(&with_retries, get(&url)).await,
            fetch(&whole, post(&url, "x")).await,
        ] {
            assert_eq!(verdict(&result).is_lookalike(), is_marked);
        }
    }
    assert_eq!(site.count(), 6);
}

#[tokio::test(start_paused = true)]
async fn the_hook_sees_every_notice() {
    let seen = std::sync::Arc::new(parking_lot::Mutex::new(0));
    let counter = seen.clone();
    let retry = IdentityRetryLayer::new().on_refused(move |page| {
        assert!(page.verdict().rule() == "lookalike" && !page.body().is_empty());
        *counter.lock() += 1;
    });
    let site = Mock::new(|hit| match hit.number {
        20 | 30 | 40 => html(notice(hit)),
        _ => html(article(&hit.path)),
    });
    let client = stack("").retry(retry).layer(site);
    for n in 0..50 {
        fetch(&client, get(&format!("{URL}{n}"))).await.unwrap();
    }
    assert_eq!(*seen.lock(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_question_is_never_conditional() {
    let site = Mock::new(|hit| match hit.number {
        20 => html(notice(hit)),
        21.. if hit.headers.contains_key("if-none-match") => Reply::status(304),
        _ => html(article(&hit.path)),
    });
    let client = stack("").layer(site);
    for n in 0..=20 {
        let mut request = get(&format!("{URL}{n}"));
        request
            .headers_mut()
            .insert("if-none-match", "\"1\"".parse().unwrap());
        assert_eq!(
            *fetch(&client, request).await.unwrap().body(),
            article(&format!("/{n}"))
        );
    }
}
