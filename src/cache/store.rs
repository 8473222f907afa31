//! Where entries are kept. A store that fails has no entry, and takes none.

use std::{fmt, path::Path, sync::Arc};

use bytes::Bytes;
use quick_cache::{Weighter, sync::Cache};
use tower_egress::{Error, ErrorKind};

use super::{disk::Disk, key::Key};

/// About what an entry takes in memory besides its bytes.
const ENTRY_OVERHEAD: u64 = 128;
/// The memory store is sized for entries of this many bytes at first, and for at most so many.
const USUAL_ENTRY: u64 = 20_000;
const MOST_EXPECTED: u64 = 100_000;

/// Where a [`CacheLayer`](super::CacheLayer) keeps its pages, compressed. Clones share them.
#[derive(Clone)]
pub struct Store(Arc<Kind>);

enum Kind {
    Memory(Cache<Key, Bytes, BySize>),
    Disk(Disk),
    #[cfg(feature = "redis")]
    Redis(tower_egress::Redis, std::time::Duration),
}

#[derive(Clone)]
struct BySize;

impl Weighter<Key, Bytes> for BySize {
    fn weight(&self, _: &Key, entry: &Bytes) -> u64 {
        ENTRY_OVERHEAD + entry.len() as u64
    }
}

impl Store {
    /// A store of at most `max_bytes`, for as long as the process runs.
    pub fn memory(max_bytes: u64) -> Self {
        let expected = (max_bytes / USUAL_ENTRY).clamp(1, MOST_EXPECTED) as usize;
        let cache = Cache::with_weighter(expected, max_bytes.min(u64::MAX / 2), BySize);
        Self(Arc::new(Kind::Memory(cache)))
    }

    /// A store of about `max_bytes` in `folder`, which is created if need be. The least recently used
    /// pages go first. Several processes can share it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Storage`] if the folder cannot be used.
    pub async fn disk(folder: impl AsRef<Path>, max_bytes: u64) -> Result<Self, Error> {
        let folder = folder.as_ref();
        let disk = Disk::open(folder.to_owned(), max_bytes)
            .await
            .map_err(|why| {
                Error::refused(
                    ErrorKind::Storage,
                    format!("cannot open the cache in {}: {why}", folder.display()),
                )
            })?;
        Ok(Self(Arc::new(Kind::Disk(disk))))
    }

    /// A store that a fleet shares, in which a page lasts for `lifetime`.
    ///
    /// Its bound is Redis's `maxmemory`. So give it a server of its own, with
    /// `maxmemory-policy allkeys-lru`: the one that holds the fleet's limits must never fill up.
    #[cfg(feature = "redis")]
    pub fn redis(redis: &tower_egress::Redis, lifetime: std::time::Duration) -> Self {
        Self(Arc::new(Kind::Redis(redis.clone(), lifetime)))
    }

    pub(super) async fn get(&self, key: Key) -> Option<Bytes> {
        match &*self.0 {
            Kind::Memory(cache) => cache.get(&key),
            Kind::Disk(disk) => disk.get(key).await.map(Bytes::from),
            #[cfg(feature = "redis")]
            Kind::Redis(redis, _) => redis.get(&name_on_redis(key)).await.map(Bytes::from),
        }
    }

    pub(super) async fn put(&self, key: Key, entry: Vec<u8>) {
        match &*self.0 {
            Kind::Memory(cache) => cache.insert(key, entry.into_boxed_slice().into()),
            Kind::Disk(disk) => disk.put(key, entry).await,
            #[cfg(feature = "redis")]
            Kind::Redis(redis, lifetime) => {
                let _ = redis.set(&name_on_redis(key), entry, *lifetime).await;
            }
        }
    }
}

#[cfg(feature = "redis")]
fn name_on_redis(key: Key) -> String {
    format!("page:{}", blake3::Hash::from(key))
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}
