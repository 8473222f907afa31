//! One Redis for a fleet of workers.

mod backlog;
mod blobs;
mod builder;
mod calls;
mod clock;
mod connection;
mod held;
mod link;
mod stored;
mod supervisor;
mod worker;

use std::{fmt, sync::Arc, time::Duration};

use parking_lot::{Mutex, RwLock};
use tokio::{runtime::Handle, sync::watch};

pub use self::builder::RedisBuilder;
use self::{
    backlog::Backlog,
    clock::ServerClock,
    connection::Connection,
    link::Link,
    worker::{Claim, Worker},
};
pub(crate) use self::{held::Held, stored::Stored, worker::Mailbox};
use super::Epoch;
use crate::{Error, ErrorKind};

/// The version of every key's name and content.
const FORMAT: &str = "v1";
/// With no fallback, a request that is refused during an outage is told to retry after this.
const OUTAGE_WAIT: Duration = Duration::from_secs(1);

/// A handle that makes the layers' state fleet-wide.
///
/// Pass the same handle to each layer's `share` method. Workers with the same Redis and prefix then
/// share one set of slots, paces, pauses, retry budgets, route health and session generations.
///
/// ```no_run
/// use tower_egress::{CircuitBreakerLayer, HostLimitLayer, Redis};
///
/// # async fn run() -> Result<(), tower_egress::Error> {
/// let redis = Redis::connect("redis://127.0.0.1:6379").await?;
/// let limits = HostLimitLayer::new().share(&redis);
/// let breaker = CircuitBreakerLayer::new().share(&redis);
/// // ... and before the process exits:
/// redis.flush().await;
/// # Ok(())
/// # }
/// ```
///
/// It needs Redis 6.2 or later; a cluster is detected. While Redis is slow or unavailable, or
/// evicts the fleet's keys, each worker falls back to its share of the limits, and sharing resumes
/// by itself. Run it with `maxmemory-policy noeviction`.
#[derive(Clone)]
pub struct Redis(Arc<Inner>);

struct Inner {
    /// The user's prefix and the format version.
    prefix: String,
    timeout: Duration,
    worker: Arc<Worker>,
    runtime: Handle,
    connection: RwLock<Option<Connection>>,
    backlog: Backlog,
    clock: ServerClock,
    link: Link,
    /// Leases that ended while Redis could not be told.
    orphans: Mutex<Vec<Arc<Claim>>>,
    /// Each call in the background holds a receiver.
    posted: watch::Sender<()>,
    /// How many calls of `flush` are waiting.
    flushes: watch::Sender<usize>,
}

/// Counts one call of `flush` for as long as it lives.
struct Flush<'a>(&'a watch::Sender<usize>);

impl Drop for Flush<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl Redis {
    /// Connects to a `redis://` or `rediss://` URL with the default settings.
    ///
    /// # Errors
    ///
    /// As [`RedisBuilder::connect`].
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::builder(url).connect().await
    }

    /// Starts a handle with other settings.
    pub fn builder(url: &str) -> RedisBuilder {
        RedisBuilder::new(url)
    }

    /// Whether state is being shared at this moment.
    pub fn is_connected(&self) -> bool {
        self.0.link.is_connected()
    }

    /// Waits until Redis has been told of every request that has ended.
    ///
    /// Results are reported in the background. Call this before the process exits, or its last
    /// slots stay taken until their leases expire.
    pub async fn flush(&self) {
        self.0.flushes.send_modify(|count| *count += 1);
        let _flush = Flush(&self.0.flushes);
        self.0.posted.closed().await;
    }

    /// Seconds on Redis's clock.
    pub(crate) fn now(&self) -> f64 {
        self.0.clock.now()
    }

    pub(crate) fn epoch(&self) -> Epoch {
        self.0.link.epoch()
    }

    /// Stops sharing for a while, since Redis has lost keys that should exist.
    pub(crate) fn note_eviction(&self) {
        if self.0.link.begin_hold_off() {
            self.0.worker.wake_all();
        }
    }

    /// Whether a layer may decide alone, now that Redis cannot.
    pub(crate) fn allow_fallback(&self) -> Result<(), Error> {
        if self.0.link.fallback {
            return Ok(());
        }
        let why = "Redis is unavailable, and falling back to local limits is turned off";
        Err(Error::local(ErrorKind::Overloaded, why).come_back_in(OUTAGE_WAIT))
    }
}

impl Inner {
    fn lost(&self, cause: &str) {
        if self.link.begin_outage(cause) {
            self.worker.wake_all();
        }
    }
}

/// Two handles are equal if one is a clone of the other.
impl PartialEq for Redis {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redis")
            .field("prefix", &self.0.prefix)
            .field("connected", &self.is_connected())
            .finish_non_exhaustive()
    }
}
