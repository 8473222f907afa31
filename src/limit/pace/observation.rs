//! The controller's input for one request.

use crate::{attempt::Refusal, limit::gate::Ticket};

#[derive(Clone, Copy, Debug)]
pub(in crate::limit) struct Observation {
    pub(in crate::limit) ticket: Ticket,
    /// When the result came, in seconds.
    pub(in crate::limit) now: f64,
    pub(in crate::limit) outcome: Outcome,
    /// How many other requests of this worker were under way then.
    pub(in crate::limit) under_way: usize,
    /// How many attempts at the same request had failed.
    pub(in crate::limit) retries: u32,
    /// It could be sent again, even after an answer.
    pub(in crate::limit) can_be_retried: bool,
    /// The refusal that it retries. Its own refusal is then no new evidence.
    pub(in crate::limit) retried: Option<Refusal>,
    /// When that refusal came.
    pub(in crate::limit) retried_at: f64,
    /// When the request first failed, or `now` if it never had.
    pub(in crate::limit) failing_since: f64,
    /// Other routes of the host were failing, and its own was not.
    pub(in crate::limit) others_fail: bool,
    /// A number for its exit, if its lease was sticky.
    pub(in crate::limit) session: Option<u64>,
    /// It was the first request on its exit.
    pub(in crate::limit) is_new_exit: bool,
    /// The share of its timeout that it waited for the site. It is 0 if there is no timeout.
    pub(in crate::limit) delay: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::limit) enum Outcome {
    /// A page, a 404, or any other real answer.
    Answered,
    /// The site asked to slow down, and perhaps to wait for some seconds.
    SlowDown { status: u16, wait: f64 },
    /// The site refused the request, without saying why.
    Refused(Refusal),
    /// The request was sent, and its answer did not come in time.
    TimedOut,
    /// An exit on trial was blocked. That is no evidence about the pace, and no success either.
    FailedTrial,
}

/// A kind of refusal. A site's limit uses only one kind, so each is counted separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Signal {
    Unavailable,
    OtherServerError,
    Block,
    Reset,
    Rate,
}

impl Signal {
    pub(super) const COUNT: usize = 5;
    /// How many kinds are not explicit rate limits. They come first.
    pub(super) const SILENT: usize = 4;

    pub(super) fn of(refusal: Refusal) -> Self {
        match refusal {
            Refusal::ServerError(503) => Self::Unavailable,
            Refusal::ServerError(_) => Self::OtherServerError,
            Refusal::Block(_) => Self::Block,
            Refusal::Reset | Refusal::Timeout => Self::Reset,
            Refusal::Rate(_) => Self::Rate,
        }
    }

    /// Whether one bad exit could explain it.
    pub(super) fn may_be_the_exit(self) -> bool {
        matches!(self, Self::Block | Self::Reset)
    }
}

#[cfg(test)]
impl Observation {
    /// The result of request `number`, sent alone at `at` with no limit in force, which came at once.
    pub(super) fn example(number: u64, at: f64, outcome: Outcome) -> Self {
        Self {
            ticket: Ticket {
                number,
                at,
                ..Ticket::default()
            },
            now: at,
            outcome,
            under_way: 0,
            retries: 0,
            can_be_retried: false,
            retried: None,
            retried_at: 0.0,
            failing_since: at,
            others_fail: false,
            session: None,
            is_new_exit: false,
            delay: 0.0,
        }
    }
}
