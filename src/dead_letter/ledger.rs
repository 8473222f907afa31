//! Which letters a queue holds, in the order in which they were parked.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    ops::Bound::{Excluded, Included},
    sync::{Arc, Weak},
    time::SystemTime,
};

use super::letter::Record;

/// `T` is the letter, or where to find it.
pub(super) struct Ledger<T> {
    entries: BTreeMap<u64, Entry<T>>,
    /// Each key's sequence number in `entries`.
    numbers: HashMap<String, u64>,
    /// The highest sequence number so far.
    last: u64,
}

struct Entry<T> {
    count: u32,
    applied: bool,
    due: SystemTime,
    /// Alive while a replay holds the letter.
    claim: Weak<()>,
    stored: T,
}

/// A replay's position. It stops at the letter that was last when it began.
#[derive(Clone, Debug, Default)]
pub(super) struct Cursor {
    pub(super) include_applied: bool,
    pub(super) include_early: bool,
    /// The sequence number of the last letter that was claimed.
    after: u64,
    /// The last sequence number to visit, set by the first claim.
    end: Option<u64>,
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

    /// Empties the ledger for a reload, and returns its contents. Sequence numbers keep counting.
    pub(super) fn restart(&mut self) -> Self {
        let empty = Self {
            last: self.last,
            ..Self::default()
        };
        mem::replace(self, empty)
    }

    /// Restores the position and claim of each letter that was there before a restart.
    pub(super) fn inherit(&mut self, old: &Self) {
        for (key, number) in &mut self.numbers {
            if let Some(place) = old.numbers.get(key)
                && let Some(before) = old.entries.get(place)
                && let Some(mut entry) = self.entries.remove(number)
            {
                *number = *place;
                entry.claim = before.claim.clone();
                self.entries.insert(*place, entry);
            }
        }
    }

    pub(super) fn contains(&self, key: &str) -> bool {
        self.numbers.contains_key(key)
    }

    fn get(&self, key: &str) -> Option<&Entry<T>> {
        self.entries.get(self.numbers.get(key)?)
    }

    pub(super) fn stored_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.values_mut().map(|entry| &mut entry.stored)
    }

    /// Continues the count and the `applied` flag of the letter that `record` will replace.
    pub(super) fn carry_over(&self, record: &mut Record) {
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
        let entry = Entry {
            count: record.count,
            applied: record.applied,
            due: record.due,
            claim: Weak::new(),
            stored,
        };
        self.entries.insert(self.last, entry);
    }

    /// Whether this is still the letter that was taken, and not one that was parked again since.
    pub(super) fn is_current(&self, key: &str, count: u32) -> bool {
        self.get(key).is_some_and(|entry| entry.count == count)
    }

    /// Removes a letter, unless it has been parked again since it had this `count`.
    pub(super) fn ack(&mut self, key: &str, count: u32) {
        if self.is_current(key, count)
            && let Some(number) = self.numbers.remove(key)
        {
            self.entries.remove(&number);
        }
    }

    /// Claims the next letter that is due and unclaimed, until the returned `Arc` is dropped.
    pub(super) fn claim(&mut self, cursor: &mut Cursor) -> Option<(&T, Arc<()>)> {
        let now = SystemTime::now();
        let end = *cursor.end.get_or_insert(self.last);
        let (number, entry) = self
            .entries
            .range_mut((Excluded(cursor.after), Included(end)))
            .find(|(_, entry)| entry.is_available(cursor, now))?;
        let claim = Arc::new(());
        cursor.after = *number;
        entry.claim = Arc::downgrade(&claim);
        Some((&entry.stored, claim))
    }
}

impl<T> Entry<T> {
    fn is_available(&self, cursor: &Cursor, now: SystemTime) -> bool {
        let due = cursor.include_early || self.due <= now;
        let safe = cursor.include_applied || !self.applied;
        let claimed = self.claim.strong_count() > 0;
        due && safe && !claimed
    }
}

#[cfg(test)]
#[allow(clippy::unwrap_used)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// A letter that is due.
    fn record(key: &str) -> Record {
        let time = "2020-01-01T00:00:00Z";
        let json = serde_json::json!({
            "v": 1, "key": key, "method": "GET", "url": "http://shop.test/", "kind": "transport",
            "error": "", "attempts": 1, "applied": false, "count": 1, "parked": time, "due": time,
        });
        serde_json::from_value(json).unwrap()
    }

    fn park(ledger: &mut Ledger<String>, mut record: Record) {
        ledger.carry_over(&mut record);
        ledger.put(&record, record.key.clone());
    }

    fn ledger_of(keys: &[&str]) -> Ledger<String> {
        let mut ledger = Ledger::default();
        for key in keys {
            park(&mut ledger, record(key));
        }
        ledger
    }

    fn replay(ledger: &mut Ledger<String>, mut cursor: Cursor) -> Vec<String> {
        std::iter::from_fn(|| ledger.claim(&mut cursor).map(|(key, _)| key.clone())).collect()
    }

    #[test]
    fn parking_again_moves_a_letter_to_the_end_and_outdates_its_ack() {
        let mut ledger = ledger_of(&["a", "b", "a"]);
        ledger.ack("a", 1);
        assert_eq!(replay(&mut ledger, Cursor::default()), ["b", "a"]);
        ledger.ack("a", 2);
        assert_eq!(replay(&mut ledger, Cursor::default()), ["b"]);
    }

    #[test]
    fn a_claim_hides_a_letter_until_it_is_dropped() {
        let mut ledger = ledger_of(&["a", "b"]);
        let (_, claim) = ledger.claim(&mut Cursor::default()).unwrap();
        assert_eq!(replay(&mut ledger, Cursor::default()), ["b"]);
        drop(claim);
        assert_eq!(replay(&mut ledger, Cursor::default()), ["a", "b"]);
    }

    #[test]
    fn a_replay_skips_letters_parked_after_it_began() {
        let mut ledger = ledger_of(&["a", "b"]);
        let mut cursor = Cursor::default();
        ledger.claim(&mut cursor).unwrap();
        park(&mut ledger, record("a"));
        assert_eq!(replay(&mut ledger, cursor), ["b"]);
    }

    #[test]
    fn early_and_applied_letters_are_replayed_only_on_request() {
        let mut ledger = Ledger::default();
        let mut early = record("early");
        early.due = SystemTime::now() + Duration::from_secs(3600);
        park(&mut ledger, early);
        let mut applied = record("applied");
        applied.applied = true;
        park(&mut ledger, applied);
        // The flag outlives a later failure that was not applied.
        park(&mut ledger, record("applied"));

        assert!(replay(&mut ledger, Cursor::default()).is_empty());
        let cursor = Cursor {
            include_early: true,
            ..Cursor::default()
        };
        assert_eq!(replay(&mut ledger, cursor), ["early"]);
        let cursor = Cursor {
            include_applied: true,
            ..Cursor::default()
        };
        assert_eq!(replay(&mut ledger, cursor), ["applied"]);
    }

    #[test]
    fn a_reload_keeps_positions_and_claims() {
        let mut ledger = ledger_of(&["a", "b", "deleted"]);
        let (_, _claim) = ledger.claim(&mut Cursor::default()).unwrap();
        let old = ledger.restart();
        for key in ["new", "b", "a"] {
            park(&mut ledger, record(key));
        }
        ledger.inherit(&old);
        assert_eq!(replay(&mut ledger, Cursor::default()), ["b", "new"]);
    }
}
