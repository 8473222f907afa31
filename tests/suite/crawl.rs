//! `examples/crawl`, as a program under `ulimit -n 1024`.
#![cfg(unix)]

use std::{
    fs,
    process::{Command, Output, Stdio},
    sync::LazyLock,
};

use serde_json::Value;

use crate::{prelude::*, support::servers::RedisServer};

/// Only a plain `cargo test` builds the examples, so this asks for one that is up to date.
pub static PROGRAM: LazyLock<String> = LazyLock::new(|| {
    let flags = [
        "build",
        "--example=crawl",
        "--all-features",
        "--message-format=json",
    ];
    let built = Command::new(env!("CARGO")).args(flags).output().unwrap();
    serde_json::Deserializer::from_slice(&built.stdout)
        .into_iter::<Value>()
        .find_map(|message| Some(message.ok()?["executable"].as_str()?.to_owned()))
        .unwrap_or_else(|| panic!("{}", String::from_utf8_lossy(&built.stderr)))
});

pub struct Crawl {
    pub server: TestGateway,
    pub folder: tempfile::TempDir,
}

impl Crawl {
    pub fn new(site: impl FnMut(&Hit) -> Reply + Send + 'static) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("ca.pem"), tls::pem().0).unwrap();
        fs::write(
            folder.path().join("egress.toml"),
            "[defaults]\nbackoff = \"1ms\"\nreplay_after = \"0s\"",
        )
        .unwrap();
        Self {
            server: TestGateway::start(site),
            folder,
        }
    }

    pub fn command(&self, jobs: &[u8], flags: &str) -> tokio::process::Command {
        fs::write(self.folder.path().join("jobs"), jobs).unwrap();
        let mut command = tokio::process::Command::new("/bin/sh");
        command
            .args(["-c", r#"ulimit -n 1024 && exec "$0" "$@""#, &PROGRAM])
            .current_dir(&self.folder)
            .args(["--ca", "ca.pem", "--config", "egress.toml"])
            .args(flags.split(' '));
        command.env_clear().envs([
            ("EGRESS_GATEWAY", &*self.server.url()),
            ("EGRESS_USERNAME", ACCOUNT),
            ("EGRESS_PASSWORD", PASSWORD),
        ]);
        command
    }

    /// Gives each job's outcome by URL, and how the process ended.
    pub async fn run(&self, jobs: &[u8], flags: &str) -> (Vec<(String, String)>, Output) {
        let output = self.command(jobs, flags).output().await.unwrap();
        let lines = serde_json::Deserializer::from_slice(&output.stdout)
            .into_iter::<Value>()
            .map(Result::unwrap);
        let mut outcomes: Vec<_> = lines
            .map(|line| {
                ["url", "outcome"]
                    .map(|key| line[key].as_str().unwrap().to_owned())
                    .into()
            })
            .collect();
        outcomes.sort();
        (outcomes, output)
    }
}

#[tokio::test]
async fn one_bad_job_line_costs_only_that_job() {
    let crawl = Crawl::new(script([]));
    let jobs = b"\xef\xbb\xbfhttps://shop.test/1 \r\n\r\n# a note\r\nshop.test/4\r\nhttps://shop.test/\xe9\r\n\
                 {\"url\": \"https://shop.test/6\", \"contry\": \"de\"}\r\n\
                 {\"url\": \"https://shop.test/7\", \"method\": \"post\", \"body\": \"a\", \"country\": \" DE \"}\r\n\
                 {\"url\": \"https://shop.test/8\", \"country\": \"de.\"}";
    let (outcomes, output) = crawl.run(jobs, "--jobs jobs").await;
    assert_eq!(
        outcomes
            .iter()
            .map(|(_, outcome)| outcome)
            .collect::<Vec<_>>(),
        ["ok", "config", "ok", "config", "config", "config"]
    );
    let printed = String::from_utf8(output.stderr).unwrap();
    for cause in [
        "jobs, line 4: expected a URL",
        "jobs, line 8: country \"de.\"",
        "jobs, line 5: the line is not UTF-8",
        "jobs, line 6: unknown field `contry`",
        "kB/page",
    ] {
        assert!(printed.contains(cause), "{printed}");
    }
    assert!(output.status.success());
    assert!(
        crawl.server.hits().iter().any(|hit| hit.method == "POST"
            && hit.body == "a"
            && hit.flag("country") == Some("de"))
    );
}

#[tokio::test]
async fn a_wrong_password_or_an_unusable_file_stops_the_run() {
    let crawl = Crawl::new(script([]));
    crawl.server.set_password("another");
    for (jobs, flags, cause) in [
        (URL.as_bytes(), "--jobs jobs", "407"),
        (b"", "--jobs none", "none: "),
    ] {
        let (_, output) = crawl.run(jobs, flags).await;
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn urls_are_taken_as_an_address_bar_shows_them_from_utf8_or_utf16() {
    let list = "http://bücher.test/grüner tee?q=a b\r\nHTTP://SHOP.TEST/a # a note\r\n\
                http://shop.test/b\tde\r\nhttp://shop.test:99999/\r\n";
    for file in [list.as_bytes().to_vec(), crate::charsets::utf16(list)] {
        let crawl = Crawl::new(script([]));
        let (_, output) = crawl.run(&file, "--jobs jobs").await;
        let hits = crawl.server.hits();
        let mut asked: Vec<_> = hits.iter().map(|hit| [&*hit.host, &hit.path]).collect();
        asked.sort();
        let idn = ["xn--bcher-kva.test", "/gr%C3%BCner%20tee?q=a%20b"];
        assert_eq!(asked, [["shop.test", "/a"], idn]);
        let printed = String::from_utf8(output.stderr).unwrap();
        for cause in ["found a tab", "line 4: bad URL: invalid port"] {
            assert!(printed.contains(cause), "{printed}");
        }
    }
}

#[tokio::test]
async fn a_body_is_written_as_text_in_its_charset_or_else_whole_in_base64() {
    let cases: [(&str, &[u8], _, _); 4] = [
        ("text/html; charset=latin1", b"th\xe9", Some("thé"), None),
        ("text/html", b"th\xe9", Some("th\u{fffd}"), Some("dGjp")),
        ("image/png", b"th\xe9", None, Some("dGjp")),
        ("application/json", b"{}", Some("{}"), None),
    ];
    for (content_type, bytes, text, base64) in cases {
        let crawl = Crawl::new(move |_| Reply::ok(bytes).header("content-type", content_type));
        let (_, output) = crawl.run(URL.as_bytes(), "--jobs jobs").await;
        let line: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(
            (line["body"].as_str(), line["body_base64"].as_str()),
            (text, base64)
        );
    }
}

#[tokio::test]
async fn parked_work_is_replayed_once() {
    let crawl = Crawl::new(script(vec![Reply::status(503); 8]));
    for (flags, outcome) in [
        ("--jobs jobs", Some("exhausted")),
        ("--replay", Some("exhausted")),
        ("--replay", Some("ok")),
        ("--replay", None),
    ] {
        let (outcomes, _) = crawl
            .run(URL.as_bytes(), &format!("--dead-letters dead {flags}"))
            .await;
        assert_eq!(
            outcomes,
            Vec::from_iter(outcome.map(|outcome| (URL.to_owned(), outcome.to_owned())))
        );
    }
}

#[tokio::test]
async fn a_replay_adds_to_the_results_of_the_first_run() {
    let crawl = Crawl::new(script(vec![Reply::status(503); 4]));
    for flags in ["--jobs jobs", "--replay"] {
        crawl
            .run(
                URL.as_bytes(),
                &format!("--dead-letters dead --out out {flags}"),
            )
            .await;
    }
    let out = fs::read_to_string(crawl.folder.path().join("out")).unwrap();
    assert!(
        out.contains("exhausted") && out.contains("A real page"),
        "{out}"
    );
}

#[tokio::test]
async fn more_sessions_than_file_descriptors_cost_no_attempt() {
    let crawl = Crawl::new(script([]));
    let job = |n| format!("{{\"url\": \"http://shop.test/\", \"session\": \"{n}\"}}\n");
    let jobs: String = (0..2500).map(job).collect();
    let (outcomes, output) = crawl.run(jobs.as_bytes(), "--jobs jobs").await;
    assert!(outcomes.iter().all(|(_, outcome)| outcome == "ok"));
    let table = String::from_utf8(output.stderr).unwrap();
    assert!(table.contains("2500   2500"), "{table}");
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_second_run_on_the_same_redis_keeps_off_the_exit_that_was_blocked() {
    let (crawl, redis) = (
        Crawl::new(script([Reply::status(403)])),
        RedisServer::start(),
    );
    for _ in 0..2 {
        let job = br#"{"url": "https://shop.test/", "session": "s"}"#;
        crawl
            .run(job, &format!("--jobs jobs --redis {}", redis.url()))
            .await;
    }
    let names: Vec<_> = crawl
        .server
        .hits()
        .into_iter()
        .map(|hit| hit.username)
        .collect();
    assert!(
        matches!(&names[..], [first, second, third] if first != second && second == third),
        "{names:?}"
    );
}

#[tokio::test]
async fn a_refused_login_stops_the_other_jobs_while_the_output_is_held_up() {
    // The first page fills the pipe, so the program cannot get to the refusal's line. It comes late,
    // so that the other jobs have been started by then.
    let crawl = Crawl::new(|hit| match hit.number {
        0 => Reply::ok("a".repeat(1 << 20)).after(0.5),
        _ => Reply::status(407),
    });
    let config = "[defaults]\nconcurrency = 1\nrate = 10";
    fs::write(crawl.folder.path().join("egress.toml"), config).unwrap();
    let mut command = crawl.command("http://shop.test/\n".repeat(40).as_bytes(), "--jobs jobs");
    let child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    // After the page come a run of four refusals, and four probes. The next is due 2 s later.
    eventually("the refusal is confirmed", || crawl.server.count() >= 9).await;
    sleep(secs(3.0)).await;
    let output = child.unwrap().wait_with_output().await.unwrap();
    assert!(!output.status.success());
    assert_eq!(crawl.server.count(), 9);
}

#[tokio::test]
async fn running_out_of_file_descriptors_loses_no_job() {
    let crawl = Crawl::new(|_| Reply::page().after(0.3));
    // The sessions' idle connections take half of the descriptors, and the rest want more.
    let sticky = |n| format!("{{\"url\": \"http://s{n}.test/\", \"session\": \"{n}\"}}\n");
    let rotating = |n| format!("http://r{n}.test/\n");
    let jobs: String = (0..1500)
        .map(sticky)
        .chain((0..3000).map(rotating))
        .collect();
    let config = "[defaults]\nmax_attempts = 1";
    fs::write(crawl.folder.path().join("egress.toml"), config).unwrap();
    let (outcomes, output) = crawl.run(jobs.as_bytes(), "--jobs jobs").await;
    let printed = String::from_utf8_lossy(&output.stderr);
    let pages = outcomes.iter().filter(|(_, outcome)| outcome == "ok");
    assert_eq!(pages.count(), 4500);
    assert!(printed.contains("os error 24"), "{printed}");
}

#[tokio::test]
async fn max_bytes_stops_the_run_whatever_the_config_says() {
    let crawl = Crawl::new(|_| Reply::ok(vec![b'a'; 10_000]));
    let config = "[gateway]\nmax_bytes = 1_000_000_000\nprice_per_gigabyte = 3";
    fs::write(crawl.folder.path().join("egress.toml"), config).unwrap();
    let jobs = "https://shop.test/\n".repeat(200);
    let (_, output) = crawl
        .run(jobs.as_bytes(), "--jobs jobs --max-bytes 300000")
        .await;
    let printed = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success());
    for text in [
        "`max_bytes` is 300000",
        "gateway: spent",
        "for a thousand pages",
    ] {
        assert!(printed.contains(text), "{printed}");
    }
    assert_within(crawl.server.bytes() as f64, 300_000.0, 420_000.0);
}

#[tokio::test]
async fn a_config_file_names_the_gateway_and_the_default_lease() {
    let crawl = Crawl::new(script([]));
    let config = format!(
        "[gateway]\naddress = {:?}\naccount = \"other\"\npassword_file = \"secret\"\n\
         username_template = \"{{account}}[-{{country}}][-{{city}}][-{{session:4}}]\"\n\
         [lease]\ncountry = \"de\"\ncity = \"Köln\"\n[defaults]\nconcurrency = 1",
        crawl.server.url()
    );
    fs::write(crawl.folder.path().join("egress.toml"), config).unwrap();
    fs::write(crawl.folder.path().join("secret"), PASSWORD).unwrap();
    let jobs = r#"https://shop.test/
        {"url": "https://shop.test/", "session": "s"}
        {"url": "https://shop.test/", "country": "fr"}"#;
    let mut command = crawl.command(jobs.as_bytes(), "--jobs jobs");
    let output = command.env_clear().output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    let mut names: Vec<_> = crawl
        .server
        .hits()
        .into_iter()
        .map(|hit| hit.username)
        .collect();
    names.sort();
    let sticky = format!("other-de-koln-{:.4}", SessionId::new("s", 0));
    assert_eq!(names, ["other-de-koln", &sticky, "other-fr"]);
}

#[tokio::test]
async fn a_job_can_name_a_pool_and_headers_and_the_crawler_names_itself() {
    let crawl = Crawl::new(script([]));
    let jobs = br#"https://shop.test/1
        {"url": "https://shop.test/2", "pool": "p", "headers": {"User-Agent": "own"}}
        {"url": "https://shop.test/3", "pool": "p", "session": "s"}"#;
    let (outcomes, _) = crawl.run(jobs, "--jobs jobs").await;
    let outcomes: Vec<_> = outcomes.iter().map(|(_, outcome)| outcome).collect();
    assert_eq!(outcomes, ["ok", "ok", "config"]);

    let mut hits = crawl.server.hits();
    hits.sort_by(|one, other| one.path.cmp(&other.path));
    let agent = |hit: &Hit| hit.headers["user-agent"].to_str().unwrap().to_owned();
    assert!(agent(&hits[0]).contains("tower-egress"));
    assert_eq!(agent(&hits[1]), "own");
    assert!(hits[0].flag("sid").is_none() && hits[1].flag("sid").is_some());
}
