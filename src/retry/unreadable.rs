//! A reply that cannot be read is tried once more, on another exit.
//!
//! An exit can garble a reply. But if a second exit's reply is unreadable too, the site is the
//! cause.

use std::sync::atomic::Ordering::Relaxed;

use crate::{
    Attempt, Class, Error, ErrorKind, Verdict,
    identity::flow_run::FlowRun,
    verdict::{Defect, Disposition},
};

/// Whether this request's own reply could not be read.
pub(super) fn is_own(verdict: &Verdict, attempt: &Attempt) -> bool {
    match verdict.defect {
        Some(Defect::UnreadableReply) => true,
        // A rotating request has its connection to itself.
        Some(Defect::UnreadableConnection) => {
            attempt.exit().is_some_and(|it| it.session().is_none())
        }
        _ => false,
    }
}

/// Counts an unreadable reply, and returns whether the request, or its flow, has had one before.
pub(super) fn is_second(seen: &mut bool, run: Option<&FlowRun>) -> bool {
    let in_flow = run.is_some_and(|run| run.flow.met_unreadable.swap(true, Relaxed));
    std::mem::replace(seen, true) || in_flow
}

/// Makes the error Terminal.
pub(super) fn blame_site(error: &mut Error) {
    tracing::debug!(target: "tower_egress", "a reply was unreadable twice");
    error.verdict_mut().class = Class::Terminal;
    error.set_kind(ErrorKind::Terminal);
}

/// Makes the next attempt use another exit, with no backoff or budget.
pub(super) fn try_another_exit(error: &mut Error, attempt: &Attempt) {
    tracing::debug!(target: "tower_egress", "an unreadable reply is tried on another exit");
    error.verdict_mut().disposition = Disposition::Cured;
    if let Some(exit) = attempt.exit() {
        exit.retire("its reply could not be read");
    }
}
