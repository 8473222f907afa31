//! Writes the credentials under which a tunnel is dialled ahead.

use http::Request;

use super::authorizer::Authorizer;
use crate::{
    Attempt, Error, Lease,
    attempt::{Exit, ahead::Planner},
    util::Handle,
};

pub(super) struct EarlyLogin(pub(super) Handle<Authorizer>);

impl Planner for EarlyLogin {
    fn plan(&self, stand_in: &mut Request<()>) -> bool {
        // Errors are ignored here: the real request will hit the same one, and report it.
        self.authorize(stand_in).unwrap_or(false)
    }
}

impl EarlyLogin {
    fn authorize(&self, stand_in: &mut Request<()>) -> Result<bool, Error> {
        let authorizer = &self.0;
        let Some(password) = authorizer.options.gateway.password.known() else {
            return Ok(false);
        };
        authorizer.complete_lease(stand_in)?;
        // Only Redis knows whether another worker has retired the exit.
        if authorizer.shared_session(stand_in).is_some() {
            return Ok(false);
        }
        if let Some(lease) = stand_in.extensions_mut().get_mut::<Lease>() {
            // A flow is bound to an exit by its first send, not by a dial.
            lease.run = None;
        }
        let attempt = Attempt::of(stand_in);
        let pass = authorizer
            .admission(stand_in)?
            .into_pass(stand_in, &attempt);
        let lease = authorizer.lease(stand_in).clone();
        let host = authorizer.profiles.host_of(stand_in);
        let credentials = match authorizer.chooser.pool(&lease, &host) {
            // The tunnel is for the pool's next session, whichever request borrows it.
            Some(pool) => {
                let Some(member) = pool.recruit(authorizer.chooser.limits(&lease)) else {
                    return Ok(false);
                };
                stand_in.extensions_mut().insert(member.clone());
                authorizer.write_credentials(&lease, &password, &Exit::pooled(member))?
            }
            None => {
                let identity = authorizer.identify(stand_in, &attempt, &password)?;
                if identity.choice.uses_kept_tunnel() {
                    return Ok(false);
                }
                identity.credentials
            }
        };
        credentials.seal(stand_in, pass);
        Ok(true)
    }
}
