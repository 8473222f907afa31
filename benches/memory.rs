//! The peak memory of `examples/crawl`, with a very long list and with very large pages.
//!
//! It reads `/proc`, so it needs Linux.

#[path = "../tests/support/mod.rs"]
mod support;

use std::{fs, io::Write, process::Stdio, time::Duration};

use flate2::{Compression, write::GzEncoder};
use serde_json::Value;
use support::{ACCOUNT, PASSWORD, Reply, TestGateway};
use tokio::process::Command;

/// Builds the example in this benchmark's profile, and returns its path.
fn build() -> String {
    let profile = if cfg!(debug_assertions) {
        "dev"
    } else {
        "bench"
    };
    let built = std::process::Command::new(env!("CARGO"))
        .args(["build", "--example=crawl", "--all-features"])
        .args(["--message-format=json", "--profile", profile])
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    serde_json::Deserializer::from_slice(&built.stdout)
        .into_iter::<Value>()
        .find_map(|message| Some(message.ok()?["executable"].as_str()?.to_owned()))
        .unwrap()
}

/// Crawls until the program exits, or asks for `last.test`. Returns its peak resident megabytes.
async fn peak(program: &str, jobs: &str, config: &str, reply: Reply) -> u64 {
    let (reached, is_reached) = std::sync::mpsc::channel();
    let server = TestGateway::start(move |hit| {
        if hit.host == "last.test" {
            reached.send(()).ok();
        }
        reply.clone()
    });
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("jobs"), jobs).unwrap();
    fs::write(folder.path().join("config"), config).unwrap();
    let mut child = Command::new(program)
        .args(["--jobs", "jobs", "--config", "config", "--out", "/dev/null"])
        .current_dir(&folder)
        .env_clear()
        .env("EGRESS_GATEWAY", server.url())
        .env("EGRESS_USERNAME", ACCOUNT)
        .env("EGRESS_PASSWORD", PASSWORD)
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let pid = child.id().unwrap();
    let mut peak = 0;
    while is_reached.try_recv().is_err() {
        if let Some(status) = child.try_wait().unwrap() {
            assert!(status.success());
            break;
        }
        peak = peak_kibibytes(pid).unwrap_or(peak);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    peak * 1024 / 1_000_000
}

fn peak_kibibytes(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let (_, rest) = status.split_once("VmHWM:")?;
    rest.split_whitespace().next()?.parse().ok()
}

#[tokio::main]
async fn main() {
    let program = build();
    let urls = |count| (0..count).map(|n| format!("http://shop.test/products/{n}\n"));

    // The worst case: the whole list is read while its host takes almost none of it.
    let jobs = urls(2_000_000).collect::<String>() + "http://last.test/";
    let megabytes = peak(&program, &jobs, "[defaults]\nrate = 10", Reply::page()).await;
    println!("2,000,000 URLs of one slow host: {megabytes} MB");

    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(&vec![b'a'; 60_000_000]).unwrap();
    let reply = Reply::ok(gzip.finish().unwrap()).header("content-encoding", "gzip");
    let jobs: String = urls(40).collect();
    let megabytes = peak(&program, &jobs, "[defaults]\nconcurrency = 40", reply).await;
    println!("40 gzip replies of 60 MB each, all at once: {megabytes} MB");
}
