//! The types that a host's gate and its pace controller exchange.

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
}
