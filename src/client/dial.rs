//! Gets a tunnel for a client that asks for one, and holds it until its request may be sent.

use std::{future::poll_fn, sync::Arc, task::Poll, time::Duration};

use http::Uri;
use tokio::time::{Instant, timeout};

use super::{
    caller::{self, Caller},
    kept,
    open::Dial,
    racing::{Racing, Timing, Urgency},
    state::ClientState,
    stream::Link,
};
use crate::{
    Attempt, BoxError, Credentials, Error, Scope,
    attempt::{DialOutcome, DialReport, Observer, Observers, Phase, gate::MAX_IDLE},
    gateway::{
        account::{FIRST_PATIENCE, Seat},
        blame,
        endpoints::Protocol,
        pass::Pass,
    },
    util::{BoxFuture, host::is_plain_uri},
};

/// hyper asks for a new connection if the client's own has not yet been returned to its pool, which
/// happens a moment after its last response has ended. This is how long that may take.
const HANDOVER_TIME: Duration = Duration::from_millis(250);

/// A tunnel that closes sooner than this has failed, and has not just been idle for too long.
const SHORTEST_IDLE: Duration = Duration::from_millis(50);

/// Dials for one client.
#[derive(Clone, Debug)]
pub(super) struct Dialer {
    pub(super) credentials: Credentials,
    /// For reaching the gateway, and its reply to CONNECT.
    pub(super) timeout: Duration,
    pub(super) client: Arc<ClientState>,
    pub(super) racing: Arc<Racing>,
}

/// A connection that has carried no request yet.
pub(super) trait Opened: Send + 'static {
    fn link(&mut self) -> &mut Link;

    /// Whether the other end has closed the connection. This does not wait.
    fn is_closed(&mut self) -> bool;
}

/// Starts to open one connection.
pub(super) type Open<'a, T> = &'a mut (dyn FnMut(Dial) -> BoxFuture<Result<T, BoxError>> + Send);

/// A dial that is under way.
struct Running<T> {
    opening: BoxFuture<Result<T, BoxError>>,
    pass: Pass,
    record: Record,
}

/// Dropping it reports the dial to the observers.
struct Record {
    report: DialReport,
    observers: Observers,
    began: Instant,
    /// It is there until the dial has finished. A connection for `http://` is not timed.
    timing: Option<Timing>,
}

impl Drop for Record {
    fn drop(&mut self) {
        self.observers.on_dial(&self.report);
    }
}

impl Dialer {
    pub(super) async fn connect<T: Opened>(
        &self,
        target: Uri,
        open: Open<'_, T>,
    ) -> Result<T, BoxError> {
        caller::while_needed(async {
            self.wait_for_reuse().await;
            if self.client.is_kept() {
                return Err(kept::closed().into());
            }
            let (mut stream, mut record) = self.dial_in_time(&target, open).await?;
            record.report.outcome = DialOutcome::Used;
            stream.link().join(&self.client);
            Caller::with(Caller::on_tunnel);
            Ok(stream)
        })
        .await
    }

    /// Waits for as long as hyper may yet give the request a connection that needs no dial.
    async fn wait_for_reuse(&self) {
        // When an HTTP/2 connection ends, hyper dials for each request that it had queued, and keeps
        // one of the connections. So only the first of them dials, and hyper shares the result.
        if let Some(lead) = self.client.on_connect() {
            Caller::with(|caller| caller.lead(Some(lead)));
            return;
        }
        let is_follower = Caller::with(Caller::is_leading) == Some(false);
        if let Some(mut opening) = self.client.opening().filter(|_| is_follower) {
            caller::in_phase(Phase::Queued, opening.changed())
                .await
                .ok();
        } else {
            timeout(HANDOVER_TIME, self.client.closed()).await.ok();
        }
    }

    /// Returns a connection at a moment when its request may be sent. One that waits too long is
    /// closed, so that it keeps no other host from the gateway, and is dialled again later.
    async fn dial_in_time<T: Opened>(
        &self,
        target: &Uri,
        open: Open<'_, T>,
    ) -> Result<(T, Record), BoxError> {
        let Some((attempt, pass)) = Caller::with(|it| (it.attempt.clone(), it.pass.clone())) else {
            // The client dials on a task of its own.
            let (attempt, pass) = self.client.latest_request()?;
            return self.race(target, open, &attempt, &pass).await;
        };
        let mut patience = FIRST_PATIENCE;
        let mut has_redialled = false;
        loop {
            let (mut stream, record) = self.race(target, open, &attempt, &pass).await?;
            let ready_at = Instant::now();
            attempt.set_phase(Phase::Tunneling);
            let is_idle = timeout(MAX_IDLE, pass.account().is_wanted(patience));
            let is_in_time = attempt.ready_to_send_before(is_idle).await?;
            let may_redial = ready_at.elapsed() >= SHORTEST_IDLE && !has_redialled;
            if is_in_time && !(may_redial && stream.is_closed()) {
                return Ok((stream, record));
            }
            tracing::debug!(target: "tower_egress", "a tunnel has waited too long for its turn");
            drop((stream, record));
            has_redialled |= is_in_time;
            pass.return_permit();
            patience = patience.saturating_mul(2);
            attempt.ready_to_dial().await?;
        }
    }

    /// Dials, and for a rotating request starts a rival whenever the latest dial is slow. Returns
    /// whichever connection is ready first.
    async fn race<T: Opened>(
        &self,
        target: &Uri,
        open: Open<'_, T>,
        attempt: &Attempt,
        pass: &Pass,
    ) -> Result<(T, Record), BoxError> {
        // The rival of a session, or of a direct dial, would have the same exit. For `http://`, there
        // is no exit until the gateway has the request.
        let is_direct = matches!(
            self.credentials.endpoint().protocol,
            Protocol::Direct { .. }
        );
        let is_raced = self.credentials.session().is_none() && !is_direct && !is_plain_uri(target);
        let mut start = |(pass, seat): (Pass, Arc<Seat>), is_rival| {
            let record = self.record(target, attempt, is_raced, is_rival);
            let opening = open(Dial {
                credentials: self.credentials.clone(),
                target: target.clone(),
                is_rival,
                timeout: self.timeout,
                pass: pass.clone(),
                seat,
                observers: record.observers.clone(),
            });
            Running {
                opening,
                pass,
                record,
            }
        };
        // A request that shares its client may be written on another's connection at any moment.
        let may_leave_slot = Caller::exists() && !self.client.is_shared();
        let seat = pass.seat(may_leave_slot.then_some(attempt));
        let seat = caller::in_phase(Phase::Queued, seat).await?;
        let mut dials = vec![start((pass.clone(), seat), false)];
        // No slot waits for a request that is ahead, so one bad exit need not cost it an attempt.
        let is_ahead = attempt.is_ahead();
        let mut may_redial = is_raced && is_ahead;

        while let Some(Running { record, .. }) = dials.last() {
            let urgency = match (record.report.is_rival, is_ahead) {
                (_, true) => Urgency::Low,
                (false, false) => Urgency::Usual,
                (true, false) => Urgency::High,
            };
            let rival = self.racing.race(record.began, urgency, || pass.for_rival());
            let (mut ended, result) = tokio::select! {
                biased;
                ended = first_to_end(&mut dials) => ended,
                rival = rival, if is_raced => {
                    dials.push(start(rival, true));
                    continue;
                }
            };
            let last_worked = self.racing.last_worked();
            ended.record.end(result.is_ok());
            let error = match result {
                Ok(stream) => {
                    if !ended.pass.is_same(pass) {
                        pass.return_permit();
                    }
                    return Ok((stream, ended.record));
                }
                Err(error) => error,
            };
            let is_exits = is_exits_fault(&error);
            if dials.is_empty() && is_exits && last_worked && std::mem::take(&mut may_redial) {
                dials.extend(pass.for_rival().map(|again| start(again, false)));
            }
            if dials.is_empty() || (!is_exits && ended.pass.is_same(pass)) {
                return Err(error);
            }
            blame::report(Error::new(error), &ended.pass, &self.credentials);
        }
        Err(Error::config("a race has ended with no dial").into())
    }

    fn record(&self, target: &Uri, attempt: &Attempt, is_raced: bool, is_rival: bool) -> Record {
        let earns = is_raced && !is_rival;
        Record {
            report: DialReport {
                outcome: DialOutcome::Wasted,
                setup_time: None,
                is_rival,
            },
            observers: attempt.observers(),
            began: Instant::now(),
            timing: (!is_plain_uri(target)).then(|| self.racing.begin(earns)),
        }
    }
}

impl Record {
    fn end(&mut self, has_opened: bool) {
        match has_opened {
            true => self.report.setup_time = Some(self.began.elapsed()),
            false => self.report.outcome = DialOutcome::Failed,
        }
        if let Some(timing) = self.timing.take() {
            timing.end(has_opened);
        }
    }
}

/// Waits for one of the dials to end, and removes it.
async fn first_to_end<T>(dials: &mut Vec<Running<T>>) -> (Running<T>, Result<T, BoxError>) {
    let ended = poll_fn(|cx| {
        for (index, dial) in dials.iter_mut().enumerate() {
            if let Poll::Ready(result) = dial.opening.as_mut().poll(cx) {
                return Poll::Ready((index, result));
            }
        }
        Poll::Pending
    });
    let (index, result) = ended.await;
    (dials.remove(index), result)
}

/// Whether a dial's failure is specific to its exit, so that another exit might succeed.
fn is_exits_fault(error: &BoxError) -> bool {
    let ours = error.downcast_ref::<Error>();
    ours.is_none_or(|error| error.verdict().scope() == Scope::Exit)
}
