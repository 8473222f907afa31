//! One Redis for a fleet of workers.

mod builder;
mod connection;
mod held;
mod supervisor;

use std::{
    collections::HashMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Waker},
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use tokio::{runtime::Handle, sync::watch, time::Instant};
use tracing::Instrument;

pub use self::builder::RedisBuilder;
pub(crate) use self::held::Held;
use self::{connection::Connection, held::Claim};
use super::{Call, Entry, Reply, Retention, Table};
use crate::{Error, ErrorKind, util::host::Host};

/// The version of every key's name and content.
const FORMAT: &str = "v1";

/// A handle that makes the layers' state fleet-wide.
///
/// Give the same handle to each layer's `share` method. Workers with the same Redis and prefix
/// then keep one set of slots, paces, pauses, retry budgets, route health and session generations.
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
/// It needs Redis 6.2 or later; a cluster is detected. While Redis is slow or gone the layers
/// apply their limits to this process alone, and sharing resumes by itself.
#[derive(Clone)]
pub struct Redis(Arc<Inner>);

struct Inner {
    /// The user's prefix and the format version.
    prefix: String,
    timeout: Duration,
    lease: Duration,
    fallback: bool,
    worker: String,
    runtime: Handle,
    connection: RwLock<Option<Connection>>,
    connected: AtomicBool,
    /// Why it was last lost.
    cause: Mutex<String>,
    next_id: AtomicU64,
    /// The leases that this process holds or waits for, by id.
    claims: Mutex<HashMap<Arc<str>, Arc<Claim>>>,
    /// Leases that ended while Redis could not be told.
    orphans: Mutex<Vec<Arc<Claim>>>,
    /// Each call in the background holds a receiver.
    posted: watch::Sender<()>,
    notices: Table<Notice>,
}

const NOTICE_LIFETIME: Duration = Duration::from_millis(250);

struct Notice {
    heard: Instant,
    at: f64,
    countries: Vec<String>,
}

impl Entry for Notice {
    fn retention(&self, now: Instant) -> Retention {
        if now - self.heard < NOTICE_LIFETIME {
            Retention::Pinned
        } else {
            Retention::Expired
        }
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
        self.0.connected.load(Relaxed)
    }

    /// Waits until Redis has been told of every request that has ended.
    ///
    /// Results are reported in the background. Call this before the process exits, or its last
    /// slots stay taken until their leases expire.
    pub async fn flush(&self) {
        self.0.posted.closed().await;
    }

    /// Keeps the list of a host's open routes that came with a reply.
    pub(crate) fn note_open_routes(&self, host: &Host, at: f64, countries: Vec<String>) {
        let heard = Instant::now();
        let notice = || Notice {
            heard,
            at,
            countries: Vec::new(),
        };
        self.0.notices.with(host.key(), heard, notice, |notice| {
            *notice = Notice {
                heard,
                at,
                countries,
            };
        });
    }

    /// When a route was heard to be closed, on Redis's clock, if that was a moment ago.
    pub(crate) fn heard_closed(&self, host: &Host, country: &str) -> Option<f64> {
        self.0.notices.get(host.key(), |notice| {
            let closed = !notice.countries.iter().any(|open| open == country);
            (closed && notice.heard.elapsed() < NOTICE_LIFETIME).then_some(notice.at)
        })?
    }

    /// Whether a layer may decide alone, now that Redis cannot.
    pub(crate) fn allow_fallback(&self) -> Result<(), Error> {
        if self.0.fallback {
            return Ok(());
        }
        let why = "Redis is unavailable, and falling back to local limits is turned off";
        Err(Error::local(ErrorKind::Overloaded, why).come_back_in(Duration::from_secs(1)))
    }

    /// Runs a script. Gives `None` if Redis fails it, and at once while Redis is unavailable.
    pub(crate) async fn run(&self, call: Call) -> Option<Reply> {
        self.try_run(call).await.ok()
    }

    /// As [`run`](Self::run), with the cause of a failure.
    pub(crate) async fn try_run(&self, call: Call) -> Result<Reply, String> {
        self.run_on(&self.keys(&call), &call).await
    }

    async fn run_on(&self, keys: &[String], call: &Call) -> Result<Reply, String> {
        if !self.is_connected() {
            return Err(self.0.cause.lock().clone());
        }
        let reply = self.eval(keys, call).await;
        reply.inspect_err(|cause| self.0.lost(cause))
    }

    /// Runs a script that no request waits for, even on a server that is of no use to the layers.
    /// One that is out of memory can still be drained.
    #[cfg(feature = "dead-letter")]
    pub(crate) async fn run_aside(&self, call: Call) -> Result<Reply, String> {
        self.eval(&self.keys(&call), &call).await
    }

    /// How long a call may take.
    #[cfg(feature = "dead-letter")]
    pub(crate) fn timeout(&self) -> Duration {
        self.0.timeout
    }

    async fn eval(&self, keys: &[String], call: &Call) -> Result<Reply, String> {
        self.in_time(self.connection()?.eval(&self.0, keys, call))
            .await
    }

    async fn ping(&self) -> Result<(), String> {
        self.in_time(self.connection()?.ping()).await
    }

    fn connection(&self) -> Result<Connection, String> {
        let connection = self.0.connection.read().clone();
        connection.ok_or_else(|| self.0.cause.lock().clone())
    }

    async fn in_time<T>(
        &self,
        query: impl Future<Output = redis::RedisResult<T>>,
    ) -> Result<T, String> {
        match tokio::time::timeout(self.0.timeout, query).await {
            Ok(result) => result.map_err(|error| error.to_string()),
            Err(_) => Err(format!("no answer within {:?}", self.0.timeout)),
        }
    }

    /// Runs a script off the request's path. `ends` is a lease that the script gives up.
    pub(crate) fn post(
        &self,
        call: Call,
        ends: Option<Held>,
        then: impl FnOnce(Reply) + Send + 'static,
    ) {
        let (redis, ended) = (self.clone(), ends.and_then(Held::into_claim));
        self.background(async move {
            match redis.run(call).await {
                Some(reply) => then(reply),
                None => redis.0.orphans.lock().extend(ended),
            }
        });
    }

    fn background(&self, work: impl Future<Output = ()> + Send + 'static) {
        let _runtime = self.0.runtime.enter();
        let posted = self.0.posted.subscribe();
        let mut work = Box::pin(async move {
            work.await;
            drop(posted);
        });
        // The first poll queues the command, so a slot is freed before the next one is asked for.
        if work
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
        {
            self.0.runtime.spawn(work.in_current_span());
        }
    }

    fn keys(&self, call: &Call) -> Vec<String> {
        let key = |name: &&str| {
            let qualifier = if name.ends_with(':') {
                &call.qualifier
            } else {
                ""
            };
            format!("{}:{{{}}}:{name}{qualifier}", self.0.prefix, call.tag)
        };
        call.script.keys.iter().map(key).collect()
    }
}

impl Inner {
    /// The start of the name of each worker's channel.
    fn channels(&self) -> String {
        format!("{}:wake:", self.prefix)
    }

    fn lost(&self, cause: &str) {
        if self.connected.swap(false, Relaxed) {
            self.warn_lost(cause);
            self.claims
                .lock()
                .values()
                .for_each(|claim| claim.wake.notify_one());
        }
    }

    fn warn_lost(&self, cause: &str) {
        cause.clone_into(&mut self.cause.lock());
        tracing::warn!(
            target: "tower_egress",
            event = "store_lost",
            cause,
            fallback = self.fallback,
            "Redis is unavailable"
        );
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
