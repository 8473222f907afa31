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
use super::account::{Reclaim, Seat};
use super::{
    account::{Account, Permit},
    cause::Cause,
    health::FailureAction,
    meter::Meter,
    password::Secret,
    targets::{Needs, Target},
};
use crate::{Attempt, Error, Verdict, attempt::Observer};

/// Holds an attempt's meter, and its permit while the request is with the transport. Clones share it.
///
/// `GatewayClient` moves the seat to the connection that it opens, and reports the reply to CONNECT
/// as it comes. With any other transport, the seat is held until the response's head arrives.
#[derive(Clone)]
pub(crate) struct Pass(Arc<Inner>);

#[cfg_attr(not(feature = "hyper"), allow(dead_code))]
struct Inner {
    meter: Meter,
    target: Target,
    needs: Needs,
    /// Shared by the requests of one service.
    keeps_connections: Arc<AtomicBool>,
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
    pub(crate) fn new(
        meter: Meter,
        target: Target,
        needs: Needs,
        permit: Permit,
        keeps_connections: Arc<AtomicBool>,
    ) -> Self {
        Self(Arc::new(Inner {
            meter,
            target,
            needs,
            keeps_connections,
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

    /// Has the attempt's bytes charged.
    pub(crate) fn meter_attempt(&self, attempt: &Attempt) {
        attempt.observe(self.0.clone());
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

    /// Reports that the gateway has opened a tunnel, or passed a response on. The seat is then the
    /// connection's alone.
    pub(crate) fn served(&self) {
        let permit = self.take();
        if let Some(dial) = permit.dial {
            dial.accepted(&self.0.target);
        }
    }

    /// Reports that the gateway has accepted the request, which keeps its seat.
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
        // The seat is freed afterwards, so that nobody takes it before the limit has been cut.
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
    /// Returns a seat for a new connection, and waits for one if the request has none to spare.
    /// `attempt` leaves its host's slot meanwhile.
    pub(crate) async fn seat(&self, attempt: Option<&Attempt>) -> Result<Arc<Seat>, Error> {
        let account = self.account();
        account.spend.check()?;
        if let Some(seat) = self.unused_seat() {
            return Ok(seat);
        }
        self.return_permit();
        let needs = Needs {
            may_reuse: false,
            ..self.0.needs
        };
        let permit = account.acquire(&self.0.target, needs, attempt).await?;
        let seat = permit.seat.clone();
        if let Some(ours) = &mut *self.0.permit.lock() {
            *ours = permit;
        }
        crate::util::required(seat)
    }

    /// Returns a pass and a seat for another dial to the same target, if the account has room.
    pub(crate) fn for_rival(&self) -> Option<(Self, Arc<Seat>)> {
        let Inner {
            meter,
            target,
            needs,
            ..
        } = &*self.0;
        let permit = meter.account.try_admit_rival(target)?;
        let seat = permit.seat.clone()?;
        let pass = Self::new(
            meter.clone(),
            target.clone(),
            *needs,
            permit,
            Arc::default(),
        );
        Some((pass, seat))
    }

    pub(crate) fn has_room_for_spare(&self) -> bool {
        self.account().has_room_for_spare(&self.0.target)
    }

    /// Notes that the transport keeps connections, and will close them when asked.
    pub(crate) fn add_keeper(&self, keeper: std::sync::Weak<dyn Reclaim>) {
        self.account().add_keeper(keeper);
        self.0.keeps_connections.store(true, Relaxed);
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Returns the permit to the account, for a request that cannot use it soon.
    pub(crate) fn return_permit(&self) {
        drop(self.take());
    }

    fn unused_seat(&self) -> Option<Arc<Seat>> {
        let permit = self.0.permit.lock();
        let seat = permit.as_ref()?.seat.as_ref()?;
        (Arc::strong_count(seat) == 1).then(|| seat.clone())
    }
}

/// A response extension, with which `ClassifyLayer` charges a body and keeps it within the spending
/// cap.
#[derive(Clone)]
pub(crate) struct BodyMeter {
    pass: Pass,
    /// The transport does not count its bytes, and the body's length was not declared.
    estimates: bool,
}

impl BodyMeter {
    pub(crate) fn new(pass: Pass, estimates: bool) -> Self {
        Self { pass, estimates }
    }

    /// Notes that `count` more bytes of the body have been read.
    pub(crate) fn add(&self, count: u64) {
        if self.estimates {
            self.pass.meter().on_bytes(count);
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.pass.account().spend.check_under_way()
    }
}
