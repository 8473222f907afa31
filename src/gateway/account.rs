//! The state that all requests of one account share, and the queue for its connections.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use smol_str::SmolStr;
use tokio::{
    sync::{Notify, oneshot},
    task::JoinHandle,
    time::{Instant, sleep, timeout_at},
};

use super::{
    address::Gateway,
    cause::Cause,
    health::{Access, Failure, FailureAction, Health, Ticket},
    password::{Secret, same},
    queue::{Queue, WaiterId},
    spend::{Cap, Spend},
    status::{GatewayState, GatewayStatus},
    targets::{Needs, Target},
};
use crate::{Attempt, Error, Priority, Verdict, store::Fleet, util::time::FOREVER};

/// How long a request that waits for its host's slot may at first keep a permit that others want.
pub(crate) const FIRST_PATIENCE: Duration = Duration::from_secs(1);
/// How often idle connections are looked for, while requests wait for room. This leaves time for
/// the previous batch to close.
const RECLAIM_INTERVAL: Duration = Duration::from_millis(20);
/// After a request has waited this long for room, sessions in use close their connections too.
const RECLAIM_BUSY_AFTER: Duration = Duration::from_secs(2);

/// A transport that keeps connections between requests, and can close some to make room.
pub(crate) trait Reclaim: Send + Sync {
    /// Closes about `count` idle connections. If it has none and this is `urgent`, it releases some
    /// that are in use, which close when their requests end.
    fn reclaim(&self, count: usize, urgent: bool);
}

pub(crate) struct Account {
    pub(crate) spend: Spend,
    /// Its name, if it is one of several tiers.
    pub(crate) tier: Option<Arc<str>>,
    pub(super) gateway: Gateway,
    state: Mutex<State>,
    /// Wakes the task that serves the queue.
    changed: Notify,
}

struct State {
    health: Health,
    /// The seats that exist: connections that are open or being opened.
    held: usize,
    queue: Queue<Waiter>,
    /// The task that serves the queue. It ends when the queue is empty.
    server: Option<JoinHandle<()>>,
    keepers: Vec<Weak<dyn Reclaim>>,
    /// The latest failure that was attributed to the gateway.
    trouble: Option<Verdict>,
    /// The password of the latest refusal, if its source can change.
    refused_password: Option<Secret>,
    status: GatewayStatus,
}

struct Waiter {
    host: SmolStr,
    since: Instant,
    sender: oneshot::Sender<Result<Permit, Error>>,
}

/// A permit to use the gateway.
#[derive(Default)]
pub(crate) struct Permit {
    pub(super) dial: Option<Dial>,
    /// The connection that is opened under it shares this.
    #[cfg_attr(not(feature = "hyper"), expect(dead_code, reason = "it is only held"))]
    pub(super) seat: Option<Arc<Seat>>,
}

/// Room for one of the account's connections. Dropping it makes room for another.
pub(crate) struct Seat {
    account: Arc<Account>,
    /// The host that the queue counts it for.
    host: SmolStr,
}

/// A dial whose outcome has yet to be reported.
pub(super) struct Dial {
    account: Arc<Account>,
    /// `None` once it has been reported.
    ticket: Option<Ticket>,
    pub(super) began: Instant,
}

/// A place in the queue. Dropping it leaves the queue.
struct Waiting<'a> {
    account: &'a Account,
    host: SmolStr,
    id: WaiterId,
}

impl Account {
    pub(crate) fn new(
        gateway: &Gateway,
        tier: Option<Arc<str>>,
        fleet: Option<&Fleet>,
        on_cost: Option<&Cap>,
    ) -> Arc<Self> {
        let plan = &gateway.plan;
        let health = Health::new(plan.max_connections, plan.wait_for_gateway);
        let status = GatewayStatus::new(gateway.authority(), tier.clone(), plan.price_per_gigabyte);
        Arc::new(Self {
            spend: Spend::new(gateway, fleet, on_cost),
            tier,
            gateway: gateway.clone(),
            state: Mutex::new(State {
                health,
                held: 0,
                queue: Queue::default(),
                server: None,
                keepers: Vec::new(),
                trouble: None,
                refused_password: None,
                status,
            }),
            changed: Notify::new(),
        })
    }

    pub(crate) fn cost_of(&self, bytes: u64) -> Option<f64> {
        Some(bytes as f64 / 1e9 * self.gateway.plan.price_per_gigabyte?)
    }

    /// Waits for a permit. If it must wait, `attempt` leaves its host's slot to other requests.
    pub(crate) async fn acquire(
        self: &Arc<Self>,
        target: &Target,
        needs: Needs,
        attempt: Option<&Attempt>,
    ) -> Result<Permit, Error> {
        if let Some(permit) = self.try_admit(target, needs)? {
            return Ok(permit);
        }
        if let Some(attempt) = attempt {
            attempt.leave_slot();
        }
        let (sender, receiver) = oneshot::channel();
        let _waiting = self.join_queue(target, needs.priority, sender);
        // The sender is dropped unanswered only if the runtime is shutting down.
        let permit = receiver
            .await
            .map_err(|closed| Error::new(closed).unsent())??;
        self.spend.check()?;
        Ok(permit)
    }

    /// Waits until other requests want a permit, looking each time that `patience` has passed.
    pub(crate) async fn is_wanted(&self, patience: Duration) {
        loop {
            sleep(patience.min(FOREVER)).await;
            if !self.state.lock().queue.is_empty() {
                return;
            }
        }
    }

    /// Returns a permit if one is available without waiting.
    fn try_admit(self: &Arc<Self>, target: &Target, needs: Needs) -> Result<Option<Permit>, Error> {
        self.spend.check()?;
        let now = Instant::now();
        let mut state = self.lock_at(now);
        if needs.may_reuse {
            if !needs.plain {
                return Ok(Some(Permit::default()));
            }
            if !state.health.is_in_doubt() {
                let dial = Some(self.begin_dial(&mut state, 0, now));
                return Ok(Some(Permit { dial, seat: None }));
            }
        }
        // On `http://`, the gateway may have barred only some of the host's URLs.
        if !needs.plain
            && !needs.canary
            && let Some(refusal) = state.health.targets().fresh_refusal(target, now)
        {
            return Err(Error::barred(refusal.clone()).not_attempted());
        }
        match state.health.access(state.held, now) {
            Access::Open | Access::Probe if state.queue.is_empty() => {}
            Access::Probe | Access::Closed(_) | Access::Stopped if needs.canary => {}
            Access::Stopped => return Err(self.stop_error(&state).not_attempted()),
            _ => return Ok(None),
        }
        Ok(Some(self.grant_at_once(&mut state, target, now)))
    }

    /// Whether a request that has no slot yet may dial.
    #[cfg(feature = "hyper")]
    pub(super) fn has_room_for_spare(&self, target: &Target) -> bool {
        let now = Instant::now();
        self.has_room(&self.lock_at(now), target, false, now)
    }

    /// Returns a permit for a request's second dial, if the account has room to spare.
    #[cfg(feature = "hyper")]
    pub(super) fn try_admit_rival(self: &Arc<Self>, target: &Target) -> Option<Permit> {
        let now = Instant::now();
        let mut state = self.lock_at(now);
        let has_room = self.has_room(&state, target, true, now);
        has_room.then(|| self.grant_at_once(&mut state, target, now))
    }

    #[cfg(feature = "hyper")]
    fn has_room(&self, state: &State, target: &Target, is_rival: bool, now: Instant) -> bool {
        !self.spend.is_nearly_spent()
            && state.queue.is_empty()
            && state.health.allows_spare(target, state.held, is_rival, now)
    }

    fn join_queue(
        self: &Arc<Self>,
        target: &Target,
        priority: Priority,
        sender: oneshot::Sender<Result<Permit, Error>>,
    ) -> Waiting<'_> {
        let host = SmolStr::new(target.host.as_str());
        tracing::trace!(target: "tower_egress", %host, "waiting for the gateway");
        let waiter = Waiter {
            host: host.clone(),
            since: Instant::now(),
            sender,
        };
        let mut state = self.state.lock();
        let id = state.queue.push(&host, priority, waiter);
        if state.server.as_ref().is_none_or(JoinHandle::is_finished) {
            state.server = Some(tokio::spawn(self.clone().serve_queue()));
        }
        Waiting {
            account: self,
            host,
            id,
        }
    }

    /// Notes that a transport keeps connections, and will close them when asked.
    #[cfg(feature = "hyper")]
    pub(super) fn add_keeper(&self, keeper: Weak<dyn Reclaim>) {
        let keepers = &mut self.state.lock().keepers;
        keepers.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&keeper));
        keepers.push(keeper);
    }

    #[cfg(feature = "hyper")]
    pub(crate) fn has_worked(&self) -> bool {
        self.state.lock().health.has_worked()
    }

    /// The password that the gateway last refused, if its source can change.
    pub(crate) fn refused_password(&self) -> Option<Secret> {
        let state = self.state.lock();
        let is_refused = state.health.state() == GatewayState::Refused;
        state.refused_password.clone().filter(|_| is_refused)
    }

    /// Clears the account's refused state, if this password differs from the refused one.
    pub(crate) fn use_password(&self, password: &Secret) {
        let mut state = self.state.lock();
        let refused = &mut state.refused_password;
        if refused.take_if(|old| !same(old, password)).is_some() {
            state.health.on_new_password();
            self.unlock(state);
        }
    }

    /// Returns the status, and logs a change of state.
    pub(crate) fn status(&self) -> GatewayStatus {
        let mut guard = self.state.lock();
        let State { health, status, .. } = &mut *guard;
        let from = status.state;
        let state = if self.spend.is_spent() {
            GatewayState::Spent
        } else {
            health.state()
        };
        status.update(
            state,
            health.capacity().reported(),
            health.targets().barred(),
        );
        let status = status.clone();
        let trouble = (state != from).then(|| guard.trouble.clone());
        drop(guard);
        if let Some(trouble) = trouble {
            status.announce(from, trouble);
        }
        status
    }

    /// The error that ends requests while the account is refused, or the gateway stays down.
    pub(crate) fn stopped(&self) -> Error {
        self.stop_error(&self.state.lock())
    }

    /// Starts a dial that had no permit, so that its failure can be reported.
    pub(super) fn late_dial(self: &Arc<Self>) -> Dial {
        self.begin_dial(&mut self.state.lock(), 0, Instant::now())
    }

    /// Hands out permits, or errors, for as long as anyone waits.
    async fn serve_queue(self: Arc<Self>) {
        let mut next_reclaim = Instant::now();
        loop {
            let now = Instant::now();
            let until = match self.next_step(now) {
                Step::Answer(waiter, answer) => {
                    waiter.sender.send(answer).ok();
                    continue;
                }
                Step::Sleep(until) => until,
                Step::Reclaim { .. } if now < next_reclaim => next_reclaim,
                Step::Reclaim { count, since } => {
                    let keepers = self.state.lock().keepers.clone();
                    for keeper in keepers.iter().filter_map(Weak::upgrade) {
                        keeper.reclaim(count, now - since >= RECLAIM_BUSY_AFTER);
                    }
                    next_reclaim = now + RECLAIM_INTERVAL;
                    next_reclaim
                }
                Step::End => return,
            };
            timeout_at(until, self.changed.notified()).await.ok();
        }
    }

    fn next_step(self: &Arc<Self>, now: Instant) -> Step {
        let mut state = self.lock_at(now);
        let Some(since) = state.queue.peek().map(|waiter| waiter.since) else {
            state.server = None;
            return Step::End;
        };
        let access = state.health.access(state.held, now);
        let waiter = match access {
            Access::Open | Access::Stopped => state.queue.pop(),
            Access::Probe => state.queue.pop_in_rotation(),
            Access::Closed(until) => return Step::Sleep(until),
            Access::NoRoom(until) => {
                let count = (state.queue.len()).saturating_sub(state.health.capacity().lingering());
                if count == 0 || state.keepers.is_empty() {
                    return Step::Sleep(until.unwrap_or(now + FOREVER));
                }
                return Step::Reclaim { count, since };
            }
        };
        let Some(waiter) = waiter else {
            return Step::Sleep(now);
        };
        if access == Access::Stopped {
            state.queue.release(&waiter.host);
            return Step::Answer(waiter, Err(self.stop_error(&state).not_attempted()));
        }
        let permit = self.grant(&mut state, waiter.host.clone(), now);
        Step::Answer(waiter, Ok(permit))
    }

    fn grant_at_once(self: &Arc<Self>, state: &mut State, target: &Target, now: Instant) -> Permit {
        let host = SmolStr::new(target.host.as_str());
        state.queue.hold(&host);
        self.grant(state, host, now)
    }

    /// The permit must not be dropped before the lock is released.
    fn grant(self: &Arc<Self>, state: &mut State, host: SmolStr, now: Instant) -> Permit {
        state.held += 1;
        let dial = Some(self.begin_dial(state, state.held, now));
        let seat = Some(Arc::new(Seat {
            account: self.clone(),
            host,
        }));
        Permit { dial, seat }
    }

    fn begin_dial(self: &Arc<Self>, state: &mut State, load: usize, now: Instant) -> Dial {
        Dial {
            account: self.clone(),
            ticket: Some(state.health.begin(load, now)),
            began: now,
        }
    }

    fn stop_error(&self, state: &State) -> Error {
        let unknown = || Verdict::unreachable("the gateway is unavailable".to_owned());
        let trouble = state.trouble.clone().unwrap_or_else(unknown);
        let is_refused = state.health.state() == GatewayState::Refused;
        let waited = self.gateway.plan.wait_for_gateway;
        Error::gateway_stopped(trouble, (!is_refused).then_some(waited))
    }

    fn lock_at(&self, now: Instant) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.health.advance(now);
        state
    }

    /// Releases the lock after a change that may let a waiter go.
    fn unlock(&self, state: MutexGuard<'_, State>) {
        let has_waiters = !state.queue.is_empty();
        drop(state);
        if has_waiters {
            self.changed.notify_one();
        }
    }
}

/// What the task that serves the queue does next, with the lock released.
enum Step {
    Answer(Waiter, Result<Permit, Error>),
    Sleep(Instant),
    Reclaim { count: usize, since: Instant },
    End,
}

impl Dial {
    /// Reports that the gateway accepted the dial.
    pub(super) fn accepted(mut self, target: &Target) {
        let Some(ticket) = self.ticket.take() else {
            return;
        };
        let now = Instant::now();
        let mut state = self.account.lock_at(now);
        let demand = state.held + state.queue.len();
        state.health.on_accepted(ticket, target, demand, now);
        self.account.unlock(state);
    }

    /// Reports the dial's failure, under a `password` whose source can change.
    pub(super) fn failed(
        mut self,
        target: &Target,
        cause: Cause,
        verdict: &Verdict,
        password: Option<Secret>,
    ) -> FailureAction {
        let Some(ticket) = self.ticket.take() else {
            return FailureAction::Failed;
        };
        let now = Instant::now();
        let mut state = self.account.lock_at(now);
        let failure = Failure {
            cause,
            target,
            verdict,
            others: state.held.saturating_sub(1),
            has_waiters: !state.queue.is_empty(),
        };
        let was_barred = state.health.targets().is_faulty(target.key(cause));
        let action = state.health.on_failure(ticket, &failure, now);
        // The late failure of an older dial does not replace the reason why requests are being
        // stopped.
        let is_straggler = matches!(action, FailureAction::Failed | FailureAction::Barred);
        if !(is_straggler && state.health.is_in_doubt()) {
            state.trouble = Some(verdict.clone());
        }
        if action == FailureAction::Stop && cause.is_refusal() {
            state.refused_password = password;
        }
        self.account.unlock(state);

        let host = &target.host;
        tracing::debug!(target: "tower_egress", %host, ?cause, ?action, "a dial failed");
        if action == FailureAction::Barred && !was_barred {
            tracing::warn!(
                target: "tower_egress",
                event = "gateway_barred",
                %host,
                cause = %verdict,
                "the gateway bars a host or lease"
            );
        }
        action
    }
}

impl Drop for Dial {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            let mut state = self.account.state.lock();
            state.health.abandon(ticket);
            self.account.unlock(state);
        }
    }
}

#[cfg(feature = "hyper")]
impl Seat {
    pub(crate) fn account(&self) -> &Account {
        &self.account
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut state = self.account.state.lock();
        state.held -= 1;
        state.queue.release(&self.host);
        state.health.on_close(Instant::now());
        self.account.unlock(state);
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let waiter = self.account.state.lock().queue.remove(&self.host, self.id);
        if waiter.is_some() {
            self.account.changed.notify_one();
        }
    }
}
