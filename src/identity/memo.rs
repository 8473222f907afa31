//! Credentials that have been written once, and need not be again.

use std::sync::{Arc, OnceLock, Weak};

use tokio::time::Instant;

use crate::{Credentials, Error, Lease, gateway::account::Account};

/// The first credentials that were written for an exit. Requests on other terms write their own.
#[derive(Default)]
pub(crate) struct CredentialsMemo(OnceLock<Box<Written>>);

/// All that an exit's credentials depend on, if the password and the username's format are fixed.
pub(crate) struct Terms<'a> {
    /// A flow can take its exit through several layers, each with a gateway of its own.
    pub(crate) account: &'a Arc<Account>,
    pub(crate) lease: &'a Lease,
    pub(crate) expires: Option<Instant>,
}

struct Written {
    account: Weak<Account>,
    lease: Lease,
    expires: Option<Instant>,
    credentials: Credentials,
}

impl CredentialsMemo {
    #[inline]
    pub(crate) fn get_or_write(
        &self,
        terms: &Terms<'_>,
        write: impl FnOnce() -> Result<Credentials, Error>,
    ) -> Result<Credentials, Error> {
        match self.0.get() {
            Some(written) if written.is_for(terms) => Ok(written.credentials.clone()),
            Some(_) => write(),
            None => write().inspect(|credentials| self.remember(terms, credentials)),
        }
    }

    fn remember(&self, terms: &Terms<'_>, credentials: &Credentials) {
        let written = Written {
            account: Arc::downgrade(terms.account),
            lease: terms.lease.without_flow(),
            expires: terms.expires,
            credentials: credentials.clone(),
        };
        self.0.set(Box::new(written)).ok();
    }
}

impl Written {
    #[inline]
    fn is_for(&self, terms: &Terms<'_>) -> bool {
        self.lease == *terms.lease
            && self.account.as_ptr() == Arc::as_ptr(terms.account)
            && self.expires == terms.expires
    }
}
