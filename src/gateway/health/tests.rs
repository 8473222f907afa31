use std::time::Duration;

use tokio::time::Instant;

use super::{
    Access, Failure, FailureAction, Health, SHORTAGE, STARTING_DIALS, STARTING_TIME, Ticket,
};
use crate::{
    Lease, Verdict,
    gateway::{cause::Cause, status::GatewayState, targets::Target},
    util::host::Host,
};

const WAIT_FOR_GATEWAY: Duration = Duration::from_secs(60);

fn target(host: &str) -> Target {
    Target::new(Host::parse(host).unwrap(), &Lease::rotating())
}

struct Bench {
    health: Health,
    now: Instant,
}

impl Bench {
    fn new() -> Self {
        Self {
            health: Health::new(usize::MAX, WAIT_FOR_GATEWAY),
            now: Instant::now(),
        }
    }

    /// A gateway that has served the host `a` with this many tunnels open.
    fn proven(tunnels: usize) -> Self {
        let mut bench = Self::new();
        bench.accept("a", tunnels);
        bench
    }

    fn accept(&mut self, host: &str, load: usize) {
        let ticket = self.health.begin(load, self.now);
        (self.health).on_accepted(ticket, &target(host), load, self.now);
    }

    fn fail(&mut self, ticket: Ticket, host: &str, cause: Cause) -> FailureAction {
        self.fail_beside(ticket, ticket.load - 1, host, cause)
    }

    fn fail_beside(
        &mut self,
        ticket: Ticket,
        others: usize,
        host: &str,
        cause: Cause,
    ) -> FailureAction {
        let failure = Failure {
            cause,
            target: &target(host),
            verdict: &Verdict::transport("no"),
            others,
            has_waiters: false,
        };
        self.health.on_failure(ticket, &failure, self.now)
    }

    /// Waits until the access lets a dial through, which then fails.
    fn dial_and_fail(&mut self, host: &str, load: usize, cause: Cause) -> FailureAction {
        self.now += Duration::from_millis(200);
        if let Access::Closed(until) = self.health.access(load - 1, self.now) {
            self.now = until;
        }
        let ticket = self.health.begin(load, self.now);
        self.fail(ticket, host, cause)
    }
}

#[test]
fn few_dials_begin_until_the_login_has_worked() {
    let mut bench = Bench::new();
    for load in 1..=STARTING_DIALS {
        assert_eq!(bench.health.access(load - 1, bench.now), Access::Open);
        bench.health.begin(load, bench.now);
    }
    let closed = Access::Closed(bench.now + STARTING_TIME);
    assert_eq!(bench.health.access(STARTING_DIALS, bench.now), closed);
    bench.accept("a", 1);
    assert_eq!(bench.health.access(STARTING_DIALS, bench.now), Access::Open);
}

#[test]
fn a_first_407_waits_for_the_dials_beside_it() {
    let mut bench = Bench::new();
    let tickets = [1, 2].map(|load| bench.health.begin(load, bench.now));
    let actions = tickets.map(|ticket| bench.fail(ticket, "a", Cause::Login));
    assert_eq!(actions, [FailureAction::Wait, FailureAction::Stop]);
    assert_eq!(bench.health.access(0, bench.now), Access::Stopped);
    bench.health.on_new_password();
    assert_eq!(bench.health.access(0, bench.now), Access::Open);
}

#[test]
fn the_same_status_is_a_limit_above_the_proven_load_and_a_refusal_under_it() {
    let mut full = Bench::proven(10);
    let mut refused = Bench::proven(10);
    for _ in 0..8 {
        assert_ne!(
            full.dial_and_fail("a", 11, Cause::Login),
            FailureAction::Stop
        );
        refused.dial_and_fail("a", 1, Cause::Login);
    }
    full.accept("a", 10);
    assert_eq!(full.health.state(), GatewayState::Full);
    assert_eq!(full.health.capacity().reported(), Some(10));
    assert_eq!(refused.health.state(), GatewayState::Refused);
}

#[test]
fn a_dial_that_overtakes_its_burst_proves_only_the_connections_that_were_accepted() {
    let mut bench = Bench::proven(1);
    let target = target("a");
    let burst: Vec<_> = (1..=100)
        .map(|load| bench.health.begin(load, bench.now))
        .collect();
    for (accepted, ticket) in (1..=3).zip(burst.into_iter().rev()) {
        bench.health.on_accepted(ticket, &target, 100, bench.now);
        assert_eq!(bench.health.proven, accepted);
    }
}

#[test]
fn a_host_that_was_served_before_is_barred_only_if_others_still_are() {
    let mut bench = Bench::proven(10);
    let actions = [(); 6].map(|()| {
        bench.accept("b", 1);
        bench.dial_and_fail("a", 1, Cause::Unknown)
    });
    assert_eq!(actions[..5], [FailureAction::Unexplained; 5]);
    assert_eq!(actions[5], FailureAction::Barred);
    assert_eq!(bench.health.state(), GatewayState::Barring);
    bench.accept("a", 1);
    assert_eq!(bench.health.state(), GatewayState::Up);
}

#[test]
fn an_outage_stops_requests_after_the_wait_and_leaves_no_limit_behind() {
    let mut bench = Bench::proven(10);
    let start = bench.now;
    while bench.dial_and_fail("a", 1, Cause::Unreachable) != FailureAction::Stop {}
    assert_eq!((bench.now - start).as_secs(), WAIT_FOR_GATEWAY.as_secs());
    assert_eq!(bench.health.state(), GatewayState::Down);
    bench.accept("a", 1);
    assert_eq!(bench.health.state(), GatewayState::Up);
    assert_eq!(bench.health.access(1000, bench.now), Access::Open);
}

#[test]
fn a_page_that_was_under_way_does_not_end_an_outage() {
    let mut bench = Bench::proven(10);
    let slow = bench.health.begin(1, bench.now);
    for _ in 0..5 {
        bench.dial_and_fail("a", 2, Cause::Unreachable);
    }
    let target = target("a");
    bench.health.on_accepted(slow, &target, 1, bench.now);
    assert_eq!(bench.health.state(), GatewayState::Down);
}

#[test]
fn a_dial_that_overtakes_others_does_not_prove_their_load() {
    let mut bench = Bench::proven(2);
    let burst: Vec<_> = (3..=9)
        .map(|it| bench.health.begin(it, bench.now))
        .collect();
    let target = target("a");
    bench.health.on_accepted(burst[6], &target, 9, bench.now);
    for (ticket, others) in burst[..6].iter().zip((3..9).rev()) {
        bench.fail_beside(*ticket, others, "a", Cause::Login);
    }
    // Three tunnels stay open, and a fourth is always refused.
    for _ in 0..20 {
        assert_eq!(
            bench.dial_and_fail("a", 4, Cause::Login),
            FailureAction::Wait
        );
    }
}

#[test]
fn a_503_for_a_new_host_is_a_missing_exit_and_many_are_a_shortage() {
    let mut bench = Bench::proven(10);
    for _ in 0..SHORTAGE {
        assert_eq!(bench.health.state(), GatewayState::Up);
        assert_eq!(
            bench.dial_and_fail("b", 1, Cause::Unavailable),
            FailureAction::Failed
        );
    }
    assert_eq!(bench.health.state(), GatewayState::NoExits);
    assert_eq!(bench.health.access(1000, bench.now), Access::Open);
    bench.accept("a", 1);
    assert_eq!(bench.health.state(), GatewayState::Up);
}

#[test]
fn running_out_of_sockets_leaves_a_sixteenth_of_them_to_the_program() {
    let mut bench = Bench::proven(10);
    assert_eq!(
        bench.dial_and_fail("a", 1, Cause::OutOfSockets),
        FailureAction::Failed
    );
    assert_eq!(
        bench.dial_and_fail("a", 161, Cause::OutOfSockets),
        FailureAction::Wait
    );
    bench.accept("a", 1);
    assert_eq!(bench.health.capacity().reported(), Some(150));
}

#[test]
fn probes_of_a_refused_account_grow_further_apart() {
    let mut bench = Bench::proven(10);
    bench.dial_and_fail("a", 1, Cause::Account);
    let seconds_to_probe = [(); 5].map(|()| {
        let start = bench.now;
        while bench.health.access(0, bench.now) != Access::Probe {
            bench.now += Duration::from_secs(1);
        }
        let ticket = bench.health.begin(1, bench.now);
        bench.fail(ticket, "a", Cause::Login);
        (bench.now - start).as_secs()
    });
    assert_eq!(seconds_to_probe, [2, 4, 8, 15, 15]);
}

#[test]
fn a_gateway_that_is_busy_with_none_of_our_connections_is_full() {
    let mut bench = Bench::proven(10);
    for _ in 0..5 {
        bench.dial_and_fail("a", 1, Cause::Busy);
    }
    assert_eq!(bench.health.state(), GatewayState::Full);
}

#[test]
fn a_light_probe_passes_a_limit_that_the_outage_has_cut() {
    let mut bench = Bench::proven(10);
    for _ in 0..5 {
        bench.dial_and_fail("a", 1, Cause::Unreachable);
    }
    let later = bench.now + Duration::from_secs(2);
    assert_eq!(bench.health.access(9, later), Access::Probe);
    assert!(matches!(bench.health.access(10, later), Access::NoRoom(_)));
}

#[cfg(feature = "hyper")]
#[test]
fn spare_dials_leave_a_quarter_of_the_limit_free_and_rivals_none() {
    let mut bench = Bench::new();
    bench.health = Health::new(40, WAIT_FOR_GATEWAY);
    bench.accept("a", 40);
    let target = target("a");
    let most = [false, true].map(|is_rival| {
        (0..50).find(|held| {
            !bench
                .health
                .allows_spare(&target, *held, is_rival, bench.now)
        })
    });
    assert_eq!(most, [Some(30), Some(40)]);
}
