//! Lends the sessions of one pool, to one request at a time.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};

use super::member::{Limits, Member, Rank};
use crate::{
    store::{Entry, Retention},
    util::time::later,
};

/// The most idle sessions in one pool. Beyond that, the least recently used is dropped.
const MAX_IDLE: usize = 256;
/// The longest that a retry waits for a proven session to be returned. Few pages take longer.
const RETRY_PATIENCE: Duration = Duration::from_secs(2);
/// New sessions are counted over about this many seconds...
const TURNOVER_MEMORY: f64 = 10.0;
/// ...and the pool keeps enough warm sessions to last this many seconds.
const RESERVE_TIME: f64 = 4.0;

pub(crate) struct Pool {
    ttl: Duration,
    proven: Arc<AtomicUsize>,
    state: Mutex<State>,
}

struct State {
    /// The least recently used first.
    idle: Vec<Arc<Member>>,
    lent: usize,
    /// How many of those will soon have to be replaced.
    leaving: usize,
    /// An exponentially decaying count of sessions that have had their first request.
    turnover: f64,
    turnover_at: Instant,
    used: Instant,
    /// Retries that wait for a proven session.
    waiting: VecDeque<oneshot::Sender<Arc<Loan>>>,
}

/// A borrowed session. Dropping it returns the session to its pool.
pub(crate) struct Loan {
    pub(crate) member: Arc<Member>,
    pool: Arc<Pool>,
    limits: Limits,
    is_leaving: bool,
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
                leaving: 0,
                turnover: 0.0,
                turnover_at: now,
                used: now,
                waiting: VecDeque::new(),
            }),
        })
    }

    /// Lends the best idle session, or else a new one. It should last for `at_least`.
    pub(crate) fn lend(self: &Arc<Self>, limits: Limits, at_least: Duration) -> Arc<Loan> {
        let now = Instant::now();
        self.with_ranks(limits, now, |state, ranks| {
            let lasts = |at: &usize| !state.idle[*at].exit.closes_by(later(now, at_least));
            let best = (0..ranks.len()).filter(lasts).max_by_key(|at| ranks[*at]);
            let member = match best {
                Some(at) => state.idle.remove(at),
                None => Member::new(self.ttl, self.proven.clone(), now),
            };
            self.loan(state, member, limits, now)
        })
    }

    /// Whether it has proven sessions, and all of them are lent.
    pub(crate) fn has_proven_lent(&self, limits: Limits) -> bool {
        self.with_ranks(limits, Instant::now(), |_, ranks| {
            !ranks.contains(&Rank::Proven)
        }) && self.proven.load(Relaxed) > 0
    }

    /// Waits a little for the next proven session that is returned.
    pub(crate) async fn await_proven(self: Arc<Self>) -> Option<Arc<Loan>> {
        let (sender, receiver) = oneshot::channel();
        {
            let mut state = self.state.lock();
            state.waiting.retain(|sender| !sender.is_closed());
            state.waiting.push_back(sender);
        }
        tracing::trace!(target: "tower_egress", "a retry waits for a proven session");
        timeout(RETRY_PATIENCE, receiver).await.ok()?.ok()
    }

    /// Adds a session for a transport to warm, if one will soon be needed.
    pub(crate) fn recruit(&self, limits: Limits) -> Option<Arc<Member>> {
        let now = Instant::now();
        self.with_ranks(limits, now, |state, ranks| {
            let reserve = state.turnover_at(now) * RESERVE_TIME / TURNOVER_MEMORY;
            let wanted = (reserve.round() as usize + state.leaving).min(state.lent.max(1));
            let at_hand = ranks.iter().filter(|rank| **rank > Rank::Doubted).count();
            if at_hand >= wanted || state.idle.len() >= MAX_IDLE {
                return None;
            }
            let member = Member::new(self.ttl, self.proven.clone(), now);
            // Among equals, the one that has been dialling for longest is lent first.
            state.idle.insert(0, member.clone());
            Some(member)
        })
    }

    /// Calls `act` with the rank of each idle session, once those that have none are removed.
    fn with_ranks<R>(
        &self,
        limits: Limits,
        now: Instant,
        act: impl FnOnce(&mut State, &[Rank]) -> R,
    ) -> R {
        let mut state = self.state.lock();
        let mut ranks = Vec::new();
        let has_no_rank = |member: &mut Arc<Member>| {
            let rank = member.rank(limits, now);
            ranks.extend(rank);
            rank.is_none()
        };
        let removed: Vec<_> = state.idle.extract_if(.., has_no_rank).collect();
        let result = act(&mut state, &ranks);
        drop(state);
        for member in removed {
            dismiss(&member);
        }
        result
    }

    fn loan(
        self: &Arc<Self>,
        state: &mut State,
        member: Arc<Member>,
        limits: Limits,
        now: Instant,
    ) -> Arc<Loan> {
        let is_leaving = member.is_leaving(limits, now);
        state.lent += 1;
        state.leaving += usize::from(is_leaving);
        state.used = now;
        Arc::new(Loan {
            member,
            pool: self.clone(),
            limits,
            is_leaving,
        })
    }
}

impl State {
    fn turnover_at(&self, now: Instant) -> f64 {
        let age = now.saturating_duration_since(self.turnover_at);
        self.turnover * (-age.as_secs_f64() / TURNOVER_MEMORY).exp()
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

    /// Counts a request that is sent under it.
    pub(crate) fn count_use(&self) {
        if self.member.count_use() {
            let now = Instant::now();
            let mut state = self.pool.state.lock();
            state.turnover = state.turnover_at(now) + 1.0;
            state.turnover_at = now;
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let now = Instant::now();
        let member = self.member.clone();
        member.end_warmup();
        let rank = member.rank(self.limits, now);

        let mut state = self.pool.state.lock();
        state.lent -= 1;
        state.leaving -= usize::from(self.is_leaving);
        if rank == Some(Rank::Proven)
            && let Some(retry) = state.next_waiting()
        {
            let loan = self.pool.loan(&mut state, member, self.limits, now);
            drop(state);
            retry.send(loan).ok();
            return;
        }
        let dismissed = if rank.is_some() {
            state.idle.push(member);
            (state.idle.len() > MAX_IDLE).then(|| state.idle.remove(0))
        } else {
            Some(member)
        };
        drop(state);
        if let Some(member) = dismissed {
            dismiss(&member);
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
        loan.count_use();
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
        assert!(!pool.has_proven_lent(LIMITS));
    }

    #[tokio::test(start_paused = true)]
    async fn the_reserve_follows_the_turnover() {
        let limits = Limits {
            max_uses: 50,
            ..LIMITS
        };
        let pool = Pool::new(limits.ttl);
        let recruits = || std::iter::from_fn(|| pool.recruit(limits)).count();
        assert_eq!(recruits(), 0);
        let _lent = [(); 8].map(|()| send(&pool, &answer(200)));
        assert_eq!(recruits(), 3);
        advance(Duration::from_secs(30)).await;
        assert_eq!(recruits(), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_leaves_a_bounded_number_of_sessions() {
        let pool = Pool::new(LIMITS.ttl);
        drop([(); 1000].map(|()| send(&pool, &answer(200))));
        assert_eq!(pool.state.lock().idle.len(), MAX_IDLE);
        assert_eq!(pool.proven.load(Relaxed), MAX_IDLE);
    }
}
