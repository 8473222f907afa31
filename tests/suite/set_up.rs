//! A host's set-up step, such as a login.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use crate::{
    prelude::*,
    support::dokuwiki::{self, DokuWiki},
};

type Logins = Arc<Mutex<HashSet<String>>>;

/// A login holds for the exit that made it. `other` can answer first.
fn shop(other: impl Fn(&Hit) -> Option<Reply> + Send + 'static) -> (Mock, Logins) {
    let logins = Logins::default();
    let known = logins.clone();
    let site = Mock::new(move |hit| {
        let cookie = format!("id={}", hit.exit());
        let has_cookie = hit.headers.get("cookie").is_some_and(|it| *it == cookie);
        let reply = other(hit).unwrap_or_else(|| match (&*hit.path, &hit.body[..]) {
            ("/login", b"password=right") => {
                known.lock().insert(hit.exit());
                Reply::status(303)
                    .header("location", "/home")
                    .header("set-cookie", cookie)
            }
            ("/home", _) if has_cookie => Reply::ok("Welcome"),
            _ if has_cookie && known.lock().contains(&hit.exit()) => Reply::page(),
            _ => Reply::ok("Please sign in"),
        });
        reply.after(0.1)
    });
    (site, logins)
}

fn member(password: &'static str, checks: bool) -> Site {
    let rules = Rules::new()
        .require("<article")
        .logged_out("Please sign in");
    Site::new()
        .rules(rules)
        .set_up(move |client: EgressClient| async move {
            let page = client
                .post_form(format!("{URL}login"), &[("password", password)])
                .await?;
            match text::read(page).await? == "Welcome" || !checks {
                true => Ok(()),
                false => Err("the password is wrong".into()),
            }
        })
}

fn client(settings: Site, site: &Mock) -> EgressClient {
    EgressClient::from_service(
        EgressLayer::new(gateway())
            .host("shop.test", settings)
            .layer(site.clone()),
    )
}

async fn crawl(client: &EgressClient, count: usize) -> Vec<Result<String, Error>> {
    let send = |n| {
        let client = client.clone();
        tokio::spawn(async move { client.text(format!("{URL}{n}")).await })
    };
    join_all((0..count).map(send))
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

async fn assert_all_pages(client: &EgressClient, count: usize) {
    for page in crawl(client, count).await {
        assert_eq!(page.unwrap(), PAGE);
    }
}

fn login_count(site: &Mock) -> usize {
    site.hits()
        .iter()
        .filter(|hit| hit.path == "/login")
        .count()
}

#[tokio::test(start_paused = true)]
async fn each_exit_logs_in_once_within_the_hosts_limit() {
    for (lease, most_exits) in [
        (Lease::default(), 1),
        (Lease::sticky("s"), 1),
        (Lease::pooled("p"), 16),
    ] {
        for slots in [1, 8] {
            let (site, logins) = shop(|_| None);
            let settings = member("right", true)
                .lease(lease.clone())
                .limit(Limit::new().concurrency(slots));
            assert_all_pages(&client(settings, &site), 300).await;
            let exits = logins.lock().len();
            assert!(
                exits <= most_exits && site.peak() <= slots,
                "{exits} exits for {lease:?}"
            );
            assert_eq!((login_count(&site), site.count()), (exits, 300 + 2 * exits));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_exit_after_a_block_or_the_ttl_logs_in_first() {
    let (site, logins) =
        shop(|hit| (hit.number == 50 || hit.number == 0).then(|| Reply::status(403)));
    let client = client(
        member("right", true).lease(Lease::sticky("s").ttl(secs(100.0))),
        &site,
    );
    assert_all_pages(&client, 100).await;
    assert_eq!(logins.lock().len(), 2);
    sleep(secs(100.0)).await;
    assert_all_pages(&client, 100).await;
    assert_eq!((logins.lock().len(), login_count(&site)), (3, 4));
}

#[tokio::test(start_paused = true)]
async fn a_page_that_is_logged_out_runs_the_step_again() {
    for (lease, most_logins) in [(Lease::sticky("s"), 3), (Lease::pooled("p"), 32)] {
        let (site, logins) = shop(|_| None);
        let client = client(member("right", true).lease(lease), &site);
        assert_all_pages(&client, 50).await;
        logins.lock().clear();
        assert_all_pages(&client, 200).await;
        assert!(login_count(&site) <= most_logins, "{}", login_count(&site));
    }
}

#[tokio::test(start_paused = true)]
async fn a_page_that_is_closed_to_the_account_fails_alone() {
    let closed = Reply::status(302).header("location", "/?Please sign in");
    let (site, _) = shop(move |hit| (hit.path == "/7").then(|| closed.clone()));
    let results = crawl(&client(member("right", true), &site), 100).await;
    assert_eq!(results.iter().flatten().count(), 99);
    assert_eq!(results[7].as_ref().unwrap_err().kind(), ErrorKind::Terminal);
}

#[tokio::test(start_paused = true)]
async fn a_wrong_password_is_not_tried_from_exit_after_exit() {
    for (checks, as_block, most) in [(true, false, 1), (false, false, 6), (true, true, 4)] {
        let (site, _) =
            shop(move |hit| (as_block && hit.path == "/login").then(|| Reply::status(403)));
        let queue = DeadLetterQueue::memory();
        let layer = EgressLayer::new(gateway())
            .host(
                "shop.test",
                member("wrong", checks).lease(Lease::pooled("p")),
            )
            .dead_letter(DeadLetterLayer::new(&queue));
        let client = EgressClient::from_service(layer.layer(site.clone()));
        let results = crawl(&client, 200).await;
        assert!(login_count(&site) <= most, "{}", login_count(&site));
        assert_eq!(
            results[199].as_ref().unwrap_err().reason(),
            Some(Reason::SetUp)
        );
        // The login, with its password, is not among them.
        assert_eq!(queue.len().await.unwrap(), 200);

        let before = login_count(&site);
        sleep(secs(61.0)).await;
        crawl(&client, 200).await;
        assert_within((login_count(&site) - before) as f64, 1.0, 2.0);
    }
}

#[tokio::test]
async fn a_request_that_has_no_client_for_the_step_is_refused() {
    let (site, _) = shop(|_| None);
    let stack = EgressLayer::new(gateway())
        .defaults(member("right", true))
        .layer(site.clone());
    let error = fetch(&stack, get(URL)).await.unwrap_err();
    assert_eq!((error.kind(), site.count()), (ErrorKind::Config, 0));
}

#[tokio::test]
#[ignore = "needs dokuwiki and php, which .ci/test installs"]
async fn a_crawl_of_dokuwiki_stays_logged_in() {
    let wiki =
        DokuWiki::start((0..30).map(|n| (format!("note{n}"), format!("The text of note {n}."))));
    let logins = Arc::<AtomicUsize>::default();
    let (counted, login) = (logins.clone(), wiki.url("start"));
    let settings = Site::new()
        .lease(Lease::pooled("p").max_uses(12))
        .limit(Limit::new().concurrency(2))
        .rules(
            Rules::new()
                .require("The text of")
                .logged_out("Permission Denied"),
        )
        .set_up(move |client: EgressClient| {
            counted.fetch_add(1, Relaxed);
            let form = [
                ("do", "login"),
                ("u", dokuwiki::USER),
                ("p", dokuwiki::PASSWORD),
            ];
            let sent = client.post_form(format!("{login}&id=note0"), &form);
            async { Ok(sent.await.map(drop)?) }
        });
    let layer = EgressLayer::new(Gateway::direct().allow_private(true)).defaults(settings);
    let client = EgressClient::from_service(layer.layer(GatewayClient::rustls_with(tls::client())));
    for _ in 0..2 {
        let pages = join_all((0..30).map(|n| client.text(wiki.url(&format!("note{n}"))))).await;
        for (n, page) in pages.into_iter().enumerate() {
            assert!(page.unwrap().contains(&format!("The text of note {n}.")));
        }
        wiki.log_out();
    }
    assert_within(logins.load(Relaxed) as f64, 6.0, 14.0);
}

#[tokio::test(start_paused = true)]
async fn public_pages_do_not_keep_a_wrong_password_going() {
    let (site, _) = shop(|hit| {
        hit.path
            .ends_with(['0', '2', '4', '6', '8'])
            .then(Reply::page)
    });
    let client = client(member("wrong", false).lease(Lease::sticky("s")), &site);
    for n in 0..200 {
        client.text(format!("{URL}{n}")).await.ok();
    }
    assert!(login_count(&site) <= 12, "{}", login_count(&site));
}

#[tokio::test(start_paused = true)]
async fn a_step_that_is_cancelled_counts_as_a_failure() {
    let (site, _) = shop(|hit| (hit.path == "/login").then(Reply::stalled));
    let client = client(member("wrong", true).lease(Lease::sticky("s")), &site);
    for _ in 0..30 {
        timeout(secs(1.0), client.text(URL)).await.ok();
    }
    assert_eq!(login_count(&site), 4);
}
