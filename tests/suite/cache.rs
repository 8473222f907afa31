//! The cache.

use std::{fs, path::Path};

use tower_egress::cache::{CacheLayer, Cached, Source, Store};

use crate::{
    prelude::*,
    support::pages::{article, html},
};

const PAGES: usize = 200;
const LARGE: u64 = 1 << 30;

fn stack(store: &Store, toml: &str) -> EgressLayer {
    let layer =
        EgressLayer::new(gateway().price_per_gigabyte(3.0)).cache(CacheLayer::new(store.clone()));
    layer.config(&Config::from_toml(toml).unwrap())
}

fn replaying(store: &Store) -> EgressLayer {
    stack(store, "[defaults]\nmax_age = \"never\"")
}

/// On day 1, every tenth page is another.
fn page(day: u32, path: &str) -> String {
    article(&format!(
        "{path}{}",
        if path.ends_with('1') { day } else { 0 }
    ))
}

/// A site that answers 304 to the tag which it would send.
fn tagged(day: u32, tag: impl Fn(&Hit, &str) -> String + Send + 'static) -> Mock {
    Mock::new(move |hit| {
        let page = page(day, &hit.path);
        let tag = format!("\"{}\"", tag(hit, &page));
        match hit
            .headers
            .get("if-none-match")
            .is_some_and(|it| *it == tag)
        {
            true => Reply::status(304).after(0.1),
            false => html(page).header("etag", tag),
        }
    })
}

fn by_content(_: &Hit, page: &str) -> String {
    crate::support::pages::lot(page).to_string()
}

/// Every page must be that day's.
async fn crawl(layer: &EgressLayer, site: &Mock, day: u32) -> Vec<Cached> {
    let client = layer.layer(site.clone());
    let send = |n| tokio::spawn(fetch(&client, get(&format!("{URL}{n}"))));
    let pages = join_all((0..PAGES).map(send)).await.into_iter().enumerate();
    let check = |(n, result): (usize, Result<Result<Response<Bytes>, Error>, _>)| {
        let response = result.unwrap().unwrap();
        assert!(
            response.status() == 200 && *response.body() == page(day, &format!("/{n}")),
            "page {n}"
        );
        *response.extensions().get::<Cached>().unwrap()
    };
    pages.map(check).collect()
}

fn conditional(site: &Mock) -> usize {
    site.hits()
        .iter()
        .filter(|hit| hit.headers.contains_key("if-none-match"))
        .count()
}

#[tokio::test(start_paused = true)]
async fn a_recrawl_pays_for_little_but_what_has_changed() {
    let store = Store::memory(LARGE);
    let first = crawl(&stack(&store, ""), &tagged(0, by_content), 0).await;
    assert!(first.iter().all(|it| it.has_changed().is_none()));

    let layer = stack(&store, "");
    let second = crawl(&layer, &tagged(1, by_content), 1).await;
    let changed = second.iter().filter(|it| it.has_changed().unwrap());
    let whole = second
        .iter()
        .filter(|it| it.source() == Source::Site)
        .count();
    assert_eq!(changed.count(), PAGES / 10);
    assert_within(whole as f64, 23.0, 28.0);
    let snapshot = layer.snapshot();
    let total = snapshot.hosts()[0].total();
    assert_eq!(total.cache_revalidations() as usize, PAGES - whole);
    assert!(total.saved_cost().unwrap() > 0.0 && snapshot.to_string().contains("cache: 0 hits"));

    let (layer, site) = (replaying(&store), Mock::script([]));
    crawl(&layer, &site, 1).await;
    assert_eq!(
        (
            site.count(),
            layer.snapshot().hosts()[0].total().cache_hits()
        ),
        (0, PAGES as u64)
    );
}

#[tokio::test(start_paused = true)]
async fn a_tag_that_is_made_for_one_exit_is_never_sent() {
    let store = Store::memory(LARGE);
    for day in 0..3 {
        let site = tagged(0, move |hit, _| format!("{day}{}", hit.exit()));
        crawl(&stack(&store, "[lease]\npool = \"p\""), &site, 0).await;
        assert_eq!((site.count(), conditional(&site)), (PAGES, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_tag_that_is_stuck_is_not_sent_in_any_later_run() {
    let store = Store::memory(LARGE);
    for day in [0, 1, 1] {
        let site = tagged(day, |_, _| "1".to_owned());
        crawl(&stack(&store, ""), &site, day).await;
        assert_eq!((site.count(), conditional(&site)), (PAGES, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn no_request_gets_the_page_of_another_place_language_or_login() {
    let store = Store::memory(LARGE);
    let site = Mock::new(|hit| Reply::ok(hit.number.to_string()).header("vary", "X-Shop"));
    let with = |name: &'static str, value: &'static str| {
        let mut request = get(URL);
        request.headers_mut().insert(name, value.parse().unwrap());
        request
    };
    let cases = [
        ("", get(URL)),
        ("", leased(URL, Lease::rotating().country("de"))),
        ("country = \"fr\"", get(URL)),
        ("", with("accept-language", "pt")),
        ("", with("authorization", "one")),
        ("headers = { authorization = \"two\" }", get(URL)),
        ("", with("x-shop", "north")),
    ];
    for (number, (toml, request)) in cases.into_iter().enumerate() {
        let client =
            stack(&store, &format!("[defaults]\nmax_age = \"1h\"\n{toml}")).layer(site.clone());
        for _ in 0..2 {
            assert_eq!(
                *fetch(&client, request.clone()).await.unwrap().body(),
                number.to_string()
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_page_that_passed_and_is_nobodys_own_is_stored() {
    for (toml, reply, request) in [
        ("max_attempts = 1", Reply::challenge(), get(URL)),
        ("terminal_as_response = true", Reply::status(404), get(URL)),
        ("cookies = true", Reply::page(), get(URL)),
        ("head_only = true", Reply::page(), get(URL)),
        ("", Reply::page().header("vary", "*"), get(URL)),
        ("", Reply::page(), post(URL, "order")),
    ] {
        let site = Mock::always(reply);
        let client = stack(
            &Store::memory(LARGE),
            &format!("[defaults]\nmax_age = \"1h\"\n{toml}"),
        )
        .layer(site.clone());
        for _ in 0..2 {
            fetch(&client, request.clone()).await.ok();
        }
        assert_eq!(site.count(), 2, "{toml}");
    }
}

#[tokio::test(start_paused = true)]
async fn identical_requests_in_flight_are_sent_once() {
    let site = Mock::always(Reply::page().header("set-cookie", "id=1").after(1.0));
    let client = CacheLayer::new(Store::memory(0)).layer(site.clone());
    let pages = join_all((0..50).map(|_| fetch(&client, get(URL)))).await;
    let pages: Vec<_> = pages.into_iter().map(Result::unwrap).collect();
    assert!(site.count() == 1 && pages.iter().all(|page| page.body() == PAGE));
    assert_eq!(
        pages
            .iter()
            .filter(|it| it.headers().contains_key("set-cookie"))
            .count(),
        1
    );
}

#[tokio::test(start_paused = true)]
async fn a_permanent_redirect_is_remembered_until_it_leads_to_a_block() {
    let moved = || Reply::status(301).header("location", "/new");
    let site = Mock::script([moved(), Reply::page(), Reply::page(), Reply::status(403)]);
    let client = stack(&Store::memory(LARGE), "").layer(site.clone());
    for _ in 0..4 {
        fetch(&client, get(URL)).await.unwrap();
    }
    let paths: Vec<_> = site.hits().into_iter().map(|hit| hit.path).collect();
    assert_eq!(paths, ["/", "/new", "/new", "/new", "/", "/"]);
}

fn size_of_folder(folder: &Path) -> u64 {
    fs::read_dir(folder)
        .unwrap()
        .map(|it| it.unwrap().metadata().unwrap().len())
        .sum()
}

#[tokio::test(start_paused = true)]
async fn the_disk_keeps_to_its_bound_and_drops_the_least_recently_used() {
    let folder = tempfile::tempdir().unwrap();
    let site = tagged(0, by_content);
    let client = replaying(&Store::disk(&folder, 200_000).await.unwrap()).layer(site.clone());
    for n in 1..=PAGES {
        for n in [0, n] {
            fetch(&client, get(&format!("{URL}{n}"))).await.unwrap();
        }
    }
    assert_eq!(site.count(), PAGES + 1);
    fetch(&client, get(&format!("{URL}1"))).await.unwrap();
    assert_eq!(site.count(), PAGES + 2);
    drop(client);
    assert!(size_of_folder(folder.path()) < 250_000);
}

#[tokio::test(start_paused = true)]
async fn damage_costs_fetches_and_never_a_wrong_page() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("pages-v1.sqlite");
    let mut dice = fastrand::Rng::with_seed(1);
    for flips in [0, 3, 30, 3000, 0] {
        if let Ok(mut bytes) = fs::read(&file) {
            for _ in 0..flips {
                let at = dice.usize(..bytes.len());
                bytes[at] ^= 1 << dice.u8(..8);
            }
            fs::write(&file, bytes).unwrap();
        }
        let site = tagged(0, by_content);
        crawl(
            &replaying(&Store::disk(&folder, LARGE).await.unwrap()),
            &site,
            0,
        )
        .await;
        assert!(flips < 30 || site.count() > 0);
    }
}

#[tokio::test]
async fn a_folder_that_cannot_be_used_is_an_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_eq!(
        Store::disk(&file, LARGE).await.unwrap_err().kind(),
        ErrorKind::Storage
    );
}

#[tokio::test]
async fn a_cache_of_format_version_1_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    let fixture = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/fixtures/pages-v1.sqlite"
    );
    fs::copy(fixture, folder.path().join("pages-v1.sqlite")).unwrap();
    let site = Mock::always(Reply::status(404));
    let layer = replaying(&Store::disk(&folder, LARGE).await.unwrap());
    let mut request = leased(&format!("{URL}old"), Lease::rotating().country("de"));
    request
        .headers_mut()
        .insert("authorization", "Bearer key".parse().unwrap());
    let page = fetch(&layer.layer(site.clone()), request).await.unwrap();
    assert_eq!(
        (page.body(), &page.headers()["etag"], site.count()),
        (&PAGE.into(), &"\"1\"".parse().unwrap(), 0)
    );
    assert!(layer.snapshot().hosts()[0].total().saved_cost().unwrap() > 0.0);
}

#[tokio::test(start_paused = true)]
async fn a_stored_page_must_pass_todays_rules() {
    let store = Store::memory(LARGE);
    let site = Mock::script([Reply::ok("Access denied")]);
    fetch(&replaying(&store).layer(site.clone()), get(URL))
        .await
        .unwrap();
    let stricter = stack(
        &store,
        "[defaults]\nmax_age = \"never\"\nrequire = \"<article\"",
    )
    .layer(site.clone());
    for _ in 0..2 {
        assert_eq!(fetch(&stricter, get(URL)).await.unwrap().body(), PAGE);
    }
    assert_eq!(site.count(), 2);

    let mut request = get(URL);
    request
        .extensions_mut()
        .insert(Rules::new().require("price"));
    fetch(&stricter, request).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn a_redirect_that_the_site_has_reversed_is_no_loop() {
    let moved = |to| Reply::status(301).header("location", to);
    let site = Mock::new(move |hit| match (hit.number < 2, &*hit.path) {
        (true, "/") => moved("/new"),
        (false, "/new") => moved("/"),
        _ => Reply::page(),
    });
    let client = stack(&Store::memory(LARGE), "").layer(site);
    for _ in 0..3 {
        assert_eq!(fetch(&client, get(URL)).await.unwrap().body(), PAGE);
    }
}

#[tokio::test(start_paused = true)]
async fn a_page_is_not_shared_between_exits_with_headers_of_their_own() {
    let site = Mock::new(|hit| Reply::ok(hit.exit()).after(1.0));
    let auth = GatewayAuthLayer::new(gateway()).identity_headers(|_, _| http::HeaderMap::new());
    let layer = EgressLayer::with_auth(auth).cache(CacheLayer::new(Store::memory(LARGE)));
    let client = layer.layer(site);
    let pages =
        join_all(["ada", "bob"].map(|name| fetch(&client, leased(URL, Lease::sticky(name))))).await;
    assert_ne!(
        pages[0].as_ref().unwrap().body(),
        pages[1].as_ref().unwrap().body()
    );
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_an_identical_request_counts_towards_the_deadline() {
    let client = stack(&Store::memory(LARGE), "[defaults]\ndeadline = \"5s\"")
        .layer(Mock::always(Reply::stalled()));
    let start = Instant::now();
    let results = join_all([fetch(&client, get(URL)), fetch(&client, get(URL))]).await;
    assert!(results.iter().all(Result::is_err));
    assert_within(since(start), 5.0, 5.1);
}

#[tokio::test]
async fn only_its_owner_can_read_the_file() {
    use std::os::unix::fs::PermissionsExt;

    let folder = tempfile::tempdir().unwrap();
    let _store = Store::disk(&folder, LARGE).await.unwrap();
    let file = fs::metadata(folder.path().join("pages-v1.sqlite")).unwrap();
    assert_eq!(file.permissions().mode() & 0o777, 0o600);
}
