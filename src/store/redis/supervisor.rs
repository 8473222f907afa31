//! The handle's one task: it reconnects, and renews leases. It ends with the last handle.

use std::{sync::Weak, time::Duration};

use redis::RedisResult;
use tokio::time::Instant;

use super::{
    Inner, Redis,
    connection::{Connection, Target},
    worker::LEASE,
};

/// How long one attempt to connect may take. No request waits for it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How often the connection is checked.
const TICK: Duration = Duration::from_millis(500);
/// Leases are renewed this many at a time, so that requests' calls are not stuck behind thousands.
const RENEWAL_BATCH: usize = 64;
const RENEWAL_GAP: Duration = Duration::from_millis(2);

pub(super) async fn supervise(inner: Weak<Inner>, target: Target, lease: Duration) {
    let mut renewed = Instant::now();
    loop {
        tokio::time::sleep(TICK.min(lease / 6)).await;
        let Some(redis) = inner.upgrade().map(Redis) else {
            return;
        };
        let link = &redis.0.link;
        // Otherwise a connection that died while idle would be discovered only by the next request.
        if link.outage().is_none()
            && let Err(cause) = redis.ping().await
        {
            redis.0.lost(&cause.to_string());
        }
        if link.outage().is_some() && reconnect(&redis, &target).await {
            link.end_outage();
        }
        link.resume();
        link.export_metrics();
        // A server that answers, though it is full, still has leases on its letters to renew.
        if link.outage().is_some() && redis.ping().await.is_err() {
            continue;
        }
        let orphans = std::mem::take(&mut *redis.0.orphans.lock());
        for claim in orphans {
            redis.end(claim);
        }
        if renewed.elapsed() >= lease / 3 {
            renewed = Instant::now();
            redis.read_clock().await;
            let claims: Vec<_> = redis.0.worker.claims.lock().values().cloned().collect();
            for batch in claims.chunks(RENEWAL_BATCH) {
                for claim in batch {
                    redis.renew(claim.clone());
                }
                tokio::time::sleep(RENEWAL_GAP).await;
            }
        }
    }
}

/// Sets a working connection on `inner`. Succeeds only if the server also runs scripts and accepts
/// writes.
pub(super) async fn establish(target: &Target, inner: &Inner) -> RedisResult<()> {
    let timed_out = |_| std::io::Error::from(std::io::ErrorKind::TimedOut);
    tokio::time::timeout(CONNECT_TIMEOUT, connect_and_check(target, inner))
        .await
        .map_err(timed_out)?
}

async fn connect_and_check(target: &Target, inner: &Inner) -> RedisResult<()> {
    let worker = &inner.worker;
    let known = inner.connection.read().clone();
    let mut connection = match known {
        // A cluster connection reconnects by itself, and knows more nodes than the URL names.
        Some(cluster @ Connection::Cluster(_)) => cluster,
        _ => Connection::open(target, worker).await?,
    };
    connection.ping().await?;
    *inner.connection.write() = Some(connection.clone());

    let key = format!("{}:{{{}}}:alive", inner.prefix, worker.tag());
    let check = LEASE.call("").arg("operation", "check");
    let check = check.arg("id", &worker.name);
    let asked = Instant::now();
    let reply = connection.eval(worker, &[key], &check).await?;
    inner.clock.set(reply.number("now"), asked);
    Ok(())
}

async fn reconnect(redis: &Redis, target: &Target) -> bool {
    // A server that answers, but too slowly, would only make the next request time out.
    establish(target, &redis.0).await.is_ok() && redis.ping().await.is_ok()
}
