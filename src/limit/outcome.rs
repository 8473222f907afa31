//! What a verdict means to a host's controller, and to its gate.

use super::{
    gate::{Report, StatedQuota},
    pace::{Effect, Outcome},
    settings::LimitValues,
};
use crate::{
    Class, Party, Scope, Verdict,
    attempt::Refusal,
    verdict::{Defect, quota::Quota},
};

/// The seconds that are assumed when a site asks for a wait or states a quota, without saying for
/// how long.
const UNSTATED_WAIT: f64 = 1.0;
/// For how many seconds a host that has answered nothing but Rate is refused.
const HOPELESS_FOR: f64 = 30.0;

/// Returns `None` for a result that says nothing about the host's limit, such as a failed dial.
pub(super) fn for_controller(verdict: &Verdict) -> Option<Outcome> {
    if verdict.party != Party::Site {
        return None;
    }
    if verdict.on_trial {
        return Some(Outcome::FailedTrial);
    }
    of_answer(verdict)
}

fn of_answer(verdict: &Verdict) -> Option<Outcome> {
    let status = verdict.status.map(|status| status.as_u16());
    let refusal = match (verdict.class, verdict.scope, status) {
        (Class::Rate, ..) => {
            return Some(Outcome::SlowDown {
                status: status.unwrap_or(429),
                wait: wait_of(verdict),
            });
        }
        (Class::Ok | Class::Terminal, _, Some(_)) => return Some(Outcome::Answered),
        (_, Scope::Request | Scope::Gateway | Scope::None, _) => return None,
        _ if verdict.defect == Some(Defect::TimedOut) => return Some(Outcome::TimedOut),
        (Class::Identity, ..) => Refusal::Block(status.unwrap_or_default()),
        (Class::Transient, _, Some(status @ 500..)) => Refusal::ServerError(status),
        (Class::Transient, Scope::Connection | Scope::Pace, _) if verdict.sent => Refusal::Reset,
        _ => return None,
    };
    Some(Outcome::Refused(refusal))
}

pub(super) fn refusal_of(verdict: &Verdict) -> Option<Refusal> {
    match for_controller(verdict)? {
        Outcome::Refused(refusal) => Some(refusal),
        _ => None,
    }
}

/// The refusal that the next attempt retries, even if it came from an exit on trial.
pub(super) fn retried_refusal(verdict: &Verdict) -> Option<Refusal> {
    match of_answer(verdict)? {
        Outcome::Refused(refusal)
            if verdict.party == Party::Site && verdict.left_tier.is_none() =>
        {
            Some(refusal)
        }
        _ => None,
    }
}

pub(super) fn for_gate(
    verdict: &Verdict,
    quota: Option<Quota>,
    effect: Effect,
    limit: &LimitValues,
) -> Report {
    if verdict.is_site_rate() {
        let mut wait = wait_of(verdict);
        if wait == 0.0 && !limit.adaptive {
            wait = UNSTATED_WAIT.min(limit.max_pause.as_secs_f64());
        }
        let refuse_for = if effect.is_hopeless {
            HOPELESS_FOR
        } else {
            0.0
        };
        return Report::Pause { wait, refuse_for };
    }
    if verdict.party == Party::Site && verdict.status.is_some() {
        let stated = quota
            .filter(|_| limit.follow_quota)
            .map(|quota| StatedQuota {
                left: quota.remaining,
                reset: quota.reset.map_or(UNSTATED_WAIT, |time| time.as_secs_f64()),
            });
        return Report::Answered(stated);
    }
    if verdict.is_local_refusal() {
        return Report::Unsent;
    }
    Report::Nothing
}

fn wait_of(verdict: &Verdict) -> f64 {
    verdict.wait.map_or(0.0, |wait| wait.as_secs_f64())
}
