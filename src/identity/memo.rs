//! Credentials that have been written lately, and need not be again.

use std::sync::Arc;

use parking_lot::Mutex;

use super::exit::Exit;
use crate::{Credentials, Error, Lease};

/// Each takes about 1 KB. Exits that share a place replace each other's credentials.
const PLACES: usize = 256;

/// The latest credentials of one gateway's exits. Its password and username format must be fixed.
pub(crate) struct CredentialsMemo(Box<[Mutex<Option<Written>>]>);

struct Written {
    lease: Lease,
    credentials: Credentials,
}

impl Default for CredentialsMemo {
    fn default() -> Self {
        Self((0..PLACES).map(|_| Mutex::default()).collect())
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
        let place = &self.0[(number % PLACES as u64) as usize];
        if let Some(written) = &*place.lock()
            && written.is_for(lease, exit)
        {
            return Ok(written.credentials.clone());
        }
        let credentials = write()?;
        *place.lock() = Some(Written {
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
