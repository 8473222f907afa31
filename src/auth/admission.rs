//! What a request waits for before its credentials can be written.

use std::sync::Arc;

use http::{Request, Uri};

use super::{
    authorizer::{Admitted, Authorizer},
    chooser::{Choice, Chooser},
    set_up::SetUp,
    tiers::Chosen,
};
use crate::{
    Attempt, Error, Lease, Priority,
    attempt::{
        Phase,
        marks::{CanaryMark, SetUpMark},
    },
    gateway::{
        account::FIRST_PATIENCE,
        targets::{Needs, Target},
    },
    identity::{
        chain::Chain,
        pool::{Limits, Loan, Pool},
        session::Session,
    },
    util::host::{Host, is_plain},
};

pub(super) struct Admission {
    chosen: Chosen,
    target: Target,
    needs: Needs,
    /// The session, if the fleet has to be asked for its generation.
    session: Option<Session>,
    /// The pool, if the request is a retry that should get one of its proven sessions.
    pool: Option<(Arc<Pool>, Limits)>,
    preparation: Option<Box<Preparation>>,
}

/// What is needed to choose a request's exit early, and to set it up.
struct Preparation {
    set_up: SetUp,
    chooser: Arc<Chooser>,
    lease: Lease,
    chain: Option<Chain>,
    uri: Uri,
}

impl Preparation {
    /// The step's failures bound the loop.
    async fn run(
        &self,
        chosen: &Chosen,
        attempt: &Attempt,
        mut proven: Option<Arc<Loan>>,
    ) -> Result<Choice, Error> {
        let Self {
            set_up,
            chooser,
            lease,
            chain,
            uri,
        } = self;
        loop {
            let hop = chain.as_ref().zip(Some(uri));
            let choice = chooser.choose(
                &chosen.tier,
                lease,
                &set_up.host,
                hop,
                attempt,
                proven.take(),
            )?;
            if set_up.prepare(chosen, &choice, lease, attempt).await? {
                return Ok(choice);
            }
        }
    }
}

impl Admission {
    /// `keeps_connections` says whether the transport keeps tunnels between requests.
    pub(super) fn new<B>(
        authorizer: &Authorizer,
        chosen: Chosen,
        request: &Request<B>,
        attempt: &Attempt,
        keeps_connections: bool,
    ) -> Self {
        let tier = &chosen.tier;
        let lease = authorizer.lease(request);
        let chain = Chain::of(request);
        let has_tunnel = chain.is_some_and(|chain| chain.has_tunnel_to(request.uri()));
        let has_session = lease.run.is_some()
            || SetUpMark::is_on(request)
            || chain.and_then(Chain::loan).is_some();
        let needs_proven = attempt.number() > 1 && !has_session && !attempt.facts().is_question;
        let chooser = &authorizer.chooser;
        let pool = || chooser.pool(tier, lease, &authorizer.profiles.host_of(request));
        let pool = needs_proven.then(pool).flatten();
        Self {
            target: Target::new(Host::of(request), lease),
            needs: Needs {
                may_reuse: keeps_connections && (lease.get_ttl().is_some() || has_tunnel),
                plain: is_plain(request) && tier.gateway.endpoints.forwards(),
                canary: CanaryMark::is_on(request),
                priority: Priority::of(request),
            },
            session: chooser.shared_session(tier, lease),
            pool: pool.map(|pool| (pool, chooser.limits(tier, lease))),
            preparation: authorizer.set_up(request).map(|set_up| {
                Box::new(Preparation {
                    set_up,
                    chooser: chooser.clone(),
                    lease: lease.clone(),
                    chain: chain.cloned(),
                    uri: request.uri().clone(),
                })
            }),
            chosen,
        }
    }

    pub(super) async fn wait(self, attempt: &Attempt) -> Result<Admitted, Error> {
        let tier = self.chosen.tier.clone();
        let account = &tier.account;
        attempt.set_phase(Phase::Authorizing);
        let source = &tier.gateway.password;
        let password = match (source.known(), account.refused_password()) {
            (Some(known), None) => known.into_owned(),
            (_, refused) => {
                let password = source.load(refused.as_ref()).await?;
                account.use_password(&password);
                password
            }
        };
        if let Some(session) = self.session {
            session.sync().await?;
        }
        account.spend.sync().await?;

        attempt.set_phase(Phase::Queued);
        let mut proven = match self.pool {
            Some((pool, limits)) => pool.lend_proven(limits, || attempt.leave_slot()).await,
            None => None,
        };
        let mut prepared = None;
        if let Some(preparation) = self.preparation {
            let choice = preparation.run(&self.chosen, attempt, proven).await?;
            (proven, prepared) = (choice.loan, choice.state);
        }
        // The patience doubles each time that a permit is given up, so that in the end the request
        // has a permit and a slot at once.
        let mut patience = FIRST_PATIENCE;
        let permit = loop {
            let permit = account.acquire(&self.target, self.needs, Some(attempt));
            let permit = permit.await?;
            let give_up = async {
                // A pause can be long, so other hosts get the permit at once.
                if !attempt.is_paused() {
                    account.is_wanted(patience).await;
                }
            };
            if attempt.ready_to_send_before(give_up).await? {
                break permit;
            }
            tracing::debug!(target: "tower_egress", "with no slot, a request returns its permit");
            drop(permit);
            patience = patience.saturating_mul(2);
            attempt.ready_to_dial().await?;
        };
        account.spend.check()?;
        Ok(Admitted {
            chosen: self.chosen,
            target: self.target,
            needs: self.needs,
            permit,
            // It may have changed meanwhile.
            password: source.known().map_or(password, |it| it.into_owned()),
            proven,
            prepared,
        })
    }
}
