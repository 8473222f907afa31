//! When an attempt may be sent.

use std::{future::poll_fn, pin::pin, sync::Arc};

use tokio::time::Instant;

use super::{
    gate::{Checker, Checkpoint, SendGate},
    phase::Phase,
    record::Attempt,
};
use crate::{Error, Verdict};

impl Attempt {
    /// Waits until the request has its host's slot, and the set rate and any pause allow a send.
    ///
    /// A layer calls it after any wait of its own, just before it passes the request on. A transport
    /// reports [`Phase::Connecting`] or a later phase, and calls it just before it writes. With no
    /// `HostLimitLayer` above, it does not wait. Nor does a layer's call, if the transport has
    /// [deferred](Self::defer_slots) the slot.
    ///
    /// # Errors
    ///
    /// If the request must not be sent after all: its host has asked for too long a pause, its route
    /// has opened, its exit has been retired, or a [`before_send`](Self::before_send) check fails.
    /// Return the error.
    pub async fn ready_to_send(&self) -> Result<(), Error> {
        let by = match self.own_phase() {
            Phase::Queued | Phase::Authorizing => Checker::Layer,
            Phase::Connecting | Phase::Tunneling | Phase::Sent => Checker::Transport,
        };
        let sender = self.id();
        self.enter(Some(Checkpoint { by, sender })).await
    }

    /// Adds a check that [`ready_to_send`](Self::ready_to_send) makes after its wait.
    ///
    /// A request can wait for seconds after it has passed your layer. `check` must not block.
    pub fn before_send(&self, check: impl Fn() -> Result<(), Error> + Send + Sync + 'static) {
        self.state().checks.push(Arc::new(check));
    }

    /// Lets `HostLimitLayer` pass this service's next requests to this host on with no slot, so that
    /// they dial while they wait for one. `has_room` says whether more tunnels are welcome now.
    ///
    /// By calling this, a transport promises that **every** such request is sent only after
    /// [`ready_to_send`](Self::ready_to_send). If one is answered without that, requests get their
    /// slots first again for a minute.
    pub fn defer_slots(&self, has_room: bool) {
        if let Some(gate) = self.own_gate() {
            gate.defer_slots(has_room);
        }
    }

    /// Gives the host's slot back, before a wait in which the request cannot use it. Call
    /// [`ready_to_send`](Self::ready_to_send) afterwards.
    ///
    /// It does nothing if the request has been forked, since a copy may be on the wire.
    pub fn leave_slot(&self) {
        if let Some(gate) = self.own_gate() {
            gate.leave_slot();
        }
    }

    /// As [`ready_to_send`](Self::ready_to_send), with no turn at the set rate.
    #[cfg(feature = "hyper")]
    pub(crate) async fn take_slot(&self) -> Result<(), Error> {
        self.enter(None).await
    }

    /// As [`ready_to_send`](Self::ready_to_send), for a request that holds a connection or a permit.
    /// Returns false if `give_up` ends first. Let go of it then, and call
    /// [`ready_to_dial`](Self::ready_to_dial).
    pub(crate) async fn ready_to_send_before(&self, give_up: impl Future) -> Result<bool, Error> {
        let phase = self.own_phase();
        let began = Instant::now();
        tokio::select! {
            biased;
            ready = self.ready_to_send() => return ready.map(|()| true),
            _ = give_up => {}
        }
        self.set_phase(phase);
        self.timing(|timing| timing.held_back += began.elapsed());
        Ok(false)
    }

    /// Waits until a request that has given up its connection should get another.
    pub(crate) async fn ready_to_dial(&self) -> Result<(), Error> {
        if let Some(gate) = self.own_gate()
            && self.hold_back(gate.requeue()).await?
        {
            return Ok(());
        }
        self.ready_to_send().await
    }

    /// Whether it was released while all of its host's slots were spoken for, so that no slot
    /// waits for its dial.
    #[cfg(feature = "hyper")]
    pub(crate) fn is_ahead(&self) -> bool {
        self.own_gate().is_some_and(|gate| gate.is_ahead())
    }

    pub(crate) fn is_paused(&self) -> bool {
        let gate = self.state().gate.clone();
        gate.is_some_and(|gate| gate.is_paused())
    }

    /// See [`SendGate::suspects_limit`].
    pub(crate) async fn suspects_limit(&self, verdict: &Verdict) -> bool {
        let gate = self.state().gate.clone();
        match gate {
            Some(gate) => gate.suspects_limit(verdict).await,
            None => false,
        }
    }

    pub(crate) fn set_gate(&self, gate: Arc<dyn SendGate>) {
        let mut state = self.state();
        state.gate = Some(gate);
        state.has_parents_gate = false;
    }

    /// The gate, if no other attempt shares its slot.
    fn own_gate(&self) -> Option<Arc<dyn SendGate>> {
        let state = self.state();
        let is_alone = !state.has_parents_gate && state.forks.is_empty();
        state.gate.clone().filter(|_| is_alone)
    }

    async fn enter(&self, checkpoint: Option<Checkpoint>) -> Result<(), Error> {
        let gate = self.state().gate.clone();
        if let Some(gate) = gate {
            self.hold_back(gate.enter(checkpoint)).await?;
        }
        let checks = self.state().checks.clone();
        checks.iter().try_for_each(|check| check())?;
        let exit = self.state().exit.clone();
        exit.map_or(Ok(()), |exit| exit.check_unchanged())
    }

    /// Runs a wait for the host. The attempt is `Queued` meanwhile, so that no timeout runs.
    async fn hold_back<T>(&self, wait: impl Future<Output = T>) -> T {
        let phase = self.own_phase();
        let began = Instant::now();
        let mut wait = pin!(wait);
        let output = poll_fn(|cx| {
            self.set_phase(Phase::Queued);
            wait.as_mut().poll(cx)
        });
        let output = output.await;
        self.set_phase(phase);
        self.timing(|timing| timing.held_back += began.elapsed());
        output
    }
}
