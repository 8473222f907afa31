//! Credentials that have been written once, and need not be again.

use std::sync::{Arc, OnceLock};

use tokio::time::Instant;

use crate::{Credentials, Error, Lease, gateway::password::Secret};

/// The first credentials that were written for an exit. Requests on other terms write their own.
#[derive(Default)]
pub(crate) struct CredentialsMemo(OnceLock<Box<Written>>);

/// All that an exit's credentials depend on.
pub(crate) struct Terms<'a> {
    pub(crate) lease: &'a Lease,
    pub(crate) password: &'a Secret,
    pub(crate) expires: Option<Instant>,
}

struct Written {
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
            && Arc::ptr_eq(self.credentials.account_password(), terms.password)
            && self.expires == terms.expires
    }
}
