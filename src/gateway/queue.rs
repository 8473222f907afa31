//! A queue that shares connections fairly between hosts.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use smol_str::SmolStr;

use crate::Priority;

/// Serves the highest priority first. Among equals, it serves the host that holds the fewest
/// connections, and each host's waiters in order of arrival.
///
/// Round-robin would not be fair: a host whose pages are slow would end up with most of the
/// connections.
pub(super) struct Queue<T> {
    lines: HashMap<SmolStr, Line<T>>,
    /// The hosts that have waiters, the next to be served first.
    order: BTreeMap<Rank, SmolStr>,
    /// Numbers the waiters and the turns.
    clock: u64,
    len: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    /// That of its first waiter.
    priority: Reverse<Priority>,
    /// The connections that the host has.
    held: usize,
    /// When it was last served, or joined the queue.
    turn: u64,
}

/// A waiter's place among its host's.
pub(super) type WaiterId = (Reverse<Priority>, u64);

struct Line<T> {
    rank: Rank,
    waiters: BTreeMap<WaiterId, T>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            lines: HashMap::new(),
            order: BTreeMap::new(),
            clock: 0,
            len: 0,
        }
    }
}

impl<T> Queue<T> {
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Adds a waiter, and returns its id.
    pub(super) fn push(&mut self, host: &SmolStr, priority: Priority, waiter: T) -> WaiterId {
        self.edit(host, |line, number| {
            let id = (Reverse(priority), number);
            line.waiters.insert(id, waiter);
            id
        })
    }

    pub(super) fn remove(&mut self, host: &SmolStr, id: WaiterId) -> Option<T> {
        self.edit(host, |line, _| line.waiters.remove(&id))
    }

    /// The waiter that [`pop`](Self::pop) would return.
    pub(super) fn peek(&self) -> Option<&T> {
        let host = self.order.values().next()?;
        self.lines.get(host)?.waiters.values().next()
    }

    /// Takes the next waiter. Its host holds one more connection, until [`release`](Self::release).
    pub(super) fn pop(&mut self) -> Option<T> {
        let host = self.order.values().next()?.clone();
        self.pop_from(&host)
    }

    /// As [`pop`](Self::pop), from the host that has gone longest without a turn. Probes are chosen
    /// in this way, so that a host which is always refused cannot take them all.
    pub(super) fn pop_in_rotation(&mut self) -> Option<T> {
        let (_, host) = self.order.iter().min_by_key(|(rank, _)| rank.turn)?;
        self.pop_from(&host.clone())
    }

    /// Counts a connection that a host got without waiting.
    pub(super) fn hold(&mut self, host: &SmolStr) {
        self.edit(host, |line, _| line.rank.held += 1);
    }

    pub(super) fn release(&mut self, host: &SmolStr) {
        self.edit(host, |line, _| {
            line.rank.held = line.rank.held.saturating_sub(1);
        });
    }

    fn pop_from(&mut self, host: &SmolStr) -> Option<T> {
        self.edit(host, |line, turn| {
            let (_, waiter) = line.waiters.pop_first()?;
            line.rank.held += 1;
            line.rank.turn = turn;
            Some(waiter)
        })
    }

    /// Changes a host's queue, and keeps the order up to date. `change` is given a new number.
    fn edit<R>(&mut self, host: &SmolStr, change: impl FnOnce(&mut Line<T>, u64) -> R) -> R {
        self.clock += 1;
        let turn = self.clock;
        let line = self.lines.entry(host.clone()).or_insert_with(|| Line {
            rank: Rank {
                priority: Reverse::default(),
                held: 0,
                turn,
            },
            waiters: BTreeMap::new(),
        });
        self.order.remove(&line.rank);
        self.len -= line.waiters.len();
        let result = change(line, turn);
        self.len += line.waiters.len();
        if let Some((priority, _)) = line.waiters.keys().next() {
            line.rank.priority = *priority;
            self.order.insert(line.rank, host.clone());
        } else if line.rank.held == 0 {
            self.lines.remove(host);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::{Priority, Queue};

    fn queue_of(waiters: &[&'static str]) -> Queue<&'static str> {
        let mut queue = Queue::default();
        for waiter in waiters {
            queue.push(&waiter[..1].into(), Priority(0), *waiter);
        }
        queue
    }

    #[test]
    fn the_host_with_the_fewest_connections_is_served_first() {
        let mut queue = queue_of(&["a1", "a2", "b1", "b2", "b3"]);
        assert_eq!([queue.pop(), queue.pop()], [Some("a1"), Some("b1")]);
        queue.release(&"b".into());
        assert_eq!(queue.peek(), Some(&"b2"));
        assert_eq!([queue.pop(), queue.pop()], [Some("b2"), Some("a2")]);
    }

    #[test]
    fn probes_go_to_each_host_in_turn() {
        let mut queue = queue_of(&["a1", "a2", "b1", "b2"]);
        queue.pop();
        queue.pop();
        queue.release(&"b".into());
        assert_eq!(queue.pop_in_rotation(), Some("a2"));
    }

    #[test]
    fn a_host_with_no_waiter_and_no_connection_is_forgotten() {
        let mut queue = queue_of(&["a1"]);
        let id = queue.push(&"b".into(), Priority(0), "b1");
        assert_eq!(queue.remove(&"b".into(), id), Some("b1"));
        queue.pop();
        queue.release(&"a".into());
        assert!(queue.is_empty() && queue.lines.is_empty());
    }
}
