//! The cache with real servers, and as a part of `crawl`.
#![cfg(target_os = "linux")]

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Stdio},
    time::SystemTime,
};

use tokio::io::{AsyncBufReadExt, BufReader};
use tower_egress::cache::{CacheLayer, Cached, Source, Store};

use crate::{
    crawl::{Crawl, PROGRAM},
    prelude::*,
    stores::handle,
    support::{
        pages::{article, html},
        servers::{Process, RedisServer, free_port},
    },
};

fn nginx(at: &Path, port: u16) -> Process {
    let at = at.display();
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path {at}/{it};"));
    let config = format!(
        "daemon off; master_process off; pid {at}/pid; events {{}}
        http {{ {} access_log off; gzip on; server {{ listen 127.0.0.1:{port}; root {at}; }} }}",
        temp_paths.concat()
    );
    fs::write(format!("{at}/conf"), config).unwrap();
    Process::serve(
        Command::new("nginx").args(["-e", "stderr", "-c", &format!("{at}/conf")]),
        port,
    )
}

fn apache(at: &Path, port: u16) -> Process {
    let at = at.display();
    let modules = ["mpm_event", "authz_core", "filter", "deflate"];
    let modules =
        modules.map(|it| format!("LoadModule {it}_module /usr/lib/apache2/modules/mod_{it}.so\n"));
    let config = format!(
        "{}Listen 127.0.0.1:{port}\nServerName localhost\nServerRoot {at}\nDocumentRoot {at}\nPidFile pid\n\
         ErrorLog log\nUser nobody\nGroup nogroup\nSetOutputFilter DEFLATE\n",
        modules.concat()
    );
    fs::write(format!("{at}/conf"), config).unwrap();
    Process::serve(
        Command::new("apache2").args(["-X", "-f", &format!("{at}/conf")]),
        port,
    )
}

#[tokio::test]
#[ignore = "needs nginx and apache2, which .ci/test installs"]
async fn nginx_and_apache_confirm_compressed_pages() {
    for start in [nginx, apache] {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        let page = |day: u64, n: u64| article(&format!("{n}/{}", day * u64::from(n % 10 == 9)));
        let port = free_port();
        let _server = start(folder.path(), port);
        let hyper =
            hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new());
        let client = CacheLayer::new(Store::memory(1 << 30))
            .layer(DecodeLayer::new().layer(hyper.build_http()));
        let mut revalidated = 0;
        for day in 0..2 {
            for n in (0..40).filter(|n| day == 0 || n % 10 == 9) {
                let path = folder.path().join(format!("{n}.html"));
                fs::write(&path, page(day, n)).unwrap();
                let written = SystemTime::UNIX_EPOCH + secs(1e9 + 86_400.0 * day as f64);
                fs::File::open(path).unwrap().set_modified(written).unwrap();
            }
            for n in 0..40 {
                let response = fetch(&client, get(&format!("http://127.0.0.1:{port}/{n}.html")))
                    .await
                    .unwrap();
                assert_eq!(*response.body(), page(day, n));
                let tag = response.headers()["etag"].to_str().unwrap();
                assert!(
                    tag.starts_with("W/") || tag.ends_with("-gzip\""),
                    "{tag} is not compressed"
                );
                revalidated += usize::from(
                    response.extensions().get::<Cached>().unwrap().source() == Source::Revalidated,
                );
            }
        }
        // Four have changed, three are the first audits, and up to two more are drawn.
        assert_within(revalidated as f64, 31.0, 33.0);
    }
}

#[tokio::test]
#[ignore = "needs redis-server, which .ci/test installs"]
async fn a_fleet_shares_its_pages_and_fetches_them_when_redis_is_gone() {
    let mut server = RedisServer::start();
    let site = Mock::script([]);
    let mut workers = Vec::new();
    for _ in 0..2 {
        let store = Store::redis(&handle(&server.url()).await, secs(60.0));
        workers.push(
            CacheLayer::new(store)
                .max_age(Duration::MAX)
                .layer(site.clone()),
        );
    }
    for worker in &workers {
        assert_eq!(fetch(worker, get(URL)).await.unwrap().body(), PAGE);
    }
    assert_eq!(site.count(), 1);
    server.process.kill();
    assert_eq!(fetch(&workers[1], get(URL)).await.unwrap().body(), PAGE);
    assert_eq!(site.count(), 2);
}

fn cached_crawl() -> (Crawl, Vec<u8>) {
    let crawl = Crawl::new(|hit| html(article(&hit.path)).after(0.0));
    fs::write(
        crawl.folder.path().join("egress.toml"),
        "[defaults]\nmax_age = \"never\"\npool = \"p\"",
    )
    .unwrap();
    let jobs: String = (0..300).map(|n| format!("{URL}{n}\n")).collect();
    (crawl, jobs.into_bytes())
}

fn assert_all_pages(output: &std::process::Output) {
    let lines =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let is_true = |line: &serde_json::Value| {
        line["body"] == article(&line["url"].as_str().unwrap()[URL.len() - 1..])
    };
    assert_eq!(
        lines.flatten().filter(is_true).count(),
        300,
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[tokio::test]
async fn a_crawl_that_is_killed_leaves_a_cache_that_serves() {
    let (crawl, jobs) = cached_crawl();
    let mut command = crawl.command(&jobs, "--jobs jobs --cache cache");
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    // A page is stored before its result is written.
    let mut results = BufReader::new(child.stdout.take().unwrap()).lines();
    for _ in 0..100 {
        results.next_line().await.unwrap().unwrap();
    }
    child.kill().await.unwrap();

    let before = crawl.server.count();
    assert_all_pages(&crawl.run(&jobs, "--jobs jobs --cache cache").await.1);
    assert!(crawl.server.count() - before < 300);
}

#[tokio::test]
async fn a_full_disk_fails_no_request() {
    let (crawl, jobs) = cached_crawl();
    let usual = crawl.command(&jobs, "--jobs jobs --cache cache");
    let usual = usual.as_std();
    // Past a limit on the size of files, writes fail as they do on a full disk.
    let mut command = tokio::process::Command::new("/bin/sh");
    command
        .args([
            "-c",
            r#"trap "" XFSZ; ulimit -f 400 && exec "$0" "$@""#,
            &PROGRAM,
        ])
        .args(usual.get_args().skip(3))
        .envs(
            usual
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        )
        .current_dir(&crawl.folder);
    let output = command.output().await.unwrap();
    assert_all_pages(&output);
    assert!(String::from_utf8_lossy(&output.stderr).contains("cache_failed"));
}
