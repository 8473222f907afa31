//! The order in which status, signatures and rules decide.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use http::{
    Method, StatusCode,
    header::{CONTENT_ENCODING, CONTENT_TYPE, LOCATION},
    response::Parts,
};
use tokio::time::Instant;

use super::{
    api_limit::{self, is_api_limit},
    ending::{Ending, LOOKS_CUT_SHORT, end_in_the_same_place},
    history::Origin,
    hosts::Learned,
    page::Page,
    rulebook::{ChosenRules, Rulebook},
    rules::{Rejection, RuleValues, StreamedRules},
    signature::{Signature, Signatures, holds},
};
use crate::{
    Attempt, Class, Error, Scope, Verdict,
    attempt::Exit,
    lookalike::Asked,
    text::charset,
    util::framing::{is_whole_range, names_no_coding},
    verdict::{BY_STATUS_RULE, Defect, Disposition, quota::asks_to_wait},
};

const EVENT_STREAM: &[u8] = b"text/event-stream";

/// What is known of a request when its response comes.
pub(super) struct Judge {
    pub(super) rulebook: Arc<Rulebook>,
    pub(super) chosen: ChosenRules,
    pub(super) attempt: Attempt,
    pub(super) method: Method,
    pub(super) asked: Asked,
    /// No earlier hop ties the request to its exit.
    pub(super) can_change_exit: bool,
    pub(super) has_range: bool,
    pub(super) is_plain: bool,
    pub(super) called_at: Instant,
}

impl Judge {
    pub(super) fn rules(&self) -> &RuleValues {
        &self.chosen.settings
    }

    pub(super) fn with_host<R>(&self, act: impl FnOnce(&mut Learned) -> R) -> R {
        self.rulebook.hosts.with(&self.chosen.host, act)
    }

    /// The exit of a response, if the request could be sent again from another.
    pub(super) fn replaceable_exit(&self, head: Option<&Parts>) -> Option<Exit> {
        let exit = match head {
            Some(head) => self.attempt.exit_of(&head.extensions)?,
            None => self.attempt.exit_of(&http::Extensions::new())?,
        };
        // A DELETE that is repeated has another answer.
        let is_harmless = self.method.is_safe() && self.attempt.facts().can_be_repeated;
        (exit.is_replaceable() && is_harmless).then_some(exit)
    }

    /// Whether a rule proves its page real, so that it need not be compared with others.
    pub(super) fn proves_pages(&self) -> bool {
        self.chosen.all().any(|rules| rules.proves_pages())
    }

    fn signatures(&self, rules: &RuleValues) -> Option<&Signatures> {
        self.rulebook
            .signatures
            .as_ref()
            .ok()
            .filter(|_| rules.signatures)
    }

    /// Judges by the status and headers.
    pub(super) fn head(&self, rules: &RuleValues, head: &Parts) -> Verdict {
        let mut verdict = Verdict::of_head(head.status, &head.headers);
        self.overrule(rules, head, &mut verdict);
        if let Some(to) = head
            .headers
            .get(LOCATION)
            .filter(|_| verdict.class == Class::Ok && is_redirect(head))
        {
            let to = Page::new(&head.headers, to.as_bytes());
            if let Some(rule) = self.chosen.all().find_map(|it| it.find_logged_out(&to)) {
                self.apply_logged_out(rule, head, &mut verdict);
            }
        }
        verdict
    }

    fn overrule(&self, rules: &RuleValues, head: &Parts, verdict: &mut Verdict) {
        let mut statuses = self.chosen.own.iter().flat_map(|rules| &rules.status);
        if let Some((_, class)) = statuses.find(|(status, _)| *status == head.status) {
            verdict.reclass(*class, BY_STATUS_RULE, &head.headers);
        }
        if let Some(signature) = self.signatures(rules).and_then(|all| all.in_head(head)) {
            apply_signature(signature, head, verdict);
        } else if head.status.is_redirection()
            && verdict.class != Class::Rate
            && let Some(to) = head.headers.get(LOCATION)
            && let Some(text) = (self.chosen.all())
                .flat_map(|rules| &rules.block_redirect)
                .find(|text| holds(to.as_bytes(), text))
        {
            verdict.reclass(
                Class::Identity,
                format!("block_redirect {text:?}"),
                &head.headers,
            );
        }
    }

    /// Whether the response has a body that is to be read before it is returned.
    pub(super) fn reads_body(&self, rules: &RuleValues, head: &Parts) -> bool {
        let is_event_stream = || {
            let kind = head
                .headers
                .get(CONTENT_TYPE)
                .and_then(|kind| kind.as_bytes().get(..EVENT_STREAM.len()));
            kind.is_some_and(|kind| kind.eq_ignore_ascii_case(EVENT_STREAM))
        };
        self.has_body(head) && !rules.head_only && !is_event_stream()
    }

    pub(super) fn has_body(&self, head: &Parts) -> bool {
        !matches!(self.method, Method::HEAD | Method::CONNECT)
            && !matches!(head.status.as_u16(), 100..200 | 204 | 205 | 304)
    }

    /// Whether the body is the range that was asked for. Some servers send one with the status 200.
    fn is_part(&self, head: &Parts) -> bool {
        let is_labelled = head.status == StatusCode::PARTIAL_CONTENT;
        self.has_range && (is_labelled || is_whole_range(&head.headers) == Some(false))
    }

    pub(super) fn is_encoded_or_part(&self, head: &Parts) -> bool {
        encoding(head).is_some() || self.is_part(head)
    }

    /// Fails if the response may hold a part of a page that was asked for whole, as a cache can send.
    pub(super) fn check_range(&self, head: &Parts) -> Result<(), String> {
        if self.has_range || !head.status.is_success() {
            return Ok(());
        }
        match is_whole_range(&head.headers) {
            Some(false) => {
                Err("it is a part of the page, and the request had no `Range`".to_owned())
            }
            None if head.status == StatusCode::PARTIAL_CONTENT => {
                Err("it is a 206 that names no range, and the request had no `Range`".to_owned())
            }
            _ => Ok(()),
        }
    }

    /// The sets of rules that judge this response's body.
    fn body_rules(&self, head: &Parts, verdict: &Verdict) -> Vec<Arc<RuleValues>> {
        if verdict.class != Class::Ok || !head.status.is_success() {
            return Vec::new();
        }
        let applies =
            |it: &&Arc<RuleValues>| it.has_body_rules() && it.cover_content_type(&head.headers);
        self.chosen.all().filter(applies).cloned().collect()
    }

    /// Judges a whole body, or the start of a longer one. Returns the rules that go on with the rest.
    pub(super) fn body(
        &self,
        head: &Parts,
        body: &[u8],
        ending: Option<&Ending>,
        verdict: &mut Verdict,
    ) -> Result<Option<StreamedRules>, Error> {
        if self.is_part(head) {
            return Ok(None);
        }
        let rules = self.rules();
        let sets = self.body_rules(head, verdict);
        if let Some(encoding) = encoding(head).filter(|_| !body.is_empty()) {
            let problem = format!(
                "a body from {} is still encoded as {encoding:?}, so it cannot be judged: put \
                 DecodeLayer or DecompressionLayer below ClassifyLayer",
                self.chosen.host
            );
            if !sets.is_empty() {
                let mut error = Error::config(problem);
                let verdict = error.verdict_mut();
                verdict.sent = true;
                verdict.disposition = Disposition::Counted;
                return Err(error);
            }
            if rules.signatures && !self.rulebook.warned_of_encoding.swap(true, Relaxed) {
                tracing::warn!(target: "tower_egress", event = "body_encoded", "{problem}");
            }
            return Ok(None);
        }
        let page = Page::new(&head.headers, body);
        if self.is_named(head, &page, verdict) {
            return Ok(None);
        }
        let judged = if verdict.is_partial() {
            let charset = || charset::of(&head.headers, body);
            let start = |sets| {
                let mut streamed = StreamedRules::new(sets, charset(), rules.body_limit)?;
                streamed.push(body).map(|()| streamed)
            };
            Some(sets)
                .filter(|sets| !sets.is_empty())
                .map(start)
                .transpose()
        } else if self.looks_cut_short(head, ending, verdict) {
            Ok(None)
        } else {
            let origin = Origin {
                host: &self.chosen.host,
                session: (self.attempt.exit_of(&head.extensions)).and_then(|exit| exit.session()),
            };
            let judge = |rules: &Arc<RuleValues>| rules.judge_body(head, &page, &origin);
            sets.iter().try_for_each(judge).map(|()| None)
        };
        Ok(judged.unwrap_or_else(|rejection| {
            apply_rejection(rejection, head, verdict);
            None
        }))
    }

    /// Applies what a page says of itself, whatever its status: a rate limit, a challenge, or that it is
    /// gone. Returns whether that settles the verdict.
    fn is_named(&self, head: &Parts, page: &Page<'_>, verdict: &mut Verdict) -> bool {
        let rules = self.rules();
        let sets = || {
            self.chosen
                .all()
                .filter(|it| it.cover_content_type(&head.headers))
        };
        let by_api =
            || rules.signatures && verdict.rule != BY_STATUS_RULE && is_api_limit(head, page.bytes);
        let limited = sets().find_map(|it| it.find_limited(page));
        let limited = limited.or_else(|| by_api().then(|| api_limit::RULE.to_owned()));
        if let Some(rule) = limited.filter(|_| verdict.class != Class::Rate) {
            verdict.reclass(Class::Rate, rule, &head.headers);
        } else if let Some(signature) = self
            .signatures(rules)
            .and_then(|all| all.in_body(head, page))
        {
            apply_signature(signature, head, verdict);
        } else if verdict.class == Class::Rate {
            return true;
        } else if let Some(rule) = sets().find_map(|it| it.find_logged_out(page)) {
            self.apply_logged_out(rule, head, verdict);
        } else if let Some(rule) = sets().find_map(|it| it.find_gone(page)) {
            verdict.reclass(Class::Terminal, rule, &head.headers);
            verdict.defect = Some(Defect::Gone);
        } else {
            return false;
        }
        true
    }

    /// The next attempt has a new login, so a page that is logged out twice is closed to the account.
    fn apply_logged_out(&self, rule: String, head: &Parts, verdict: &mut Verdict) {
        let previous = self.attempt.facts().previous.as_ref();
        let class = match previous.and_then(Verdict::logged_out_at) {
            Some(_) => Class::Terminal,
            None => Class::Transient,
        };
        verdict.reclass(class, rule, &head.headers);
        verdict.scope = Scope::Request;
        verdict.disposition = Disposition::Cured;
        verdict.defect = Some(Defect::LoggedOut(Instant::now()));
    }

    /// Makes a page Transient if it is visibly unfinished, unless the attempt before ended in the
    /// same place. Some sites send every page like that, so the first retry is free.
    fn looks_cut_short(
        &self,
        head: &Parts,
        ending: Option<&Ending>,
        verdict: &mut Verdict,
    ) -> bool {
        let is_page = verdict.class == Class::Ok && head.status.is_success();
        let Some(unfinished) = ending.filter(|_| is_page).and_then(Ending::unfinished) else {
            return false;
        };
        let earlier = self.attempt.facts().unfinished;
        if earlier.is_some_and(|earlier| end_in_the_same_place(earlier, unfinished)) {
            return false;
        }
        verdict.reclass(Class::Transient, LOOKS_CUT_SHORT, &head.headers);
        verdict.scope = Scope::Request;
        verdict.defect = Some(Defect::Unfinished(unfinished));
        if earlier.is_none() {
            verdict.disposition = Disposition::Cured;
        }
        true
    }
}

/// A challenge that comes with a rate limit is named, and stays a rate limit.
fn apply_signature(signature: &Signature, head: &Parts, verdict: &mut Verdict) {
    let class = match verdict.class {
        Class::Rate => Class::Rate,
        _ => signature.class,
    };
    verdict.reclass(class, signature.name.clone(), &head.headers);
}

/// A page that fails a rule, and comes with a wait, is the site's way to state a rate limit.
fn apply_rejection(rejection: Rejection, head: &Parts, verdict: &mut Verdict) {
    let class = match rejection.class {
        Class::Identity if asks_to_wait(&head.headers) => Class::Rate,
        class => class,
    };
    verdict.reclass(class, rejection.rule, &head.headers);
}

/// Whether the response is a redirect, whose body is not needed.
pub(super) fn is_redirect(head: &Parts) -> bool {
    matches!(head.status.as_u16(), 301..=303 | 307 | 308) && head.headers.contains_key(LOCATION)
}

/// The compression that the body still has. Some servers put a charset in this header.
fn encoding(head: &Parts) -> Option<&str> {
    let values = head.headers.get_all(CONTENT_ENCODING).iter();
    let names = values.flat_map(|value| value.to_str().unwrap_or("unreadable").split(','));
    names.map(str::trim).find(|name| !names_no_coding(name))
}
