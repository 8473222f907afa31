//! Compares a page that has passed with its host's others.

use std::sync::Arc;

use http::{StatusCode, response::Parts};

use super::judge::Judge;
use crate::{
    Class, Verdict,
    attempt::{Exit, LookalikeEvent, Observer},
    gateway::standing::CheapTier,
    lookalike::{Likeness, Outline, RULE, Sighting},
    text::charset::media_type,
    verdict::BodyRead,
};

/// Refuses a known block page, and marks a doubted one. If another exit can be asked about it, or it
/// is the answer to such a question, the response gets a [`Sighting`].
pub(super) fn compare(judge: &Judge, head: &mut Parts, body: &[u8], verdict: &mut Verdict) {
    let is_page = verdict.class == Class::Ok && verdict.body == BodyRead::Whole;
    if !(is_page && head.status == StatusCode::OK) || judge.proves_pages() {
        return;
    }
    let has_type = |part| media_type(&head.headers).is_some_and(|name| name.contains(part));
    let (is_html, is_json) = (has_type("html"), has_type("json"));
    let exit = (judge.replaceable_exit(Some(head))).filter(|_| judge.can_change_exit);

    let cheap_tier = exit.as_ref().and_then(Exit::cheap_tier);
    let uncompared = cheap_tier.filter(|tier| tier.needs_comparison());
    let needs_comparison = uncompared.is_some();
    let trial = uncompared.and_then(CheapTier::trial);
    // With another exit's answer, and with the host's other pages.
    let is_compared =
        (needs_comparison || judge.attempt.facts().is_question) && (is_html || is_json);
    let is_remembered = is_html && judge.rules().lookalikes;
    if !is_compared && !is_remembered {
        return;
    }

    let asked = judge.asked.clone();
    let outline = match is_html {
        true => Outline::of(body, asked.uri(), is_compared),
        false => Outline::of_json(body, asked.uri()),
    };
    let memory = judge.with_host(|host| host.pages.get_or_insert_default().clone());
    let observers = judge.attempt.observers();
    let mut remembered = memory.lock();
    let likeness = match is_remembered {
        true => remembered.see(&outline, &asked),
        false => Likeness::Distinct,
    };
    let is_open = exit.is_some() && (likeness != Likeness::Distinct || is_compared);
    if likeness != Likeness::Block && !is_open {
        remembered.deliver(&outline, &asked, exit.is_some());
    }
    drop(remembered);

    if likeness == Likeness::Block {
        observers.on_lookalike(LookalikeEvent::Blocked);
        return verdict.reclass(Class::Identity, RULE, &head.headers);
    }
    verdict.is_lookalike = likeness != Likeness::Distinct;
    match exit.filter(|_| is_open) {
        Some(exit) => {
            let sighting = Sighting {
                host: judge.chosen.host.clone(),
                memory,
                asked,
                outline,
                likeness,
                exit,
                needs_comparison,
                _trial: trial,
                bill: head.extensions.get().cloned(),
                observers,
            };
            head.extensions.insert(Arc::new(sighting));
        }
        None if verdict.is_lookalike => observers.on_lookalike(LookalikeEvent::Marked),
        None => {}
    }
}
