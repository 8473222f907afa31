//! A self-signed certificate for test hosts.

use std::{
    io,
    sync::{Arc, LazyLock},
};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig, crypto::aws_lc_rs, pki_types::PrivatePkcs8KeyDer,
};

use crate::{BoxError, util::opaque_debug};

/// The hosts of [`TestCertificate::shared`]. All are reserved for tests or documentation.
const SHARED_HOSTS: [&str; 6] = [
    "shop.test",
    "www.shop.test",
    "*.sites.test",
    "localhost",
    "127.0.0.1",
    "2001:db8::1",
];

/// A self-signed certificate, with rustls settings that serve it and that trust it.
///
/// The key is generated in memory, so nothing outside the process trusts it.
#[derive(Clone)]
pub struct TestCertificate(Arc<Inner>);

opaque_debug!(TestCertificate);

struct Inner {
    certificate_pem: String,
    key_pem: String,
    client: ClientConfig,

    server: ServerConfig,
}

impl TestCertificate {
    /// Generates a certificate for these host names, wildcards or IP addresses.
    ///
    /// # Errors
    ///
    /// If a name is not ASCII, or no key can be generated.
    pub fn new(hosts: impl IntoIterator<Item = impl Into<String>>) -> io::Result<Self> {
        let hosts = hosts.into_iter().map(Into::into).collect();
        Self::generate(hosts).map_err(io::Error::other)
    }

    /// Returns the process-wide certificate that a [`TestGateway`](super::TestGateway) starts with.
    ///
    /// It is valid for `shop.test`, `www.shop.test`, `*.sites.test`, `localhost`, `127.0.0.1` and
    /// `2001:db8::1`.
    ///
    /// # Errors
    ///
    /// If no key can be generated.
    pub fn shared() -> io::Result<Self> {
        static SHARED: LazyLock<Result<TestCertificate, String>> =
            LazyLock::new(|| TestCertificate::new(SHARED_HOSTS).map_err(|error| error.to_string()));
        SHARED.clone().map_err(io::Error::other)
    }

    fn generate(hosts: Vec<String>) -> Result<Self, BoxError> {
        let generated = rcgen::generate_simple_self_signed(hosts)?;
        let certificate = generated.cert.der().clone();
        let key = PrivatePkcs8KeyDer::from(generated.signing_key.serialize_der());
        let provider = Arc::new(aws_lc_rs::default_provider());

        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone())?;

        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key.into())?;

        Ok(Self(Arc::new(Inner {
            certificate_pem: generated.cert.pem(),
            key_pem: generated.signing_key.serialize_pem(),
            client,
            server,
        })))
    }

    /// Returns the certificate as PEM, for another process to trust.
    pub fn certificate_pem(&self) -> &str {
        &self.0.certificate_pem
    }

    /// Returns the private key as PEM, for another process to serve the certificate with.
    pub fn key_pem(&self) -> &str {
        &self.0.key_pem
    }

    /// Returns client settings that trust this certificate alone, with an empty session store.
    pub fn client_config(&self) -> ClientConfig {
        let mut config = self.0.client.clone();
        config.resumption = rustls::client::Resumption::default();
        config
    }

    /// Returns server settings that present this certificate, with an empty session store and no
    /// ALPN protocols.
    pub fn server_config(&self) -> ServerConfig {
        /// rustls's own default.
        const SESSIONS: usize = 256;

        let mut config = self.0.server.clone();
        config.session_storage = rustls::server::ServerSessionMemoryCache::new(SESSIONS);
        config
    }

    /// Returns an acceptor that offers one ALPN protocol.
    pub(super) fn acceptor(&self, protocol: &[u8]) -> tokio_rustls::TlsAcceptor {
        let mut config = self.server_config();
        config.alpn_protocols = vec![protocol.to_vec()];
        Arc::new(config).into()
    }
}

/// The ALPN name of HTTP/1.1.
pub(super) const HTTP1: &[u8] = b"http/1.1";
/// The ALPN name of HTTP/2.
pub(super) const HTTP2: &[u8] = b"h2";
