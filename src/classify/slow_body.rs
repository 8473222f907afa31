//! Watches one body's speed while it is read to be judged.

use std::task::{Context, Poll, ready};

use http::response::Parts;
use tokio::time::Instant;

use super::{allowance::declared_length, judge::Judge, speeds::Download};
use crate::{
    Class, Error, Party, Scope, Verdict,
    util::time::{Timer, later},
    verdict::Disposition,
};

pub(super) struct SlowBody {
    began: Instant,
    next_look: Option<Instant>,
    timer: Timer,
}

impl SlowBody {
    pub(super) fn new() -> Self {
        Self {
            began: Instant::now(),
            next_look: None,
            timer: Timer::default(),
        }
    }

    /// Returns the attempt's error once its body, of which `bytes` have come, should be given up.
    pub(super) fn poll(
        &mut self,
        judge: &Judge,
        head: &Parts,
        bytes: u64,
        cx: &mut Context<'_>,
    ) -> Poll<Error> {
        // A body that is slow on a second exit is the site's doing.
        let is_first = judge.attempt.number() == 1;
        let Some(exit) = judge.replaceable_exit(head).filter(|_| is_first) else {
            return Poll::Pending;
        };
        loop {
            let patience = || judge.with_host(|host| host.speeds.patience());
            let next_look =
                (self.next_look).get_or_insert_with(|| later(Instant::now(), patience()));
            ready!(self.timer.poll_until(*next_look, cx));
            self.next_look = None;
            let download = Download {
                elapsed: self.began.elapsed(),
                bytes,
                length: declared_length(head),
            };
            if judge.with_host(|host| host.speeds.give_up(&download)) {
                break;
            }
        }
        let why = "the body came far more slowly than the host's others";
        exit.retire(why);
        Poll::Ready(Error::judged(Verdict {
            scope: Scope::Request,
            disposition: Disposition::Refetch,
            ..Verdict::new(Class::Transient, Party::Site, why)
        }))
    }
}

/// Counts a body of `bytes` that has been read to its end.
pub(super) fn count_body(judge: &Judge, head: &Parts, bytes: u64) {
    if judge.replaceable_exit(head).is_some() {
        let sent_at = judge.attempt.timing(|timing| timing.sent_at);
        let took = sent_at.unwrap_or(judge.called_at).elapsed();
        judge.with_host(|host| host.speeds.count(bytes, took));
    }
}
