//! A bounded set that forgets what has been used least recently.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use hashlink::LinkedHashSet;

/// Enough for the hosts that a crawl works on at one time.
const CAPACITY: usize = 2048;

#[derive(Default)]
pub(crate) struct Recent(LinkedHashSet<Key>);

/// The hash of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(u64);

impl Key {
    pub(crate) fn of(value: impl Hash) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::default().hash_one(value))
    }
}

impl Recent {
    pub(crate) fn insert(&mut self, key: Key) {
        self.0.insert(key);
        if self.0.len() > CAPACITY {
            self.0.pop_front();
        }
    }

    pub(crate) fn remove(&mut self, key: Key) {
        self.0.remove(&key);
    }

    pub(crate) fn contains(&self, key: Key) -> bool {
        self.0.contains(&key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_least_recently_used_is_forgotten() {
        let mut recent = Recent::default();
        for number in (0..CAPACITY).chain([0, CAPACITY]) {
            recent.insert(Key::of(number));
        }
        let forgotten = (0..=CAPACITY).filter(|number| !recent.contains(Key::of(number)));
        assert_eq!(forgotten.collect::<Vec<_>>(), [1]);
    }
}
