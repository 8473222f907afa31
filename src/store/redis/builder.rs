//! The settings of a Redis handle.

use std::{sync::Arc, time::Duration};

use redis::{ConnectionAddr, IntoConnectionInfo, TlsCertificates};
use secrecy::{ExposeSecret, SecretString};
use tokio::{runtime::Handle, sync::watch};

use super::{
    FORMAT, Inner, Redis,
    clock::ServerClock,
    connection::{Target, is_outage},
    link::Link,
    supervisor::{establish, supervise},
    worker::Worker,
};
use crate::{Error, settings::ensure, util::time::FOREVER};

/// Builds a [`Redis`] handle.
#[derive(Clone, Debug)]
#[must_use]
pub struct RedisBuilder {
    url: SecretString,
    prefix: String,
    timeout: Duration,
    lease: Duration,
    fallback: bool,
    root_certificates: Option<Vec<u8>>,
}

impl RedisBuilder {
    pub(super) fn new(url: &str) -> Self {
        Self {
            url: url.trim().into(),
            prefix: "egress".to_owned(),
            timeout: Duration::from_millis(250),
            lease: Duration::from_secs(10),
            fallback: true,
            root_certificates: None,
        }
    }

    /// What every key starts with. Workers share state only under the same prefix.
    /// The default is `egress`.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// How long Redis may go without answering before it counts as unavailable. Time that a call
    /// spends behind this worker's other calls does not count. The default is 250 ms.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.min(FOREVER);
        self
    }

    /// How long the slots, probes and dead letters of a dead worker stay taken. A live worker
    /// renews its own. The default is 10 s.
    pub fn claim_ttl(mut self, ttl: Duration) -> Self {
        self.lease = ttl.min(FOREVER);
        self
    }

    /// Whether the layers fall back to their share of the limits while Redis is unavailable. If
    /// not, they refuse requests with [`ErrorKind::Overloaded`](crate::ErrorKind::Overloaded). On
    /// by default.
    pub fn fallback(mut self, fallback: bool) -> Self {
        self.fallback = fallback;
        self
    }

    /// The PEM roots to trust for a `rediss://` URL, in place of the system's.
    pub fn root_certificates(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.root_certificates = Some(pem.into());
        self
    }

    /// Connects, and starts one task that reconnects and renews leases.
    ///
    /// It is not an error if the server is down: the handle then starts in its outage mode. For
    /// TLS, this installs aws-lc-rs as rustls's default provider if the process has none.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) for a bad URL or setting, a name that does
    /// not resolve, a refused login, an untrusted certificate or a Sentinel's address. The password
    /// is never in it.
    pub async fn connect(self) -> Result<Redis, Error> {
        self.check().map_err(Error::config)?;
        let address = self.url.expose_secret().into_connection_info().map_err(|_| {
            Error::config(
                "the Redis URL is not of the form redis[s]://[[user]:password@]host[:port][/db]",
            )
        })?;
        let place = address.addr().to_string();
        if matches!(address.addr(), ConnectionAddr::TcpTls { .. }) {
            // The redis crate takes the default provider, and panics if it cannot pick one.
            rustls::crypto::aws_lc_rs::default_provider()
                .install_default()
                .ok();
        }
        let roots = |pem| TlsCertificates {
            client_tls: None,
            root_cert: Some(pem),
        };
        let target = Target {
            address,
            certificates: self.root_certificates.map(roots),
        };
        let prefix = format!("{}:{FORMAT}", self.prefix);
        let inner = Arc::new(Inner {
            worker: Arc::new(Worker::new(&prefix, self.lease)),
            prefix,
            timeout: self.timeout,
            runtime: Handle::try_current().map_err(|error| Error::config(error.to_string()))?,
            connection: Default::default(),
            backlog: Default::default(),
            clock: ServerClock::new(),
            link: Link::new(&self.prefix, self.fallback),
            orphans: Default::default(),
            flushes: watch::Sender::new(0),
            posted: watch::Sender::new(()),
        });
        match establish(&target, &inner).await {
            Ok(()) => inner.link.export_metrics(),
            Err(error) if is_outage(&error) => inner.lost(&error.to_string()),
            Err(error) => {
                return Err(Error::config(format!(
                    "cannot use Redis at {place}: {error}"
                )));
            }
        }
        inner
            .runtime
            .spawn(supervise(Arc::downgrade(&inner), target, self.lease));
        Ok(Redis(inner))
    }

    fn check(&self) -> Result<(), String> {
        ensure(
            !self.prefix.contains(['{', '}']),
            "the Redis `prefix` must have no braces",
        )?;
        ensure(
            !self.timeout.is_zero(),
            "the Redis `timeout` must be above zero",
        )?;
        ensure(
            self.lease.as_millis() >= 100,
            "the Redis `claim_ttl` must be at least 100 ms",
        )
    }
}
