//! microsocks, tinyproxy and proxy-chain as gateways. Their exits are source addresses on loopback.
#![cfg(target_os = "linux")]

use std::{
    collections::HashSet,
    fs,
    net::SocketAddr,
    process::{Command, Stdio},
};

use tokio::{io::AsyncWriteExt, net::TcpListener};

use crate::{
    prelude::*,
    support::{
        raw::read_head,
        servers::{Process, free_port},
    },
};

type Client = Egress<GatewayClient<client::RustlsClient<Full<Bytes>>>>;

fn client(layer: &EgressLayer) -> Client {
    layer.layer(GatewayClient::rustls_with(tls::client()))
}

/// A site that answers with the address that it sees, unless it is shown the gateway's login.
async fn mirror() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut socket, peer)) = listener.accept().await {
            let head = read_head(&mut socket)
                .await
                .unwrap_or_default()
                .to_lowercase();
            let status = if head.contains("proxy-authorization") {
                400
            } else {
                200
            };
            let body = peer.ip().to_string();
            let length = body.len();
            let reply = format!(
                "HTTP/1.1 {status} OK\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
            );
            socket.write_all(reply.as_bytes()).await.ok();
        }
    });
    url
}

async fn exit_of(client: &Client, url: &str, lease: Lease) -> String {
    let page = fetch(client, leased(url, lease)).await.unwrap();
    String::from_utf8(page.into_body().into()).unwrap()
}

fn microsocks(exit: &str, login: &[&str]) -> (Process, String) {
    let port = free_port();
    let mut command = Command::new("microsocks");
    command.args(["-i", "127.0.0.1", "-p", &port.to_string(), "-b", exit]);
    let process = Process::serve(command.args(login).stderr(Stdio::null()), port);
    (process, format!("socks5h://127.0.0.1:{port}"))
}

fn tinyproxy(exit: &str) -> (Process, String) {
    let folder = tempfile::tempdir().unwrap();
    let port = free_port();
    let config = folder.path().join("tinyproxy.conf");
    fs::write(
        &config,
        format!("Port {port}\nListen 127.0.0.1\nBind {exit}\nMaxClients 100\n"),
    )
    .unwrap();
    let process = Process::serve(
        Command::new("tinyproxy").args(["-d", "-c"]).arg(config),
        port,
    );
    (process, format!("http://127.0.0.1:{port}"))
}

/// Fetches many pages over TLS, from a site that is slower than the dials.
async fn crawl(layer: &EgressLayer) -> u64 {
    let site = Mock::always(Reply::ok(vec![b'x'; 20_000]).after(0.05));
    let address: SocketAddr = site.listen(true).await;
    let client = client(layer);
    let send = |n| tokio::spawn(fetch(&client, get(&format!("https://{address}/{n}"))));
    let pages = join_all((0..60).map(send)).await;
    let bill = |page: Response<Bytes>| page.extensions().get::<Bill>().unwrap().bytes();
    let billed = pages.into_iter().map(|it| bill(it.unwrap().unwrap())).sum();
    assert_eq!(layer.snapshot().hosts()[0].total().estimated_bytes(), 0);
    billed
}

#[tokio::test]
#[ignore = "needs microsocks and tinyproxy, which .ci/test installs"]
async fn a_list_of_proxies_with_no_login_rotates_and_keeps_sessions() {
    for start in [|exit: &str| microsocks(exit, &[]), tinyproxy] {
        let [(_first, first), (_second, second)] = ["127.0.0.2", "127.0.0.3"].map(start);
        let gateway = Gateway::without_login(&first)
            .unwrap()
            .or_address(&second)
            .unwrap();
        let layer = EgressLayer::new(gateway.clone());
        let client = client(&layer);
        let url = mirror().await;
        for (lease, expected) in [(Lease::rotating(), 2), (Lease::sticky("s"), 1)] {
            let mut exits = HashSet::new();
            for _ in 0..30 {
                exits.insert(exit_of(&client, &url, lease.clone()).await);
            }
            assert!(
                exits.len() == expected && !exits.contains("127.0.0.1"),
                "{exits:?}"
            );
        }
        assert_within(
            crawl(&EgressLayer::new(gateway)).await as f64 / 60.0,
            21_000.0,
            30_000.0,
        );
    }
}

#[tokio::test]
#[ignore = "needs microsocks, which .ci/test installs"]
async fn socks5_takes_the_login_and_a_wrong_one_stops_the_job() {
    let (_server, address) = microsocks(
        "127.0.0.4",
        &["-u", "customer-acme-country-de", "-P", "right"],
    );
    let with = |password| {
        client(&EgressLayer::new(
            Gateway::new(&address, "acme", password).unwrap(),
        ))
    };
    let german = Lease::rotating().country("de");
    let url = mirror().await;
    assert_eq!(
        exit_of(&with("right"), &url, german.clone()).await,
        "127.0.0.4"
    );

    let error = fetch(&with("wrong"), leased(&url, german))
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Gateway, "{error}");
    assert!(error.to_string().contains("SOCKS5"), "{error}");
}

#[tokio::test]
#[ignore = "needs node and proxy-chain, which .ci/test installs"]
async fn proxy_chain_keeps_a_sessions_exit_and_counts_the_same_bytes() {
    let port = free_port();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/proxy-chain/gateway.js");
    let mut command = Command::new("node");
    let mut server = Process::spawn(
        command
            .args([script, &port.to_string(), PASSWORD])
            .stdout(Stdio::piped()),
    );
    assert_eq!(server.hear().unwrap(), "listening");
    let gateway = Gateway::new(&format!("http://127.0.0.1:{port}"), ACCOUNT, PASSWORD).unwrap();

    let layer = EgressLayer::new(gateway.clone());
    let billed = crawl(&layer).await;
    sleep(secs(0.5)).await;
    server.signal("USR2");
    let counted: f64 = server.hear().unwrap().parse().unwrap();
    let in_snapshot = layer.snapshot().hosts()[0].total().bytes();
    assert_within(billed as f64 / counted, 0.99, 1.01);
    assert_within(in_snapshot as f64 / counted, 0.99, 1.01);

    let client = client(&EgressLayer::new(gateway));
    let url = mirror().await;
    let mut exits = Vec::new();
    for lease in [
        Lease::sticky("a"),
        Lease::rotating(),
        Lease::sticky("a"),
        Lease::rotating(),
    ] {
        exits.push(exit_of(&client, &url, lease).await);
    }
    assert_eq!(exits[0], exits[2]);
    assert_eq!(HashSet::<&String>::from_iter(&exits).len(), 3);
}

#[tokio::test]
async fn a_socks_url_for_an_http_gateway_says_so() {
    let server = TestGateway::start(|_| Reply::page());
    let address = server.url().replace("http://", "socks5h://");
    let gateway = Gateway::new(&address, ACCOUNT, PASSWORD).unwrap();
    let layer = EgressLayer::new(gateway);
    let error = fetch(&layer.layer(server.transport()), get(URL))
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Gateway);
    assert!(error.to_string().contains("use http://"), "{error}");
}
