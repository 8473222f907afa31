use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use crate::{
    prelude::*,
    support::servers::{Process, free_port},
};

/// Squid's own helper checks the logins, against a file in which every password is `secret`.
fn squid(folder: &Path, users: &[&str]) -> (Process, u16) {
    let helpers = [
        "/usr/lib/squid",
        "/usr/lib64/squid",
        "/usr/local/opt/squid/libexec",
        "/opt/homebrew/opt/squid/libexec",
    ];
    let helper = helpers
        .iter()
        .map(|at| Path::new(at).join("basic_ncsa_auth"))
        .find(|path| path.exists());
    let (helper, port, at) = (
        helper.expect("Squid's basic_ncsa_auth is missing"),
        free_port(),
        folder.display(),
    );
    let logins: String = users
        .iter()
        .map(|user| format!("{user}:$apr1$egress$yvyWJfT9vIDWSPjN2cZQK1\n"))
        .collect();
    let config = format!(
        "http_port 127.0.0.1:{port}
        auth_param basic program {} {at}/logins
        acl known proxy_auth REQUIRED
        acl loopback dst 127.0.0.1
        http_access allow known loopback
        http_access deny all
        logformat users %un %rm %>Hs
        access_log stdio:{at}/access.log users
        cache_log {at}/cache.log
        cache deny all
        cache_mem 0
        pid_filename none
        pinger_enable off
        dns_nameservers 127.0.0.1
        visible_hostname localhost\n",
        helper.display()
    );
    fs::write(folder.join("logins"), logins).unwrap();
    fs::write(folder.join("squid.conf"), config).unwrap();
    // Started as root, Squid becomes another user.
    fs::set_permissions(folder, fs::Permissions::from_mode(0o777)).unwrap();
    let mut command = Command::new("squid");
    (
        Process::serve(
            command
                .args(["-N", "-n", &format!("egress{port}"), "-f"])
                .arg(folder.join("squid.conf")),
            port,
        ),
        port,
    )
}

#[tokio::test]
#[ignore = "needs squid, which .ci/test installs"]
async fn squid_logs_the_leases_and_refuses_a_wrong_password() {
    let (folder, site) = (tempfile::tempdir().unwrap(), Mock::script([]));
    let sticky = format!(
        "customer-acme-country-de-sid-{}-ttl-600",
        SessionId::new("cart", 0)
    );
    let rotating = "customer-acme-country-br-city-sao_paulo";
    let (_squid, port) = squid(folder.path(), &[&sticky, rotating]);
    let secure = format!("https://{}/", site.listen(true).await);
    let plain = format!("http://{}/", site.listen(false).await);
    let client = |password| {
        let gateway = Gateway::new(&format!("http://127.0.0.1:{port}"), ACCOUNT, password).unwrap();
        let once = IdentityRetryLayer::new().defaults(Retries::new().backoff(Duration::ZERO));
        EgressLayer::new(gateway)
            .retry(once)
            .layer(GatewayClient::rustls_with(tls::client()))
    };
    let leases = [
        Lease::sticky("cart").country("de"),
        Lease::rotating().country("br").city("São Paulo"),
    ];

    for url in [&secure, &plain] {
        let error = fetch(&client("wrong"), leased(url, leases[0].clone()))
            .await
            .unwrap_err();
        assert_eq!(
            (error.kind(), error.attempts().len(), site.count()),
            (ErrorKind::Gateway, 1, 0),
            "{error}"
        );
    }
    for url in [&secure, &plain] {
        for lease in &leases {
            assert_eq!(
                fetch(&client("secret"), leased(url, lease.clone()))
                    .await
                    .unwrap()
                    .body(),
                PAGE
            );
        }
    }
    assert!(
        site.hits()
            .iter()
            .all(|hit| !hit.headers.contains_key("proxy-authorization"))
    );
    for line in [&*sticky, rotating]
        .into_iter()
        .flat_map(|user| ["CONNECT", "GET"].map(|verb| format!("{user} {verb} 200")))
    {
        eventually(&line, || {
            fs::read_to_string(folder.path().join("access.log"))
                .unwrap()
                .contains(&line)
        })
        .await;
    }

    // Squid answers for an origin that is down, and that is not the site's 503.
    for scheme in ["http", "https"] {
        let down = format!("{scheme}://127.0.0.1:{}/", free_port());
        let error = fetch(&client("secret"), leased(&down, leases[1].clone()))
            .await
            .unwrap_err();
        assert_eq!(
            (error.verdict().party(), error.verdict().class()),
            (Party::Gateway, Class::Transient),
            "{error}"
        );
    }
}

/// nginx ends TLS on a port of its own, and passes each connection on to `backend`.
fn tls_front(folder: &Path, backend: u16) -> (Process, u16) {
    let modules = ["/usr/lib/nginx/modules", "/usr/lib64/nginx/modules"];
    let mut modules = modules
        .iter()
        .map(|at| Path::new(at).join("ngx_stream_module.so"));
    // Some builds have the module built in.
    let load = match modules.find(|path| path.exists()) {
        Some(module) => format!("load_module {};", module.display()),
        None => String::new(),
    };
    let (port, (certificate, key)) = (free_port(), tls::pem());
    let config = format!(
        "{load}
        daemon off; master_process off; pid nginx.pid;
        events {{}}
        stream {{
          server {{
            listen 127.0.0.1:{port} ssl;
            ssl_certificate front.pem; ssl_certificate_key front.key;
            proxy_pass 127.0.0.1:{backend};
          }}
        }}"
    );
    fs::write(folder.join("front.pem"), certificate).unwrap();
    fs::write(folder.join("front.key"), key).unwrap();
    fs::write(folder.join("nginx.conf"), config).unwrap();
    let mut command = Command::new("nginx");
    command.arg("-p").arg(folder);
    command.args(["-e", "nginx.log", "-c", "nginx.conf"]);
    (Process::serve(&mut command, port), port)
}

#[tokio::test]
#[ignore = "needs squid and nginx, which .ci/test installs"]
async fn an_https_gateway_is_reached_over_verified_tls() {
    let folder = tempfile::tempdir().unwrap();
    let sticky = format!("customer-acme-sid-{}-ttl-600", SessionId::new("s", 0));
    let (_squid, backend) = squid(folder.path(), &["customer-acme", &sticky]);
    let (_nginx, port) = tls_front(folder.path(), backend);
    let client = |password, tls| {
        let gateway = Gateway::new(&format!("https://127.0.0.1:{port}"), ACCOUNT, password);
        EgressLayer::new(gateway.unwrap()).layer(GatewayClient::rustls_with(tls))
    };

    let site = Mock::new(|hit| Reply::ok(hit.body.clone()));
    let large = Bytes::from(vec![b'a'; 500_000]);
    for (scheme, secure) in [("https", true), ("http", false)] {
        let url = format!("{scheme}://{}/", site.listen(secure).await);
        let trusting = client("secret", tls::client());
        for lease in [Lease::rotating(), Lease::sticky("s"), Lease::sticky("s")] {
            let request = Request::put(&url).extension(lease);
            let request = request.body(Full::new(large.clone())).unwrap();
            assert!(*fetch(&trusting, request).await.unwrap().body() == large);
        }
        let error = fetch(&client("wrong", tls::client()), get(&url)).await;
        assert_eq!(error.unwrap_err().kind(), ErrorKind::Gateway);

        let strangers = test_util::TestCertificate::new(["127.0.0.1"]).unwrap();
        let error = fetch(&client("secret", strangers.client_config()), get(&url)).await;
        let error = error.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains("root certificates"), "{error}");
    }
    assert_eq!(site.count(), 6);
}
