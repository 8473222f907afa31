//! Chooses the gateway that a request is sent through: the cheapest that its host serves.

use std::{sync::Arc, time::Duration};

use http::Request;
use tokio::time::Instant;

use super::{profile::ProfileValues, set_up::OnExit};
use crate::{
    Attempt, Error, Gateway, Lease, Scope, SessionId,
    gateway::{
        account::Account,
        login::Login,
        spend::Cap,
        standing::{Access, CheapTier, Standing, Trial},
    },
    identity::{chain::Chain, exit::Origin},
    store::{Fleet, Table},
    util::host::Host,
};

/// The name of the dearest tier.
pub(crate) const GATEWAY: &str = "gateway";

pub(super) struct Tier {
    pub(super) gateway: Gateway,
    pub(super) account: Arc<Account>,
}

pub(super) struct Tiers {
    /// The cheapest first.
    cheaper: Vec<Arc<Tier>>,
    dearest: Arc<Tier>,
    standings: Arc<Table<Arc<Standing>>>,
    fleet: Option<Fleet>,
}

/// The tier of one attempt.
#[derive(Clone)]
pub(super) struct Chosen {
    pub(super) tier: Arc<Tier>,
    index: usize,
    pub(super) cheap: Option<CheapTier>,
}

impl Tier {
    pub(super) fn name(&self) -> &str {
        self.account.tier.as_deref().unwrap_or(GATEWAY)
    }

    /// What keeps its sessions and pools apart from those of other tiers.
    pub(super) fn qualifier(&self) -> &str {
        Some(self.name())
            .filter(|name| *name != GATEWAY)
            .unwrap_or_default()
    }

    /// Whether its address and login can say all that the lease asks for.
    pub(super) fn can_express(&self, lease: &Lease) -> bool {
        let write = || {
            let mut login = Login::new(&self.gateway.account, "", lease)?;
            login.session = lease.get_ttl().map(|_| SessionId::new("", 0));
            self.gateway
                .write(&login, &self.gateway.endpoint(lease, 0)?)
        };
        write().is_ok()
    }

    /// Whether two requests with this lease can be given the same exit.
    pub(super) fn can_keep_exit(&self, lease: &Lease) -> bool {
        self.can_express(&lease.clone().named("any"))
    }

    pub(super) fn idle_expiry(&self) -> Duration {
        self.gateway.idle_expiry
    }
}

impl Chosen {
    pub(super) fn origin(&self) -> Origin {
        Origin {
            tier: self.tier.account.tier.clone(),
            cheap_tier: self.cheap.clone(),
            is_direct: self.tier.gateway.is_direct(),
        }
    }
}

impl Tiers {
    pub(super) fn new(
        gateway: &Gateway,
        cheaper: &[(String, Gateway)],
        fleet: Option<&Fleet>,
    ) -> Self {
        let on_cost = Cap::on_cost(gateway, fleet);
        let tier = |name: &str, gateway: &Gateway| {
            let name = (!cheaper.is_empty()).then(|| name.into());
            Arc::new(Tier {
                gateway: gateway.clone(),
                account: Account::new(gateway, name, fleet, on_cost.as_ref()),
            })
        };
        Self {
            cheaper: cheaper.iter().map(|(name, it)| tier(name, it)).collect(),
            dearest: tier(GATEWAY, gateway),
            standings: Arc::default(),
            fleet: fleet.cloned(),
        }
    }

    /// The same accounts and standings, under logins that may be written differently.
    pub(super) fn shared(&self, gateway: &Gateway, cheaper: &[(String, Gateway)]) -> Self {
        let share = |ours: &Tier, gateway: &Gateway| {
            Arc::new(Tier {
                gateway: gateway.clone(),
                account: ours.account.clone(),
            })
        };
        let pairs = self.cheaper.iter().zip(cheaper);
        Self {
            cheaper: pairs
                .map(|(ours, (_, gateway))| share(ours, gateway))
                .collect(),
            dearest: share(&self.dearest, gateway),
            standings: self.standings.clone(),
            fleet: self.fleet.clone(),
        }
    }

    pub(super) fn dearest(&self) -> &Arc<Tier> {
        &self.dearest
    }

    /// Chooses a request's tier.
    pub(super) fn choose<B>(
        &self,
        request: &Request<B>,
        attempt: &Attempt,
        (host, profile): (&Host, &ProfileValues),
        lease: &Lease,
    ) -> Result<Chosen, Error> {
        let chain = Chain::of(request);
        let facts = attempt.facts();
        // A session's pages cannot be compared with another exit's, and it must keep its tier.
        let needs_dearest =
            lease.get_session().is_some() || facts.is_question || profile.set_up.is_some();
        let own_via = self.index_of_via(host, profile)?;
        let via = own_via.or_else(|| chain.and_then(Chain::via_to_keep));
        let chosen = if let Some(exit) = request.extensions().get::<OnExit>() {
            exit.tier.clone()
        } else if let Some(run) = &lease.run {
            let kept = *run.tier.get_or_init(|| via.unwrap_or(self.cheaper.len()));
            if own_via.is_some_and(|index| index != kept) {
                return Err(Error::config(format!(
                    "a flow keeps its first step's tier, and the `via` for {host} names another"
                )));
            }
            self.fixed(kept)
        } else if let Some(index) = via {
            self.fixed(index)
        } else if needs_dearest {
            self.fixed(self.cheaper.len())
        } else {
            self.cheapest(attempt, host, lease, chain)?
        };
        if let Some(chain) = chain {
            chain.use_tier(chosen.index, own_via.is_some());
        }
        Ok(chosen)
    }

    fn index_of_via(&self, host: &Host, profile: &ProfileValues) -> Result<Option<usize>, Error> {
        let Some(name) = profile.via.as_deref() else {
            return Ok(None);
        };
        let mut all = self.cheaper.iter().chain([&self.dearest]);
        match all.position(|tier| tier.name() == name) {
            None => Err(Error::config(format!(
                "`via` for {host}: no tier is named {name:?}"
            ))),
            index => Ok(index),
        }
    }

    fn cheapest(
        &self,
        attempt: &Attempt,
        host: &Host,
        lease: &Lease,
        chain: Option<&Chain>,
    ) -> Result<Chosen, Error> {
        let facts = attempt.facts();
        self.check_last_trial(attempt, host);
        let can_try = facts.can_be_repeated && chain.is_none_or(Chain::can_change_exit);
        let lowest = chain.map_or(0, Chain::lowest_tier).max(facts.lowest_tier);
        let usable = self.cheaper.iter().enumerate().skip(lowest);
        for (index, tier) in usable.filter(|(_, tier)| tier.can_express(lease)) {
            match self.standing(host, tier).access(index, can_try) {
                Access::Granted(cheap, trial) => {
                    return Ok(self.granted(index, cheap, trial, attempt));
                }
                Access::Wait(turns) => {
                    return Err(Error::deferred("a cheaper tier is being tried", turns));
                }
                Access::Denied => {}
            }
        }
        Ok(self.fixed(self.cheaper.len()))
    }

    fn granted(
        &self,
        index: usize,
        cheap: CheapTier,
        trial: Option<Trial>,
        attempt: &Attempt,
    ) -> Chosen {
        let tier = cheap.clone();
        attempt.on_conclusion(move |verdict| tier.conclude(verdict, trial));
        Chosen {
            cheap: Some(cheap),
            ..self.fixed(index)
        }
    }

    /// If the attempt before was a trial that brought no page, this one shows whether that was honest.
    fn check_last_trial(&self, attempt: &Attempt, host: &Host) {
        let previous = attempt.facts().previous.clone();
        let Some(trial) = previous.filter(|it| it.scope == Scope::Request) else {
            return;
        };
        if let Some(tier) = trial.left_tier.and_then(|index| self.cheaper.get(index)) {
            let standing = self.standing(host, tier);
            attempt.on_conclusion(move |verdict| standing.hear_dearer(&trial, verdict));
        }
    }

    fn fixed(&self, index: usize) -> Chosen {
        Chosen {
            tier: self.cheaper.get(index).unwrap_or(&self.dearest).clone(),
            index,
            cheap: None,
        }
    }

    fn standing(&self, host: &Host, tier: &Tier) -> Arc<Standing> {
        let key = format!("{host}/{}", tier.name());
        let make = || {
            Standing::new(
                host,
                tier.name().into(),
                tier.account.clone(),
                self.fleet.clone(),
            )
        };
        self.standings
            .with(&key, Instant::now(), make, |it| it.clone())
    }
}

/// Checks the settings of a gateway and of its cheaper tiers.
pub(crate) fn check(gateway: &Gateway, cheaper: &[(String, Gateway)]) -> Result<(), String> {
    let needs_prices = gateway.plan.max_cost.is_some();
    let check_plan = |gateway: &Gateway| match gateway.plan.price_per_gigabyte {
        None if needs_prices => {
            Err("`max_cost` needs a `price_per_gigabyte` for each tier".to_owned())
        }
        _ => gateway.plan.check(),
    };
    check_plan(gateway)?;
    for (name, tier) in cheaper {
        let in_tier = |why: String| format!("the tier {name:?}: {why}");
        check_name(name).map_err(in_tier)?;
        check_plan(tier).map_err(in_tier)?;
        if tier.plan.max_cost.is_some() {
            return Err(in_tier(
                "`max_cost` covers all tiers, so set it on the gateway".to_owned(),
            ));
        }
    }
    Ok(())
}

pub(crate) fn check_name(name: &str) -> Result<(), String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    if name.is_empty() || name == GATEWAY || !name.chars().all(is_allowed) {
        return Err(format!(
            "its name must be letters, digits, `-` and `_`, and not {GATEWAY:?}"
        ));
    }
    Ok(())
}
