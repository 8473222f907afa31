//! The supply of tunnels for one identity and origin, and the demand for them.
//!
//! This is a pure state machine. `T` is a tunnel, and `H` a handle that ends a task when dropped.

use std::{
    collections::{BTreeMap, VecDeque},
    task::Waker,
};

use tokio::time::Instant;

/// After this many spare dials have failed in a row, requests dial for themselves until one
/// succeeds. They then see the failure themselves, and the layers above learn of it.
const MAX_FAILURES: u32 = 3;

pub(super) struct Stock<T, H> {
    /// When each order expires. Ids rise with time.
    orders: BTreeMap<u64, Instant>,
    /// Oldest first, as are the dials and the tunnels.
    claims: VecDeque<Claim>,
    dials: Vec<Dial<H>>,
    ready: VecDeque<(u64, T, H)>,
    failures: u32,
    kind: Kind,
    /// Discarded tunnels and task handles. They must be dropped with no lock held.
    discarded: Vec<(Option<T>, H)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Each request needs a tunnel.
    Rotating,
    /// A sticky session needs its first tunnel. Its client keeps that, and opens any others.
    Cold,
    /// The session has it, or is dialling for itself.
    Warm,
}

/// The state of a request's own dial.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Own {
    /// It has none, and waits for a spare.
    None,
    Live,
    /// It is slow, and has a rival.
    Raced,
}

struct Claim {
    id: u64,
    own: Own,
    waker: Option<Waker>,
}

struct Dial<H> {
    id: u64,
    is_raced: bool,
    task: H,
}

impl<T, H> Stock<T, H> {
    pub(super) fn new(kind: Kind) -> Self {
        Self {
            orders: BTreeMap::new(),
            claims: VecDeque::new(),
            dials: Vec::new(),
            ready: VecDeque::new(),
            failures: 0,
            kind,
            discarded: Vec::new(),
        }
    }

    /// The connections that it holds, open or being opened.
    pub(super) fn len(&self) -> usize {
        self.dials.len() + self.ready.len()
    }

    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(super) fn is_unused(&self) -> bool {
        self.orders.is_empty() && self.claims.is_empty()
    }

    pub(super) fn is_rotating(&self) -> bool {
        self.kind == Kind::Rotating
    }

    /// Whether another dial should begin.
    pub(super) fn is_short(&self) -> bool {
        self.failures < MAX_FAILURES && self.supply() < self.demand()
    }

    pub(super) fn add_order(&mut self, id: u64, expires: Instant) {
        self.orders.insert(id, expires);
    }

    /// Adds a claim, replacing its request's order. It relies on a spare if one is left for it.
    pub(super) fn add_claim(&mut self, id: u64, order: Option<u64>) -> Own {
        if let Some(order) = order {
            self.orders.remove(&order);
        }
        self.claims.push_back(Claim {
            id,
            own: Own::None,
            waker: None,
        });
        if self.is_covered(id) {
            return Own::None;
        }
        self.set_own(id, Own::Live);
        Own::Live
    }

    /// Removes an order or a claim that has taken nothing, and a dial that was for it.
    pub(super) fn withdraw(&mut self, id: u64) {
        let claim = self.position(id).and_then(|at| self.claims.remove(at));
        let was_waiting = claim.is_some_and(|claim| claim.own != Own::Live);
        let had_dial = self.orders.remove(&id).is_some() || was_waiting;
        if had_dial
            && self.supply() > self.demand()
            && let Some(at) = self.dials.iter().rposition(|dial| !dial.is_raced)
        {
            self.discarded.push((None, self.dials.remove(at).task));
        }
    }

    pub(super) fn set_own(&mut self, id: u64, own: Own) {
        if let Some(claim) = self.claims.iter_mut().find(|claim| claim.id == id) {
            claim.own = own;
        }
        if own == Own::Live {
            self.mark_warm();
        }
    }

    pub(super) fn set_waker(&mut self, id: u64, waker: &Waker) {
        if let Some(claim) = self.claims.iter_mut().find(|claim| claim.id == id) {
            claim.waker = Some(waker.clone());
        }
    }

    /// Whether a spare is ready or on its way for this claim, which has no dial of its own.
    pub(super) fn is_covered(&self, id: u64) -> bool {
        let ahead = self.claims.iter().take_while(|claim| claim.id != id);
        let waiting = ahead.filter(|claim| claim.own != Own::Live).count();
        waiting < self.ready.len() + self.live_dials()
    }

    /// Takes the oldest tunnel and ends the claim, if there is one for each claim up to this.
    pub(super) fn take(&mut self, id: u64) -> Option<T> {
        let at = self.position(id).filter(|at| *at < self.ready.len())?;
        let (_, tunnel, task) = self.ready.pop_front()?;
        self.claims.remove(at);
        self.discarded.push((None, task));
        self.mark_warm();
        Some(tunnel)
    }

    /// Whether a dial that a request no longer needs could serve another.
    pub(super) fn has_use_for_a_dial(&self) -> bool {
        self.ready.len() < self.demand()
    }

    pub(super) fn add_dial(&mut self, id: u64, is_raced: bool, task: H) {
        self.dials.push(Dial { id, is_raced, task });
    }

    /// Stops relying on the spare dial, or on the claim's own dial, with this id.
    pub(super) fn mark_raced(&mut self, id: u64) {
        match self.dials.iter_mut().find(|dial| dial.id == id) {
            Some(dial) => dial.is_raced = true,
            None => self.set_own(id, Own::Raced),
        }
    }

    /// Whether the dial with this id is wanted, so that a rival would be too.
    pub(super) fn needs_rival(&self, id: u64) -> bool {
        let is_known = self.position(id).is_some() || self.dials.iter().any(|it| it.id == id);
        is_known && self.is_rotating() && self.supply() <= self.demand()
    }

    /// Returns the tunnel if its dial was discarded meanwhile.
    pub(super) fn on_ready(&mut self, id: u64, tunnel: T) -> Option<T> {
        let Some(at) = self.dials.iter().position(|dial| dial.id == id) else {
            return Some(tunnel);
        };
        let task = self.dials.remove(at).task;
        self.ready.push_back((id, tunnel, task));
        self.on_success();
        None
    }

    pub(super) fn on_success(&mut self) {
        self.failures = 0;
    }

    pub(super) fn on_failure(&mut self, id: u64) {
        self.discard(id);
        self.failures = self.failures.saturating_add(1);
        self.mark_warm();
    }

    /// Discards the dial or the tunnel with this id.
    pub(super) fn discard(&mut self, id: u64) {
        if let Some(at) = self.dials.iter().position(|dial| dial.id == id) {
            self.discarded.push((None, self.dials.remove(at).task));
        }
        let at = self.ready.iter().position(|(it, ..)| *it == id);
        if let Some((_, tunnel, task)) = at.and_then(|at| self.ready.remove(at)) {
            self.discarded.push((Some(tunnel), task));
        }
    }

    /// Discards at most `count` connections that no claim is waiting for. Returns how many.
    pub(super) fn shed(&mut self, count: usize) -> usize {
        let waiting = self.claims.iter().filter(|it| it.own != Own::Live).count();
        let count = count.min(self.len().saturating_sub(waiting));
        for _ in 0..count {
            match self.dials.pop() {
                Some(dial) => self.discarded.push((None, dial.task)),
                None => self.close_oldest(),
            }
        }
        count
    }

    /// Drops old orders, and whatever is left with no demand. Returns everything that was
    /// discarded.
    pub(super) fn trim(&mut self, now: Instant) -> Vec<(Option<T>, H)> {
        while let Some(oldest) = self.orders.first_entry().filter(|it| *it.get() <= now) {
            oldest.remove();
        }
        while self.ready.len() > self.demand() {
            self.close_oldest();
        }
        // Each tunnel that is missing may have a dial and its rival.
        let missing = self.demand() - self.ready.len();
        while self.dials.len() > 2 * missing {
            let raced = self.dials.iter().position(|dial| dial.is_raced);
            let at = raced.unwrap_or(self.dials.len() - 1);
            self.discarded.push((None, self.dials.remove(at).task));
        }
        std::mem::take(&mut self.discarded)
    }

    /// Takes the wakers of the claims that have a tunnel to take, or nothing left to wait for.
    pub(super) fn wakers(&mut self) -> Vec<Waker> {
        let spares = self.ready.len() + self.live_dials();
        let mut waiting = 0;
        let mut wakers = Vec::new();
        for (at, claim) in self.claims.iter_mut().enumerate() {
            if at < self.ready.len() || (claim.own == Own::None && waiting >= spares) {
                wakers.extend(claim.waker.take());
            }
            waiting += usize::from(claim.own != Own::Live);
        }
        wakers
    }

    fn demand(&self) -> usize {
        let requests = self.orders.len() + self.claims.len();
        match self.kind {
            Kind::Rotating => requests,
            Kind::Cold => requests.min(1),
            Kind::Warm => 0,
        }
    }

    /// The tunnels that are ready, or can be expected soon.
    fn supply(&self) -> usize {
        let own = self.claims.iter().filter(|claim| claim.own == Own::Live);
        self.ready.len() + self.live_dials() + own.count()
    }

    fn live_dials(&self) -> usize {
        self.dials.iter().filter(|dial| !dial.is_raced).count()
    }

    fn position(&self, id: u64) -> Option<usize> {
        self.claims.iter().position(|claim| claim.id == id)
    }

    fn mark_warm(&mut self) {
        if self.kind == Kind::Cold {
            self.kind = Kind::Warm;
        }
    }

    fn close_oldest(&mut self) {
        if let Some((_, tunnel, task)) = self.ready.pop_front() {
            self.discarded.push((Some(tunnel), task));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::Instant;

    use super::{Kind, MAX_FAILURES, Own};

    type Stock = super::Stock<char, ()>;

    const LIFE: Duration = Duration::from_secs(10);

    /// A stock with orders 1 to `count`, and the dials for them from 101 on.
    fn ordered(kind: Kind, count: u64, now: Instant) -> Stock {
        let mut stock = Stock::new(kind);
        for id in 1..=count {
            stock.add_order(id, now + LIFE);
            if stock.is_short() {
                stock.add_dial(100 + id, false, ());
            }
        }
        stock
    }

    #[test]
    fn the_first_tunnel_that_is_ready_goes_to_the_first_claim() {
        let mut stock = ordered(Kind::Rotating, 2, Instant::now());
        assert_eq!(stock.add_claim(11, Some(1)), Own::None);
        assert_eq!(stock.add_claim(12, Some(2)), Own::None);
        assert_eq!(stock.add_claim(13, None), Own::Live);
        assert!(!stock.is_short());
        stock.on_ready(102, 'b');
        assert_eq!([12, 11].map(|id| stock.take(id)), [None, Some('b')]);
    }

    #[test]
    fn nothing_outlives_its_demand() {
        let now = Instant::now();
        let mut stock = ordered(Kind::Rotating, 3, now);
        stock.on_ready(101, 'a');
        stock.on_ready(102, 'b');
        stock.withdraw(1);
        assert_eq!(stock.trim(now), [(None, ())]);
        stock.withdraw(2);
        assert_eq!(stock.trim(now), [(Some('a'), ())]);
        assert_eq!(stock.trim(now + LIFE), [(Some('b'), ())]);
        assert!(stock.is_unused());
        assert_eq!(stock.on_ready(103, 'c'), Some('c'));
    }

    #[test]
    fn a_sticky_session_gets_one_tunnel_however_many_requests_wait() {
        let mut stock = ordered(Kind::Cold, 5, Instant::now());
        assert_eq!(stock.len(), 1);
        stock.on_ready(101, 'a');
        stock.add_claim(11, Some(1));
        assert_eq!(stock.take(11), Some('a'));
        assert!(!stock.is_short());
    }

    #[test]
    fn a_run_of_failures_stops_dials_until_one_succeeds() {
        let mut stock = ordered(Kind::Rotating, 5, Instant::now());
        for failure in 1..=MAX_FAILURES {
            stock.on_failure(100 + u64::from(failure));
            assert_eq!(stock.is_short(), failure < MAX_FAILURES);
        }
        stock.on_success();
        assert!(stock.is_short());
    }

    #[test]
    fn room_is_made_from_spares_that_no_claim_waits_for() {
        let mut stock = ordered(Kind::Rotating, 4, Instant::now());
        stock.on_ready(101, 'a');
        stock.add_claim(11, Some(1));
        assert_eq!(stock.shed(9), 3);
        assert_eq!(stock.take(11), Some('a'));
    }
}
