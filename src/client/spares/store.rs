//! Every stock of one transport, and the tasks that dial for them.

use std::{
    collections::HashMap,
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::Poll,
};

use http::Uri;
use parking_lot::Mutex;
use tokio::{
    task::AbortHandle,
    time::{Instant, sleep},
};

use super::{
    key::Key,
    racing::Racing,
    ready::{Dialling, Ready},
    stock::{Kind, Stock},
};
use crate::{
    Bill, Error,
    attempt::ahead::MAX_IDLE,
    client::opener::{Dial, Opener},
    gateway::{blame, meter::Meter, pass::Pass, pools::Reclaim},
    identity::member::Progress,
    util::{opaque_debug, time::later},
};

#[derive(Clone, Copy)]
pub(in crate::client) struct Options {
    pub(in crate::client) max_spare: usize,
    pub(in crate::client) race_budget: f64,
}

pub(in crate::client) struct Spares {
    pub(in crate::client) options: Options,
    pub(super) racing: Arc<Racing>,
    next_id: AtomicU64,
    /// The opener that a request last dialled with, and the gateway that it reached.
    opener: Mutex<Option<(Uri, Opener)>>,
    state: Mutex<State>,
}

opaque_debug!(Spares);

#[derive(Default)]
struct State {
    entries: HashMap<Key, Entry, foldhash::fast::RandomState>,
    /// The connections in all stocks.
    count: usize,
}

struct Entry {
    stock: Stock<Ready, Task>,
    recipe: Arc<Recipe>,
}

/// How to dial for a stock. The dial's pass only names the account and the target.
pub(in crate::client) struct Recipe {
    pub(in crate::client) key: Key,
    pub(in crate::client) opener: Opener,
    pub(in crate::client) dial: Dial,
}

/// Dropping it ends the task.
pub(super) struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// One stock, while the lock is held.
pub(super) struct Locked<'a> {
    pub(super) stock: &'a mut Stock<Ready, Task>,
    recipe: &'a Arc<Recipe>,
    spares: &'a Arc<Spares>,
    /// The connections in other stocks.
    elsewhere: usize,
}

impl Spares {
    pub(in crate::client) fn new(options: Options) -> Arc<Self> {
        Arc::new(Self {
            options,
            racing: Arc::new(Racing::new(options.race_budget)),
            next_id: AtomicU64::new(0),
            opener: Mutex::default(),
            state: Mutex::default(),
        })
    }

    /// Keeps an opener for dialling ahead. The user's connector cannot be obtained any other way.
    pub(in crate::client) fn remember(&self, gateway: &Uri, opener: &Opener) {
        let replaced = (self.opener.lock()).replace((gateway.clone(), opener.clone()));
        drop(replaced);
    }

    pub(super) fn opener(&self, gateway: &Uri) -> Option<Opener> {
        let known = self.opener.lock();
        let (_, opener) = known.as_ref().filter(|(it, _)| it == gateway)?;
        Some(opener.clone())
    }

    pub(super) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// How far a stock's first tunnel has got.
    pub(super) fn progress(&self, key: &Key) -> Progress {
        match self.state.lock().entries.get(key) {
            Some(entry) if entry.stock.has_ready() => Progress::Ready,
            Some(entry) if entry.stock.len() > 0 => Progress::Dialling,
            _ => Progress::Lost,
        }
    }

    /// Acts on a recipe's stock. If there is none, one of the kind `create` is made.
    pub(super) fn edit<R>(
        self: &Arc<Self>,
        recipe: &Arc<Recipe>,
        create: Option<Kind>,
        act: impl FnOnce(&mut Locked<'_>) -> R,
    ) -> Option<R> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let entry = match create {
            Some(kind) => (state.entries.entry(recipe.key.clone())).or_insert_with(|| Entry {
                stock: Stock::new(kind),
                recipe: recipe.clone(),
            }),
            None => state.entries.get_mut(&recipe.key)?,
        };
        let elsewhere = state.count - entry.stock.len();
        let result = act(&mut Locked {
            stock: &mut entry.stock,
            recipe: &entry.recipe,
            spares: self,
            elsewhere,
        });
        let discarded = entry.stock.trim(Instant::now());
        let wakers = entry.stock.wakers();
        state.count = elsewhere + entry.stock.len();
        let is_unused = entry.stock.is_unused();
        let removed = is_unused.then(|| state.entries.remove(&recipe.key));
        drop(guard);
        drop((discarded, removed));
        for waker in wakers {
            waker.wake();
        }
        Some(result)
    }

    /// Finishes a spare dial, and closes its tunnel if no request has taken it in time.
    async fn run(self: Arc<Self>, id: u64, recipe: Arc<Recipe>, job: Job) {
        let Job { dialling, pass, .. } = job;
        let result = self.finish(id, &recipe, dialling, job.is_raced).await;
        match result {
            Some(Ok(ready)) => {
                let unwanted = self.edit(&recipe, None, |it| {
                    let unwanted = it.stock.on_ready(id, ready);
                    it.top_up();
                    unwanted
                });
                drop((unwanted, pass));
                sleep(MAX_IDLE).await;
                tracing::debug!(target: "tower_egress", "a spare tunnel waited too long, so it is closed");
                self.edit(&recipe, None, |it| it.stock.discard(id));
            }
            Some(Err(error)) => {
                if let Some(pass) = pass {
                    blame::report(error, &pass, &recipe.dial.credentials);
                }
                self.edit(&recipe, None, |it| {
                    it.stock.on_failure(id);
                    it.top_up();
                });
            }
            None => {
                tracing::debug!(target: "tower_egress", "a spare dial took too long, so it is given up");
                self.edit(&recipe, None, |it| it.stock.discard(id));
            }
        }
    }

    /// Returns `None` if the dial is abandoned. A dial that is being raced gets as long again as it
    /// has already taken, since another request may still want it.
    async fn finish(
        self: &Arc<Self>,
        id: u64,
        recipe: &Arc<Recipe>,
        mut dialling: Dialling,
        is_raced: bool,
    ) -> Option<Result<Ready, Error>> {
        let began = dialling.began;
        let is_rival = dialling.is_rival;
        let overdue = async {
            if !is_raced {
                let start = || self.edit(recipe, None, |it| it.start_rival(id, None)) == Some(true);
                self.racing.race(began, is_rival, start).await;
            }
            sleep(began.elapsed()).await;
        };
        let mut overdue = pin!(overdue);
        // No attempt's timeout covers this dial, so its handshake gets one as long as CONNECT's.
        let deadline = later(later(began, recipe.dial.timeout), recipe.dial.timeout);
        let finished = poll_fn(|cx| match Pin::new(&mut dialling).poll(cx) {
            Poll::Ready(result) => Poll::Ready(Some(result.map_err(Error::new))),
            Poll::Pending => overdue.as_mut().poll(cx).map(|()| None),
        });
        tokio::time::timeout_at(deadline, finished).await.ok()?
    }
}

struct Job {
    dialling: Dialling,
    /// `None` if a request started the dial, whose permit has since been released.
    pass: Option<Pass>,
    is_raced: bool,
}

impl Locked<'_> {
    /// Starts dials for the demand that has none, as far as the bounds allow.
    pub(super) fn top_up(&mut self) {
        let max_spare = self.spares.options.max_spare;
        while self.stock.is_short() && self.elsewhere + self.stock.len() < max_spare {
            if !self.start_dial(false, None) {
                return;
            }
        }
    }

    /// Races the spare dial, or the claim's own dial, with this id. `payer` is the claim's dial.
    pub(super) fn start_rival(&mut self, id: u64, payer: Option<&Dial>) -> bool {
        let has_started = self.stock.needs_rival(id) && self.start_dial(true, payer);
        if has_started {
            self.stock.mark_raced(id);
        }
        has_started
    }

    /// Takes over a dial whose request has been served by a spare.
    pub(super) fn adopt(&mut self, dialling: Dialling, is_raced: bool) {
        self.spawn(Job {
            dialling,
            pass: None,
            is_raced,
        });
    }

    fn start_dial(&mut self, is_rival: bool, payer: Option<&Dial>) -> bool {
        let model = payer.unwrap_or(&self.recipe.dial);
        let Some((pass, slot)) = model.pass.for_spare(is_rival) else {
            return false;
        };
        let account = pass.account();
        account.add_pool(Arc::downgrade(self.spares) as _);
        let mut dial = Dial {
            pass: pass.clone(),
            ..model.clone()
        };
        let credit = payer.is_none().then(Bill::new);
        if let Some(bill) = &credit {
            dial.observers.insert(Arc::new(Meter {
                account: account.clone(),
                bill: bill.clone(),
                observers: model.observers.clone(),
            }));
        }
        let racing = &self.spares.racing;
        let dialling = Dialling::new(&self.recipe.opener, dial, slot, racing, is_rival);
        self.spawn(Job {
            dialling: dialling.on_credit(credit),
            pass: Some(pass),
            is_raced: false,
        });
        true
    }

    fn spawn(&mut self, job: Job) {
        let id = self.spares.new_id();
        let is_raced = job.is_raced;
        let task = tokio::spawn(self.spares.clone().run(id, self.recipe.clone(), job));
        self.stock.add_dial(id, is_raced, Task(task.abort_handle()));
    }
}

impl Reclaim for Spares {
    fn reclaim(&self, count: usize, _urgent: bool) {
        let now = Instant::now();
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let mut closed = 0;
        let mut discarded = Vec::new();
        let mut wakers = Vec::new();
        for Entry { stock, .. } in state.entries.values_mut() {
            if closed == count || state.count == 0 {
                break;
            }
            state.count -= stock.len();
            closed += stock.shed(count - closed);
            discarded.extend(stock.trim(now));
            wakers.extend(stock.wakers());
            state.count += stock.len();
        }
        drop(guard);
        drop(discarded);
        for waker in wakers {
            waker.wake();
        }
        if closed > 0 {
            tracing::debug!(target: "tower_egress", closed, "spare tunnels made room for requests");
        }
    }
}
