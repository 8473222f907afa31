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
///
/// # How it is shared
///
/// Redis enforces what must be atomic on a request's path: slots, spacing, pauses and the quota. A send
/// time can be reserved up to 100 ms ahead, and a pause also reaches requests that already have a
/// slot.
///
/// The workers decide the rest. Each applies its results to its own copy of the pace, the
/// route's health and the retry budget, and writes the copy back by compare-and-set in the background:
/// about three times a second, and at once after a failure. So workers can differ for a moment. Retries
/// that they take at the same time can overdraw a budget, which is then paid back. And before a route
/// that has worked opens for a run of failures, or any route for failures among concurrent requests, a
/// worker waits a second and tries one more request.
///
/// A new limit shows in the refusals of all workers together. So a worker writes a refusal before it
/// queues on Redis again for that host, and waits about a second at most for that. It does not wait if
/// the host is known to be noisy, or with `adaptive = false`.
///
/// # Keys
///
/// A key is `PREFIX:v1:{TAG}:NAME`, where `v1` is the format's version, and all keys of a script share
/// the tag. Times are on Redis's clock.
///
/// | tag | names | hold | expire |
/// | --- | --- | --- | --- |
/// | the host | `slots`, `probe:CC` | the slots and probes in use | after twice `claim_ttl` |
/// | the host | `line`, `line-expiry` | the workers that wait | after 1.5 s |
/// | the host | `workers` | the workers that use the host | after 10 s |
/// | the host | `gate` | the schedule, the current pace, the pause, the quota, and a `stamp` that changes if keys are lost | 10 minutes after their last effect |
/// | the host | `pace` | the pace controller | after 10 minutes |
/// | the host | `health:CC` | each route's health | 10 minutes after their last effect |
/// | the host | `budget` | the retry budgets | after 10 minutes |
/// | `session:ID`, with the id of generation 0 | `generation` | a session's generation, when its exit expires, and `place`: the first place in which its name was used | one ttl after its last use |
/// | `account:HASH` | `spend` | the billed bytes and the workers that add to them, if there is a `max_bytes` | a day after the last addition |
/// | `cost:HASH` | `spend` | the same for `max_cost`, in billionths of the currency | the same |
/// | the host | `tier:NAME` | whether the host serves that tier | an hour after its last effect |
/// | `page:HASH` | `blob` | a cached page | after the store's lifetime |
/// | `worker:ID` | `alive` | a check that the server takes writes | after twice `claim_ttl` |
/// | `letters:NAME` | `stream`, `index`, `holders` | dead letters | never |
/// | `letters:NAME` | `claims` | the letters that are being replayed | after twice `claim_ttl` |
///
/// State of 0.1.0 and 0.1.1 opens as it is, except for the causes and exits in 0.1.0's `failures:CC` lists.
///
/// # Round trips
///
/// A successful request waits for one round trip, or two with a sticky lease. It waits for one more if
/// its worker's copy of the route's health is over 250 ms old, so a route opens for all within that time.
/// Its results are reported in the background. Only the next request in a worker's queue for a host talks
/// to Redis: when it is notified, and otherwise twice a second. So waiting costs the same for 1,000
/// requests as for one. Workers take turns.
///
/// # An outage
///
/// - The call that finds Redis slow or gone waits for `timeout`. Later requests do not wait at all.
/// - Each worker then falls back to its share: the concurrency, rate and pace, divided by the workers
///   that it last saw on the host, and at least one slot. A host that is new takes the latest count of
///   any host. A worker that has never reached Redis knows of no others. With `fallback(false)`,
///   workers refuse requests instead.
/// - A count of workers that has dropped is believed only once it has stayed lower for 10 s.
/// - Each worker may spend its share of what was left of `max_bytes`.
/// - After a restart with no data, workers write back the session generations that they know. Paces and
///   route health are learned again, and requests that were already under way go uncounted.
/// - Parking on Redis is tried again for 5 s, by all waiting requests at once. If Redis is still lost
///   then, the request is not parked, and its error says so.
///
/// # Eviction
///
/// A Redis that evicts keys keeps answering, but has forgotten which slots are taken. So each request
/// for a slot also checks the latest one that the worker was granted on that host. Keys were lost if
/// that slot is gone while it is in use, or if the gate has been replaced before it could expire.
///
/// The worker then acts as in an outage for 30 s, and the cause in `store_lost` names eviction. The
/// host's other workers do the same at their next request. Dead letters are still parked and replayed.
/// `FLUSHALL`, a cluster failover that loses writes, and another worker's reset of a damaged key can
/// have the same effect.
///
/// This limits the harm, and does not replace `noeviction`:
///
/// - Requests that are under way when a worker stops or resumes sharing are counted on one side only,
///   so a host can briefly get more than its concurrency.
/// - A worker that has never counted the others, since Redis was already evicting, takes the whole limit
///   for its share.
/// - Only the loss of slots and gates is noticed, and that of a slot only within `claim_ttl` of its grant.
///   Other keys are learned again, as after a restart.
/// - An `allkeys-*` policy can evict dead letters, unnoticed.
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
