//! One attempt's permit and meter.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

#[cfg(feature = "hyper")]
use super::{account::Slot, targets::Needs, wait::PermitWait};
use super::{
    account::{Account, Permit},
    cause::Cause,
    health::FailureAction,
    meter::Meter,
    password::Secret,
    targets::Target,
};
use crate::{Verdict, attempt::Observer};

/// Holds an attempt's meter, and its permit while the request is with the transport. Clones share it.
///
/// `GatewayClient` moves the slot to the connection that it opens, and reports the reply to CONNECT
/// as it comes. With any other transport, the slot is held until the response's head arrives.
#[derive(Clone)]
pub(crate) struct Pass(Arc<Inner>);

struct Inner {
    meter: Meter,
    target: Target,
    credentials_taken: AtomicBool,
    /// `None` once the attempt has ended.
    permit: Mutex<Option<Permit>>,
}

impl Observer for Inner {
    fn on_bytes(&self, count: u64) {
        self.meter.on_bytes(count);
    }
}

impl Pass {
    pub(crate) fn new(meter: Meter, target: Target, permit: Permit) -> Self {
        Self(Arc::new(Inner {
            meter,
            target,
            credentials_taken: AtomicBool::new(false),
            permit: Mutex::new(Some(permit)),
        }))
    }

    pub(crate) fn account(&self) -> &Arc<Account> {
        &self.0.meter.account
    }

    pub(crate) fn meter(&self) -> &Meter {
        &self.0.meter
    }

    /// The meter, as an observer of the attempt.
    pub(crate) fn shared_meter(&self) -> Arc<dyn Observer> {
        self.0.clone()
    }

    pub(crate) fn host(&self) -> &str {
        self.0.target.host.as_str()
    }

    pub(crate) fn mark_credentials_taken(&self) {
        self.0.credentials_taken.store(true, Relaxed);
    }

    pub(crate) fn were_credentials_taken(&self) -> bool {
        self.0.credentials_taken.load(Relaxed)
    }

    /// How long the dial has gone without an outcome, if there is one.
    pub(crate) fn dialing_for(&self) -> Option<Duration> {
        let permit = self.0.permit.lock();
        Some(permit.as_ref()?.dial.as_ref()?.began.elapsed())
    }

    /// Reports that the gateway has opened a tunnel, or passed a response on. The slot is then the
    /// connection's alone.
    pub(crate) fn served(&self) {
        let permit = self.take();
        if let Some(dial) = permit.dial {
            dial.accepted(&self.0.target);
        }
    }

    /// Reports that the gateway has accepted the request, which keeps its slot.
    #[cfg(any(feature = "reqwest", feature = "test-util"))]
    pub(crate) fn accepted(&self) {
        let dial = (self.0.permit.lock().as_mut()).and_then(|permit| permit.dial.take());
        if let Some(dial) = dial {
            dial.accepted(&self.0.target);
        }
    }

    /// Reports that the gateway failed the request, under a `password` whose source can change.
    pub(crate) fn failed(
        &self,
        cause: Cause,
        verdict: &Verdict,
        password: Option<Secret>,
    ) -> FailureAction {
        let permit = self.take();
        let dial = permit.dial.unwrap_or_else(|| self.account().late_dial());
        // The slot is freed afterwards, so that nobody takes it before the limit has been cut.
        dial.failed(&self.0.target, cause, verdict, password)
    }

    /// Releases whatever was not used, when the attempt ends.
    pub(crate) fn end(&self) {
        let permit = self.0.permit.lock().take();
        drop(permit);
    }

    fn take(&self) -> Permit {
        let mut permit = self.0.permit.lock();
        permit.as_mut().map(std::mem::take).unwrap_or_default()
    }
}

#[cfg(feature = "hyper")]
impl Pass {
    /// Returns a slot for a new connection, and waits for one if the request has none to spare.
    /// `attempt` is stalled meanwhile.
    pub(crate) async fn slot(
        &self,
        plain: bool,
        attempt: Option<crate::Attempt>,
    ) -> Result<Arc<Slot>, crate::Error> {
        let account = self.account();
        account.spend.check()?;
        if let Some(slot) = self.unused_slot() {
            return Ok(slot);
        }
        let needs = Needs {
            sticky: false,
            plain,
            canary: false,
        };
        self.release();
        let target = &self.0.target;
        let mut wait = PermitWait::default();
        let permit =
            std::future::poll_fn(|cx| wait.poll(account, target, needs, attempt.as_ref(), cx));
        let mut permit = permit.await?;
        let slot = crate::util::required(permit.share_slot())?;
        if let Some(ours) = &mut *self.0.permit.lock() {
            *ours = permit;
        }
        Ok(slot)
    }

    /// Returns a pass and a slot for a spare dial to the same target, if the account has room.
    pub(crate) fn for_spare(&self, is_rival: bool) -> Option<(Self, Arc<Slot>)> {
        let Inner { meter, target, .. } = &*self.0;
        let mut permit = meter.account.try_admit_spare(target, is_rival)?;
        let slot = permit.share_slot()?;
        let pass = Self::new(meter.clone(), target.clone(), permit);
        Some((pass, slot))
    }

    /// Releases the permit, for a request that cannot use it soon.
    pub(crate) fn release(&self) {
        drop(self.take());
    }

    fn unused_slot(&self) -> Option<Arc<Slot>> {
        let slot = self.0.permit.lock().as_mut()?.share_slot()?;
        // The permit holds one reference, and this is another.
        (Arc::strong_count(&slot) == 2).then_some(slot)
    }
}

#[cfg(feature = "hyper")]
impl Permit {
    /// Returns the slot, which the permit keeps too.
    fn share_slot(&mut self) -> Option<Arc<Slot>> {
        if let Some(slot) = self.slot.take() {
            self.shared_slot = Some(Arc::new(slot));
        }
        self.shared_slot.clone()
    }
}
