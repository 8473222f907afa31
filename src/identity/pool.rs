//! Lends the sessions of one pool, to one request at a time.

use std::{
    cmp::Reverse,
    collections::VecDeque,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use http::Extensions;
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};

use super::exit_state::ExitState;
use crate::{
    Class, Party, Scope, SessionId, Verdict,
    store::{Entry, Retention},
    util::time::later,
};

/// The most idle sessions in one pool. Beyond that, the least recently used is dropped.
const MAX_IDLE: usize = 256;
/// The longest that a retry waits for a proven session to be returned. Few pages take longer.
const RETRY_PATIENCE: Duration = Duration::from_secs(2);
/// A session that was used this recently probably has its tunnel open.
const WARM_FOR: Duration = Duration::from_secs(15);

pub(crate) struct Pool {
    ttl: Duration,
    proven: Arc<AtomicUsize>,
    state: Mutex<State>,
}

struct State {
    /// The least recently used first.
    idle: Vec<Arc<Member>>,
    lent: usize,
    used: Instant,
    /// Retries that wait for a proven session.
    waiting: VecDeque<oneshot::Sender<Arc<Loan>>>,
}

/// A borrowed session. Dropping it returns the session to its pool.
pub(crate) struct Loan {
    pub(crate) member: Arc<Member>,
    pool: Arc<Pool>,
    pub(super) limits: Limits,
}

impl Pool {
    pub(crate) fn new(ttl: Duration) -> Arc<Self> {
        let now = Instant::now();
        Arc::new(Self {
            ttl,
            proven: Arc::default(),
            state: Mutex::new(State {
                idle: Vec::new(),
                lent: 0,
                used: now,
                waiting: VecDeque::new(),
            }),
        })
    }

    /// Lends the best idle session, or else a new one. It should last for `at_least`.
    pub(crate) fn lend(self: &Arc<Self>, limits: Limits, at_least: Duration) -> Arc<Loan> {
        let now = Instant::now();
        let mut state = self.state.lock();
        let best = state.take_best(limits, later(now, at_least), Standing::Doubted);
        let member = best.unwrap_or_else(|| Member::new(self.ttl, self.proven.clone(), now));
        self.loan(&mut state, member, limits)
    }

    /// Lends a session that has sent nothing. The others may have worn out together.
    pub(crate) fn lend_new(self: &Arc<Self>, limits: Limits) -> Arc<Loan> {
        let member = Member::new(self.ttl, self.proven.clone(), Instant::now());
        self.loan(&mut self.state.lock(), member, limits)
    }

    /// Lends a proven session, if the pool has any. If all are lent, it calls `on_wait`, and waits a
    /// little for the next that is returned.
    pub(crate) async fn lend_proven(
        self: Arc<Self>,
        limits: Limits,
        on_wait: impl FnOnce(),
    ) -> Option<Arc<Loan>> {
        let (sender, receiver) = oneshot::channel();
        {
            let mut state = self.state.lock();
            if let Some(member) = state.take_best(limits, Instant::now(), Standing::Proven) {
                return Some(self.loan(&mut state, member, limits));
            }
            if self.proven.load(Relaxed) == 0 {
                return None;
            }
            state.waiting.retain(|sender| !sender.is_closed());
            state.waiting.push_back(sender);
        }
        tracing::trace!(target: "tower_egress", "a retry waits for a proven session");
        on_wait();
        timeout(RETRY_PATIENCE, receiver).await.ok()?.ok()
    }

    fn loan(self: &Arc<Self>, state: &mut State, member: Arc<Member>, limits: Limits) -> Arc<Loan> {
        state.lent += 1;
        state.used = Instant::now();
        Arc::new(Loan {
            member,
            pool: self.clone(),
            limits,
        })
    }
}

impl State {
    /// Takes the best idle session that lasts `until` then, and is at least as good as `worst`. Equals
    /// that are warm take turns, which spreads the load over their addresses. If none is warm, it is
    /// the one that was used last, so a pool with little work keeps few tunnels.
    fn take_best(
        &mut self,
        limits: Limits,
        until: Instant,
        worst: Standing,
    ) -> Option<Arc<Member>> {
        let now = Instant::now();
        let is_spent = |member: &mut Arc<Member>| member.standing(limits, now).is_none();
        for member in self.idle.extract_if(.., is_spent) {
            dismiss(&member);
        }
        let lasting = self.idle.iter().enumerate();
        let lasting = lasting.filter(|(_, member)| !member.exit.closes_by(until));
        let ranked = lasting.map(|(at, member)| {
            let turn = member.is_warm(now).then_some(Reverse(at));
            (member.standing(limits, now), turn, at)
        });
        let (_, _, at) = ranked.max().filter(|(best, ..)| *best >= Some(worst))?;
        Some(self.idle.remove(at))
    }

    fn next_waiting(&mut self) -> Option<oneshot::Sender<Arc<Loan>>> {
        self.waiting.retain(|sender| !sender.is_closed());
        self.waiting.pop_front()
    }
}

impl Drop for State {
    fn drop(&mut self) {
        for member in &self.idle {
            member.end();
        }
    }
}

impl Loan {
    /// Whether its session still has the exit that it had.
    pub(crate) fn is_alive(&self) -> bool {
        self.member.is_alive(self.limits, Instant::now())
    }

    /// The session that a response came through, for a body that is to keep it until its end.
    pub(crate) fn of(extensions: &Extensions) -> Option<Arc<Self>> {
        extensions.get().and_then(Weak::upgrade)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let now = Instant::now();
        let member = self.member.clone();
        let standing = member.standing(self.limits, now);

        let mut state = self.pool.state.lock();
        state.lent -= 1;
        if standing == Some(Standing::Proven)
            && let Some(retry) = state.next_waiting()
        {
            let loan = self.pool.loan(&mut state, member, self.limits);
            drop(state);
            retry.send(loan).ok();
            return;
        }
        let dismissed = if standing.is_some() {
            state.idle.push(member);
            (state.idle.len() > MAX_IDLE).then(|| state.idle.remove(0))
        } else {
            Some(member)
        };
        drop(state);
        if let Some(member) = dismissed {
            dismiss(&member);
        }
        // Retries wait only while a proven session may be returned.
        if self.pool.proven.load(Relaxed) == 0 {
            self.pool.state.lock().waiting.clear();
        }
    }
}

fn dismiss(member: &Member) {
    if member.end() {
        tracing::debug!(target: "tower_egress", session = %member.id, "a session leaves its pool");
    }
}

impl Entry for Arc<Pool> {
    fn retention(&self, now: Instant) -> Retention {
        let state = self.state.lock();
        if state.lent > 0 {
            return Retention::Pinned;
        }
        if now >= later(state.used, self.ttl) {
            return Retention::Expired;
        }
        Retention::Evictable {
            troubled: false,
            used: state.used,
        }
    }
}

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
    /// Those that ended in a Transient failure.
    failures: u32,
    used: Instant,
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
                failures: 0,
                used: now,
            }),
            proven,
        })
    }

    /// Counts a request that is sent under it.
    pub(crate) fn count_use(&self) {
        let mut record = self.record.lock();
        record.uses = record.uses.saturating_add(1);
        record.used = Instant::now();
    }

    fn count_failure(&self) {
        let mut record = self.record.lock();
        record.failures = record.failures.saturating_add(1);
    }

    /// Its requests that the site may have counted against its address.
    pub(super) fn counted_uses(&self) -> u32 {
        let record = self.record.lock();
        record.uses.saturating_sub(record.failures)
    }

    fn is_warm(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.record.lock().used) < WARM_FOR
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
            (_, Class::Transient) => self.count_failure(),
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

#[cfg(test)]
mod tests {
    use http::HeaderMap;
    use tokio::time::advance;

    use super::*;
    use crate::{Scope, SessionId, Verdict};

    const LIMITS: Limits = Limits {
        ttl: Duration::from_secs(100),
        max_uses: 3,
        idle_expiry: Duration::MAX,
    };

    fn answer(status: u16) -> Verdict {
        Verdict::of_head(status.try_into().unwrap(), &HeaderMap::new())
    }

    fn send(pool: &Arc<Pool>, verdict: &Verdict) -> Arc<Loan> {
        let loan = pool.lend(LIMITS, Duration::ZERO);
        loan.member.count_use();
        loan.member.judge(verdict);
        loan
    }

    /// For each verdict after the first, whether its request had the session of the one before.
    fn reuse(verdicts: &[Verdict]) -> Vec<bool> {
        let pool = Pool::new(LIMITS.ttl);
        let ids = verdicts.iter().map(|it| send(&pool, it).member.id);
        let ids: Vec<SessionId> = ids.collect();
        ids.windows(2).map(|pair| pair[0] == pair[1]).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_session_is_replaced_when_it_is_blocked_fails_or_is_used_up() {
        assert_eq!(reuse(&[200; 4].map(answer)), [true, true, false]);
        assert_eq!(reuse(&[200, 403, 200].map(answer)), [true, false]);
        assert_eq!(reuse(&[429, 503, 200].map(answer)), [true, true]);
        assert_eq!(reuse(&[Verdict::transport("reset"), answer(200)]), [false]);
        let paced = answer(403).with_scope(Scope::Pace);
        assert_eq!(reuse(&[paced, answer(200)]), [true]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_proven_session_comes_first_until_its_ttl_is_near() {
        let pool = Pool::new(LIMITS.ttl);
        let loans = [503, 200, 429].map(|status| send(&pool, &answer(status)));
        let proven = loans[1].member.id;
        assert!(loans[0].member.is_on_trial() && !loans[1].member.is_on_trial());
        drop(loans);
        let next = |at_least| pool.lend(LIMITS, Duration::from_secs(at_least)).member.id;
        assert_ne!(next(95), proven);
        advance(Duration::from_secs(89)).await;
        assert_eq!(next(0), proven);
        advance(Duration::from_secs(1)).await;
        assert_ne!(next(0), proven);
        assert!(pool.clone().lend_proven(LIMITS, || ()).await.is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn warm_sessions_take_turns_and_a_pool_with_little_work_keeps_to_one() {
        for (gap, expected) in [(0, 3), (20, 1)] {
            let pool = Pool::new(LIMITS.ttl);
            drop([(); 3].map(|()| send(&pool, &answer(200))));
            let mut ids = Vec::new();
            for _ in 0..3 {
                advance(Duration::from_secs(gap)).await;
                ids.push(pool.lend(LIMITS, Duration::ZERO).member.id);
            }
            ids.dedup();
            assert_eq!(ids.len(), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_retry_stops_waiting_when_the_last_proven_session_is_retired() {
        let pool = Pool::new(LIMITS.ttl);
        let proven = send(&pool, &answer(200));
        let start = Instant::now();
        let block = move || proven.member.judge(&answer(403));
        assert!(pool.lend_proven(LIMITS, block).await.is_none());
        assert_eq!(start.elapsed(), Duration::ZERO);
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_leaves_a_bounded_number_of_sessions() {
        let pool = Pool::new(LIMITS.ttl);
        drop([(); 1000].map(|()| send(&pool, &answer(200))));
        assert_eq!(pool.state.lock().idle.len(), MAX_IDLE);
        assert_eq!(pool.proven.load(Relaxed), MAX_IDLE);
    }
}
