//! The signatures and ten rules over a 100 KB page, beside one `memmem` pass.

mod common;

use std::{hint::black_box, time::Instant};

use common::{Instant200, drive, interleave, runtime, urls};
use tower::Layer;
use tower_egress::{Class, ClassifyLayer, Rules, Verdict};

const PAGES: usize = 2000;
const REJECT: [&str; 10] = [
    "Confirm that you are a person",
    "Access Denied",
    "unusual traffic",
    "Too Many Requests",
    "Please verify",
    "not a robot",
    "temporarily blocked",
    "Request rejected",
    "Checking your browser",
    "security check",
];

/// A shop's listing: a head with scripts, a menu, and then products.
fn page() -> &'static [u8] {
    let mut dice = fastrand::Rng::with_seed(1);
    let words = "the a of and to in for with green tea from first harvest leaves are picked by hand that you can brew \
                 your cup water minutes Please note Check our range Request free sample security packed not too strong";
    let words: Vec<_> = words.split(' ').collect();
    let mut text = |count| {
        (0..count)
            .map(|_| words[dice.usize(..words.len())])
            .collect::<Vec<_>>()
            .join(" ")
    };
    let mut page = String::from("<!DOCTYPE html><html><head><title>Tea</title>");
    page +=
        &r#"<link rel="stylesheet" href="/static/site.css"><meta name="theme" content="light">"#
            .repeat(10);
    page += &format!(
        "<script>{}</script></head><body><nav>",
        "for(var i=0;i<n;i++){track(items[i],i)}".repeat(100)
    );
    page.extend(
        (0..40).map(|n| format!(r#"<li class="menu"><a href="/c/{n}">{}</a></li>"#, text(2))),
    );
    while page.len() < 100_000 {
        page += &format!(
            r#"<article class="product"><h2>{}</h2><p>{}</p><span class="price">9.90</span></article>"#,
            text(4),
            text(40)
        );
    }
    (page + "</body></html>").leak().as_bytes()
}

fn main() {
    let (runtime, urls, page) = (runtime(), urls(1), page());
    let required = [
        "<article",
        "class=\"price\"",
        "<nav",
        "<title>Tea",
        "</html>",
    ]
    .iter()
    .fold(Rules::new(), Rules::require);
    let client = |rules| ClassifyLayer::new().defaults(rules).layer(Instant200(page));
    let mut mixed = client(REJECT[..5].iter().fold(required, Rules::reject));
    let mut rejects = client(REJECT.iter().fold(Rules::new(), Rules::reject));
    let mut signatures = client(Rules::new());
    for client in [&mut mixed, &mut rejects, &mut signatures] {
        let response = runtime
            .block_on(tower::Service::call(
                client,
                common::request(urls[0].clone()),
            ))
            .unwrap();
        assert_eq!(
            response.extensions().get::<Verdict>().unwrap().class(),
            Class::Ok
        );
    }

    // The mean over the same ten texts, since a pass's speed depends on its needle.
    let finders = REJECT.map(memchr::memmem::Finder::new);
    let mut memmem = || {
        let start = Instant::now();
        assert!(
            finders
                .iter()
                .cycle()
                .take(PAGES)
                .all(|finder| finder.find(black_box(page)).is_none())
        );
        start.elapsed().as_secs_f64() / PAGES as f64
    };
    let rounds = interleave(
        21,
        [
            &mut memmem,
            &mut || runtime.block_on(drive(&mut signatures, &urls, PAGES)),
            &mut || runtime.block_on(drive(&mut mixed, &urls, PAGES)),
            &mut || runtime.block_on(drive(&mut rejects, &urls, PAGES)),
        ],
    );
    let names = [
        "one memmem pass",
        "signatures",
        "signatures, 5 require, 5 reject",
        "signatures, 10 reject",
    ];
    for (at, name) in names.iter().enumerate() {
        println!(
            "{name:32} {:5.1} µs, {:.2} of memmem's speed",
            rounds.median(at) * 1e6,
            rounds.ratio(0, at)
        );
    }
}
