//! The memory of a process whose cache on disk grows to a million pages.

use std::{fs, time::Instant};

use http::Request;
use tower::{Layer, ServiceExt};
use tower_egress::{
    cache::{CacheLayer, Store},
    test_util::{Mock, Reply},
};

fn resident_memory() -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    line.unwrap().trim().to_owned()
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let folder = tempfile::tempdir().unwrap();
    let site = Mock::new(|hit| Reply::ok(hit.path.repeat(100))).without_log();
    let client = CacheLayer::new(Store::disk(&folder, u64::MAX).await.unwrap()).layer(site);
    let start = Instant::now();
    for count in 1..=1_000_000 {
        let request = Request::get(format!("https://shop.test/{count}")).body(String::new());
        client.clone().oneshot(request.unwrap()).await.unwrap();
        if [10_000, 100_000, 1_000_000].contains(&count) {
            println!(
                "{count:7} pages: {}, and {:?} a page",
                resident_memory(),
                start.elapsed() / count
            );
        }
    }
}
