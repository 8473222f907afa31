//! Which letters a queue holds, in the order in which they were parked.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound::{Excluded, Included},
    sync::{Arc, Weak},
    time::SystemTime,
};

use super::record::Record;

/// `T` is the letter, or where to find it.
pub(super) struct Ledger<T> {
    entries: BTreeMap<u64, Entry<T>>,
    numbers: HashMap<String, u64>,
    last: u64,
}

pub(super) struct Entry<T> {
    count: u32,
    applied: bool,
    due: SystemTime,
    claim: Weak<()>,
    pub(super) stored: T,
}

/// How far a replay has come. It ends at the letter that was the last when it began.
#[derive(Clone, Debug, Default)]
pub(super) struct Cursor {
    pub(super) include_applied: bool,
    pub(super) include_early: bool,
    span: Option<(u64, u64)>,
    /// The same two positions, as entry ids of a stream.
    #[cfg(feature = "redis")]
    pub(super) ids: (String, String),
}

impl<T> Default for Ledger<T> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            numbers: HashMap::new(),
            last: 0,
        }
    }
}

impl<T> Ledger<T> {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Empties it, to be filled anew, and gives what it held.
    pub(super) fn restart(&mut self) -> Self {
        let last = self.last;
        std::mem::replace(
            self,
            Self {
                last,
                ..Self::default()
            },
        )
    }

    /// Gives each letter that was there before a restart its old place and claim.
    pub(super) fn inherit(&mut self, old: &Self) {
        for (key, number) in &mut self.numbers {
            if let Some(place) = old.numbers.get(key)
                && let Some(before) = old.entries.get(place)
                && let Some(mut entry) = self.entries.remove(number)
            {
                (*number, entry.claim) = (*place, before.claim.clone());
                self.entries.insert(*place, entry);
            }
        }
    }

    pub(super) fn get(&self, key: &str) -> Option<&Entry<T>> {
        self.entries.get(self.numbers.get(key)?)
    }

    pub(super) fn stored_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.values_mut().map(|entry| &mut entry.stored)
    }

    /// Makes `record` the successor of the letter with its key, if there is one.
    pub(super) fn succeed(&self, record: &mut Record) {
        if let Some(old) = self.get(&record.key) {
            record.count = old.count.wrapping_add(1);
            record.applied |= old.applied;
        }
    }

    /// Adds a letter, in place of any with its key.
    pub(super) fn put(&mut self, record: &Record, stored: T) {
        self.last += 1;
        if let Some(old) = self.numbers.insert(record.key.clone(), self.last) {
            self.entries.remove(&old);
        }
        let Record {
            count,
            applied,
            due,
            ..
        } = *record;
        self.entries.insert(
            self.last,
            Entry {
                count,
                applied,
                due,
                claim: Weak::new(),
                stored,
            },
        );
    }

    /// Whether this is still the letter that was taken, and not one that was parked again since.
    pub(super) fn holds(&self, key: &str, count: u32) -> bool {
        self.get(key).is_some_and(|entry| entry.count == count)
    }

    pub(super) fn ack(&mut self, key: &str, count: u32) {
        if self.holds(key, count) {
            self.numbers
                .remove(key)
                .map(|number| self.entries.remove(&number));
        }
    }

    /// The next letter that is due and free. It is taken while the claim lives.
    pub(super) fn claim(&mut self, cursor: &mut Cursor) -> Option<(&T, Arc<()>)> {
        let now = SystemTime::now();
        let (after, last) = cursor.span.get_or_insert((0, self.last));
        let (number, entry) = self
            .entries
            .range_mut((Excluded(*after), Included(*last)))
            .find(|(_, entry)| {
                (cursor.include_early || entry.due <= now)
                    && entry.claim.strong_count() == 0
                    && (cursor.include_applied || !entry.applied)
            })?;
        let claim = Arc::new(());
        (*after, entry.claim) = (*number, Arc::downgrade(&claim));
        Some((&entry.stored, claim))
    }
}
