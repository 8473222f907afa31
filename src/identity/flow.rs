//! Units of several requests that must leave from one exit.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Error, ErrorKind, Lease, Reason, identity::session::Stamp, util::opaque_debug};

/// Runs `steps` under one exit, and starts it again under a new one if that exit is lost.
///
/// The closure gets a lease that is pinned to one generation of the session. Put it on every
/// request. If a step is blocked, or the ttl has lapsed since the session's first send, the step
/// ends with [`ErrorKind::SessionRetired`]. Pass that on with `?`, and the closure is called again.
/// Keep cookies and tokens inside the closure, so that none crosses from one exit to the next.
///
/// ```
/// use tower::{Service, ServiceExt};
/// use tower_egress::{BoxError, Error, Lease, flow};
///
/// async fn listing<S, B>(client: S) -> Result<Vec<http::Response<B>>, BoxError>
/// where
///     S: Service<http::Request<()>, Response = http::Response<B>, Error = Error> + Clone,
/// {
///     let client = &client;
///     flow(Lease::sticky("listing"), |lease| async move {
///         let mut pages = Vec::new();
///         for page in 1..=3 {
///             let url = format!("https://shop.example/list?page={page}");
///             let request = http::Request::get(url).extension(lease.clone()).body(())?;
///             pages.push(client.clone().oneshot(request).await?);
///         }
///         Ok(pages)
///     })
///     .await
/// }
/// ```
///
/// - The stack needs `IdentityRetryLayer`, which decides on restarts, above `GatewayAuthLayer`.
/// - The retries of all steps and the restarts share one cap, `max_attempts - 1`, and draw on the
///   host's budget. Past either, the step ends with [`ErrorKind::Exhausted`].
/// - Once a step that is not idempotent may have been applied, the flow does not restart. Mark
///   such a step [`Repeatable`](crate::Repeatable) if it is safe to do again, as a login usually is.
///   An `Idempotency-Key` is not enough, since the closure may make a new key each time.
/// - Every step keeps the flow's place in a host's queue.
/// - A rotating lease gets a session of its own, with a random name.
/// - A step is no use on its own, so `DeadLetterLayer` does not park it.
pub async fn flow<F, Fut, T, E>(mut lease: Lease, mut steps: F) -> Result<T, E>
where
    F: FnMut(Lease) -> Fut,
    Fut: Future<Output = Result<T, E>>,
{
    if lease.get_session().is_none() {
        lease = lease.named(&format!("flow-{:032x}", fastrand::u128(..)));
    }
    let flow = Arc::new(Flow {
        arrival: OnceLock::new(),
        retries: AtomicU32::new(0),
        unsafe_steps: AtomicU32::new(0),
    });
    loop {
        let run = Arc::new(Run {
            flow: flow.clone(),
            pin: OnceLock::new(),
            end: Mutex::default(),
        });
        lease.run = Some(run.clone());
        let restart_at = match (steps(lease.clone()).await, *run.end.lock()) {
            (Err(_), End::RestartAt(at)) if flow.is_safe_to_restart() => at,
            (result, _) => return result,
        };
        tokio::time::sleep_until(restart_at).await;
    }
}

/// What all runs of a flow share.
pub(crate) struct Flow {
    pub(crate) arrival: OnceLock<Instant>,
    pub(crate) retries: AtomicU32,
    /// Steps that are unsafe to repeat, and are under way or may have been applied.
    pub(crate) unsafe_steps: AtomicU32,
}

impl Flow {
    pub(crate) fn is_safe_to_restart(&self) -> bool {
        self.unsafe_steps.load(Relaxed) == 0
    }
}

/// One call of a flow's closure.
pub(crate) struct Run {
    pub(crate) flow: Arc<Flow>,
    /// The generation of the first step, and when its exit expires.
    pin: OnceLock<(u64, Instant)>,
    pub(crate) end: Mutex<End>,
}

opaque_debug!(Run);

#[derive(Clone, Copy, Default)]
pub(crate) enum End {
    #[default]
    Undecided,
    RestartAt(Instant),
    GivenUp(Reason),
}

impl Run {
    /// Fails if a step sent under `stamp` would leave from another exit than the first step did.
    pub(crate) fn check(&self, stamp: &Stamp) -> Result<(), Error> {
        let (generation, expires) = *self.pin.get_or_init(|| (stamp.generation, stamp.expires));
        let lapsed = Instant::now() >= expires;
        if stamp.generation == generation && !lapsed {
            return Ok(());
        }
        let why = if lapsed {
            "the flow's ttl lapsed"
        } else {
            "the flow's session was retired"
        };
        if stamp.generation == generation {
            stamp.retire(&why);
        }
        Err(Error::local(ErrorKind::SessionRetired, why))
    }
}
