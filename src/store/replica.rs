//! A state machine that a fleet shares by compare-and-set.
//!
//! A worker applies each event to its own copy at once, and logs it. In the background, it *offers*
//! that copy to Redis: it writes it only if the stored state is the one that it last saw. If
//! another worker has written since, it takes the newer state, applies its log again, and makes
//! another offer.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use super::{Call, Fleet, Stored};

/// How long events are collected before they are shared. Each batch adds up to 50% jitter.
const BATCH_TIME: Duration = Duration::from_millis(250);
/// This many events are worth sharing, even if none of them is by itself.
const BATCH_SIZE: usize = 16;
/// A worker that cannot write keeps this many events, and shares none of those that follow.
const MAX_PENDING: usize = 10_000;
/// The first offer of a round is usually out of date, and fetches the state for the second.
const OFFERS_PER_ROUND: u32 = 2;
/// The longest wait after a round that was lost to other workers.
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// How many rounds [`flush`] waits for.
const MAX_FLUSH_ROUNDS: u32 = 20;

/// The script of an offer that writes one key, and does nothing else.
pub(crate) const OFFER: &str = "compare_and_set(KEYS[1]) return REPLY";

/// A pure function of events, so that applying them again produces the same result.
pub(crate) trait Machine: Default + Stored {
    type Event;
    type Settings;
    /// What the worker that saw the event should know.
    type Effect;

    fn apply(&mut self, event: &Self::Event, settings: &Self::Settings) -> Self::Effect;
}

/// A handle to one replica, wherever its layer keeps it.
pub(crate) trait Shared: Clone + Send + Sync + 'static {
    type Machine: Machine;

    fn fleet(&self) -> Option<&Fleet>;

    /// Calls `act` under the replica's lock. Returns `None` if the replica has been evicted.
    fn with_replica<R>(
        &self,
        act: impl FnOnce(&mut Replica<Self::Machine>, &<Self::Machine as Machine>::Settings) -> R,
    ) -> Option<R>;

    /// The call that would write `state`. Its script uses the prelude's `compare_and_set`.
    fn offer(&self, state: &Self::Machine, fleet: &Fleet) -> Call;

    /// Is called outside the lock, each time that Redis has answered.
    fn synced(&self) {}
}

/// How soon the fleet should receive an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    Now,
    /// With the next batch, which it starts.
    Soon,
    /// With the next batch, whenever there is one.
    Later,
}

/// A worker's copy of a machine. With no fleet, it is just the machine.
pub(crate) struct Replica<M: Machine> {
    state: M,
    log: Option<Box<Log<M::Event>>>,
}

impl<M: Machine> Default for Replica<M> {
    fn default() -> Self {
        Self {
            state: M::default(),
            log: None,
        }
    }
}

struct Log<E> {
    /// What Redis held when it last answered. Empty if it held nothing.
    stored: Vec<u8>,
    synced_at: Option<Instant>,
    /// When an offer last failed.
    failed_at: Option<Instant>,
    /// The events that `stored` does not include.
    pending: Vec<E>,
    task: Option<Task>,
}

/// The way to reach the task that is sharing a replica.
#[derive(Default)]
struct Task {
    hurry: Arc<Notify>,
    backing_off: bool,
    /// Each is notified when Redis next answers.
    readers: Vec<oneshot::Sender<()>>,
}

impl<M: Machine> Replica<M> {
    pub(crate) fn state(&self) -> &M {
        &self.state
    }

    /// Applies an event. With a fleet, call [`share`] once the lock is released.
    pub(crate) fn apply(
        &mut self,
        event: M::Event,
        settings: &M::Settings,
        fleet: Option<&Fleet>,
    ) -> M::Effect {
        let effect = self.state.apply(&event, settings);
        if fleet.is_some() {
            let pending = &mut self.log().pending;
            if pending.len() < MAX_PENDING {
                pending.push(event);
            }
        }
        effect
    }

    /// Forgets this worker's copy, unless it is being shared.
    pub(crate) fn reset(&mut self) {
        if !self.is_busy() {
            *self = Self::default();
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.log.is_some()
    }

    /// Whether a task is sharing it, so that it must not be evicted.
    pub(crate) fn is_busy(&self) -> bool {
        self.log.as_ref().is_some_and(|log| log.task.is_some())
    }

    /// The events that Redis does not have yet.
    pub(crate) fn pending(&self) -> &[M::Event] {
        self.log.as_ref().map_or(&[], |log| &log.pending)
    }

    /// Whether Redis has answered within the time of a batch.
    pub(crate) fn is_fresh(&self) -> bool {
        let synced_at = self.log.as_ref().and_then(|log| log.synced_at);
        synced_at.is_some_and(|at| at.elapsed() < BATCH_TIME)
    }

    /// Whether it may be out of date, and [`refresh`] is likely to help.
    pub(crate) fn needs_refresh(&self) -> bool {
        let failed_at = self.log.as_ref().and_then(|log| log.failed_at);
        !self.is_fresh() && failed_at.is_none_or(|at| at.elapsed() >= BATCH_TIME)
    }

    fn log(&mut self) -> &mut Log<M::Event> {
        self.log.get_or_insert_with(|| {
            Box::new(Log {
                stored: Vec::new(),
                synced_at: None,
                failed_at: None,
                pending: Vec::new(),
                task: None,
            })
        })
    }

    /// Takes the fleet's state, and applies to it the events that it lacks.
    fn rebase(&mut self, mut state: M, stored: Vec<u8>, settings: &M::Settings) {
        let log = self.log();
        log.stored = stored;
        for event in &log.pending {
            state.apply(event, settings);
        }
        self.state = state;
    }
}

/// Shares the replica's pending events in the background.
pub(crate) fn share(shared: &impl Shared, urgency: Urgency) {
    request(shared, urgency, None);
}

/// Waits until the replica has been refreshed from Redis. Returns false if Redis is unavailable.
pub(crate) async fn refresh(shared: &impl Shared) -> bool {
    let (reader, answered) = oneshot::channel();
    request(shared, Urgency::Now, Some(reader));
    answered.await.is_ok()
}

/// Waits until Redis has the replica's pending events, or cannot take them.
pub(crate) async fn flush(shared: &impl Shared) {
    for _ in 0..MAX_FLUSH_ROUNDS {
        let pending = shared.with_replica(|replica, _| !replica.pending().is_empty());
        if pending != Some(true) || !refresh(shared).await {
            return;
        }
    }
}

fn request(shared: &impl Shared, urgency: Urgency, reader: Option<oneshot::Sender<()>>) {
    let Some(fleet) = shared.fleet() else {
        return;
    };
    let started = shared.with_replica(|replica, _| {
        let log = replica.log();
        if urgency == Urgency::Later && log.pending.len() < BATCH_SIZE {
            return None;
        }
        let is_new = log.task.is_none();
        let task = log.task.get_or_insert_default();
        if reader.is_some() || (urgency == Urgency::Now && !task.backing_off) {
            task.hurry.notify_one();
        }
        task.readers.extend(reader);
        is_new.then(|| task.hurry.clone())
    });
    if let Some(Some(hurry)) = started {
        fleet.background(keep_sharing(shared.clone(), fleet.clone(), hurry));
    }
}

/// The outcome of an offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Accepted,
    /// Another worker wrote first.
    Conflict,
    Unavailable,
}

/// Shares batch after batch, until nothing is pending.
async fn keep_sharing(shared: impl Shared, fleet: Fleet, hurry: Arc<Notify>) {
    let batch_time = || BATCH_TIME.mul_f64(1.0 + fastrand::f64() / 2.0);
    let mut backoff = Duration::ZERO;
    fleet.collect_batch(batch_time(), &hurry).await;
    loop {
        let began = Instant::now();
        let lost = round(&shared, &fleet).await == Outcome::Conflict;
        let goes_on = shared.with_replica(|replica, _| {
            let log = replica.log();
            log.task
                .take_if(|task| task.readers.is_empty() && log.pending.is_empty());
            let task = log.task.as_mut()?;
            task.backing_off = lost;
            Some(())
        });
        if goes_on.flatten().is_none() {
            return;
        }
        if lost {
            backoff = (2 * backoff.max(began.elapsed())).min(MAX_BACKOFF);
            tracing::trace!(target: "tower_egress", ?backoff, "other workers wrote first");
            let wait = backoff.mul_f64(fastrand::f64());
            tokio::time::timeout(wait, hurry.notified()).await.ok();
        } else {
            backoff = Duration::ZERO;
            fleet.collect_batch(batch_time(), &hurry).await;
        }
    }
}

async fn round(shared: &impl Shared, fleet: &Fleet) -> Outcome {
    for _ in 0..OFFERS_PER_ROUND {
        let outcome = offer(shared, fleet).await;
        if outcome != Outcome::Conflict {
            return outcome;
        }
    }
    Outcome::Conflict
}

async fn offer(shared: &impl Shared, fleet: &Fleet) -> Outcome {
    let prepared = shared.with_replica(|replica, _| {
        let mut call = shared.offer(&replica.state, fleet);
        let offered = replica.state.encode();
        let log = replica.log();
        call = call.bytes("expected", log.stored.clone());
        if !log.pending.is_empty() {
            call = call.bytes("state", offered.clone());
        }
        let readers = log.task.as_mut().map(|task| task.readers.split_off(0));
        (call, offered, log.pending.len(), readers)
    });
    let Some((call, offered, count, readers)) = prepared else {
        return Outcome::Unavailable;
    };
    let Some(reply) = fleet.run(call).await else {
        // The worker continues with its own copy, which is replaced by the fleet's when Redis is
        // back.
        shared.with_replica(|replica, _| {
            let log = replica.log();
            log.pending.clear();
            log.failed_at = Some(Instant::now());
        });
        return Outcome::Unavailable;
    };

    let newer = reply
        .bytes("state")
        .map(|stored| (decode(stored), stored.to_vec()));
    let outcome = match newer {
        Some(_) if count > 0 => Outcome::Conflict,
        _ => Outcome::Accepted,
    };
    shared.with_replica(|replica, settings| {
        replica.log().synced_at = Some(Instant::now());
        if let Some((state, stored)) = newer {
            replica.rebase(state, stored, settings);
        } else if count > 0 {
            let log = replica.log();
            log.stored = offered;
            log.pending.drain(..count.min(log.pending.len()));
        }
    });
    shared.synced();
    for reader in readers.into_iter().flatten() {
        // A reader may have stopped waiting.
        reader.send(()).ok();
    }
    outcome
}

/// A key that is missing or damaged starts from the default state, and the next write replaces it.
fn decode<M: Machine>(stored: &[u8]) -> M {
    if stored.is_empty() {
        return M::default();
    }
    M::decode(stored).unwrap_or_else(|cause| {
        let event = "store_key_reset";
        tracing::warn!(target: "tower_egress", event, cause, "reset a key that cannot be read");
        M::default()
    })
}
