//! What a fleet sustains on one Redis.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    time::Instant,
};

use crate::support::servers::RedisServer;

/// Tells this program to be `load.rs`.
pub const AS_LOAD: &str = "BENCH_LOAD";

#[derive(Clone, Copy)]
struct Case {
    workers: usize,
    hosts: usize,
    round_trip_ms: u64,
    rate: f64,
    lease: &'static str,
}

struct Figures {
    /// Requests a second.
    throughput: f64,
    /// Requests for each second of Redis's CPU.
    sustained: f64,
    scripts_a_request: f64,
}

pub async fn measure() {
    let one_host = Case {
        workers: 20,
        hosts: 1,
        round_trip_ms: 0,
        rate: f64::INFINITY,
        lease: "rotating",
    };
    println!("20 workers on one host, in requests a second");
    let none = f64::INFINITY;
    for (round_trip_ms, rate) in [(0, none), (0, 1000.0), (10, none), (10, 1000.0), (5, 50.0)] {
        let case = Case {
            round_trip_ms,
            rate,
            ..one_host
        };
        let throughput = run(case).await.throughput;
        println!("  {round_trip_ms} ms, rate {rate}: {throughput:.0}");
    }

    println!("requests a second that one Redis sustains (and scripts a request)");
    for (workers, hosts, lease) in [(1, 64, "rotating"), (1, 64, "sticky"), (20, 1, "rotating")] {
        let case = Case {
            workers,
            hosts,
            lease,
            ..one_host
        };
        let figures = run(case).await;
        println!(
            "  {workers} on {hosts}, {lease}: {:.0} ({:.1})",
            figures.sustained, figures.scripts_a_request,
        );
    }
}

async fn run(case: Case) -> Figures {
    let server = RedisServer::start();
    let port = match case.round_trip_ms {
        0 => server.port,
        round_trip => distance(server.port, Duration::from_millis(round_trip)).await,
    };
    let mut command = tokio::process::Command::new(std::env::current_exe().unwrap());
    command.env(AS_LOAD, "1").args([
        format!("redis://127.0.0.1:{port}"),
        case.workers.to_string(),
        case.hosts.to_string(),
        case.rate.to_string(),
        case.lease.to_owned(),
    ]);
    let output = command.output().await.unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    let printed = String::from_utf8(output.stdout).unwrap();
    let (throughput, requests) = printed.trim().split_once(' ').unwrap();
    let requests: f64 = requests.parse().unwrap();

    let info: String = server.query("INFO cpu");
    let cpu = |name| {
        let seconds = info.lines().find_map(|line| line.strip_prefix(name));
        seconds.unwrap().parse::<f64>().unwrap()
    };
    Figures {
        throughput: throughput.parse().unwrap(),
        sustained: requests / (cpu("used_cpu_sys:") + cpu("used_cpu_user:")),
        scripts_a_request: server.scripts() as f64 / requests,
    }
}

/// Starts a relay to a loopback port that adds a round trip. Returns the relay's port.
async fn distance(port: u16, round_trip: Duration) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let relay = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            let far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            near.set_nodelay(true).unwrap();
            far.set_nodelay(true).unwrap();
            let (from_near, to_near) = near.into_split();
            let (from_far, to_far) = far.into_split();
            tokio::spawn(delay(from_near, to_far, round_trip / 2));
            tokio::spawn(delay(from_far, to_near, round_trip / 2));
        }
    });
    relay
}

async fn delay(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, delay: Duration) {
    let (sender, mut on_the_way) = mpsc::unbounded_channel::<(Instant, Vec<u8>)>();
    tokio::spawn(async move {
        while let Some((due, bytes)) = on_the_way.recv().await {
            tokio::time::sleep_until(due).await;
            to.write_all(&bytes).await.ok();
        }
    });
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        let due = Instant::now() + delay;
        sender.send((due, buffer[..length].to_vec())).ok();
    }
}
