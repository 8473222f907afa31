//! Whether one host serves one of the cheaper tiers.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use super::{account::Account, status::GatewayState};
use crate::{
    Class, Party, Scope, Verdict,
    store::{Call, Entry, Fleet, KeyType, Reply, Retention, Script},
    util::{host::Host, time::later},
    verdict::{BY_STATUS, Defect, Disposition},
};

static SHARE: Script = Script::new(&[("tier:", KeyType::State)], include_str!("standing.lua"));

/// This many refusals in a row bar a tier that is on trial, and one that has served the host.
const TRIAL_STRIKES: u32 = 3;
const STRIKES: u32 = 5;
/// The time until a barred tier is tried again. It doubles each time that it fails.
const FIRST_BAR: Duration = Duration::from_secs(600);
const LONGEST_BAR: Duration = Duration::from_secs(6 * 3600);
/// How long a standing is remembered once it is no longer used or barred.
const MEMORY: Duration = Duration::from_secs(3600);
/// How often a worker asks what the fleet has learned.
const SYNC_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Standing {
    host: Host,
    tier: Arc<str>,
    account: Arc<Account>,
    fleet: Option<Fleet>,
    state: Mutex<State>,
}

struct State {
    stage: Stage,
    strikes: u32,
    next_bar: Duration,
    /// The request that is trying the tier holds this.
    trial: Weak<()>,
    /// Where requests wait for the first trial. It is closed when the stage changes.
    turns: Arc<Semaphore>,
    used: Instant,
    changed_at: Instant,
    next_sync: Instant,
    next_comparison: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Untried,
    /// It has been served.
    Open,
    /// It has been served the same page as the dearest tier.
    Compared,
    Barred {
        until: Instant,
    },
}

/// Whether a request may use a tier.
pub(crate) enum Access {
    Granted(CheapTier, Option<Trial>),
    /// Another request is trying it.
    Wait(Arc<Semaphore>),
    Denied,
}

/// No other request tries the tier while a clone of this exists.
#[derive(Clone)]
pub(crate) struct Trial(Arc<()>);

/// An attempt's tier, if a dearer one can take its place.
#[derive(Clone)]
pub(crate) struct CheapTier {
    standing: Arc<Standing>,
    /// Its place among the tiers, from the cheapest.
    index: usize,
    trial: Option<Weak<()>>,
}

impl Standing {
    pub(crate) fn new(
        host: &Host,
        tier: Arc<str>,
        account: Arc<Account>,
        fleet: Option<Fleet>,
    ) -> Arc<Self> {
        let now = Instant::now();
        let state = State {
            stage: Stage::Untried,
            strikes: 0,
            next_bar: FIRST_BAR,
            trial: Weak::new(),
            turns: Arc::new(Semaphore::new(1)),
            used: now,
            changed_at: now,
            next_sync: now,
            next_comparison: now,
        };
        Arc::new(Self {
            host: host.clone(),
            tier,
            account,
            fleet,
            state: Mutex::new(state),
        })
    }

    /// `can_try` says that the request could be sent again, if it fails here.
    pub(crate) fn access(self: &Arc<Self>, index: usize, can_try: bool) -> Access {
        self.sync();
        let now = Instant::now();
        let mut state = self.state.lock();
        state.used = now;
        let is_being_tried = state.trial.strong_count() > 0;
        let trial = match state.stage {
            Stage::Open | Stage::Compared => None,
            _ if !can_try => return Access::Denied,
            Stage::Untried if is_being_tried => return Access::Wait(state.turns.clone()),
            Stage::Barred { until } if is_being_tried || now < until => return Access::Denied,
            Stage::Untried | Stage::Barred { .. } => Some(Arc::new(())),
        };
        let weak = trial.as_ref().map(Arc::downgrade);
        state.trial = weak.clone().unwrap_or_default();
        let tier = CheapTier {
            standing: self.clone(),
            index,
            trial: weak,
        };
        Access::Granted(tier, trial.map(Trial))
    }

    /// The tier's answer had no page, and a dearer tier has now given `dearer` for the same URL.
    pub(crate) fn hear_dearer(&self, cheap: &Verdict, dearer: &Verdict) {
        if dearer.party == Party::Site && dearer.status == cheap.status {
            self.open(Stage::Open);
        } else if dearer.class == Class::Ok {
            self.bar("its status was not that of a dearer tier");
        }
    }

    pub(crate) fn bar(&self, cause: &str) {
        let mut state = self.state.lock();
        let now = Instant::now();
        if matches!(state.stage, Stage::Barred { until } if now < until) {
            return;
        }
        let length = state.next_bar;
        state.next_bar = (2 * length).min(LONGEST_BAR);
        let until = later(now, length);
        state.enter(Stage::Barred { until });
        drop(state);
        self.publish("barred", length);
        let (host, tier) = (&self.host, &*self.tier);
        tracing::info!(target: "tower_egress", event = "tier_barred", %host, tier, cause, "the host moves to a dearer tier");
    }

    fn open(&self, stage: Stage) {
        let mut state = self.state.lock();
        let is_barred = matches!(state.stage, Stage::Barred { until } if Instant::now() < until);
        if is_barred || state.stage == stage || state.stage == Stage::Compared {
            return;
        }
        let was_open = state.stage == Stage::Open;
        state.strikes = 0;
        state.enter(stage);
        drop(state);
        let name = if stage == Stage::Compared {
            "compared"
        } else {
            "open"
        };
        self.publish(name, Duration::ZERO);
        if !was_open {
            let (host, tier) = (&self.host, &*self.tier);
            tracing::info!(target: "tower_egress", event = "tier_opened", %host, tier, "the host serves a cheaper tier");
        }
    }

    fn call(&self) -> Call {
        SHARE.call(self.host.as_str()).qualified(&self.tier)
    }

    fn publish(&self, stage: &str, barred_for: Duration) {
        if let Some(fleet) = &self.fleet {
            let call = (self.call().arg("stage", stage))
                .arg("barred_for", barred_for.as_secs())
                .arg("lifetime", MEMORY.as_secs());
            fleet.post(call, None, drop);
        }
    }

    /// Asks in the background, so that no request waits for Redis.
    fn sync(self: &Arc<Self>) {
        let Some(fleet) = &self.fleet else { return };
        let asked_at = Instant::now();
        let mut state = self.state.lock();
        if asked_at < state.next_sync {
            return;
        }
        state.next_sync = asked_at + SYNC_INTERVAL;
        drop(state);
        let standing = self.clone();
        fleet.post(self.call(), None, move |reply| {
            standing.adopt(&reply, asked_at)
        });
    }

    fn adopt(&self, reply: &Reply, asked_at: Instant) {
        let until = later(Instant::now(), reply.span("barred_for"));
        let stage = match reply.text("stage") {
            "barred" => Stage::Barred { until },
            "open" => Stage::Open,
            "compared" => Stage::Compared,
            _ => return,
        };
        let mut state = self.state.lock();
        // What this worker has learned since it asked is newer.
        if state.changed_at <= asked_at && state.stage != stage {
            state.enter(stage);
        }
    }
}

impl State {
    fn enter(&mut self, stage: Stage) {
        self.stage = stage;
        self.changed_at = Instant::now();
        self.turns.close();
    }
}

impl Entry for Arc<Standing> {
    fn retention(&self, now: Instant) -> Retention {
        let state = self.state.lock();
        let (troubled, kept_from) = match state.stage {
            Stage::Barred { until } => (true, until),
            _ => (false, state.used),
        };
        if now >= later(kept_from.max(state.used), MEMORY) {
            return Retention::Expired;
        }
        let used = state.used;
        Retention::Evictable { troubled, used }
    }
}

impl CheapTier {
    /// Sends the request to a dearer tier at no cost, if this one was refused, or if its trial has
    /// brought no page. Neither says anything about the host's pace or health.
    pub(crate) fn label(&self, verdict: &mut Verdict) {
        let is_trial = self.trial.is_some();
        let status = verdict.status.map_or(0, u16::from);
        let has_no_page = verdict.party == Party::Site
            && verdict.rule == BY_STATUS
            && (verdict.class == Class::Terminal || matches!(status, 300..=303 | 305..400));
        if is_trial && has_no_page {
            verdict.class = Class::Transient;
            verdict.scope = Scope::Request;
        } else if !self.is_refusal(verdict)
            || (!is_trial && verdict.defect == Some(Defect::TimedOut))
        {
            return;
        }
        self.pass_on(verdict);
    }

    /// Has the next attempt use a dearer tier.
    pub(crate) fn pass_on(&self, verdict: &mut Verdict) {
        verdict.disposition = Disposition::Refetch;
        verdict.on_trial = true;
        verdict.left_tier = Some(self.index);
    }

    /// Counts the final verdict on an attempt, and ends its trial.
    pub(crate) fn conclude(&self, verdict: &Verdict, trial: Option<Trial>) {
        let standing = &self.standing;
        if verdict.class == Class::Ok {
            standing.state.lock().strikes = 0;
            // If its page is being compared, that decides.
            if trial.is_some_and(|Trial(trial)| Arc::strong_count(&trial) == 1) {
                standing.open(Stage::Open);
            }
        } else if self.is_refusal(verdict) {
            let mut state = standing.state.lock();
            state.strikes = state.strikes.saturating_add(1);
            let is_due = match (&trial, state.stage) {
                (None, _) => state.strikes >= STRIKES,
                (_, Stage::Untried) if verdict.defect != Some(Defect::TimedOut) => {
                    state.strikes >= TRIAL_STRIKES
                }
                _ => true,
            };
            drop(state);
            if is_due {
                standing.bar(&verdict.to_string());
            }
        }
    }

    pub(crate) fn needs_comparison(&self) -> bool {
        let state = self.standing.state.lock();
        state.stage != Stage::Compared && Instant::now() >= state.next_comparison
    }

    /// The dearest tier has given no answer, so the tier is used unchecked for a while.
    pub(crate) fn postpone_comparison(&self) {
        self.standing.state.lock().next_comparison = later(Instant::now(), FIRST_BAR);
        self.standing.open(Stage::Open);
    }

    /// Whether it is a block, or a failure of the connection that the site may have caused. While the
    /// gateway has no exit for anyone, its failures on a host that it has served are an outage.
    fn is_refusal(&self, verdict: &Verdict) -> bool {
        let is_outage = self.trial.is_none()
            && verdict.party == Party::Gateway
            && self.standing.account.status().state() == GatewayState::NoExits;
        let is_broken = verdict.class == Class::Transient
            && matches!(verdict.scope, Scope::Exit | Scope::Connection);
        verdict.is_attempt() && !is_outage && (verdict.class == Class::Identity || is_broken)
    }

    /// Keeps the attempt's trial going, if it has one.
    pub(crate) fn trial(&self) -> Option<Trial> {
        self.trial.as_ref()?.upgrade().map(Trial)
    }

    /// The dearest tier has been shown the same page.
    pub(crate) fn confirm(&self) {
        self.standing.open(Stage::Compared);
    }

    pub(crate) fn bar(&self, cause: &str) {
        self.standing.bar(cause);
    }
}
