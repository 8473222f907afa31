//! Credentials that have been written lately, and need not be again.

use std::sync::Arc;

use parking_lot::Mutex;

use super::exit::Exit;
use crate::{Credentials, Error, Lease};

/// Each takes about 1 KB. Exits that share an entry replace each other's credentials.
const ENTRIES: usize = 256;

/// The latest credentials of one gateway's exits. Its password and username format must be fixed.
pub(crate) struct CredentialsMemo(Box<[Mutex<Option<Written>>]>);

struct Written {
    lease: Lease,
    credentials: Credentials,
}

impl Default for CredentialsMemo {
    fn default() -> Self {
        Self((0..ENTRIES).map(|_| Mutex::default()).collect())
    }
}

impl CredentialsMemo {
    #[inline]
    pub(crate) fn get_or_write(
        &self,
        lease: &Lease,
        exit: &Exit,
        write: impl FnOnce() -> Result<Credentials, Error>,
    ) -> Result<Credentials, Error> {
        let number = exit.session().map_or(0, |session| session.to_u64());
        let entry = &self.0[(number % ENTRIES as u64) as usize];
        if let Some(written) = &*entry.lock()
            && written.is_for(lease, exit)
        {
            return Ok(written.credentials.clone());
        }
        let credentials = write()?;
        *entry.lock() = Some(Written {
            lease: lease.without_flow(),
            credentials: credentials.clone(),
        });
        Ok(credentials)
    }
}

impl Written {
    #[inline]
    fn is_for(&self, lease: &Lease, exit: &Exit) -> bool {
        let sticky = self.credentials.sticky();
        self.lease == *lease
            && sticky.map(|it| it.id) == exit.session()
            && sticky.map(|it| it.expires) == exit.expires()
            && sticky.map(|it| it.exit.as_ptr()) == exit.state().map(Arc::as_ptr)
    }
}
