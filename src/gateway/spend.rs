//! What has been spent, and the caps on it.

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
    Error, SessionId,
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

/// The caps that an account's bytes count towards. Without one, nothing is counted.
pub(crate) struct Spend(Vec<Weighted>);

struct Weighted {
    cap: Cap,
    /// The cap's units that one byte takes.
    per_byte: f64,
}

/// A cap on bytes or on money. Clones share its count.
#[derive(Clone)]
pub(crate) struct Cap(Arc<Counter>);

struct Counter {
    limit: u64,
    /// The setting, for messages.
    setting: String,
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

impl Cap {
    /// The gateway's `max_cost`. It counts billionths, so that a byte takes the price of a gigabyte.
    pub(crate) fn on_cost(gateway: &Gateway, fleet: Option<&Fleet>) -> Option<Self> {
        let cost = gateway.plan.max_cost?;
        let shared = fleet.map(|fleet| Shared::new(fleet, "cost", gateway));
        Some(Self::new(
            (cost * 1e9) as u64,
            format!("`max_cost` is {cost}"),
            shared,
        ))
    }

    fn on_bytes(gateway: &Gateway, fleet: Option<&Fleet>) -> Option<Self> {
        let bytes = gateway.plan.max_bytes?;
        let shared = fleet.map(|fleet| Shared::new(fleet, "account", gateway));
        Some(Self::new(bytes, format!("`max_bytes` is {bytes}"), shared))
    }

    fn new(limit: u64, setting: String, shared: Option<Shared>) -> Self {
        Self(Arc::new(Counter {
            limit,
            setting,
            ours: AtomicU64::new(0),
            theirs: AtomicU64::new(0),
            shared,
        }))
    }
}

impl Shared {
    fn new(fleet: &Fleet, kind: &str, gateway: &Gateway) -> Self {
        // A session's id is a hash that is the same in every process and release.
        let account = format!("{}@{}", gateway.account, gateway.authority());
        Self {
            fleet: fleet.clone(),
            tag: format!("{kind}:{}", SessionId::new(&account, 0)),
            name: format!("w{:016x}", fastrand::u64(..)),
            census: Mutex::default(),
            ceiling: AtomicU64::new(u64::MAX),
            reported: AtomicU64::new(0),
            is_reporting: AtomicBool::new(false),
            is_retrying: AtomicBool::new(false),
            hurry: Notify::new(),
            heard_at: Mutex::new(None),
        }
    }
}

impl Spend {
    pub(super) fn new(gateway: &Gateway, fleet: Option<&Fleet>, on_cost: Option<&Cap>) -> Self {
        let price = gateway.plan.price_per_gigabyte.filter(|price| *price > 0.0);
        let on_bytes = Cap::on_bytes(gateway, fleet).zip(Some(1.0));
        let caps = on_bytes.into_iter().chain(on_cost.cloned().zip(price));
        Self(
            caps.map(|(cap, per_byte)| Weighted { cap, per_byte })
                .collect(),
        )
    }

    pub(crate) fn is_capped(&self) -> bool {
        !self.0.is_empty()
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.counters().any(Counter::is_spent)
    }

    /// Whether a tunnel that is dialled now might never be used, since the cap would come first.
    #[cfg(feature = "hyper")]
    pub(super) fn is_nearly_spent(&self) -> bool {
        /// A few dozen pages, and their handshakes.
        const MARGIN: f64 = 2e6;
        (self.0.iter()).any(|it| it.cap.0.left() as f64 <= MARGIN * it.per_byte)
    }

    pub(crate) fn add(&self, bytes: u64) {
        for Weighted { cap, per_byte } in &self.0 {
            cap.0.add((bytes as f64 * per_byte).ceil() as u64);
        }
    }

    /// Asks what the fleet has spent, unless that was read a moment ago.
    pub(crate) async fn sync(&self) -> Result<(), Error> {
        for counter in self.counters() {
            if let Some(shared) = counter.out_of_date()
                && !counter.exchange(shared, 0).await
            {
                shared.fleet.allow_fallback()?;
            }
        }
        Ok(())
    }

    /// Fails once a cap has been reached, or this worker's share of it while Redis is lost.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let Some(counter) = self.counters().find(|counter| counter.is_spent()) else {
            return Ok(());
        };
        let setting = &counter.setting;
        Err(Error::spent(match counter.left_of_cap() {
            0 => format!("the spending cap is reached: {setting}"),
            _ => format!(
                "Redis is unavailable, and this worker has spent its share of what was left of \
                 the spending cap: {setting}"
            ),
        }))
    }

    /// As [`check`](Self::check), for a request that may have been sent.
    pub(crate) fn check_under_way(&self) -> Result<(), Error> {
        self.check().map_err(|mut error| {
            error.verdict_mut().sent = true;
            error
        })
    }

    fn counters(&self) -> impl Iterator<Item = &Counter> {
        self.0.iter().map(|it| &*it.cap.0)
    }
}

impl Counter {
    fn add(self: &Arc<Self>, units: u64) {
        let add = |ours: u64| Some(ours.saturating_add(units));
        let (Ok(before) | Err(before)) = self.ours.fetch_update(SeqCst, SeqCst, add);
        let Some(shared) = &self.shared else {
            return;
        };
        let step = (self.limit / STEPS).clamp(1, MAX_STEP);
        if before / step != before.saturating_add(units) / step {
            shared.hurry.notify_one();
        }
        self.start_reporting();
    }

    fn out_of_date(&self) -> Option<&Shared> {
        let shared = self.shared.as_ref().filter(|_| !self.is_spent())?;
        let heard_at = *shared.heard_at.lock();
        let is_stale = heard_at.is_none_or(|at| at.elapsed() >= STALE_AFTER);
        is_stale.then_some(shared)
    }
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
        self.limit.saturating_sub(spent)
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
        let share = self.limit.saturating_sub(total) / workers as u64;
        shared.ceiling.store(reported.saturating_add(share), SeqCst);
        *shared.heard_at.lock() = Some(Instant::now());
        true
    }
}
