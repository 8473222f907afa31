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

/// How a pool's sessions are used.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) ttl: Duration,
    pub(crate) max_uses: u32,
    /// How long the gateway keeps an exit that is not used.
    pub(crate) idle_expiry: Duration,
}

/// How good a choice an idle session is, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    /// It was blocked, but the cause may have been the host's rate limit.
    Doubted,
    Untried,
    /// The site has served it.
    Proven,
}

pub(crate) struct Member {
    /// It is random, so no two workers share a session.
    pub(crate) name: String,
    pub(crate) id: SessionId,
    pub(crate) expires: Instant,
    pub(crate) exit: Arc<ExitState>,

    record: Mutex<Record>,
    /// How many sessions of its pool are proven.
    proven: Arc<AtomicUsize>,
}

struct Record {
    standing: Standing,
    uses: u32,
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

            record: Mutex::new(Record {
                standing: Standing::Untried,
                uses: 0,
            }),
            proven,
        })
    }

    /// Counts a request that is sent under it.
    pub(crate) fn count_use(&self) {
        let mut record = self.record.lock();
        record.uses = record.uses.saturating_add(1);
    }

    /// Whether the session still has the exit that it had.
    pub(super) fn is_alive(&self, limits: Limits, now: Instant) -> bool {
        let exit = &self.exit;
        !exit.has_ended() && !exit.closes_by(now) && exit.swap(limits.idle_expiry, now).is_none()
    }

    /// Returns `None` if it is not to be lent again.
    pub(super) fn standing(&self, limits: Limits, now: Instant) -> Option<Standing> {
        let record = self.record.lock();
        (record.uses < limits.max_uses && self.is_alive(limits, now)).then_some(record.standing)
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
