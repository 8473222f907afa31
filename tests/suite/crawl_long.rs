//! `examples/crawl` on long jobs: signals, `--resume`, slow hosts and a full disk.
#![cfg(unix)]

use std::{fs, process::Stdio};

use serde_json::Value;
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
};

use crate::{
    crawl::{Crawl, PROGRAM},
    prelude::*,
};

impl Crawl {
    fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap_or_default()
    }

    /// Starts a run that writes to the files `out` and `log`.
    fn start(&self, jobs: &str, flags: &str) -> Child {
        let log = fs::File::create(self.folder.path().join("log")).unwrap();
        let mut command = self.command(jobs.as_bytes(), &format!("--out out {flags}"));
        command
            .stdin(Stdio::piped())
            .stderr(log)
            .kill_on_drop(true)
            .spawn()
            .unwrap()
    }

    fn outcomes(&self) -> Vec<String> {
        let parse = |line| serde_json::from_str::<Value>(line).unwrap();
        let out = self.read("out");
        out.lines()
            .map(|line| parse(line)["outcome"].as_str().unwrap().to_owned())
            .collect()
    }
}

fn urls(host: &str, count: usize) -> String {
    (0..count).map(|n| format!("http://{host}/{n}\n")).collect()
}

async fn signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id().unwrap());
    let status = Command::new("/bin/sh").args(["-c", &kill]).status().await;
    assert!(status.unwrap().success());
}

#[tokio::test]
async fn a_signal_keeps_the_pages_on_the_wire_and_resume_fetches_only_the_rest() {
    for name in ["TERM", "INT"] {
        let crawl = Crawl::new(|hit| Reply::page().after(if hit.number < 8 { 2.0 } else { 0.0 }));
        let jobs = urls("shop.test", 30);
        let mut child = crawl.start(&jobs, "--jobs jobs");
        eventually("the slots are full", || crawl.server.count() == 8).await;
        // `timeout` sends its signal twice.
        signal(&child, name).await;
        signal(&child, name).await;
        assert_eq!(child.wait().await.unwrap().code(), Some(1));
        assert!(crawl.read("log").contains("stopped by a signal"));
        assert_eq!(crawl.outcomes(), ["ok"; 8]);

        crawl.write(
            "out",
            &(crawl.read("out") + r#"{"body":"a line that a crash has to"#),
        );
        let mut child = crawl.start(&jobs, "--jobs jobs --resume");
        assert!(child.wait().await.unwrap().success());
        assert_eq!(crawl.outcomes(), ["ok"; 30]);
        assert_eq!(crawl.server.count(), 30);
    }
}

#[tokio::test]
async fn a_later_signal_ends_the_grace_period() {
    let crawl = Crawl::new(|_| Reply::page().after(6.0));
    let mut child = crawl.start(&urls("shop.test", 8), "--jobs jobs");
    eventually("the slots are full", || crawl.server.count() == 8).await;
    signal(&child, "INT").await;
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    signal(&child, "INT").await;
    assert_eq!(child.wait().await.unwrap().code(), Some(1));
    assert_eq!(crawl.outcomes(), ["shutdown"; 8]);
}

#[tokio::test]
async fn resume_tells_apart_jobs_with_one_url_and_tries_failures_again() {
    let crawl = Crawl::new(|hit| match (&*hit.path, hit.flag("country")) {
        ("/gone", _) => Reply::status(404),
        (_, Some("fr")) => Reply::status(503),
        _ => Reply::page(),
    });
    crawl.write("egress.toml", "[defaults]\nmax_attempts = 1");
    // A result with no `job`, as from a replay, and no line break.
    crawl.write("out", r#"{"url": "http://shop.test/old", "outcome": "ok"}"#);
    let jobs = r#"{"url": "http://shop.test/", "country": "fr"}
        {"url": "http://shop.test/", "country": "de"}
        http://shop.test/gone
        {"url": "http://shop.test/old"}"#;
    for hits in [3, 4] {
        let mut child = crawl.start(jobs, "--jobs jobs --resume");
        assert!(child.wait().await.unwrap().success());
        assert_eq!(crawl.server.count(), hits);
    }
    assert_eq!(crawl.server.hits()[3].flag("country"), Some("fr"));
    assert_eq!(crawl.outcomes().len(), 5);
}

#[tokio::test]
async fn slow_hosts_at_the_top_of_the_list_hold_up_no_other() {
    let crawl = Crawl::new(script([]));
    crawl.write("egress.toml", "[hosts.'*.slow.test']\nrate = 0.001");
    let mut jobs: String = (0..12)
        .map(|n| urls(&format!("{n}.slow.test"), 1100))
        .collect();
    jobs += &urls("shop.test", 200);
    let _child = crawl.start(&jobs, "--jobs jobs");
    let pages = || {
        crawl
            .read("out")
            .lines()
            .filter(|line| line.contains("//shop.test"))
            .count()
    };
    eventually("the last host is done", || pages() == 200).await;
}

#[tokio::test]
async fn jobs_are_taken_from_a_pipe_as_they_come_and_a_hangup_reloads_a_good_config_only() {
    let crawl = Crawl::new(script([]));
    let mut child = crawl.start("", "--jobs /dev/stdin");
    let mut pipe = child.stdin.take().unwrap();
    let mut fetch_one = async || {
        let lines = || crawl.read("out").matches('\n').count();
        let before = lines();
        pipe.write_all(b"http://shop.test/\n").await.unwrap();
        eventually("the job ends", || lines() > before).await;
    };
    fetch_one().await;
    for (key, message) in [
        ("max_atempts", "unknown key `max_atempts`"),
        ("max_attempts", "reloaded the rules"),
    ] {
        crawl.write(
            "egress.toml",
            &format!("[defaults]\nreplay_after = '0s'\nrequire = ['absent']\n{key} = 1"),
        );
        signal(&child, "HUP").await;
        eventually(message, || crawl.read("log").contains(message)).await;
        fetch_one().await;
    }
    assert_eq!(crawl.outcomes(), ["ok", "ok", "exhausted"]);
    signal(&child, "TERM").await;
    assert_eq!(child.wait().await.unwrap().code(), Some(1));
}

#[tokio::test]
async fn a_job_that_cannot_be_parked_fails_the_run() {
    let crawl = Crawl::new(|_| Reply::status(503));
    // The file of letters is already over the limit on a file's size.
    crawl.write("dead", &"\n".repeat(4096));
    let full_disk = r#"trap '' XFSZ; ulimit -f 1 && exec "$0" "$@""#;
    let template = crawl.command(URL.as_bytes(), "--jobs jobs --dead-letters dead");
    let template = template.as_std();
    let output = Command::new("/bin/sh")
        .args(["-c", full_disk, &PROGRAM])
        .args(template.get_args().skip(3))
        .env_clear()
        .envs(
            template
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        )
        .current_dir(&crawl.folder)
        .output()
        .await
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stderr);
    assert!(
        printed.contains("crawl: jobs, line 1: not parked"),
        "{printed}"
    );
    assert_eq!(output.status.code(), Some(1));
}

#[tokio::test]
async fn a_body_that_overflows_the_memory_bound_is_written_whole() {
    let body = format!("start{}end", "a".repeat(33 << 20));
    let reply = Reply::ok(body.clone());
    let crawl = Crawl::new(move |_| reply.clone());
    let mut child = crawl.start(&urls("shop.test", 1), "--jobs jobs");
    assert!(child.wait().await.unwrap().success());
    let out = crawl.read("out");
    let (_, written) = out.split_once(r#""body":""#).unwrap();
    assert!(written.starts_with(&body));
}

#[tokio::test]
async fn results_are_never_overwritten() {
    let crawl = Crawl::new(script([]));
    crawl.write("out", "paid for\n");
    let status = crawl.start(URL, "--jobs jobs").wait().await.unwrap();
    assert!(!status.success() && crawl.read("log").contains("--resume"));
    assert_eq!(
        (&*crawl.read("out"), crawl.server.count()),
        ("paid for\n", 0)
    );
}

#[tokio::test]
async fn a_resumed_run_repeats_what_may_pass_and_no_post_that_may_have_been_applied() {
    let crawl = Crawl::new(|hit| Reply::status(hit.path[1..].parse().unwrap()));
    let jobs = "http://shop.test/401\nhttp://shop.test/404\n\
                {\"url\": \"http://shop.test/500\", \"method\": \"POST\", \"body\": \"a\"}";
    for _ in 0..2 {
        crawl
            .start(jobs, "--jobs jobs --resume")
            .wait()
            .await
            .unwrap();
    }
    let mut paths: Vec<_> = crawl
        .server
        .hits()
        .into_iter()
        .map(|hit| hit.path)
        .collect();
    paths.sort();
    assert_eq!(paths, ["/401", "/401", "/404", "/500"]);
}

#[tokio::test]
async fn a_result_has_the_final_url_and_a_304_is_no_failure() {
    let moved = Reply::status(302).header("location", "/new");
    let crawl = Crawl::new(script([moved, Reply::status(304)]));
    crawl.start(URL, "--jobs jobs").wait().await.unwrap();
    let result: Value = serde_json::from_str(&crawl.read("out")).unwrap();
    assert_eq!(result["outcome"], "not_modified");
    assert_eq!(result["final_url"], "https://shop.test/new");
}
