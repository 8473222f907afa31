//! Which certificates the rustls client accepts, and what follows a failed handshake.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::SystemTime,
};

use rustls::{
    RootCertStore, ServerConfig, SupportedProtocolVersion,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
    version::{TLS12, TLS13},
};
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tokio_rustls::{Accept, TlsAcceptor};
use tower_egress::test_util::TestCertificate;

use crate::{
    prelude::*,
    support::raw::{RawGateway, read_head},
};

type Transport = GatewayClient<client::RustlsClient<Full<Bytes>>>;

fn der_of(certificate: &TestCertificate) -> CertificateDer<'static> {
    CertificateDer::from_pem_slice(certificate.certificate_pem().as_bytes()).unwrap()
}

/// A site that shows `shown`, and signs its handshakes with the key of `signer`.
fn acceptor(
    shown: &TestCertificate,
    signer: &TestCertificate,
    version: &'static SupportedProtocolVersion,
) -> TlsAcceptor {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let key = PrivateKeyDer::from_pem_slice(signer.key_pem().as_bytes()).unwrap();
    let key = provider.key_provider.load_private_key(key).unwrap();
    let identity = SingleCertAndKey::from(CertifiedKey::new(vec![der_of(shown)], key));
    let config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[version])
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(identity));
    Arc::new(config).into()
}

async fn answer(handshake: Accept<TcpStream>) {
    if let Ok(mut stream) = handshake.await {
        read_head(&mut stream).await;
        let reply = b"HTTP/1.1 204 No Content\r\n\r\n";
        stream.write_all(reply).await.ok();
        stream.shutdown().await.ok();
    }
}

#[tokio::test]
async fn a_certificate_that_was_just_accepted_is_refused_without_its_key() {
    let [genuine, other] = [(); 2].map(|()| TestCertificate::new(["shop.test"]).unwrap());
    for version in [&TLS12, &TLS13] {
        let site = acceptor(&genuine, &genuine, version);
        let impostor = acceptor(&genuine, &other, version);
        let has_answered = AtomicBool::new(false);
        let gateway = RawGateway::with_tunnels(move |socket| {
            let is_later = has_answered.swap(true, Relaxed);
            answer(if is_later { &impostor } else { &site }.accept(socket))
        })
        .await;
        let mut roots = RootCertStore::empty();
        roots.add(der_of(&genuine)).unwrap();
        let transport = Transport::rustls_with_roots(roots).unwrap();
        let client = GatewayAuthLayer::new(gateway.login()).layer(transport.race_budget(0.0));

        let first = fetch(&client, get(URL)).await.unwrap();
        assert_eq!(first.status(), StatusCode::NO_CONTENT);
        let error = fetch(&client, get(URL)).await.unwrap_err();
        assert!(error.to_string().contains("BadSignature"), "{error}");
    }
}

#[test]
fn no_roots_are_a_config_error() {
    let error = Transport::rustls_with_roots(RootCertStore::empty()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains("no root"), "{error}");
}

/// A gateway whose sites show `good` until `turns_bad` is set, and from then on another certificate.
async fn sites_that_turn_bad(good: &TestCertificate, turns_bad: Arc<AtomicBool>) -> RawGateway {
    let other = TestCertificate::new(["stranger.test"]).unwrap();
    let sites = [good, &other].map(|certificate| acceptor(certificate, certificate, &TLS13));
    RawGateway::with_tunnels(move |socket| {
        answer(sites[usize::from(turns_bad.load(Relaxed))].accept(socket))
    })
    .await
}

#[tokio::test]
async fn a_bad_certificate_is_parked_and_on_every_host_it_stops_the_job() {
    let hosts = ["a.test", "b.test", "c.test"];
    let good = TestCertificate::new(hosts).unwrap();
    let turns_bad = Arc::new(AtomicBool::new(false));
    let gateway = sites_that_turn_bad(&good, turns_bad.clone()).await;
    let client = EgressLayer::new(gateway.login())
        .retry(IdentityRetryLayer::new().defaults(Retries::new().backoff(secs(0.001))))
        .dead_letter(DeadLetterLayer::new(&DeadLetterQueue::memory()))
        .layer(Transport::rustls_with(good.client_config()).max_spare(0));
    let fetch_all = async || {
        let mut failures = Vec::new();
        for host in hosts {
            let error = fetch(&client, get(&format!("https://{host}/"))).await.err();
            failures.extend(error.map(|error| (error.kind(), error.is_parked())));
        }
        failures
    };
    assert_eq!(fetch_all().await, []);
    turns_bad.store(true, Relaxed);
    let kinds = [ErrorKind::Terminal, ErrorKind::Terminal, ErrorKind::Gateway];
    assert_eq!(fetch_all().await, kinds.map(|kind| (kind, true)));
}

#[tokio::test]
async fn a_certificate_is_refused_as_soon_as_it_has_expired() {
    let mut params = rcgen::CertificateParams::new(["shop.test".to_owned()]).unwrap();
    params.not_after = (SystemTime::now() + secs(3.0)).into();
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate = params.self_signed(&key).unwrap().der().clone();
    let site = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.clone()], key.into());
    let site = TlsAcceptor::from(Arc::new(site.unwrap()));
    let gateway = RawGateway::with_tunnels(move |socket| answer(site.accept(socket))).await;
    let mut roots = RootCertStore::empty();
    roots.add(certificate).unwrap();
    let transport = Transport::rustls_with_roots(roots).unwrap();
    let client = GatewayAuthLayer::new(gateway.login()).layer(transport);

    fetch(&client, get(URL)).await.unwrap();
    // rustls reads the system's clock, which cannot be paused.
    sleep(secs(4.1)).await;
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert!(error.to_string().contains("expired"), "{error}");
}

#[tokio::test]
async fn a_handshake_that_ends_with_no_answer_names_old_ciphers() {
    let gateway = RawGateway::with_tunnels(async |mut socket| {
        // A socket that is closed with bytes unread is reset.
        socket.shutdown().await.unwrap();
        tokio::io::copy(&mut socket, &mut tokio::io::sink())
            .await
            .ok();
    });
    let client = ClassifyLayer::new().layer(
        GatewayAuthLayer::new(gateway.await.login()).layer(Transport::rustls_with(tls::client())),
    );
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert!(error.to_string().contains("CBC"), "{error}");
}
