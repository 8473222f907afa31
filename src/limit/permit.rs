//! What the layers below may ask of the limiter about a request that it has admitted.

use tokio::time::Instant;

use super::{hosts::Hosts, waiter::refusal};
use crate::{
    Error, Verdict,
    attempt::pacer::{Checkpoint, Pacer, Turn},
    util::{Handle, host::Host, time::seconds},
};

pub(super) struct Permit {
    pub(super) hosts: Handle<Hosts>,
    pub(super) host: Host,
    pub(super) ticket: u64,
}

impl Permit {
    fn turn(&self, checkpoint: Option<Checkpoint>) -> Result<Turn, Error> {
        let now = Instant::now();
        self.hosts.with(&self.host, now, |state| {
            let clock = state.clock(now);
            if let Some(come_back) = state.gate.refusal(clock) {
                return Err(refusal(&self.host, seconds(come_back - clock)));
            }
            if state.gate.paused_until > clock + 1e-6 {
                return Ok(Turn::PausedUntil(state.instant(state.gate.paused_until)));
            }
            let turn = checkpoint
                .and_then(|at| state.checkpoints.book(at, self.ticket, &state.limit, clock));
            Ok(turn.map_or(Turn::Now, |at| Turn::Booked(state.instant(at))))
        })?
    }
}

impl Pacer for Permit {
    fn book(&self, checkpoint: Checkpoint) -> Result<Turn, Error> {
        self.turn(Some(checkpoint))
    }

    fn confirm(&self) -> Result<Turn, Error> {
        self.turn(None)
    }

    fn claims(&self, _: &Verdict) -> bool {
        false
    }
}
