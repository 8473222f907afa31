//! Watches one response's speed while it is read to be judged.
//!
//! TLS hands over nothing until a whole record of up to 16 KB has come, which takes a slow exit
//! seconds. So the bytes are those on the connection, where the transport counts them, and a
//! response can be given up before its head is readable.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use http::response::Parts;
use tokio::time::Instant;

use super::{allowance::declared_length, judge::Judge, speeds::Download};
use crate::{
    Attempt, Class, Error, Party, Scope, Verdict,
    attempt::{Exit, Observer, Phase},
    util::time::{Timer, later},
    verdict::Disposition,
};

#[derive(Default)]
pub(super) struct SlowBody {
    carried: Arc<Carried>,
    /// What the connection had carried when the request was sent.
    before_sending: Option<u64>,
    /// Since when the response is known to be arriving.
    began: Option<Mark>,
    bytes_at_last_look: Option<u64>,
    next_look: Option<Instant>,
    timer: Timer,
}

#[derive(Default)]
struct Carried(AtomicU64);

impl Observer for Carried {
    fn on_bytes(&self, count: u64) {
        self.0.fetch_add(count, Relaxed);
    }
}

#[derive(Clone, Copy)]
struct Mark {
    at: Instant,
    bytes: u64,
}

impl SlowBody {
    /// Call it before the request is passed on.
    pub(super) fn new(attempt: &Attempt) -> Self {
        let watch = Self::default();
        attempt.observe(watch.carried.clone());
        watch
    }
    /// Returns the attempt's error once a response whose head has not come should be given up.
    pub(super) fn poll_head(&mut self, judge: &Judge, cx: &mut Context<'_>) -> Poll<Error> {
        if judge.attempt.phase() != Phase::Sent {
            return Poll::Pending;
        }
        let carried = self.carried.0.load(Relaxed);
        self.before_sending.get_or_insert(carried);
        let Some(exit) = exit_to_replace(judge, None) else {
            return Poll::Pending;
        };
        loop {
            ready!(self.poll_look(judge, cx));
            let now = Mark::now(self.bytes(0));
            // What came before the first look includes the request itself.
            let before = self.bytes_at_last_look.replace(now.bytes);
            let has_grown = before.is_some_and(|before| now.bytes > before);
            match self.began {
                // A site that is still thinking sends nothing.
                _ if !has_grown => self.began = None,
                None => self.began = Some(now),
                Some(began) if gives_up(judge, began, now.bytes, None) => {
                    return Poll::Ready(replace(&exit));
                }
                Some(_) => {}
            }
        }
    }

    /// The same for a body, of which `received` bytes have been read.
    pub(super) fn poll_body(
        &mut self,
        judge: &Judge,
        head: &Parts,
        received: u64,
        cx: &mut Context<'_>,
    ) -> Poll<Error> {
        let Some(exit) = exit_to_replace(judge, Some(head)) else {
            return Poll::Pending;
        };
        let began = *self.began.get_or_insert_with(|| {
            self.next_look = None;
            Mark::now(0)
        });
        loop {
            ready!(self.poll_look(judge, cx));
            if gives_up(judge, began, self.bytes(received), declared_length(head)) {
                return Poll::Ready(replace(&exit));
            }
        }
    }

    /// Counts a body that has been read to its end.
    pub(super) fn finish(&self, judge: &Judge, head: &Parts, received: u64) {
        if judge.replaceable_exit(Some(head)).is_some() {
            let sent_at = judge.attempt.timing(|timing| timing.sent_at);
            let took = sent_at.unwrap_or(judge.called_at).elapsed();
            judge.with_host(|host| host.speeds.count(self.bytes(received), took));
        }
    }

    fn poll_look(&mut self, judge: &Judge, cx: &mut Context<'_>) -> Poll<()> {
        let patience = || judge.with_host(|host| host.speeds.patience());
        let next_look = (self.next_look).get_or_insert_with(|| later(Instant::now(), patience()));
        ready!(self.timer.poll_until(*next_look, cx));
        self.next_look = None;
        Poll::Ready(())
    }

    /// The response's bytes on the connection, or else those `received`.
    fn bytes(&self, received: u64) -> u64 {
        let carried = self.carried.0.load(Relaxed);
        match carried.saturating_sub(self.before_sending.unwrap_or(carried)) {
            0 => received,
            carried => carried,
        }
    }
}

impl Mark {
    fn now(bytes: u64) -> Self {
        let at = Instant::now();
        Self { at, bytes }
    }
}

/// A response that is slow on a second exit is the site's doing.
fn exit_to_replace(judge: &Judge, head: Option<&Parts>) -> Option<Exit> {
    let is_first = judge.attempt.number() == 1;
    judge.replaceable_exit(head).filter(|_| is_first)
}

fn gives_up(judge: &Judge, began: Mark, bytes: u64, length: Option<u64>) -> bool {
    let download = Download {
        elapsed: began.at.elapsed(),
        bytes: bytes.saturating_sub(began.bytes),
        length: length.map(|length| length.saturating_sub(began.bytes)),
    };
    judge.with_host(|host| host.speeds.give_up(&download))
}

fn replace(exit: &Exit) -> Error {
    let why = "the response came far more slowly than the host's others";
    exit.retire(why);
    Error::judged(Verdict {
        scope: Scope::Request,
        disposition: Disposition::Refetch,
        ..Verdict::new(Class::Transient, Party::Site, why)
    })
}
