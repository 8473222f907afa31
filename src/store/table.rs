//! A keyed table that keeps itself small.

use std::{convert::Infallible, hash::BuildHasher, sync::LazyLock};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::time::Instant;

const SHARDS: usize = 128;
/// How many entries that are worth something a shard keeps at a sweep. It grows to twice what a
/// sweep leaves, so a table holds 8,192 to 16,384 such entries.
const KEPT: usize = 64;

/// What would be lost if an entry were forgotten.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Retention {
    /// It equals a fresh entry.
    Expired,
    /// History. In a full table it goes: untroubled entries first, then the least recently used.
    Evictable { troubled: bool, used: Instant },
    /// Something in use or in force. It is never forgotten.
    Pinned,
}

pub(crate) trait Entry {
    fn retention(&self, now: Instant) -> Retention;
}

/// A name, and a qualifier that is often empty. Its hash is the same in every table.
#[derive(Clone, Copy)]
pub(crate) struct Key<'a> {
    pub(crate) hash: u64,
    pub(crate) name: &'a str,
    pub(crate) qualifier: &'a str,
}

impl<'a> Key<'a> {
    #[inline]
    pub(crate) fn new(name: &'a str) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        Self {
            hash: HASHER.hash_one(name),
            name,
            qualifier: "",
        }
    }

    #[inline]
    pub(crate) fn qualified(self, qualifier: &'a str) -> Self {
        if qualifier.is_empty() {
            return self;
        }
        Self {
            hash: self.hash ^ Self::new(qualifier).hash.rotate_left(1),
            qualifier,
            ..self
        }
    }
}

/// Entries are reached under their shard's lock, so closures must not call out of the crate.
pub(crate) struct Table<V> {
    shards: Box<[Shard<V>]>,
}

/// Each on a cache line of its own.
#[repr(align(128))]
struct Shard<V>(Mutex<Rows<V>>);

struct Rows<V> {
    rows: HashTable<Box<Row<V>>>,
    sweep_at: usize,
}

struct Row<V> {
    hash: u64,
    name: SmolStr,
    qualifier: SmolStr,
    value: V,
}

impl<V> Row<V> {
    fn is(&self, key: Key<'_>) -> bool {
        self.name == key.name && self.qualifier.bytes().eq(key.qualifier.bytes())
    }
}

impl<V> Default for Table<V> {
    fn default() -> Self {
        let shard = |_| {
            Shard(Mutex::new(Rows {
                rows: HashTable::new(),
                sweep_at: 0,
            }))
        };
        Self {
            shards: (0..SHARDS).map(shard).collect(),
        }
    }
}

impl<V: Entry> Table<V> {
    fn shard(&self, key: Key<'_>) -> &Mutex<Rows<V>> {
        // hashbrown goes by the lowest and the highest bits.
        &self.shards[(key.hash >> 32) as usize % SHARDS].0
    }

    /// Acts on an entry, which is made if it is missing.
    pub(crate) fn with<R>(
        &self,
        key: Key<'_>,
        now: Instant,
        make: impl FnOnce() -> V,
        act: impl FnOnce(&mut V) -> R,
    ) -> R {
        let Ok(result) = self.try_with(key, now, || Ok::<_, Infallible>(make()), act);
        result
    }

    pub(crate) fn try_with<R, E>(
        &self,
        key: Key<'_>,
        now: Instant,
        make: impl FnOnce() -> Result<V, E>,
        act: impl FnOnce(&mut V) -> R,
    ) -> Result<R, E> {
        let mut shard = self.shard(key).lock();
        let value = match shard.rows.find_mut(key.hash, |row| row.is(key)) {
            Some(row) => &mut row.value,
            None => shard.insert(key, make()?, now),
        };
        Ok(act(value))
    }

    /// Acts on an entry if it is there.
    pub(crate) fn get<R>(&self, key: Key<'_>, act: impl FnOnce(&mut V) -> R) -> Option<R> {
        self.shard(key)
            .lock()
            .rows
            .find_mut(key.hash, |row| row.is(key))
            .map(|row| act(&mut row.value))
    }

    pub(crate) fn for_each(&self, mut act: impl FnMut(&str, &mut V)) {
        for shard in &self.shards {
            shard
                .0
                .lock()
                .rows
                .iter_mut()
                .for_each(|row| act(&row.name, &mut row.value));
        }
    }
}

impl<V: Entry> Rows<V> {
    #[cold]
    fn insert(&mut self, key: Key<'_>, value: V, now: Instant) -> &mut V {
        if self.rows.len() >= self.sweep_at {
            self.sweep(now);
        }
        let row = Box::new(Row {
            hash: key.hash,
            name: key.name.into(),
            qualifier: key.qualifier.into(),
            value,
        });
        let row = self.rows.insert_unique(key.hash, row, |row| row.hash);
        &mut row.into_mut().value
    }

    /// Runs each time the shard has doubled, so its cost is constant for each insertion.
    fn sweep(&mut self, now: Instant) {
        let worths = self.rows.iter().map(|row| row.value.retention(now));
        let mut history: Vec<_> = worths
            .filter(|w| matches!(w, Retention::Evictable { .. }))
            .collect();
        let mut surplus = history.len().saturating_sub(KEPT);
        let bar = match surplus.checked_sub(1) {
            Some(last) => *history.select_nth_unstable(last).1,
            None => Retention::Expired,
        };
        // Entries can tie at the bar; only as many of those go as must.
        surplus -= history.iter().filter(|worth| **worth < bar).count();
        self.rows.retain(|row| match row.value.retention(now) {
            Retention::Expired => false,
            worth if worth == bar && surplus > 0 => {
                surplus -= 1;
                false
            }
            worth => worth >= bar,
        });
        self.sweep_at = (2 * self.rows.len()).max(16);
        if self.rows.capacity() > 4 * self.sweep_at {
            self.rows.shrink_to(self.sweep_at, |row| row.hash);
        }
    }
}
