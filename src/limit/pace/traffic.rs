//! How fast a host's requests are being sent, read from the tickets of their results.

use crate::limit::gate::Ticket;

/// A pace is in use if at least this share of it is being sent.
const IN_USE: f64 = 0.5;
/// Under this many sends in about the last second, a client is not near the host's limit.
const IDLE_SENDS: f64 = 2.0;
/// Tickets that are this many seconds apart are never numbered out of order.
const REORDERING: f64 = 1.0;

/// A ticket's number and time.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Mark {
    pub(super) number: u64,
    pub(super) at: f64,
}

impl From<Ticket> for Mark {
    fn from(ticket: Ticket) -> Self {
        Self {
            number: ticket.number,
            at: ticket.at,
        }
    }
}

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct Traffic {
    /// The highest ticket that has been seen.
    latest: Option<Mark>,
    /// An exponentially decaying count of sends, with a time constant of one second.
    recent: f64,
}

impl Traffic {
    pub(super) fn record(&mut self, ticket: Ticket) {
        match self.latest {
            None => self.recent = 1.0 + ticket.beside as f64,
            Some(latest) if ticket.number > latest.number => {
                let sends = (ticket.number - latest.number) as f64;
                let fade = (latest.at - ticket.at).min(0.0).exp();
                self.recent = self.recent * fade + sends;
            }
            Some(_) => return,
        }
        self.latest = Some(ticket.into());
    }

    /// Whether the gate has started counting again, as it does when its key is lost.
    pub(super) fn is_renumbered(&self, ticket: Ticket) -> bool {
        self.latest.is_some_and(|latest| {
            ticket.number < latest.number && ticket.at > latest.at + REORDERING
        })
    }

    /// Whether no result has been recorded.
    pub(super) fn is_empty(&self) -> bool {
        self.latest.is_none()
    }

    pub(super) fn latest(&self) -> Mark {
        self.latest.unwrap_or_default()
    }

    /// About how many requests a second are being sent, and at least 1.
    pub(super) fn rate(&self) -> f64 {
        self.recent.max(1.0)
    }

    pub(super) fn uses(&self, pace: f64) -> bool {
        self.rate() >= IN_USE * pace
    }

    pub(super) fn is_idle(&self) -> bool {
        self.recent < IDLE_SENDS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticket(number: u64, at: f64) -> Ticket {
        Ticket {
            number,
            at,
            ..Ticket::default()
        }
    }

    #[test]
    fn the_rate_counts_requests_whose_results_were_never_seen() {
        let mut traffic = Traffic::default();
        for number in (1..1000).step_by(5) {
            traffic.record(ticket(number, number as f64 / 100.0));
        }
        assert!((traffic.rate() - 100.0).abs() < 5.0);
        assert!(traffic.uses(150.0) && !traffic.uses(250.0));
        assert!(!traffic.is_renumbered(ticket(990, 9.9)));
        assert!(traffic.is_renumbered(ticket(1, 20.0)));
    }

    #[test]
    fn a_host_is_idle_once_its_sends_have_faded() {
        let mut traffic = Traffic::default();
        traffic.record(Ticket {
            beside: 7,
            ..ticket(8, 1.0)
        });
        assert_eq!((traffic.rate(), traffic.is_idle()), (8.0, false));
        traffic.record(ticket(9, 60.0));
        assert_eq!((traffic.latest().number, traffic.is_idle()), (9, true));
    }
}
