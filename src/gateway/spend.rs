//! The account's billed bytes, and the cap on them.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::address::Gateway;
use crate::{
    Error, ErrorKind, SessionId,
    store::{Census, Fleet, KeyType, Script},
};

static ADD: Script = Script::new(&[("spend", KeyType::State)], include_str!("spend.lua"));

/// A worker reports at once when it has spent this part of the cap...
const STEPS: u64 = 100;
/// ...or this many bytes, if that is less.
const MAX_STEP: u64 = 1_000_000;
/// Smaller amounts are reported after this long.
const BATCH_TIME: Duration = Duration::from_millis(100);
/// A report that Redis did not take is made again after this long.
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// A worker that has not read the total for this long asks for it before it sends anything.
const STALE_AFTER: Duration = Duration::from_secs(1);
/// How long the fleet's count lasts after it was last added to.
const LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// How long a worker counts as spending after it last added to the count.
const PRESENCE: Duration = Duration::from_secs(60);

/// Without a cap, nothing is counted.
pub(crate) struct Spend(Option<Arc<Counter>>);

struct Counter {
    max_bytes: u64,
    /// What this process has spent.
    ours: AtomicU64,
    /// The rest of the fleet's spend, as last read.
    theirs: AtomicU64,
    shared: Option<Shared>,
}

struct Shared {
    fleet: Fleet,
    tag: String,
    /// This counter's name among those that add to the fleet's count.
    name: String,
    census: Mutex<Census>,
    /// The most that `ours` may reach while Redis is lost: what had been reported when the total was
    /// last read, and an equal share of what was left.
    ceiling: AtomicU64,
    /// The part of `ours` that the fleet's count includes.
    reported: AtomicU64,
    is_reporting: AtomicBool,
    /// A report has failed, and a task will start another.
    is_retrying: AtomicBool,
    hurry: Notify,
    heard_at: Mutex<Option<Instant>>,
}

impl Spend {
    pub(super) fn new(gateway: &Gateway, fleet: Option<Fleet>) -> Self {
        let shared = fleet.map(|fleet| {
            // A session's id is a hash that is the same in every process and release.
            let account = format!("{}@{}", gateway.account, gateway.authority());
            Shared {
                fleet,
                tag: format!("account:{}", SessionId::new(&account, 0)),
                name: format!("w{:016x}", fastrand::u64(..)),
                census: Mutex::default(),
                ceiling: AtomicU64::new(u64::MAX),
                reported: AtomicU64::new(0),
                is_reporting: AtomicBool::new(false),
                is_retrying: AtomicBool::new(false),
                hurry: Notify::new(),
                heard_at: Mutex::new(None),
            }
        });
        Self(gateway.plan.max_bytes.map(|max_bytes| {
            Arc::new(Counter {
                max_bytes,
                ours: AtomicU64::new(0),
                theirs: AtomicU64::new(0),
                shared,
            })
        }))
    }

    pub(crate) fn is_capped(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.0.as_ref().is_some_and(|counter| counter.is_spent())
    }

    /// Whether a tunnel that is dialled now might never be used, since the cap would come first.
    #[cfg(feature = "hyper")]
    pub(super) fn is_nearly_spent(&self) -> bool {
        /// A few dozen pages, and their handshakes.
        const MARGIN: u64 = 2_000_000;
        self.0.as_ref().is_some_and(|it| it.left() <= MARGIN)
    }

    pub(crate) fn add(&self, bytes: u64) {
        let Some(counter) = &self.0 else { return };
        let add = |ours: u64| Some(ours.saturating_add(bytes));
        let (Ok(before) | Err(before)) = counter.ours.fetch_update(SeqCst, SeqCst, add);
        let Some(shared) = &counter.shared else {
            return;
        };
        let step = (counter.max_bytes / STEPS).clamp(1, MAX_STEP);
        if before / step != before.saturating_add(bytes) / step {
            shared.hurry.notify_one();
        }
        counter.start_reporting();
    }

    /// Asks what the fleet has spent, unless that was read a moment ago.
    pub(crate) async fn sync(&self) -> Result<(), Error> {
        let Some((counter, shared)) = self.out_of_date() else {
            return Ok(());
        };
        if counter.exchange(shared, 0).await {
            return Ok(());
        }
        shared.fleet.allow_fallback()
    }

    /// Fails once the cap has been reached, or this worker's share of it while Redis is lost.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let Some(counter) = self.0.as_ref().filter(|counter| counter.is_spent()) else {
            return Ok(());
        };
        let max_bytes = counter.max_bytes;
        let why = match counter.left_of_cap() {
            0 => format!("the spending cap is reached: `max_bytes` is {max_bytes}"),
            _ => format!(
                "Redis is unavailable, and this worker has spent its share of what was left of \
                 the spending cap: `max_bytes` is {max_bytes}"
            ),
        };
        Err(Error::local(ErrorKind::Gateway, why))
    }

    /// As [`check`](Self::check), for a request that may have been sent.
    pub(crate) fn check_under_way(&self) -> Result<(), Error> {
        self.check().map_err(|mut error| {
            error.verdict_mut().sent = true;
            error
        })
    }

    fn out_of_date(&self) -> Option<(&Counter, &Shared)> {
        let counter = self.0.as_deref().filter(|counter| !counter.is_spent())?;
        let shared = counter.shared.as_ref()?;
        let heard_at = *shared.heard_at.lock();
        let is_stale = heard_at.is_none_or(|at| at.elapsed() >= STALE_AFTER);
        is_stale.then_some((counter, shared))
    }
}

impl Counter {
    fn is_spent(&self) -> bool {
        self.left() == 0
    }

    /// What this process may still spend.
    fn left(&self) -> u64 {
        let Some(shared) = self.shared.as_ref().filter(|it| !it.fleet.is_connected()) else {
            return self.left_of_cap();
        };
        let ceiling = shared.ceiling.load(SeqCst);
        let left_of_share = ceiling.saturating_sub(self.ours.load(SeqCst));
        left_of_share.min(self.left_of_cap())
    }

    fn left_of_cap(&self) -> u64 {
        let spent = (self.ours.load(SeqCst)).saturating_add(self.theirs.load(SeqCst));
        self.max_bytes.saturating_sub(spent)
    }

    fn start_reporting(self: &Arc<Self>) {
        if let Some(shared) = &self.shared
            && !shared.is_reporting.swap(true, SeqCst)
        {
            shared.fleet.background(self.clone().report());
        }
    }

    /// Starts reporting again after a failure. `flush` does not wait for this, since an outage can
    /// be long.
    async fn report_later(counter: Weak<Self>) {
        tokio::time::sleep(RETRY_AFTER).await;
        if let Some(counter) = counter.upgrade()
            && let Some(shared) = &counter.shared
        {
            shared.is_retrying.store(false, SeqCst);
            counter.start_reporting();
        }
    }

    /// Reports in batches, until nothing is left to report or Redis fails.
    async fn report(self: Arc<Self>) {
        let Some(shared) = &self.shared else { return };
        let unreported = || self.ours.load(SeqCst) - shared.reported.load(SeqCst);
        loop {
            shared.fleet.collect_batch(BATCH_TIME, &shared.hurry).await;
            let is_delivered = self.exchange(shared, unreported()).await;
            shared.is_reporting.store(false, SeqCst);
            if !is_delivered && !shared.is_retrying.swap(true, SeqCst) {
                tokio::spawn(Self::report_later(Arc::downgrade(&self)));
            }
            // Whoever added bytes during the call has left them to this task.
            if !is_delivered || unreported() == 0 || shared.is_reporting.swap(true, SeqCst) {
                return;
            }
        }
    }

    /// Adds `bytes` to the fleet's count, and learns the total. Returns whether Redis answered.
    async fn exchange(&self, shared: &Shared, bytes: u64) -> bool {
        let known = (shared.reported.load(SeqCst)).saturating_add(self.theirs.load(SeqCst));
        let call = ADD
            .call(&shared.tag)
            .arg("bytes", bytes)
            .arg("at_least", known)
            .arg("worker", &shared.name)
            .arg("presence", PRESENCE.as_secs())
            .arg("lifetime", LIFETIME.as_secs());
        let epoch = shared.fleet.epoch();
        let Some(reply) = shared.fleet.run(call).await else {
            return false;
        };
        let total = reply.number("total") as u64;
        tracing::trace!(target: "tower_egress", bytes, total, "heard what the fleet has spent");
        let reported = shared.reported.fetch_add(bytes, SeqCst) + bytes;
        // A read-only query can overlap a report, so its total may or may not include our latest
        // bytes.
        let ours = match bytes {
            0 => self.ours.load(SeqCst),
            _ => reported,
        };
        self.theirs.fetch_max(total.saturating_sub(ours), SeqCst);
        let count = reply.number("workers") as usize;
        let workers = shared.census.lock().note(count, PRESENCE, epoch);
        let share = self.max_bytes.saturating_sub(total) / workers as u64;
        shared.ceiling.store(reported.saturating_add(share), SeqCst);
        *shared.heard_at.lock() = Some(Instant::now());
        true
    }
}
