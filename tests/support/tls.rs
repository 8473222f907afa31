//! One self-signed certificate for every test host.

use std::sync::{Arc, LazyLock};

use hyper_rustls::HttpsConnector;
use rcgen::{CertifiedKey, KeyPair};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig, crypto::aws_lc_rs, pki_types::PrivatePkcs8KeyDer,
};

static IDENTITY: LazyLock<CertifiedKey<KeyPair>> = LazyLock::new(|| {
    let names = [
        "shop.test",
        "www.shop.test",
        "*.sites.test",
        "localhost",
        "127.0.0.1",
        "2001:db8::1",
    ];
    rcgen::generate_simple_self_signed(names.map(String::from)).unwrap()
});

/// The certificate and its key.
pub fn pem() -> (String, String) {
    (IDENTITY.cert.pem(), IDENTITY.signing_key.serialize_pem())
}

pub fn client() -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add(IDENTITY.cert.der().clone()).unwrap();
    let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth()
}

/// Puts TLS over a connector.
pub fn over<C>(connector: C) -> HttpsConnector<C> {
    HttpsConnector::from((connector, client()))
}

pub fn server(http2: bool) -> Arc<ServerConfig> {
    let key = PrivatePkcs8KeyDer::from(IDENTITY.signing_key.serialize_der());
    let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let builder = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let mut config = builder
        .with_single_cert(vec![IDENTITY.cert.der().clone()], key.into())
        .unwrap();
    config.alpn_protocols = vec![if http2 {
        b"h2".to_vec()
    } else {
        b"http/1.1".to_vec()
    }];
    Arc::new(config)
}
