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
