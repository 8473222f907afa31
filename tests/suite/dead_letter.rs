use std::{collections::HashSet, fs, io::Write, path::Path};

use tower_egress::dead_letter::{Letter, Parking};

use crate::{
    prelude::*,
    support::servers::{Process, role},
};

/// Fails every request, and parks it as due at once.
pub fn parker(queue: &DeadLetterQueue) -> dead_letter::DeadLetter<retry::IdentityRetry<Mock>> {
    let once = IdentityRetryLayer::new().defaults(Retries::new().max_attempts(1));
    let layer = DeadLetterLayer::new(queue).defaults(Parking::new().replay_after(Duration::ZERO));
    layer.layer(once.layer(Mock::always(Reply::status(503)).without_log()))
}

pub async fn park(queue: &DeadLetterQueue, request: Req) {
    let error = fetch(&parker(queue), request).await.unwrap_err();
    assert!(error.is_parked(), "{error}");
}

pub async fn due(queue: &DeadLetterQueue) -> Vec<Letter> {
    let (mut replay, mut letters) = (queue.replay().include_applied(true), Vec::new());
    while let Some(letter) = replay.next().await.unwrap() {
        letters.push(letter);
    }
    letters
}

async fn paths(file: &Path) -> Vec<String> {
    due(&DeadLetterQueue::file(file).await.unwrap())
        .await
        .iter()
        .map(|letter| letter.uri().path().to_owned())
        .collect()
}

async fn file_with(folder: &Path, paths: &[&str]) -> (std::path::PathBuf, String) {
    let file = folder.join("dead.jsonl");
    let queue = DeadLetterQueue::file(&file).await.unwrap();
    for path in paths {
        park(&queue, get(&format!("https://shop.test{path}"))).await;
    }
    (file.clone(), fs::read_to_string(file).unwrap())
}

#[tokio::test(start_paused = true)]
async fn what_may_succeed_later_is_parked_and_nothing_else() {
    let queue = DeadLetterQueue::memory();
    let site = Mock::new(|hit| match &*hit.host {
        "gone.test" => Reply::status(404),
        "login.test" => Reply::status(407),
        "later.test" => Reply::rate("7200"),
        _ => Reply::status(503),
    });
    let breaker = CircuitBreakerLayer::new().host("open.test", Breaker::new().failures_in_a_row(1));
    let client = EgressLayer::new(gateway())
        .breaker(breaker)
        .retry(impatient())
        .dead_letter(DeadLetterLayer::new(&queue))
        .layer(site);
    for (host, kind, parked) in [
        ("down", ErrorKind::Exhausted, true),
        ("open", ErrorKind::RouteUnavailable, true),
        ("later", ErrorKind::Exhausted, true),
        ("later", ErrorKind::Overloaded, true),
        ("gone", ErrorKind::Terminal, false),
        ("login", ErrorKind::Gateway, true),
    ] {
        let error = fetch(&client, get(&format!("http://{host}.test/")))
            .await
            .unwrap_err();
        assert_eq!((error.kind(), error.is_parked()), (kind, parked));
    }
    let step = flow(Lease::rotating(), |lease| {
        fetch(&client, leased(URL, lease))
    })
    .await;
    assert!(!step.unwrap_err().is_parked());
    assert_eq!(
        (queue.len().await.unwrap(), due(&queue).await.len()),
        (4, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_post_is_marked_if_it_or_its_redirect_shows_that_it_may_have_been_applied() {
    let see_other = Reply::status(303).header("location", "/done");
    for (first, applied) in [
        (Reply::reset(), true),
        (Reply::rate("999"), false),
        (see_other, true),
    ] {
        let queue = DeadLetterQueue::memory();
        let layer =
            DeadLetterLayer::new(&queue).defaults(Parking::new().replay_after(Duration::ZERO));
        let site = Mock::new(move |hit| {
            if hit.number == 0 {
                first.clone()
            } else {
                Reply::status(429)
            }
        });
        let retry = IdentityRetryLayer::new().defaults(Retries::new().max_attempts(1));
        let folder = tempfile::tempdir().unwrap();
        let file = DeadLetterQueue::file(folder.path().join("dead"))
            .await
            .unwrap();
        let client = EgressLayer::new(gateway())
            .retry(retry)
            .dead_letter(DeadLetterLayer::new(&file))
            .layer(site);
        fetch(&layer.layer(client), post(URL, "order=1"))
            .await
            .unwrap_err();
        let line = fs::read_to_string(folder.path().join("dead")).unwrap();
        assert!(line.contains(&format!(r#""applied":{applied}"#)), "{line}");
    }
}

#[tokio::test]
async fn secrets_are_stored_only_when_asked() {
    for keep in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let queue = DeadLetterQueue::file(folder.path().join("dead"))
            .await
            .unwrap();
        let layer = DeadLetterLayer::new(&queue).defaults(Parking::new().sensitive_headers(keep));
        let mut marked = http::HeaderValue::from_static("s3cret");
        marked.set_sensitive(true);
        let request = Request::get("https://me:s3cret@shop.test/")
            .header("x-marked", marked)
            .header("proxy-authorization", "never");
        let request = ["authorization", "cookie", "x-api-key"]
            .iter()
            .fold(request, |r, name| r.header(*name, "s3cret"));
        let client = layer.layer(auth().layer(Mock::always(Reply::reset())));
        fetch(&client, request.body(Full::<Bytes>::default()).unwrap())
            .await
            .unwrap_err();
        let line = fs::read_to_string(folder.path().join("dead")).unwrap();
        assert_eq!(
            line.matches("s3cret").count(),
            if keep { 4 } else { 0 },
            "{line}"
        );
        assert!(line.contains("shop.test") && !line.contains("never") && !line.contains(PASSWORD));
    }
}

/// What both stores' fixtures hold.
pub async fn assert_is_fixture(queue: &DeadLetterQueue) {
    let letters = due(queue).await;
    let [plain, full] = &letters[..] else {
        panic!("{letters:?}")
    };
    assert_eq!(
        (plain.uri().to_string(), plain.count(), plain.kind()),
        (
            "https://shop.example/a".into(),
            2,
            Some(ErrorKind::RouteUnavailable)
        )
    );
    assert_eq!((full.attempts(), full.may_have_been_applied()), (1, true));
    assert_eq!(
        full.due(),
        std::time::UNIX_EPOCH + Duration::from_secs(1_700_003_600)
    );
    let request = full.request::<Bytes>();
    assert_eq!(
        (request.method().as_str(), &request.body()[..]),
        ("POST", &b"\xff\x00"[..])
    );
    assert_eq!(
        (
            request.headers()["x-raw"].as_bytes(),
            request.headers().len()
        ),
        (&b"\xe9"[..], 3)
    );
    // A lease of this format inherits no place.
    let lease = Lease::sticky("cart")
        .anywhere()
        .ttl(secs(90.0))
        .country("br")
        .region("SP")
        .city("São Paulo")
        .asn(28573)
        .strict(true);
    assert_eq!(request.extensions().get(), Some(&lease));

    // A key is part of the format too: the same request must still land on the same letter.
    park(queue, get("https://shop.example/a")).await;
    assert_eq!(queue.len().await.unwrap(), 2);
}

#[tokio::test]
async fn a_file_of_format_version_1_opens() {
    let file = tempfile::tempdir().unwrap();
    fs::write(
        file.path().join("dead"),
        include_str!("../fixtures/dead-letters-v1.jsonl"),
    )
    .unwrap();
    let queue = DeadLetterQueue::file(file.path().join("dead"))
        .await
        .unwrap();
    assert_eq!(queue.damaged().await.unwrap(), 0);
    assert_is_fixture(&queue).await;
}

#[tokio::test]
async fn a_file_that_a_person_edited_opens() {
    let folder = tempfile::tempdir().unwrap();
    let (file, text) = file_with(folder.path(), &["/a", "/b"]).await;
    fs::write(
        &file,
        format!("\u{feff}{}", text.trim_end().replace('\n', " \r\n\r\n\t")),
    )
    .unwrap();
    file_with(folder.path(), &["/c"]).await;
    assert_eq!(paths(&file).await, ["/a", "/b", "/c"]);
}

#[tokio::test]
async fn a_last_line_that_is_torn_anywhere_is_skipped_with_a_warning() {
    let (events, folder) = (Events::capture(), tempfile::tempdir().unwrap());
    let (file, text) = file_with(folder.path(), &["/a", "/é"]).await;
    let cuts = text.find('\n').unwrap() + 2..text.len() - 1;
    for cut in cuts.clone() {
        fs::write(&file, &text.as_bytes()[..cut]).unwrap();
        file_with(folder.path(), &["/c"]).await;
        assert_eq!(
            (
                paths(&file).await,
                fs::read_to_string(&file).unwrap().lines().count()
            ),
            (vec!["/a".into(), "/c".into()], 2)
        );
    }
    assert_eq!(events.named("dead_letter_torn").len(), cuts.len());
}

#[tokio::test]
async fn a_damaged_line_is_reported_and_survives_compaction() {
    let (events, folder) = (Events::capture(), tempfile::tempdir().unwrap());
    let (file, text) = file_with(folder.path(), &["/a", "/b", "/c"]).await;
    let lines: Vec<_> = text.lines().collect();
    let damaged = format!(
        "{}\n{}\n",
        &lines[1][..40],
        lines[1].replace(r#""v":1"#, r#""v":2"#)
    );
    fs::write(&file, format!("{}\n{damaged}{}\n", lines[0], lines[2])).unwrap();
    let queue = DeadLetterQueue::file(&file).await.unwrap();
    for letter in due(&queue).await {
        queue.ack(&letter).await.unwrap();
    }
    assert_eq!(
        (
            queue.damaged().await.unwrap(),
            fs::read_to_string(&file).unwrap()
        ),
        (2, format!("\n{damaged}"))
    );
    let reports = events.named("dead_letter_damaged");
    assert!(
        reports[0].contains("line=2") && reports[1].contains("format version 2"),
        "{reports:?}"
    );
}

#[tokio::test]
async fn ten_thousand_letters_are_parked_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let queue = DeadLetterQueue::file(folder.path().join("dead"))
        .await
        .unwrap();
    let client = parker(&queue);
    let parks: Vec<_> = (0..10_000)
        .map(|n| tokio::spawn(fetch(&client, get(&format!("{URL}{n}")))))
        .collect();
    assert!(
        join_all(parks)
            .await
            .into_iter()
            .all(|result| result.unwrap().unwrap_err().is_parked())
    );
    assert_eq!(
        fs::read_to_string(folder.path().join("dead"))
            .unwrap()
            .lines()
            .count(),
        10_000
    );
}

#[cfg(unix)]
#[tokio::test]
async fn when_the_file_cannot_grow_the_error_says_that_the_work_was_not_parked() {
    if let Some(file) = role() {
        let queue = DeadLetterQueue::file(file).await.unwrap();
        park(&queue, get("https://shop.test/before")).await;
        let error = fetch(
            &parker(&queue),
            Request::put(URL)
                .body(Full::<Bytes>::from(vec![b'x'; 9000]))
                .unwrap(),
        )
        .await
        .unwrap_err();
        park(&queue, get("https://shop.test/after")).await;
        return println!("say:{} {error}", error.is_parked());
    }
    let folder = tempfile::tempdir().unwrap();
    let name = "dead_letter::when_the_file_cannot_grow_the_error_says_that_the_work_was_not_parked";
    // A limit on file size fails a write half way, as a full disk does.
    let mut command = std::process::Command::new("sh");
    command.args([
        "-c",
        r#"trap "" XFSZ; ulimit -f 4; exec "$0" "$1" --exact --nocapture"#,
    ]);
    command
        .arg(std::env::current_exe().unwrap())
        .arg(name)
        .env("TEST_ROLE", folder.path().join("dead"));
    let said = Process::spawn(command.stdout(std::process::Stdio::piped()))
        .hear()
        .unwrap();
    assert!(
        said.starts_with("false the site answered 503")
            && said.contains("was not parked: dead-letter file"),
        "{said}"
    );
    assert_eq!(
        paths(&folder.path().join("dead")).await,
        ["/before", "/after"]
    );
}

#[tokio::test]
async fn nothing_is_lost_to_kill_9_and_a_second_process_is_kept_out() {
    if let Some(role) = role() {
        let (round, file) = role.split_once(' ').unwrap();
        return churn(round, &DeadLetterQueue::file(file).await.unwrap()).await;
    }
    let (folder, mut dice) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(9));
    let (file, mut owed, mut acked) = (folder.path().join("dead"), HashSet::new(), HashSet::new());
    for round in 0..60 {
        let name = "dead_letter::nothing_is_lost_to_kill_9_and_a_second_process_is_kept_out";
        let mut child = Process::myself(name, &format!("{round} {}", file.display()));
        let mut heard: Vec<_> = (0..dice.usize(1..200))
            .map(|_| child.hear().unwrap())
            .collect();
        assert!(
            DeadLetterQueue::file(&file)
                .await
                .unwrap_err()
                .to_string()
                .contains("already open")
        );
        std::thread::sleep(Duration::from_micros(dice.u64(..3000)));
        child.kill();
        heard.extend(std::iter::from_fn(|| child.hear()));
        for (verb, path) in heard.iter().filter_map(|line| line.split_once(' ')) {
            match verb {
                "parked" => owed.insert(path.to_owned()),
                "done" => owed.remove(path),
                _ => acked.insert(path.to_owned()),
            };
        }
        // A copy is opened, so that the next child meets the file as the kill left it.
        let copy = folder.path().join("copy");
        fs::copy(&file, &copy).unwrap();
        let kept: HashSet<_> = paths(&copy).await.into_iter().collect();
        assert!(
            owed.is_subset(&kept) && acked.is_disjoint(&kept),
            "round {round}"
        );
        assert_eq!(
            DeadLetterQueue::file(&copy)
                .await
                .unwrap()
                .damaged()
                .await
                .unwrap(),
            0
        );
    }
    assert!(acked.len() > 500);
}

/// Parks, parks again, replays and compacts without end, and says what has been confirmed.
async fn churn(round: &str, queue: &DeadLetterQueue) {
    let say = |verb: &str, path: &str| {
        std::io::stdout()
            .write_all(format!("say:{verb} {path}\n").as_bytes())
            .unwrap()
    };
    for batch in 0.. {
        join_all((0..12).map(async |n| {
            let path = format!("/{round}/{batch}/{n}");
            park(queue, get(&format!("https://shop.test{path}"))).await;
            say("parked", &path);
        }))
        .await;
        // Every other pass empties the queue, which compacts it. The next open compacts too.
        join_all(
            due(queue)
                .await
                .into_iter()
                .enumerate()
                .map(async |(n, letter)| {
                    if batch % 2 == 0 && n % 3 == 0 {
                        return park(queue, letter.request()).await;
                    }
                    say("done", letter.uri().path());
                    queue.ack(&letter).await.unwrap();
                    say("acked", letter.uri().path());
                }),
        )
        .await;
    }
}

#[tokio::test]
async fn a_file_that_is_edited_replaced_or_moved_while_open_loses_no_letter() {
    let without_a = |file: &Path| {
        fs::read_to_string(file)
            .unwrap()
            .split_once('\n')
            .unwrap()
            .1
            .to_owned()
    };
    for (change, kept) in [
        ("edit", &["/b", "/c"][..]),
        ("replace", &["/b", "/c"]),
        ("move", &["/c"]),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let (file, _) = file_with(folder.path(), &["/a", "/b"]).await;
        let (queue, other) = (
            DeadLetterQueue::file(&file).await.unwrap(),
            folder.path().join("other"),
        );
        match change {
            "edit" => fs::write(&file, without_a(&file)),
            "replace" => {
                fs::write(&other, without_a(&file)).and_then(|()| fs::rename(&other, &file))
            }
            _ => fs::rename(&file, &other),
        }
        .unwrap();
        park(&queue, get("https://shop.test/c")).await;
        assert_eq!(due(&queue).await.len(), kept.len(), "{change}");
        drop(queue);
        assert_eq!(paths(&file).await, kept, "{change}");
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_file_that_hangs_does_not_block_the_runtime() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("dead");
    assert!(
        std::process::Command::new("mkfifo")
            .arg(&pipe)
            .status()
            .unwrap()
            .success()
    );
    timeout(secs(0.1), DeadLetterQueue::file(&pipe))
        .await
        .unwrap_err();
}

#[tokio::test]
async fn compaction_does_not_change_how_a_damaged_line_reads() {
    let folder = tempfile::tempdir().unwrap();
    let (file, text) = file_with(folder.path(), &["/a"]).await;
    let twice_marked = [
        "\u{feff}\u{feff}",
        &text.replace("\"key\":\"", "\"key\":\"0"),
    ]
    .concat();
    for odd in [&b"\xff\xfe{\0\n"[..], twice_marked.as_bytes()] {
        // The second copy of the letter is a dead line, so opening compacts.
        fs::write(&file, [text.as_bytes(), text.as_bytes(), odd].concat()).unwrap();
        assert_eq!(paths(&file).await, paths(&file).await);
    }
}

#[tokio::test]
async fn an_edit_during_a_replay_frees_no_letter_and_skips_none() {
    let folder = tempfile::tempdir().unwrap();
    let (file, text) = file_with(folder.path(), &["/a", "/b", "/c", "/d"]).await;
    let queue = DeadLetterQueue::file(&file).await.unwrap();
    let mut replay = queue.replay();
    let _a = replay.next().await.unwrap().unwrap();

    fs::write(&file, b"\xff\xfe").unwrap();
    assert_eq!(queue.len().await.unwrap_err().kind(), ErrorKind::Storage);
    let kept: Vec<_> = text
        .lines()
        .filter(|line| !line.contains("shop.test/b"))
        .collect();
    fs::write(&file, kept.join("\n")).unwrap();

    let c = replay.next().await.unwrap().unwrap();
    let free = due(&queue).await;
    let paths: Vec<_> = [&c]
        .into_iter()
        .chain(&free)
        .map(|letter| letter.uri().path())
        .collect();
    assert_eq!(paths, ["/c", "/d"]);
}

#[tokio::test(start_paused = true)]
async fn a_site_can_hold_a_letter_back_for_a_day_at_most() {
    for (asked, hours) in [("60", 1.0), ("7200", 2.0), ("1798200000", 24.0)] {
        let queue = DeadLetterQueue::memory();
        let once = IdentityRetryLayer::new().defaults(Retries::new().max_attempts(1));
        let client =
            DeadLetterLayer::new(&queue).layer(once.layer(Mock::always(Reply::rate(asked))));
        fetch(&client, get(URL)).await.unwrap_err();
        let letter = queue
            .replay()
            .include_early(true)
            .next()
            .await
            .unwrap()
            .unwrap();
        let wait = letter.due().elapsed().unwrap_err().duration();
        assert_within(wait.as_secs_f64() / 3600.0, hours - 0.1, hours);
    }
}
