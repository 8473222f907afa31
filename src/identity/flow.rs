//! Units of several requests that must be sent from one exit.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::flow_run::{Flow, FlowRun};
use crate::Lease;

/// Runs `steps` under one exit, and starts it again under a new one if that exit is lost.
///
/// The closure gets a lease that is pinned to one generation of the session. Put it on every
/// request. If a step is blocked, or the ttl has expired since the session's first send, the step
/// ends with [`SessionRetired`](crate::ErrorKind::SessionRetired). Propagate that with `?`, and the
/// closure is called again. Keep tokens inside the closure, so that none crosses from one exit to
/// the next. The exit keeps the cookies that the steps receive.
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
///   host's budget. Past either, the step ends with [`Exhausted`](crate::ErrorKind::Exhausted).
/// - Once a step that is not idempotent may have been applied, the flow does not restart. Mark
///   such a step [`Repeatable`](crate::Repeatable) if it is safe to do again, as a login usually is.
///   An `Idempotency-Key` is not enough, since the closure may make a new key each time.
/// - Every step keeps the flow's place in a host's queue.
/// - A rotating lease gets a session of its own, with a random name. A pooled one borrows a
///   session, and its cookies, until the closure returns.
/// - A step is useless on its own, so `DeadLetterLayer` does not park it.
pub async fn flow<F, Fut, T, E>(mut lease: Lease, mut steps: F) -> Result<T, E>
where
    F: FnMut(Lease) -> Fut,
    Fut: Future<Output = Result<T, E>>,
{
    if lease.get_session().is_none() && lease.get_pool().is_none() {
        lease = lease.named(&format!("flow-{:032x}", fastrand::u128(..)));
    }
    let flow = Arc::new(Flow::default());
    loop {
        let run = Arc::new(FlowRun::new(flow.clone()));
        lease.run = Some(run.clone());
        let result = steps(lease.clone()).await;
        run.end();
        let restart_at = match result {
            Ok(output) => return Ok(output),
            Err(error) => run.restart_at().ok_or(error)?,
        };
        run.back_off(restart_at).await;
        flow.has_restarted.store(true, Relaxed);
    }
}
