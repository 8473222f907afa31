//! Workers that share one Redis, and send to a site in memory as fast as they may.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_egress::{Credentials, EgressLayer, Gateway, HostLimitLayer, Lease, Limit, Redis};

/// How many requests each worker has under way for each host.
const UNDER_WAY: usize = 2;
const WARM_UP: Duration = Duration::from_millis(500);
const MEASURED: Duration = Duration::from_secs(3);

/// The arguments are Redis's URL, the numbers of workers and hosts, the rate, and the kind of lease.
/// It prints the requests a second, and how many there were in all.
#[tokio::main(flavor = "current_thread")]
pub async fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [url, workers, hosts, rate, lease] = &args[..] else {
        panic!("five arguments are needed");
    };
    let lease = match lease.as_str() {
        "sticky" => Lease::sticky("bench"),
        _ => Lease::rotating(),
    };
    let sent = Arc::new(AtomicU64::new(0));
    for _ in 0..workers.parse().unwrap() {
        let redis = Redis::builder(url).timeout(Duration::from_secs(10));
        let redis = redis.connect().await.unwrap();
        let limit = HostLimitLayer::new().defaults(Limit::new().rate(rate.parse().unwrap()));
        let gateway = Gateway::new("http://127.0.0.1:1", "account", "password").unwrap();
        let layer = EgressLayer::new(gateway).limit(limit).share(&redis);
        let client = layer.layer(service_fn(async |mut request: Request<String>| {
            Credentials::take(&mut request);
            Ok::<_, Infallible>(Response::new(String::new()))
        }));
        for host in (0..hosts.parse().unwrap()).flat_map(|host: usize| [host; UNDER_WAY]) {
            let request =
                Request::get(format!("https://host{host}.test/")).extension(lease.clone());
            let request = request.body(String::new()).unwrap();
            let client = client.clone();
            let sent = sent.clone();
            tokio::spawn(async move {
                while client.clone().oneshot(request.clone()).await.is_ok() {
                    sent.fetch_add(1, Relaxed);
                }
                panic!("a request failed");
            });
        }
    }
    tokio::time::sleep(WARM_UP).await;
    let before = sent.load(Relaxed);
    tokio::time::sleep(MEASURED).await;
    let all = sent.load(Relaxed);
    println!("{} {all}", (all - before) as f64 / MEASURED.as_secs_f64());
}
