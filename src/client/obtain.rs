//! Gets a connection for a client that asks for one: a spare, or a dial of its own, whichever is
//! ready first. The connection is then held until its request may be sent.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Poll, ready},
    time::Duration,
};

use http::Uri;
use tokio::time::timeout;

use super::{
    connections::{Connections, Role},
    dial::{self, Errand},
    kept,
    opener::{Dial, Opened, Opener},
    spares::{Claim, Key, Ready, Recipe, Spares},
};
use crate::{
    BoxError, Credentials, Error, Scope,
    attempt::{Phase, ahead::MAX_IDLE},
    util::{host::is_plain_uri, time::Timer},
};

/// The client that connections are for.
#[derive(Clone, Debug)]
pub(super) struct Owner {
    pub(super) credentials: Credentials,
    pub(super) timeout: Duration,
    #[cfg_attr(not(feature = "rustls"), expect(dead_code))]
    pub(super) idle_timeout: Duration,
    pub(super) connections: Arc<Connections>,
    pub(super) spares: Arc<Spares>,
}

/// How a client's connections are opened. Both open the same type.
pub(super) struct Openers {
    pub(super) own: Opener,
    /// It holds nothing specific to the client's identity, so it can dial spares for any identity.
    pub(super) shared: Opener,
}

enum First {
    Own(Ready),
    Spare(Ready),
}

impl Owner {
    pub(super) async fn connect<T: Opened>(
        &self,
        openers: &Openers,
        target: Uri,
    ) -> Result<T, BoxError> {
        self.connections.mark_tunnel_used();
        if !self.connections.may_dial() {
            return Err(kept::refuse_dial(&self.connections).await.into());
        }
        self.await_lead().await?;
        let ready = self.obtain(openers, &target).await?;
        let ready = match hold_until_turn(ready).await? {
            Some(ready) => ready,
            // Do not wait a second time: at a low rate, that could repeat forever.
            None => self.obtain(openers, &target).await?,
        };
        Errand::with(|errand| errand.attempt.mark_sent());
        Ok(ready.into_stream()?)
    }

    /// When an HTTP/2 connection ends, hyper dials for each request at once, and keeps one. This
    /// lets only one of them dial. hyper shares its connection with the others, and their dials
    /// then end here.
    async fn await_lead(&self) -> Result<(), Error> {
        let follower = |it: &Errand| (!it.is_leading()).then(|| it.attempt.clone());
        while self.connections.is_http2()
            && let Some(attempt) = Errand::with(follower).flatten()
        {
            match self.connections.role_in_dial() {
                Role::Leader(lead) => {
                    Errand::with(|errand| errand.lead(Some(lead)));
                }
                Role::Follower(opening) => {
                    let opened = async {
                        dial::await_leader(opening, &attempt).await;
                        Ok(())
                    };
                    dial::queue(opened).await?;
                }
                Role::Alone => break,
            }
        }
        Ok(())
    }

    async fn obtain(&self, openers: &Openers, target: &Uri) -> Result<Ready, BoxError> {
        let request = Errand::with(|errand| (errand.pass.clone(), errand.attempt.observers()));
        let has_request = request.is_some();
        let (pass, observers) = request.unwrap_or_else(|| self.connections.latest_request());
        let dial = Dial {
            credentials: self.credentials.clone(),
            target: target.clone(),
            timeout: self.timeout,
            pass,
            observers,
        };
        let mut ready = loop {
            let claim = has_request.then(|| self.claim(&openers.shared, &dial));
            let Some(claim) = claim.flatten() else {
                let slot = dial::slot(&dial.pass, is_plain_uri(target)).await?;
                break self.spares.dial(&openers.own, dial, slot).await?;
            };
            let mut spare = match self.first_ready(&claim, &openers.own, &dial).await? {
                First::Own(ready) => break ready,
                First::Spare(spare) => spare,
            };
            dial.pass.release();
            if spare.stream.is_closed() {
                tracing::debug!(target: "tower_egress", "a spare tunnel was closed while it waited");
                continue;
            }
            tracing::trace!(target: "tower_egress", "a request takes a spare tunnel");
            Errand::with(|errand| spare.charge_to(&errand.pass.meter().bill));
            spare.stream.link().payer.set(dial.observers);
            break spare;
        };
        ready.stream.link().join(&self.connections);
        Ok(ready)
    }

    fn claim(&self, opener: &Opener, dial: &Dial) -> Option<Claim> {
        // For `http://`, the gateway chooses the exit when it gets the request.
        if is_plain_uri(&dial.target) {
            return None;
        }
        // Spares may have negotiated HTTP/2, and those of other hosts must still be able to.
        if self.connections.requires_http1() {
            return None;
        }
        self.spares.remember(self.credentials.gateway(), opener);
        let order = Errand::with(Errand::take_order).flatten();
        let recipe = Recipe {
            key: Key::new(dial, opener.kind),
            opener: opener.clone(),
            dial: dial.clone(),
        };
        self.spares.claim(recipe, order.as_deref())
    }

    async fn first_ready(
        &self,
        claim: &Claim,
        opener: &Opener,
        dial: &Dial,
    ) -> Result<First, BoxError> {
        if claim.is_covered {
            dial.pass.release();
            if let Some(spare) = await_spare(claim).await {
                return Ok(First::Spare(spare));
            }
            claim.dial_too();
        }

        let mut slot = pin!(dial::slot(&dial.pass, false));
        let mut race = pin!(claim.race());
        let mut own = None;
        let mut is_raced = false;
        let first = poll_fn(|cx| -> Poll<Result<First, BoxError>> {
            if own.is_none()
                && let Poll::Ready(slot) = slot.as_mut().poll(cx)
            {
                own = Some(self.spares.dial(opener, dial.clone(), slot?));
            }
            if let Some(dialling) = &mut own {
                if let Poll::Ready(result) = Pin::new(dialling).poll(cx) {
                    return Poll::Ready(result.map(First::Own));
                }
                is_raced = is_raced || race.as_mut().poll(cx).is_ready();
            }
            let spare = ready!(claim.poll_swap(&mut own, is_raced, cx));
            Poll::Ready(Ok(First::Spare(spare)))
        });
        match first.await {
            Ok(First::Own(ready)) => {
                claim.succeeded();
                Ok(First::Own(ready))
            }
            Err(error) if is_raced && is_exits_fault(&error) => {
                await_spare(claim).await.map(First::Spare).ok_or(error)
            }
            other => other,
        }
    }
}

async fn await_spare(claim: &Claim) -> Option<Ready> {
    let spare = dial::in_phase(Phase::Tunneling, poll_fn(|cx| claim.poll_spare(cx)));
    timeout(claim.patience(), spare).await.ok()?
}

/// Whether a dial's failure is specific to its exit, so that another exit might succeed.
fn is_exits_fault(error: &BoxError) -> bool {
    let ours = error.downcast_ref::<Error>();
    ours.is_none_or(|error| error.verdict().scope() == Scope::Exit)
}

/// Waits until the host's rate and pause allow a send. Returns the connection, unless it has been
/// closed meanwhile. One that waits too long is closed here, so that other hosts can use its slot.
async fn hold_until_turn(ready: Ready) -> Result<Option<Ready>, Error> {
    let Some(attempt) = Errand::with(|errand| errand.attempt.clone()) else {
        return Ok(Some(ready));
    };
    attempt.set_phase(Phase::Tunneling);
    let expires = ready.since + MAX_IDLE;
    let mut connection = Some(ready);
    let mut turn = pin!(attempt.ready_to_send());
    let mut idle = Timer::default();
    let mut has_waited = false;
    let waited = poll_fn(|cx| {
        // Without a pass, the request has been sent on another connection.
        let Some(pass) = Errand::with(|errand| errand.pass.clone()) else {
            return Poll::Ready(Ok(()));
        };
        let polled = turn.as_mut().poll(cx);
        has_waited |= polled.is_pending();
        if polled.is_pending() && connection.is_some() && idle.poll_until(expires, cx).is_ready() {
            tracing::debug!(target: "tower_egress", "a tunnel waited too long, so it is closed");
            connection = None;
            pass.release();
        }
        polled
    });
    waited.await?;
    dial::report(Phase::Sent);
    connection.take_if(|ready| has_waited && ready.stream.is_closed());
    Ok(connection)
}
