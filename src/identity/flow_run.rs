//! The state that the steps of a flow share.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{exit::Exit, pool::Loan, session::Generation};
use crate::{
    Error, ErrorKind, Reason, Verdict,
    util::{BoxFuture, opaque_debug, time::later},
};

/// What all runs of a flow share.
#[derive(Default)]
pub(crate) struct Flow {
    /// When its first step arrived.
    pub(crate) arrival: OnceLock<Instant>,
    /// The retries of all steps, and the restarts.
    pub(crate) retries: AtomicU32,
    /// The verdict of each attempt that has failed, in any step or run.
    pub(crate) failures: Mutex<Vec<Verdict>>,
    /// It has restarted, and no step has been made since.
    pub(super) has_restarted: AtomicBool,
    /// How many of its exits have shown a bad certificate. Each of those restarts it.
    pub(crate) bad_certificates: AtomicU32,
    /// One of its exits has returned a reply that could not be read, which restarted it.
    pub(crate) met_unreadable: AtomicBool,
    /// Steps that are unsafe to repeat, and are under way or may have been applied.
    pub(crate) unsafe_steps: AtomicU32,
}

impl Flow {
    /// Returns true for the first step after each restart.
    pub(crate) fn take_restart(&self) -> bool {
        self.has_restarted.swap(false, Relaxed)
    }

    fn is_safe_to_restart(&self) -> bool {
        self.unsafe_steps.load(Relaxed) == 0
    }
}

/// One call of a flow's closure.
pub(crate) struct FlowRun {
    pub(crate) flow: Arc<Flow>,
    /// The generation of its first step, and how many steps have been, or may yet be, sent under it.
    pinned: Mutex<Option<(Generation, u32)>>,
    /// The index of its first step's tier.
    pub(crate) tier: OnceLock<usize>,
    /// The session that a pool has lent it, until the run ends.
    loan: Mutex<Option<Arc<Loan>>>,
    ending: Mutex<Ending>,
    /// Completes when a shutdown begins.
    shutdown: Mutex<Option<BoxFuture<()>>>,
}

opaque_debug!(FlowRun);

#[derive(Clone, Copy)]
enum Ending {
    Undecided,
    RestartAt(Instant),
    GivenUp(Reason),
}

/// The answer to a step that asks for its flow to restart.
pub(crate) enum Restart {
    /// This step is the first to ask. The flow restarts after this wait.
    Scheduled(Duration),
    AlreadyScheduled,
    Refused(Reason),
}

impl FlowRun {
    pub(super) fn new(flow: Arc<Flow>) -> Self {
        Self {
            flow,
            pinned: Mutex::default(),
            tier: OnceLock::new(),
            loan: Mutex::default(),
            ending: Mutex::new(Ending::Undecided),
            shutdown: Mutex::default(),
        }
    }

    /// Fails if a step sent through `exit` would not come from the first step's address.
    pub(crate) fn check(&self, exit: &Exit) -> Result<(), Error> {
        let Some(current) = exit.session_generation() else {
            return Ok(());
        };
        let mut state = self.pinned.lock();
        let (pinned, steps) = state.get_or_insert((current, 0));
        *steps = steps.saturating_add(1);
        let pinned = *pinned;
        drop(state);
        let expired = Instant::now() >= pinned.expires;
        let retired = current.number != pinned.number;
        if !expired && !retired {
            return Ok(());
        }
        let why = if expired {
            "the flow's ttl lapsed"
        } else {
            "the flow's session was retired"
        };
        if !retired {
            exit.retire(why);
        }
        Err(Error::local(ErrorKind::SessionRetired, why))
    }

    /// Notes that a step which has passed [`check`](Self::check) was not sent after all. A run that
    /// has sent nothing is bound to no exit.
    pub(crate) fn unpin(&self) {
        self.pinned.lock().take_if(|(_, steps)| {
            *steps -= 1;
            *steps == 0
        });
    }

    /// Returns the pooled session of the first step, borrowing it with `lend`. Fails if it has
    /// ended.
    pub(crate) fn keep_loan(&self, lend: impl FnOnce() -> Arc<Loan>) -> Result<Arc<Loan>, Error> {
        let kept = self.loan.lock().clone();
        let lent = kept.unwrap_or_else(lend);
        let loan = self.loan.lock().get_or_insert_with(|| lent.clone()).clone();
        if !loan.is_alive() {
            let why = "the flow's session has left its pool";
            return Err(Error::local(ErrorKind::SessionRetired, why));
        }
        Ok(loan)
    }

    /// Returns a pooled session to its pool, even if the closure has kept its lease.
    pub(super) fn end(&self) {
        let loan = self.loan.lock().take();
        drop(loan);
    }

    /// Asks for a restart. Of the steps that fail together, only the first calls `backoff`.
    pub(crate) fn restart(&self, backoff: impl FnOnce() -> Result<Duration, Reason>) -> Restart {
        let mut ending = self.ending.lock();
        let wait = match *ending {
            Ending::RestartAt(_) => return Restart::AlreadyScheduled,
            Ending::GivenUp(reason) => Err(reason),
            Ending::Undecided if self.flow.is_safe_to_restart() => backoff(),
            Ending::Undecided => Err(Reason::UnsafeToRepeat),
        };
        match wait {
            Ok(wait) => {
                *ending = Ending::RestartAt(later(Instant::now(), wait));
                Restart::Scheduled(wait)
            }
            Err(reason) => Restart::Refused(reason),
        }
    }

    pub(crate) fn give_up(&self, reason: Reason) {
        *self.ending.lock() = Ending::GivenUp(reason);
    }

    /// Ends the wait before a restart as soon as `shutdown` completes.
    pub(crate) fn cut_backoff_short(&self, shutdown: BoxFuture<()>) {
        *self.shutdown.lock() = Some(shutdown);
    }

    /// Waits until the time of a restart.
    pub(super) async fn back_off(&self, until: Instant) {
        let shutdown = self.shutdown.lock().take();
        match shutdown {
            Some(shutdown) => timeout_at(until, shutdown).await.unwrap_or_default(),
            None => sleep_until(until).await,
        }
    }

    /// When the flow is to start again, if it is.
    pub(super) fn restart_at(&self) -> Option<Instant> {
        match *self.ending.lock() {
            Ending::RestartAt(at) if self.flow.is_safe_to_restart() => Some(at),
            _ => None,
        }
    }
}
