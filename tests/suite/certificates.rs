//! Which certificates `GatewayClient::rustls_with_roots` accepts.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use rustls::{
    RootCertStore, ServerConfig, SupportedProtocolVersion,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
    version::{TLS12, TLS13},
};
use tokio::io::AsyncWriteExt;
use tokio_rustls::TlsAcceptor;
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

#[tokio::test]
async fn a_certificate_that_was_just_accepted_is_refused_without_its_key() {
    let [genuine, other] = [(); 2].map(|()| TestCertificate::new(["shop.test"]).unwrap());
    for version in [&TLS12, &TLS13] {
        let site = acceptor(&genuine, &genuine, version);
        let impostor = acceptor(&genuine, &other, version);
        let has_answered = AtomicBool::new(false);
        let gateway = RawGateway::with_tunnels(move |socket| {
            let is_later = has_answered.swap(true, Relaxed);
            let handshake = if is_later { &impostor } else { &site }.accept(socket);
            async move {
                if let Ok(mut stream) = handshake.await {
                    read_head(&mut stream).await;
                    let reply = b"HTTP/1.1 204 No Content\r\n\r\n";
                    stream.write_all(reply).await.unwrap();
                    stream.shutdown().await.ok();
                }
            }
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
