//! The types that a host's gate and its pace controller exchange.

use std::time::Duration;

/// The gate's record of one request, made when it is admitted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Ticket {
    /// Its place among the host's requests, from 1.
    pub(super) number: u64,
    /// When it was due to be sent, in seconds.
    pub(super) at: f64,
    /// How many others had a slot.
    pub(super) beside: usize,
    /// The allowance that was in force.
    pub(super) allowance: Allowance,
}

impl Ticket {
    /// Takes out of `beside` the requests that have a slot only to wait for their time, as this one
    /// does for `wait`. Their number grows with the pace, so a limit on the rate would otherwise look
    /// like a limit on requests at once.
    pub(super) fn discount_bookings(&mut self, wait: Duration, rate: f64) {
        if rate.is_finite() {
            let waiting = (wait.as_secs_f64() * rate) as usize;
            self.beside = self.beside.saturating_sub(waiting);
        }
    }
}

/// What the pace controller allows a host, within the user's own limits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Allowance {
    /// Requests per second.
    pub(super) rate: Option<f64>,
    /// Concurrent requests.
    pub(super) slots: Option<usize>,
}

impl Allowance {
    pub(super) fn is_unlimited(self) -> bool {
        self.rate.is_none() && self.slots.is_none()
    }

    /// The rate in force, given the one that the user has set. It is infinite if there is none.
    pub(super) fn rate_within(self, set_rate: f64) -> f64 {
        self.rate.unwrap_or(f64::INFINITY).min(set_rate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_that_wait_for_their_time_are_not_beside_it() {
        let beside = [5.0, 50.0, 500.0, f64::INFINITY].map(|rate| {
            let mut ticket = Ticket {
                beside: 7,
                ..Ticket::default()
            };
            ticket.discount_bookings(Duration::from_millis(90), rate);
            ticket.beside
        });
        assert_eq!(beside, [7, 3, 0, 7]);
    }
}
