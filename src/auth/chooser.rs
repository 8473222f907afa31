//! Chooses the exit for a request's lease.

use std::{sync::Arc, time::Duration};

use http::Uri;
use smol_str::format_smolstr;
use tokio::time::Instant;

use super::tiers::Tier;

use crate::{
    Attempt, Error, Lease,
    identity::{
        chain::Chain,
        exit::Exit,
        exit_state::ExitState,
        lease::{DEFAULT_TTL, place_of},
        pool::{Limits, Loan, Pool},
        session::{Session, Sessions},
    },
    store::{Fleet, Table},
    util::host::Host,
};

pub(super) struct Chooser {
    sessions: Arc<Sessions>,
    pools: Table<Arc<Pool>>,
}

#[derive(Clone)]
pub(super) struct Choice {
    pub(super) exit: Exit,
    /// A rotating exit has none, unless an earlier hop's tunnel is kept for the request.
    pub(super) state: Option<Arc<ExitState>>,
    pub(super) loan: Option<Arc<Loan>>,
}

impl Choice {
    fn rotating() -> Self {
        Self {
            exit: Exit::rotating(),
            state: None,
            loan: None,
        }
    }

    fn of_loan(loan: Arc<Loan>) -> Self {
        Self {
            exit: Exit::pooled(&loan),
            state: Some(loan.member.exit.clone()),
            loan: Some(loan),
        }
    }

    pub(super) fn uses_kept_tunnel(&self) -> bool {
        self.state.is_some() && self.exit.session().is_none()
    }
}

impl Chooser {
    pub(super) fn new(fleet: Option<Fleet>) -> Self {
        Self {
            sessions: Arc::new(Sessions::new(fleet)),
            pools: Table::default(),
        }
    }

    /// `hop` is the request's chain and URL, if it follows redirects.
    pub(super) fn choose(
        &self,
        tier: &Tier,
        lease: &Lease,
        host: &Host,
        hop: Option<(&Chain, &Uri)>,
        attempt: &Attempt,
        proven: Option<Arc<Loan>>,
    ) -> Result<Choice, Error> {
        let chain = hop.map(|(chain, _)| chain);
        let proven = proven.filter(|loan| loan.is_alive());
        let earlier = || chain.and_then(Chain::loan).or(proven.clone());
        if let Some(pool) = self.pool(tier, lease, host) {
            let limits = self.limits(tier, lease);
            let loan = match &lease.run {
                // A flow needs its session to last for several steps.
                Some(run) => run.keep_loan(|| pool.lend(limits, limits.ttl / 2))?,
                None if attempt.facts().is_question => {
                    (proven.clone()).unwrap_or_else(|| pool.lend_new(limits))
                }
                None => earlier().unwrap_or_else(|| pool.lend(limits, Duration::ZERO)),
            };
            return Ok(Choice::of_loan(loan));
        }
        if let Some(session) = self.session(tier, lease) {
            let exit = Exit::sticky(session, attempt.facts().retirement, tier.idle_expiry());
            if let Some(run) = &lease.run {
                run.check(&exit)?;
            }
            let state = exit.state().cloned();
            let loan = None;
            return Ok(Choice { exit, state, loan });
        }

        Ok(Choice {
            state: hop.and_then(|(chain, uri)| chain.exit_with_tunnel_to(uri)),
            ..Choice::rotating()
        })
    }

    /// A session for the hops of one rotating request, which ends with the request.
    pub(super) fn own_session(&self, tier: &Tier, lease: &Lease, chain: &Chain) -> Choice {
        let limits = self.limits(tier, lease);
        Choice::of_loan(chain.loan_or(|| Pool::new(limits.ttl).lend(limits, Duration::ZERO)))
    }

    /// The lease's session, if a fleet shares it.
    pub(super) fn shared_session(&self, tier: &Tier, lease: &Lease) -> Option<Session> {
        self.sessions
            .are_shared()
            .then(|| self.session(tier, lease))?
    }

    fn session(&self, tier: &Tier, lease: &Lease) -> Option<Session> {
        let name = lease.get_session()?;
        let ttl = lease.get_ttl()?;
        let place = format_smolstr!("{}{}", tier.qualifier(), place_of(lease));
        Some(Session::new(&self.sessions, name, place, ttl))
    }

    /// The pool for a host and the lease's place, if the lease is pooled.
    pub(super) fn pool(&self, tier: &Tier, lease: &Lease, host: &Host) -> Option<Arc<Pool>> {
        let name = lease.get_pool()?;
        let ttl = lease.get_ttl()?;
        // A session keeps the username that it was made with.
        let key = format!(
            "{}/{host}/{}/{ttl:?}/{}/{name}",
            tier.name(),
            place_of(lease),
            lease.is_strict()
        );
        let make = || Pool::new(ttl);
        Some(self.pools.with(&key, Instant::now(), make, |it| it.clone()))
    }

    pub(super) fn limits(&self, tier: &Tier, lease: &Lease) -> Limits {
        Limits {
            ttl: lease.get_ttl().unwrap_or(DEFAULT_TTL),
            max_uses: lease.get_max_uses().unwrap_or(u32::MAX),
            idle_expiry: tier.idle_expiry(),
        }
    }
}
