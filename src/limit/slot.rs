//! What a request holds of its host: a slot, or a place in its lane's window.

use tokio::time::{Instant, sleep_until};

use super::{
    fleet::Grant,
    gate::{Decision, Report, Ticket},
    hosts::HostHandle,
    window::Lane,
};
use crate::{Error, attempt::gate::Checkpoint, store::Mailbox, util::time::seconds};

/// Dropping it frees the slot.
pub(super) struct Slot {
    host: HostHandle,
    pub(super) ticket: Ticket,
    /// The lane whose window counts it.
    lane: Option<Lane>,
    /// The same slot on Redis.
    pub(super) grant: Option<Box<Grant>>,
    /// When its request last passed a check, and so was about to be sent. `None` if it was not sent.
    pub(super) in_use_since: Option<Instant>,
}

impl Slot {
    /// The host, and the window of `lane`, must already count it as open.
    pub(super) fn new(
        host: HostHandle,
        ticket: Ticket,
        lane: Option<Lane>,
        grant: Option<Box<Grant>>,
    ) -> Self {
        Self {
            host,
            ticket,
            lane,
            grant,
            in_use_since: Some(Instant::now()),
        }
    }

    /// Frees the slot of a request that has not been sent, and gives its turn back.
    pub(super) fn give_back(mut self) {
        self.in_use_since = None;
        if let Some(grant) = &mut self.grant {
            grant.settle(Report::Unsent, true);
        }
        self.host.read(|state| {
            let now = state.clock.read(Instant::now());
            state.settle(self.ticket, Report::Unsent, now);
        });
    }

    pub(super) fn recheck(&self) -> Recheck {
        Recheck {
            host: self.host.clone(),
            ticket: self.ticket.number,
            mailbox: self.grant.as_ref().and_then(|grant| grant.mailbox()),
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // Redis frees the slot before the next request here asks for it.
        self.grant = None;
        let instant = Instant::now();
        self.host.update(|state| {
            debug_assert!(state.open > 0, "a slot is counted until it is dropped");
            state.open -= 1;
            let now = state.clock.read(instant);
            if let Some(lane) = self.lane {
                let window = state.window(lane);
                window.open -= 1;
                if let Some(since) = self.in_use_since {
                    window.on_end((instant - since).as_secs_f64(), now);
                }
                state.trim_windows();
            }
        });
    }
}

/// The last check of a request that has its slot, and may have waited since it got it.
pub(super) struct Recheck {
    host: HostHandle,
    ticket: u64,
    /// Other workers' pauses arrive in it.
    mailbox: Option<Mailbox>,
}

impl Recheck {
    /// Waits until the host is not paused, and the set rate allows a send at `checkpoint`.
    pub(super) async fn pass(self, checkpoint: Option<Checkpoint>) -> Result<(), Error> {
        while let Some(at) = self.next_try(checkpoint)? {
            sleep_until(at).await;
        }
        Ok(())
    }

    /// Returns `None` if the request has passed.
    fn next_try(&self, checkpoint: Option<Checkpoint>) -> Result<Option<Instant>, Error> {
        let announced = self.mailbox.as_ref().and_then(Mailbox::take_pause);
        self.host.read(|state| {
            let clock = state.clock;
            let now = clock.read(Instant::now());
            if let Some(until) = announced {
                state.gate.pause(&state.limit, clock.read(until) - now, now);
            }
            let mut pass = |at| (state.checkpoints).pass(at, self.ticket, &state.limit, now);
            let next_try = match state.gate.stop(now) {
                Some(Decision::Refuse { come_back }) => {
                    return Err(self.host.refusal(seconds(come_back - now)));
                }
                Some(Decision::PausedUntil(until)) => Some(until),
                _ => checkpoint.and_then(|checkpoint| pass(checkpoint).err()),
            };
            Ok(next_try.map(|at| clock.instant(at)))
        })
    }
}

/// Counts a request that has been passed on and has no slot, until it is dropped.
pub(super) struct Pending {
    host: HostHandle,
    lane: Lane,
}

impl Pending {
    pub(super) fn new(host: HostHandle, lane: Lane) -> Self {
        host.read(|state| state.window(lane).pending += 1);
        Self::counted(host, lane)
    }

    /// For a request that the window of `lane` already counts.
    pub(super) fn counted(host: HostHandle, lane: Lane) -> Self {
        Self { host, lane }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.host.update(|state| {
            let window = state.window(self.lane);
            debug_assert!(window.pending > 0, "a window is kept while it counts any");
            window.pending -= 1;
            state.trim_windows();
        });
    }
}
