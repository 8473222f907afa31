//! The order in which status, signatures and rules decide.

use std::sync::atomic::Ordering::Relaxed;

use http::{
    Method, StatusCode,
    header::{CONTENT_ENCODING, CONTENT_TYPE, LOCATION},
    response::Parts,
};

use super::{
    history::Origin,
    page::Page,
    rulebook::{ChosenRules, Rulebook},
    rules::RuleValues,
    signature::{Signatures, holds},
};
use crate::{
    Attempt, Class, Error, Verdict,
    attempt::Exit,
    util::{Handle, framing::is_whole_range},
};

const EVENT_STREAM: &[u8] = b"text/event-stream";

/// What is known of a request when its response comes.
pub(super) struct Judge {
    pub(super) rulebook: Handle<Rulebook>,
    pub(super) chosen: ChosenRules,
    pub(super) attempt: Attempt,
    pub(super) method: Method,
    pub(super) has_range: bool,
}

impl Judge {
    #[inline]
    pub(super) fn rules(&self) -> Result<&RuleValues, Error> {
        self.rulebook.rules(&self.chosen)
    }

    #[inline]
    fn signatures(&self, rules: &RuleValues) -> Option<&Signatures> {
        self.rulebook
            .signatures
            .as_ref()
            .ok()
            .filter(|_| rules.signatures)
    }

    /// Judges by the status and headers.
    #[inline]
    pub(super) fn head(&self, rules: &RuleValues, head: &Parts) -> Verdict {
        let mut verdict = Verdict::of_head(head.status, &head.headers);
        self.overrule(rules, head, &mut verdict);
        verdict
    }

    #[inline]
    fn overrule(&self, rules: &RuleValues, head: &Parts, verdict: &mut Verdict) {
        if self.chosen.cover_path
            && let Some((_, class)) = rules
                .status
                .iter()
                .find(|(status, _)| *status == head.status)
        {
            verdict.reclass(*class, "status rule", &head.headers);
        }
        if verdict.class == Class::Rate {
            return;
        }
        if let Some(signature) = self.signatures(rules).and_then(|all| all.in_head(head)) {
            verdict.reclass(signature.class, signature.name.clone(), &head.headers);
        } else if head.status.is_redirection()
            && self.chosen.cover_path
            && let Some(to) = head.headers.get(LOCATION)
            && let Some(text) = rules
                .block_redirect
                .iter()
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
    #[inline]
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

    /// Whether the body is a range, and not a page that was only labelled 206.
    #[inline]
    fn is_part(&self, head: &Parts) -> bool {
        head.status == StatusCode::PARTIAL_CONTENT
            && (self.has_range || is_whole_range(&head.headers) != Some(true))
    }

    /// Fails if the response holds a part of a page that was asked for whole, as a cache can send.
    #[inline]
    pub(super) fn check_range(&self, head: &Parts) -> Result<(), String> {
        let is_unasked = head.status == StatusCode::PARTIAL_CONTENT && !self.has_range;
        if is_unasked && is_whole_range(&head.headers) == Some(false) {
            return Err("it is a part of the page, and the request had no `Range`".to_owned());
        }
        Ok(())
    }

    #[inline]
    pub(super) fn body(
        &self,
        rules: &RuleValues,
        head: &Parts,
        body: &[u8],
        verdict: &mut Verdict,
    ) -> Result<(), Error> {
        if verdict.class == Class::Rate || self.is_part(head) {
            return Ok(());
        }
        let ruled = verdict.class == Class::Ok
            && head.status.is_success()
            && rules.has_body_rules()
            && self.chosen.cover_path
            && rules.cover_content_type(&head.headers);
        if let Some(encoding) = encoding(head).filter(|_| !body.is_empty()) {
            let problem = format!(
                "a body from {} is still encoded as {encoding:?}, so it cannot be judged: put \
                 DecodeLayer or DecompressionLayer below ClassifyLayer",
                self.chosen.host
            );
            if ruled {
                let mut error = Error::config(problem);
                let verdict = error.verdict_mut();
                verdict.sent = true;
                verdict.refused = false;
                return Err(error);
            }
            if rules.signatures && !self.rulebook.warned_of_encoding.swap(true, Relaxed) {
                tracing::warn!(target: "tower_egress", event = "body_encoded", "{problem}");
            }
            return Ok(());
        }
        let page = Page::new(&head.headers, body);
        if let Some(signature) = self
            .signatures(rules)
            .and_then(|all| all.in_body(head, &page))
        {
            verdict.reclass(signature.class, signature.name.clone(), &head.headers);
            return Ok(());
        }
        let origin = Origin {
            host: &self.chosen.host,
            session: (self.attempt.exit_of(&head.extensions)).and_then(Exit::session),
        };
        if ruled && let Err(rejection) = rules.judge_body(head, &page, &origin) {
            verdict.reclass(rejection.class, rejection.rule, &head.headers);
        }
        Ok(())
    }
}

/// Whether the response is a redirect, whose body is not needed.
#[inline]
pub(super) fn is_redirect(head: &Parts) -> bool {
    matches!(head.status.as_u16(), 301..=303 | 307 | 308) && head.headers.contains_key(LOCATION)
}

/// The compression that the body still has. Some servers put a charset in this header.
#[inline]
fn encoding(head: &Parts) -> Option<&str> {
    let values = head.headers.get_all(CONTENT_ENCODING).iter();
    let names = values.flat_map(|value| value.to_str().unwrap_or("unreadable").split(','));
    let harmless = ["", "identity", "none", "utf-8", "utf8", "binary"];
    names
        .map(str::trim)
        .find(|name| !harmless.iter().any(|h| name.eq_ignore_ascii_case(h)))
}
