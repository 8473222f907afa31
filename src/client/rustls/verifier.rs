//! Verifies a site's certificate chain once a minute, rather than once a handshake.
//!
//! A rotating lease makes a full handshake for each page, and the site shows the same chain each
//! time. Checking its signatures again would be a quarter of the request's processor time, or more.

use std::{sync::Arc, time::Duration};

use hashlink::LruCache;
use parking_lot::Mutex;
use rustls::{
    DigitallySignedStruct, Error, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
};

/// How long a result is reused, and so how long after its expiry a certificate may be accepted.
const REUSE_FOR: Duration = Duration::from_secs(60);
/// A chain takes about 4 KB, and rustls accepts none over 64 KiB.
const MAX_HOSTS: usize = 256;

/// Accepts a chain that `inner` has just accepted for the same name. Each handshake must still prove
/// that the site holds the certificate's key.
#[derive(Debug)]
pub(super) struct CachingVerifier {
    /// It has no revocation lists and ignores OCSP, so its result depends on nothing else.
    inner: Arc<WebPkiServerVerifier>,
    accepted: Mutex<LruCache<ServerName<'static>, Accepted>>,
}

#[derive(Debug)]
struct Accepted {
    end_entity: CertificateDer<'static>,
    intermediates: Vec<CertificateDer<'static>>,
    at: UnixTime,
}

impl CachingVerifier {
    pub(super) fn new(inner: Arc<WebPkiServerVerifier>) -> Arc<Self> {
        Arc::new(Self {
            inner,
            accepted: Mutex::new(LruCache::new(MAX_HOSTS)),
        })
    }
}

impl Accepted {
    fn is_recent(&self, now: UnixTime) -> bool {
        let age = now.as_secs().checked_sub(self.at.as_secs());
        age.is_some_and(|age| age < REUSE_FOR.as_secs())
    }
}

impl ServerCertVerifier for CachingVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let name = name.to_owned();
        if let Some(known) = self.accepted.lock().get(&name)
            && known.is_recent(now)
            && known.end_entity == *end_entity
            && known.intermediates == intermediates
        {
            return Ok(ServerCertVerified::assertion());
        }

        let inner = &self.inner;
        let verified =
            inner.verify_server_cert(end_entity, intermediates, &name, ocsp_response, now)?;
        let own = |certificate: &CertificateDer<'_>| certificate.clone().into_owned();
        let accepted = Accepted {
            end_entity: own(end_entity),
            intermediates: intermediates.iter().map(own).collect(),
            at: now,
        };
        self.accepted.lock().insert(name, accepted);
        Ok(verified)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        (self.inner).verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        (self.inner).verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.inner.supported_verify_schemes()
    }
}

#[cfg(all(test, feature = "test-util"))]
mod tests {
    use rcgen::{
        BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
    };
    use rustls::{RootCertStore, crypto::aws_lc_rs};

    use super::*;

    const HOST: &str = "shop.test";
    /// The first second of 2020, and of 2030.
    const VALID_FROM: u64 = 1_577_836_800;
    const VALID_UNTIL: u64 = 1_893_456_000;
    const MEANWHILE: u64 = VALID_FROM + 1000;

    /// A site's certificate, and then its issuer's, which a trusted root has signed.
    type Chain = [CertificateDer<'static>; 2];

    fn authority(name: &str) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
    }

    fn setup() -> (Arc<CachingVerifier>, Chain) {
        let key = || KeyPair::generate().unwrap();
        let root = CertifiedIssuer::self_signed(authority("root"), key()).unwrap();
        let issuer = CertifiedIssuer::signed_by(authority("issuer"), key(), &root).unwrap();
        let mut site = CertificateParams::new([HOST.into(), "*.sites.test".into()]).unwrap();
        site.not_before = date_time_ymd(2020, 1, 1);
        site.not_after = date_time_ymd(2030, 1, 1);
        let site = site.signed_by(&key(), &issuer).unwrap();

        let mut roots = RootCertStore::empty();
        roots.add(root.der().clone()).unwrap();
        let provider = aws_lc_rs::default_provider().into();
        let inner = WebPkiServerVerifier::builder_with_provider(roots.into(), provider);
        let chain = [site.der().clone(), issuer.der().clone()];
        (CachingVerifier::new(inner.build().unwrap()), chain)
    }

    fn accepts(verifier: &CachingVerifier, chain: &[CertificateDer], host: &str, at: u64) -> bool {
        let name = host.try_into().unwrap();
        let now = UnixTime::since_unix_epoch(Duration::from_secs(at));
        let result = verifier.verify_server_cert(&chain[0], &chain[1..], &name, &[], now);
        result.is_ok()
    }

    #[test]
    fn a_result_holds_only_for_the_same_name_and_chain() {
        let (verifier, chain) = setup();
        let (_, untrusted) = setup();
        assert!(accepts(&verifier, &chain, HOST, MEANWHILE));

        assert!(!accepts(&verifier, &chain, "other.test", MEANWHILE));
        assert!(!accepts(&verifier, &chain[..1], HOST, MEANWHILE));
        let forged = [untrusted[0].clone(), chain[1].clone()];
        assert!(!accepts(&verifier, &forged, HOST, MEANWHILE));
    }

    #[test]
    fn a_refused_chain_is_refused_again() {
        let (verifier, _) = setup();
        let (_, untrusted) = setup();
        for _ in 0..2 {
            assert!(!accepts(&verifier, &untrusted, HOST, MEANWHILE));
        }
    }

    #[test]
    fn a_result_is_reused_for_a_minute_however_often_it_is_used() {
        let (verifier, chain) = setup();
        assert!(accepts(&verifier, &chain, HOST, VALID_UNTIL));
        assert!(accepts(&verifier, &chain, HOST, VALID_UNTIL + 59));
        assert!(!accepts(&verifier, &chain, HOST, VALID_UNTIL + 60));
    }

    #[test]
    fn a_result_is_not_reused_once_the_clock_has_gone_back() {
        let (verifier, chain) = setup();
        assert!(accepts(&verifier, &chain, HOST, VALID_FROM));
        assert!(!accepts(&verifier, &chain, HOST, VALID_FROM - 1));
    }

    #[test]
    fn the_hosts_that_are_remembered_are_bounded() {
        let (verifier, chain) = setup();
        for number in 0..=MAX_HOSTS {
            let host = format!("h{number}.sites.test");
            assert!(accepts(&verifier, &chain, &host, MEANWHILE));
        }
        assert_eq!(verifier.accepted.lock().len(), MAX_HOSTS);
    }
}
