//! A fixed-size set that evicts old entries.

use std::hash::{BuildHasher, Hash};

use foldhash::fast::FixedState;

/// Enough for the hosts that a crawl works on at one time.
const CAPACITY: usize = 2048;

/// A direct-mapped cache of keys: each new one replaces whichever had its place.
pub(crate) struct Recent(Box<[Option<Key>]>);

/// The hash of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(u64);

impl Key {
    pub(crate) fn of(value: impl Hash) -> Self {
        Self(FixedState::default().hash_one(value))
    }

    fn index(self) -> usize {
        (self.0 % CAPACITY as u64) as usize
    }
}

impl Default for Recent {
    fn default() -> Self {
        Self(vec![None; CAPACITY].into())
    }
}

impl Recent {
    pub(crate) fn insert(&mut self, key: Key) {
        self.0[key.index()] = Some(key);
    }

    pub(crate) fn remove(&mut self, key: Key) {
        self.0[key.index()].take_if(|held| *held == key);
    }

    pub(crate) fn contains(&self, key: Key) -> bool {
        self.0[key.index()] == Some(key)
    }
}
