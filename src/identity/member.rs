//! One session of a pool, and what its results have shown.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::exit_state::ExitState;
use crate::{Class, Party, Scope, SessionId, Verdict, util::time::later};

/// Nine in ten exits are set up within this time. One that takes longer has probably stalled.
const SETUP_TIME: Duration = Duration::from_secs(2);
/// A session's successor is warmed this long before it is needed.
const NOTICE: Duration = Duration::from_secs(3);

/// How a pool's sessions are used.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) ttl: Duration,
    pub(crate) max_uses: u32,
    /// How long the gateway keeps an exit that is not used.
    pub(crate) idle_expiry: Duration,
}

/// A tunnel that a transport opens before the session's first request. Dropping it closes the
/// tunnel.
pub(crate) trait Warmup: Send + Sync {
    fn progress(&self) -> Progress;
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "hyper"), allow(dead_code))]
pub(crate) enum Progress {
    Dialling,
    Ready,
    /// The dial has failed, or its tunnel has been closed.
    Lost,
}

/// How good a choice an idle session is, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Doubted,
    Dialling,
    Warm,
    Proven,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Untried,
    /// The site has served it.
    Proven,
    /// It was blocked, but the cause may have been the host's rate limit.
    Doubted,
}

pub(crate) struct Member {
    /// It is random, so no two workers share a session.
    pub(crate) name: String,
    pub(crate) id: SessionId,
    pub(crate) expires: Instant,
    pub(crate) exit: Arc<ExitState>,
    created: Instant,
    record: Mutex<Record>,
    /// How many sessions of its pool are proven.
    proven: Arc<AtomicUsize>,
}

struct Record {
    standing: Standing,
    uses: u32,
    warmup: Option<Box<dyn Warmup>>,
}

impl Member {
    pub(super) fn new(ttl: Duration, proven: Arc<AtomicUsize>, now: Instant) -> Arc<Self> {
        let name = format!("pool-{:032x}", fastrand::u128(..));
        let expires = later(now, ttl);
        Arc::new(Self {
            id: SessionId::new(&name, 0),
            name,
            expires,
            exit: ExitState::until(expires, ttl),
            created: now,
            record: Mutex::new(Record {
                standing: Standing::Untried,
                uses: 0,
                warmup: None,
            }),
            proven,
        })
    }

    #[cfg(feature = "hyper")]
    pub(crate) fn set_warmup(&self, warmup: impl Warmup + 'static) {
        self.record.lock().warmup = Some(Box::new(warmup));
    }

    /// Counts a request. Returns whether it is the first.
    pub(super) fn count_use(&self) -> bool {
        let mut record = self.record.lock();
        record.uses = record.uses.saturating_add(1);
        record.uses == 1
    }

    /// Releases the warm-up, once a request has taken its tunnel.
    pub(super) fn end_warmup(&self) {
        let mut record = self.record.lock();
        let is_used = record.uses > 0;
        let warmup = record.warmup.take_if(|_| is_used);
        drop(record);
        drop(warmup);
    }

    /// Whether the session still has the exit that it had.
    pub(super) fn is_alive(&self, limits: Limits, now: Instant) -> bool {
        let exit = &self.exit;
        !exit.has_ended() && !exit.closes_by(now) && exit.swap(limits.idle_expiry, now).is_none()
    }

    /// Returns `None` if it is not to be lent again.
    pub(super) fn rank(&self, limits: Limits, now: Instant) -> Option<Rank> {
        let record = self.record.lock();
        if record.uses >= limits.max_uses || !self.is_alive(limits, now) {
            return None;
        }
        let is_young = now < self.created + SETUP_TIME;
        match record.standing {
            Standing::Proven => Some(Rank::Proven),
            Standing::Doubted => Some(Rank::Doubted),
            Standing::Untried if record.uses > 0 => Some(Rank::Warm),
            Standing::Untried => match record.warmup.as_ref().map(|it| it.progress()) {
                Some(Progress::Ready) => Some(Rank::Warm),
                Some(Progress::Dialling) | None => is_young.then_some(Rank::Dialling),
                Some(Progress::Lost) => None,
            },
        }
    }

    /// Whether it is about to reach `max_uses` or its ttl, at the rate at which it has been used.
    pub(super) fn is_leaving(&self, limits: Limits, now: Instant) -> bool {
        let uses = self.record.lock().uses;
        let Some(gap) = (now - self.created).checked_div(uses) else {
            return false;
        };
        let uses_left = limits.max_uses.saturating_sub(uses);
        gap.saturating_mul(uses_left) <= NOTICE || self.exit.closes_by(now + NOTICE)
    }

    /// Whether it has yet to serve a page, while others of its pool have.
    pub(super) fn is_on_trial(&self) -> bool {
        self.record.lock().standing != Standing::Proven && self.proven.load(Relaxed) > 0
    }

    /// Records a verdict on the session. A replacement is cheap, so one failure retires it.
    pub(super) fn judge(&self, verdict: &Verdict) {
        let is_answer = verdict.party == Party::Site && verdict.status.is_some();
        match (verdict.scope, verdict.class) {
            (Scope::Exit | Scope::Connection, _) => self.retire(verdict),
            (Scope::Pace, Class::Identity) => self.set_standing(Standing::Doubted),
            (_, Class::Ok) => self.set_standing(Standing::Proven),
            (_, Class::Terminal) if is_answer => self.set_standing(Standing::Proven),
            _ => {}
        }
    }

    pub(super) fn retire(&self, why: &dyn std::fmt::Display) {
        if self.end() {
            self.id.announce_retirement(0, why);
        }
    }

    /// Takes the session out of use. Returns false if it already was.
    pub(super) fn end(&self) -> bool {
        let is_news = self.exit.end();
        self.set_standing(Standing::Untried);
        is_news
    }

    fn set_standing(&self, mut standing: Standing) {
        let mut record = self.record.lock();
        if self.exit.has_ended() {
            standing = Standing::Untried;
        }
        if record.standing == Standing::Proven {
            self.proven.fetch_sub(1, Relaxed);
        }
        if standing == Standing::Proven {
            self.proven.fetch_add(1, Relaxed);
        }
        record.standing = standing;
    }
}
