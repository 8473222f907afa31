//! How well unnamed block pages are found on real sites: Debian's manuals, and DokuWiki.
//!
//! It needs the packages `dokuwiki`, `php-cli`, `git-doc`, `postgresql-doc-15`, `python3-doc` and
//! `sqlite3-doc`.

#[path = "../tests/support/mod.rs"]
mod support;

use std::{collections::HashMap, fs, path::Path, sync::Arc};

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::BodyExt;
use support::{
    ACCOUNT, Mock, PASSWORD, Reply,
    dokuwiki::{self, DokuWiki},
    fetch, get,
    pages::{lot, words},
};
use tower::Layer;
use tower_egress::{Config, EgressLayer, Gateway};

const MANUALS: [(&str, &str); 4] = [
    ("Git", "/usr/share/doc/git-doc"),
    ("PostgreSQL", "/usr/share/doc/postgresql-doc-15/html"),
    ("Python", "/usr/share/doc/python3-doc/html"),
    ("SQLite", "/usr/share/doc/sqlite3"),
];
const MOST_PAGES: usize = 500;
const SEEDS: u64 = 8;

/// Each path's true page, and what a blocked exit is shown there.
type Site = Arc<HashMap<String, [Bytes; 2]>>;

fn html_files(folder: &Path, found: &mut Vec<std::path::PathBuf>) {
    let entries = fs::read_dir(folder).unwrap_or_else(|why| panic!("{}: {why}", folder.display()));
    for path in entries.map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            html_files(&path, found);
        } else if path.extension().is_some_and(|it| it == "html") {
            found.push(path);
        }
    }
}

/// Its notice is bare, or else is in the shell of the manual's median page.
fn manual(folder: &str, is_dressed: bool) -> Site {
    let mut files = Vec::new();
    html_files(Path::new(folder), &mut files);
    files.sort_by(|one, other| lot(one).total_cmp(&lot(other)));
    files.truncate(MOST_PAGES);
    files.sort_by_key(|path| path.metadata().unwrap().len());
    let shell = fs::read(&files[files.len() / 2]).unwrap();
    let shell = if is_dressed { &shell[..] } else { b"<html>" };
    let entry = |(number, file): (usize, &std::path::PathBuf)| {
        let path = file.to_str().unwrap()[folder.len()..].to_owned();
        let notice = format!("<p>Access to {path} is denied. Reference {number}.");
        (
            path,
            [
                fs::read(file).unwrap().into(),
                [shell, notice.as_bytes()].concat().into(),
            ],
        )
    };
    Arc::new(files.iter().enumerate().map(entry).collect())
}

/// A blocked exit sees what a stranger does: DokuWiki's own "Permission Denied".
async fn wiki() -> Site {
    let names: Vec<_> = (0..300).map(|n| words(n, 1)).collect();
    let text = |name: &String| words(name, (2000.0 * lot(name).powi(3)) as usize + 5);
    let wiki = DokuWiki::start(names.iter().map(|name| (name.clone(), text(name))));
    let client = hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new())
        .build_http();
    let read = async |url: String| {
        let response = client.request(get(&url)).await.unwrap();
        response.collect().await.unwrap().to_bytes()
    };
    let mut site = HashMap::new();
    for name in names {
        let url = wiki.url(&name);
        let page = read(format!(
            "{url}&u={}&p={}",
            dokuwiki::USER,
            dokuwiki::PASSWORD
        ))
        .await;
        let denied = read(url).await;
        assert!(String::from_utf8_lossy(&denied).contains("Permission Denied") && page != denied);
        site.insert(format!("/doku.php?id={name}"), [page, denied]);
    }
    Arc::new(site)
}

/// Returns the notices that were delivered, the requests that failed, and the requests that were sent
/// as a multiple of the fewest possible.
async fn crawl(site: &Site, blocked: f64, seed: u64) -> (usize, usize, f64) {
    let pages = site.clone();
    let mock = Mock::new(move |hit| {
        let page = &pages[&hit.path][usize::from(lot((seed, hit.number)) < blocked)];
        Reply::ok(page.clone())
            .header("content-type", "text/html")
            .after(0.1 + 0.2 * lot(hit.number))
    });
    let config = Config::from_toml("[defaults]\nmax_attempts = 12\nidentity_budget = 2").unwrap();
    let gateway = Gateway::new("http://127.0.0.1:1", ACCOUNT, PASSWORD).unwrap();
    let client = EgressLayer::new(gateway)
        .config(&config)
        .layer(mock.clone().without_log());
    let mut paths: Vec<_> = site.keys().collect();
    paths.sort_by(|one, other| lot((seed, one)).total_cmp(&lot((seed, other))));
    let send = |path| tokio::spawn(fetch(&client, get(&format!("https://shop.test{path}"))));
    let results = join_all(paths.iter().map(send)).await;
    let (mut wrong, mut failed) = (0, 0);
    for (path, result) in paths.iter().zip(results) {
        match result.unwrap() {
            Ok(page) => wrong += usize::from(*page.body() != site[*path][0]),
            Err(_) => failed += 1,
        }
    }
    (
        wrong,
        failed,
        mock.count() as f64 * (1.0 - blocked) / site.len() as f64,
    )
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut sites = vec![("DokuWiki".to_owned(), wiki().await)];
    for (name, folder) in MANUALS {
        sites.push((format!("{name}, bare"), manual(folder, false)));
        sites.push((format!("{name}, dressed"), manual(folder, true)));
    }
    tokio::time::pause();
    println!(
        "For each share of blocked exits, the worst of {SEEDS} seeds: notices delivered, failures, requests."
    );
    for (name, site) in sites {
        print!("{name:20} {:3} pages", site.len());
        for blocked in [0.0, 0.2, 0.6] {
            let mut worst = (0, 0, 0.0_f64);
            for seed in 0..SEEDS {
                let (wrong, failed, requests) = crawl(&site, blocked, seed).await;
                worst = (
                    worst.0.max(wrong),
                    worst.1.max(failed),
                    worst.2.max(requests),
                );
            }
            print!(" | {blocked}: {:3} {:3} {:.3}", worst.0, worst.1, worst.2);
        }
        println!();
    }
}
