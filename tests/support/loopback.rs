//! `test_util`'s servers, with failures to set up turned into panics.

use std::{
    net::SocketAddr,
    ops::{Deref, DerefMut},
};

use bytes::Bytes;
use http_body_util::Full;
use tower_egress::{
    Gateway, GatewayClient,
    client::RustlsClient,
    test_util::{self, Hit, Mock, Reply, TestCertificate},
};

pub const ACCOUNT: &str = test_util::TestGateway::ACCOUNT;
pub const PASSWORD: &str = test_util::TestGateway::PASSWORD;

pub struct TestGateway {
    pub address: SocketAddr,
    inner: test_util::TestGateway,
}

impl TestGateway {
    pub fn start(site: impl FnMut(&Hit) -> Reply + Send + 'static) -> Self {
        let inner = test_util::TestGateway::start(site).unwrap();
        Self {
            address: inner.address(),
            inner,
        }
    }

    pub fn with_http2(mut self) -> Self {
        self.inner = self.inner.with_http2();
        self
    }

    pub fn without_log(mut self) -> Self {
        self.inner = self.inner.without_log();
        self
    }

    pub fn listen(&mut self) {
        self.inner.listen().unwrap();
    }

    pub fn login(&self) -> Gateway {
        self.inner.login().unwrap()
    }

    pub fn transport(&self) -> GatewayClient<RustlsClient<Full<Bytes>>> {
        self.inner.transport()
    }
}

impl Deref for TestGateway {
    type Target = test_util::TestGateway;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl DerefMut for TestGateway {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.inner
    }
}

pub trait Listen {
    /// Serves the site on a loopback port, as an origin with no gateway in front of it.
    async fn listen(&self, secure: bool) -> SocketAddr;
}

impl Listen for Mock {
    async fn listen(&self, secure: bool) -> SocketAddr {
        if secure {
            self.serve_https(&certificate()).await.unwrap()
        } else {
            self.serve_http().await.unwrap()
        }
    }
}

fn certificate() -> TestCertificate {
    TestCertificate::shared().unwrap()
}

/// TLS settings for the certificate that every test host shares.
pub mod tls {
    use std::sync::Arc;

    use hyper_rustls::HttpsConnector;
    use rustls::{ClientConfig, ServerConfig};

    use super::certificate;

    /// Returns the certificate and its key.
    pub fn pem() -> (String, String) {
        let certificate = certificate();
        (
            certificate.certificate_pem().to_owned(),
            certificate.key_pem().to_owned(),
        )
    }

    pub fn client() -> ClientConfig {
        certificate().client_config()
    }

    /// Puts TLS over a connector.
    pub fn over<C>(connector: C) -> HttpsConnector<C> {
        HttpsConnector::from((connector, client()))
    }

    pub fn server(http2: bool) -> Arc<ServerConfig> {
        let protocol = if http2 { "h2" } else { "http/1.1" };
        let mut config = certificate().server_config();
        config.alpn_protocols = vec![protocol.into()];
        Arc::new(config)
    }
}
