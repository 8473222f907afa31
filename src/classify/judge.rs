//! The order in which status, signatures and rules decide.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{
    Method, StatusCode,
    header::{CONTENT_ENCODING, CONTENT_TYPE, LOCATION},
    response::Parts,
};
use tokio::time::Instant;

use super::{
    layer::{Chosen, State},
    rules::{Origin, RuleValues},
    signature::{Signatures, holds},
};
use crate::{Class, Error, Party, Verdict, attempt::trail::Trail, util::Handle};

/// What is known of a request when its response comes.
pub(super) struct Judge {
    pub(super) state: Handle<State>,
    pub(super) chosen: Chosen,
    pub(super) trail: Arc<Trail>,
    pub(super) method: Method,
    pub(super) plain: bool,
}

impl Judge {
    pub(super) fn rules(&self) -> Result<&RuleValues, Error> {
        self.state.rules(&self.chosen)
    }

    fn signatures(&self, rules: &RuleValues) -> Option<&Signatures> {
        self.state
            .signatures
            .as_ref()
            .ok()
            .filter(|_| rules.signatures)
    }

    /// A retry deadline that comes before the timeout takes its place, for an attempt that has at
    /// least half of it. An exit that hangs would otherwise never be held to account.
    pub(super) fn time_allowed(&self, rules: &RuleValues, started: Instant) -> Duration {
        let span = self
            .trail
            .attempt
            .as_ref()
            .and_then(|attempt| attempt.deadline.as_ref());
        span.filter(|span| started - span.start <= span.end - started)
            .map_or(rules.timeout, |span| rules.timeout.min(span.end - started))
    }

    pub(super) fn timed_out(&self, allowed: Duration) -> Verdict {
        let why = format!(
            "timed out after {:?}",
            Duration::from_millis(allowed.as_millis() as u64)
        );
        if !self.trail.held_up.get() {
            return Verdict::transport(why);
        }
        if !self.trail.claimed.get() {
            return Verdict::new(
                Class::Transient,
                Party::Local,
                why + ", waiting for credentials",
            );
        }
        Verdict::unreachable(why + ", connecting to the gateway")
    }

    #[inline]
    pub(super) fn head(&self, rules: &RuleValues, head: &Parts) -> Verdict {
        let mut verdict = Verdict::of_head(head.status, &head.headers, self.plain);
        self.trail.sign(&mut verdict);
        if verdict.party == Party::Site {
            self.overrule(rules, head, &mut verdict);
        }
        verdict
    }

    fn overrule(&self, rules: &RuleValues, head: &Parts, verdict: &mut Verdict) {
        if let Some((_, class)) = rules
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
            verdict.reclass(Class::Identity, signature.name.clone(), &head.headers);
        } else if head.status.is_redirection()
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

    /// Whether the response has a body that is to be read before it is handed on.
    pub(super) fn reads_body(&self, rules: &RuleValues, head: &Parts) -> bool {
        let is_event_stream = || {
            let kind = head
                .headers
                .get(CONTENT_TYPE)
                .and_then(|kind| kind.as_bytes().get(..17));
            kind.is_some_and(|kind| kind.eq_ignore_ascii_case(b"text/event-stream"))
        };
        !(rules.head_only
            || matches!(self.method, Method::HEAD | Method::CONNECT)
            || matches!(head.status.as_u16(), 100..200 | 204 | 205 | 304)
            || is_event_stream())
    }

    pub(super) fn body(
        &self,
        rules: &RuleValues,
        head: &Parts,
        body: &[u8],
        verdict: &mut Verdict,
    ) -> Result<(), Error> {
        let settled = verdict.party != Party::Site || verdict.class == Class::Rate;
        if settled || head.status == StatusCode::PARTIAL_CONTENT {
            return Ok(());
        }
        let ruled =
            verdict.class == Class::Ok && head.status.is_success() && rules.has_body_rules();
        if let Some(encoding) = encoding(head).filter(|_| !body.is_empty()) {
            let problem = format!(
                "a body from {} is still encoded as {encoding:?}, so it cannot be judged: put \
                 DecompressionLayer below ClassifyLayer",
                self.chosen.host
            );
            if ruled {
                let mut error = Error::config(problem).with_headers(head.headers.clone());
                (error.0.verdict.sent, error.0.verdict.refused) = (true, false);
                return Err(error);
            }
            if rules.signatures && !self.state.warned_of_encoding.swap(true, Relaxed) {
                tracing::warn!(target: "tower_egress", event = "body_encoded", "{problem}");
            }
            return Ok(());
        }
        if let Some(signature) = self
            .signatures(rules)
            .and_then(|all| all.in_body(head, body))
        {
            verdict.reclass(Class::Identity, signature.name.clone(), &head.headers);
            return Ok(());
        }
        let origin = Origin {
            host: &self.chosen.host,
            session: verdict.session,
        };
        if ruled && let Err(rejection) = rules.judge_body(head, body, &origin) {
            verdict.reclass(rejection.class, rejection.rule, &head.headers);
        }
        Ok(())
    }
}

/// The compression that the body still has. Some servers put a charset in this header.
fn encoding(head: &Parts) -> Option<&str> {
    let values = head.headers.get_all(CONTENT_ENCODING).iter();
    let names = values.flat_map(|value| value.to_str().unwrap_or("unreadable").split(','));
    let harmless = ["", "identity", "none", "utf-8", "utf8", "binary"];
    names
        .map(str::trim)
        .find(|name| !harmless.iter().any(|h| name.eq_ignore_ascii_case(h)))
}
