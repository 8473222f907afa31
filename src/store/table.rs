//! A hash table that evicts entries to bound its size.

use std::{collections::HashMap, convert::Infallible};

use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::time::Instant;

/// How many evictable entries a table keeps at a sweep. It then grows to twice that.
const KEPT: usize = 8192;
/// A table smaller than this is not worth sweeping.
const MIN_SWEEP_AT: usize = 2048;
/// A table frees memory when its capacity is this many times what it needs until the next sweep.
const SHRINK_FACTOR: usize = 4;

/// How much an entry is worth keeping, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Retention {
    /// It equals a fresh entry.
    Expired,
    /// It holds history. A full table evicts untroubled entries first, then the least recently used.
    Evictable { troubled: bool, used: Instant },
    /// It is in use or in force, and is never evicted.
    Pinned,
}

pub(crate) trait Entry {
    fn retention(&self, now: Instant) -> Retention;
}

/// Entries are reached under the table's one lock, so a closure must not use the table again, or
/// call out of the crate.
pub(crate) struct Table<V>(Mutex<Rows<V>>);

struct Rows<V> {
    rows: HashMap<SmolStr, Box<V>>,
    /// The length at which the next insertion sweeps first.
    sweep_at: usize,
}

impl<V> Default for Table<V> {
    fn default() -> Self {
        Self(Mutex::new(Rows {
            rows: HashMap::new(),
            sweep_at: MIN_SWEEP_AT,
        }))
    }
}

impl<V: Entry> Table<V> {
    /// Calls `act` on an entry, creating it if it is missing.
    pub(crate) fn with<R>(
        &self,
        key: &str,
        now: Instant,
        make: impl FnOnce() -> V,
        act: impl FnOnce(&mut V) -> R,
    ) -> R {
        let Ok(result) = self.try_with(key, now, || Ok::<_, Infallible>(make()), act);
        result
    }

    /// Like [`with`](Self::with), where creating the entry can fail.
    pub(crate) fn try_with<R, E>(
        &self,
        key: &str,
        now: Instant,
        make: impl FnOnce() -> Result<V, E>,
        act: impl FnOnce(&mut V) -> R,
    ) -> Result<R, E> {
        let mut rows = self.0.lock();
        if let Some(value) = rows.rows.get_mut(key) {
            return Ok(act(value));
        }

        let value = make()?;
        let evicted = rows.sweep_if_due(now);
        let result = act(rows.rows.entry(key.into()).or_insert(Box::new(value)));
        // A subscriber is user code, so it must not run under the lock.
        drop(rows);
        if evicted > 0 {
            tracing::trace!(target: "tower_egress", evicted, "evicted idle entries from a table");
        }
        Ok(result)
    }

    /// Calls `act` on an entry, if it exists.
    pub(crate) fn get<R>(&self, key: &str, act: impl FnOnce(&mut V) -> R) -> Option<R> {
        self.0.lock().rows.get_mut(key).map(|value| act(value))
    }

    pub(crate) fn for_each(&self, mut act: impl FnMut(&str, &mut V)) {
        for (key, value) in &mut self.0.lock().rows {
            act(key, value);
        }
    }
}

impl<V: Entry> Rows<V> {
    /// Sweeps each time the table has doubled, for a constant amortized cost per insertion.
    ///
    /// Returns how many entries were removed.
    fn sweep_if_due(&mut self, now: Instant) -> usize {
        let before = self.rows.len();
        if before >= self.sweep_at {
            self.sweep(now);
        }
        before - self.rows.len()
    }

    /// Removes the expired entries, and all but the `KEPT` most valuable evictable ones.
    fn sweep(&mut self, now: Instant) {
        let mut evictable: Vec<_> = self
            .rows
            .values()
            .map(|value| value.retention(now))
            .filter(|retention| matches!(retention, Retention::Evictable { .. }))
            .collect();
        let surplus = evictable.len().saturating_sub(KEPT);
        // The highest retention that is evicted.
        let cutoff = match surplus.checked_sub(1) {
            Some(index) => *evictable.select_nth_unstable(index).1,
            None => Retention::Expired,
        };
        // Entries can tie at the cutoff. Evict only as many of those as needed.
        let below_cutoff = evictable
            .iter()
            .filter(|retention| **retention < cutoff)
            .count();
        let mut ties_to_evict = surplus - below_cutoff;
        self.rows.retain(|_, value| match value.retention(now) {
            Retention::Expired => false,
            retention if retention == cutoff && ties_to_evict > 0 => {
                ties_to_evict -= 1;
                false
            }
            retention => retention >= cutoff,
        });

        self.sweep_at = (2 * self.rows.len()).max(MIN_SWEEP_AT);
        if self.rows.capacity() > SHRINK_FACTOR * self.sweep_at {
            self.rows.shrink_to(self.sweep_at);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{iter::repeat_n, time::Duration};

    use super::*;

    impl Entry for Retention {
        fn retention(&self, _: Instant) -> Retention {
            *self
        }
    }

    /// Sweeps a table with these entries, and returns the survivors in order.
    fn sweep(entries: impl IntoIterator<Item = Retention>) -> Vec<Retention> {
        let mut rows = Table::default().0.into_inner();
        for (number, entry) in entries.into_iter().enumerate() {
            rows.rows.insert(number.to_string().into(), Box::new(entry));
        }
        rows.sweep(Instant::now());
        let mut kept: Vec<_> = rows.rows.values().map(|value| **value).collect();
        kept.sort();
        kept
    }

    fn evictable(troubled: bool, used: Instant) -> Retention {
        Retention::Evictable { troubled, used }
    }

    #[test]
    fn expired_entries_are_removed_and_pinned_ones_never_are() {
        let kept = sweep(repeat_n(Retention::Pinned, 3 * KEPT).chain([Retention::Expired]));
        assert_eq!(kept, vec![Retention::Pinned; 3 * KEPT]);
    }

    #[test]
    fn the_least_recently_used_untroubled_entries_are_evicted_first() {
        let start = Instant::now();
        let troubled = evictable(true, start);
        let untroubled: Vec<_> = (1..=2 * KEPT as u64)
            .map(|seconds| evictable(false, start + Duration::from_secs(seconds)))
            .collect();
        let kept = sweep(untroubled.iter().copied().chain([troubled]));
        assert_eq!(kept, [&untroubled[KEPT + 1..], &[troubled]].concat());
    }

    #[test]
    fn a_tie_evicts_only_the_surplus() {
        let entry = evictable(false, Instant::now());
        assert_eq!(sweep(repeat_n(entry, 3 * KEPT)).len(), KEPT);
    }

    #[test]
    fn a_table_stays_bounded() {
        let table = Table::default();
        let now = Instant::now();
        for number in 0..4 * KEPT {
            table.with(&number.to_string(), now, || evictable(false, now), |_| {});
        }
        let mut length = 0;
        table.for_each(|_, _| length += 1);
        assert!((KEPT..=2 * KEPT).contains(&length));
    }
}
