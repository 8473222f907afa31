//! What a real page of a host looks like.

#[cfg(feature = "dead-letter")]
pub(crate) mod stored;
mod streamed;

mod rejection;
mod sets;

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use http::{HeaderMap, StatusCode, response::Parts};
use memchr::memmem::Finder;

pub use self::rejection::Rejection;
pub(super) use self::streamed::StreamedRules;
use super::{
    history::{History, Origin},
    matching::{self, Needles},
    page::Page,
    signature::holds,
};
use crate::{
    Class,
    settings::{ensure, settings},
    text::charset::media_type,
    util::opaque_debug,
};

/// How much of a body's end is searched first for `require` text. Text that proves a page complete
/// is usually there.
const TAIL: usize = 1024;

settings! {
    /// How [`ClassifyLayer`](super::ClassifyLayer) judges a host's responses.
    ///
    /// Rules on the body apply to a 2xx that should have a whole one: not to HEAD, 204, 205 or 206.
    /// Matching is case-sensitive. It is looked for in the body's bytes, and in its text under the
    /// charset that it [declares](crate::text).
    ///
    /// [`path`](Self::path), [`except_path`](Self::except_path) and
    /// [`content_type`](Self::content_type) limit the rules to some of a host's responses.
    ///
    /// A host's list of one kind, such as its `require` texts, replaces the default list.
    /// As a request extension, `Rules` override the host's in the same way, and inherit the rest.
    /// [`Rules::none`] inherits no rule. After a redirect, a URL with no rules on its body is judged
    /// by those of the URL that was asked for.
    pub struct Rules => RuleValues {
        /// How long an attempt may take to get its verdict, and how long a streamed body may
        /// stall. A body that is still arriving, and has grown by 32 KiB, gets it again. The
        /// default is 30 s.
        timeout: Duration = Duration::from_secs(30),
        /// How long a streamed body may take in all, from when its response is returned. Unlike
        /// `timeout`, this ends a body that keeps arriving slowly. The default is an hour.
        body_timeout: Duration = Duration::from_secs(3600),
        /// How many bytes of a body are read before its response is returned. The rules go on matching
        /// as the rest is streamed, and fail the body if it does not pass. The default is 4 MiB.
        body_limit: usize = 4 << 20,
        /// The longest body that is accepted, in bytes, before or after decoding. A longer one is a
        /// Terminal error: at once if `Content-Length` shows it, and otherwise as soon as it is
        /// read that far. The default is 256 MiB.
        max_response: u64 = 256 << 20,
        /// Whether to judge by status and headers alone, and stream the body. Off by default.
        head_only: bool = false,
        /// Whether challenge [`Signature`](super::Signature)s apply. On by default.
        signatures: bool = true,
        /// Whether HTML pages with no `require` or validator are compared with their host's others, to
        /// find block pages that no rule names. On by default.
        lookalikes: bool = true,
        /// Whether a body with no declared length counts as complete when its connection ends,
        /// whatever it contains. A truncated body then passes too. Off by default.
        trust_eof: bool = false,
    }
    manual {
        min_length: Option<Arc<Rule<usize>>>,
        require: Vec<Arc<Rule<Finder<'static>>>>,
        reject: Rejects,
        gone: Vec<String>,
        limited: Vec<String>,
        logged_out: Vec<String>,
        also: Vec<Rules>,
        block_redirect: Vec<String>,
        status: Vec<(StatusCode, Class)>,
        validate: Option<Arc<Rule<Validator>>>,
        path: Vec<String>,
        except_path: Vec<String>,
        content_type: Vec<String>,
    }
}

impl Rules {
    /// Creates a set with no text, length, redirect, status or validator rules, and which inherits
    /// none. Use it for a `robots.txt` or an image on a host whose pages have rules.
    pub fn none() -> Self {
        Self {
            min_length: Some(None),
            require: Some(Vec::new()),
            reject: Some(Rejects::default()),
            gone: Some(Vec::new()),
            limited: Some(Vec::new()),
            logged_out: Some(Vec::new()),
            also: Some(Vec::new()),
            block_redirect: Some(Vec::new()),
            status: Some(Vec::new()),
            validate: Some(None),
            ..Self::new()
        }
    }

    /// Adds text that every real page contains. A page without it is a block.
    pub fn require(mut self, text: impl AsRef<[u8]>) -> Self {
        let finder = Finder::new(text.as_ref()).into_owned();
        self.require.get_or_insert_default().push(Rule::new(finder));
        self
    }

    /// Adds text that marks a block page.
    pub fn reject(mut self, text: impl AsRef<[u8]>) -> Self {
        let rejects = self.reject.get_or_insert_default();
        rejects.texts.push(Rule::new(text.as_ref().to_vec()));
        rejects.needles = Arc::default();
        self
    }

    /// Adds text which says that the page no longer exists, whatever its status. The request fails at
    /// once, with a [permanent](crate::Error::is_permanent) error.
    pub fn gone(mut self, text: impl Into<String>) -> Self {
        self.gone.get_or_insert_default().push(text.into());
        self
    }

    /// Adds text which says that the client is too fast, whatever the page's status. It is waited out
    /// on the same exit.
    pub fn limited(mut self, text: impl Into<String>) -> Self {
        self.limited.get_or_insert_default().push(text.into());
        self
    }

    /// Adds text that a page, or a redirect's `Location`, has only when the visitor is logged out.
    ///
    /// The host's set-up step then runs again, and the request is sent once more. If it is still logged out,
    /// it fails. The rule does not apply to the step's own requests.
    pub fn logged_out(mut self, text: impl Into<String>) -> Self {
        self.logged_out.get_or_insert_default().push(text.into());
        self
    }

    /// Adds another set of rules, with paths and content types of its own. A response must pass each
    /// set that covers it. Timeouts, bounds and switches belong to the first set alone.
    ///
    /// ```
    /// use tower_egress::Rules;
    ///
    /// let products = Rules::new().path("/products/*").require("itemprop=\"price\"");
    /// let rules = products.also(Rules::new().path("/api/*").require("\"results\""));
    /// ```
    pub fn also(mut self, rules: Self) -> Self {
        self.also.get_or_insert_default().push(rules);
        self
    }

    /// Makes a body of fewer bytes than this a block.
    pub fn min_length(mut self, bytes: usize) -> Self {
        self.min_length = Some((bytes > 0).then(|| Rule::new(bytes)));
        self
    }

    /// Adds text that, in a redirect's `Location`, means a block.
    pub fn block_redirect(mut self, text: impl Into<String>) -> Self {
        self.block_redirect
            .get_or_insert_default()
            .push(text.into());
        self
    }

    /// Assigns another class to one of the site's statuses, as for a site that blocks with 404.
    pub fn status(mut self, status: StatusCode, class: Class) -> Self {
        self.status
            .get_or_insert_default()
            .insert(0, (status, class));
        self
    }

    /// Judges the head and body with a function, after the other rules have passed.
    ///
    /// ```
    /// use tower_egress::{Rejection, Rules};
    ///
    /// // This API sends a well-formed but empty reply to an exit that it distrusts.
    /// let rules = Rules::new().validate(|_head, body| {
    ///     let reply: serde_json::Value = serde_json::from_slice(body).map_err(Rejection::retry)?;
    ///     match reply["results"].as_array() {
    ///         Some(results) if results.is_empty() => Err(Rejection::blocked("no results")),
    ///         Some(_) => Ok(()),
    ///         None => Err(Rejection::terminal("`results` is no longer a list")),
    ///     }
    /// });
    /// ```
    ///
    /// The function gets the whole body. One over [`body_limit`](Self::body_limit) is Terminal.
    pub fn validate<F>(mut self, validator: F) -> Self
    where
        F: Fn(&Parts, &[u8]) -> Result<(), Rejection> + Send + Sync + 'static,
    {
        self.validate = Some(Some(Rule::new(Validator(Box::new(validator)))));
        self
    }

    /// Adds a path to which the text, length, redirect, status and validator rules are limited.
    ///
    /// The pattern must match all of the path, without its query. `*` stands for any characters.
    ///
    /// ```
    /// use tower_egress::Rules;
    ///
    /// let rules = Rules::new().require("<article").path("/products/*").except_path("*.jpg");
    /// ```
    pub fn path(mut self, pattern: impl Into<String>) -> Self {
        self.path.get_or_insert_default().push(pattern.into());
        self
    }

    /// Adds a path to which those rules do not apply, even if a [`path`](Self::path) matches it.
    pub fn except_path(mut self, pattern: impl Into<String>) -> Self {
        self.except_path
            .get_or_insert_default()
            .push(pattern.into());
        self
    }

    /// Adds a content type, such as `text/html` or `text/*`, to which the text, length and
    /// validator rules are limited. They apply to a response with no `Content-Type` too.
    ///
    /// A block page is usually HTML, whatever was asked for. So limit the rules of an API by path.
    pub fn content_type(mut self, pattern: impl Into<String>) -> Self {
        let pattern = pattern.into().to_ascii_lowercase();
        self.content_type.get_or_insert_default().push(pattern);
        self
    }

    /// Sets the list of this name to empty, which overrides an inherited one.
    #[cfg(feature = "serde")]
    pub(crate) fn cleared(mut self, list: &str) -> Self {
        match list {
            "require" => self.require = Some(Vec::new()),
            "reject" => self.reject = Some(Rejects::default()),
            "gone" => self.gone = Some(Vec::new()),
            "limited" => self.limited = Some(Vec::new()),
            "logged_out" => self.logged_out = Some(Vec::new()),
            "also" => self.also = Some(Vec::new()),
            "block_redirect" => self.block_redirect = Some(Vec::new()),
            "status" => self.status = Some(Vec::new()),
            "path" => self.path = Some(Vec::new()),
            "except_path" => self.except_path = Some(Vec::new()),
            "content_type" => self.content_type = Some(Vec::new()),
            _ => {}
        }
        self
    }

    /// Whether these have a validator of their own.
    #[cfg(feature = "dead-letter")]
    pub(crate) fn has_validator(&self) -> bool {
        matches!(self.validate, Some(Some(_)))
            || self.also.iter().flatten().any(Self::has_validator)
    }
}

type Validate = dyn Fn(&Parts, &[u8]) -> Result<(), Rejection> + Send + Sync;

pub(crate) struct Validator(Box<Validate>);

opaque_debug!(Validator);

#[derive(Clone, Debug, Default)]
pub(crate) struct Rejects {
    texts: Vec<Arc<Rule<Vec<u8>>>>,
    /// Built on first use, and shared by clones.
    needles: Arc<OnceLock<Needles>>,
}

/// A check, and enough of its history to detect that the rule itself is wrong.
#[derive(Debug)]
pub(crate) struct Rule<T> {
    test: T,
    history: History,
}

impl<T> Rule<T> {
    fn new(test: T) -> Arc<Self> {
        let history = History::default();
        Arc::new(Self { test, history })
    }

    /// Records an outcome and returns it.
    fn record(&self, origin: &Origin<'_>, outcome: Result<(), Rejection>) -> Result<(), Rejection> {
        match &outcome {
            Ok(()) => self.history.passed(origin),
            Err(rejection) => self.history.failed(origin, &rejection.rule),
        }
        outcome
    }
}

impl RuleValues {
    fn check(&self) -> Result<(), String> {
        ensure(!self.timeout.is_zero(), "`timeout` must be above zero")?;
        ensure(
            !self.body_timeout.is_zero(),
            "`body_timeout` must be above zero",
        )?;
        ensure(self.body_limit > 0, "`body_limit` must be above zero")?;
        let required = self
            .require
            .iter()
            .all(|rule| !rule.test.needle().is_empty());
        ensure(required, "`require` text must not be empty")?;
        let rejected = self.reject.texts.iter().all(|rule| !rule.test.is_empty());
        ensure(rejected, "`reject` text must not be empty")?;
        let named = self
            .gone
            .iter()
            .chain(&self.limited)
            .chain(&self.logged_out)
            .all(|text| !text.is_empty());
        ensure(
            named,
            "`gone`, `limited` and `logged_out` text must not be empty",
        )?;
        self.also.iter().try_for_each(Rules::check_as_further_set)?;
        let redirects = self.block_redirect.iter().all(|text| !text.is_empty());
        ensure(redirects, "`block_redirect` text must not be empty")?;
        for (key, patterns) in [("path", &self.path), ("except_path", &self.except_path)] {
            for path in patterns {
                matching::check_path(key, path)?;
            }
        }
        let mut types = self.content_type.iter();
        types.try_for_each(|it| matching::check_content_type(it))
    }

    pub(super) fn cover_path(&self, path: &str) -> bool {
        let is_in = |patterns| matching::any_matches_path(patterns, path);
        (self.path.is_empty() || is_in(&self.path))
            && (self.except_path.is_empty() || !is_in(&self.except_path))
    }

    pub(super) fn cover_content_type(&self, headers: &HeaderMap) -> bool {
        let is_listed = |name: String| {
            let mut patterns = self.content_type.iter();
            patterns.any(|it| matching::matches(it, &name))
        };
        self.content_type.is_empty() || media_type(headers).is_none_or(is_listed)
    }

    pub(super) fn has_body_rules(&self) -> bool {
        !self.require.is_empty()
            || !self.reject.texts.is_empty()
            || self.min_length.is_some()
            || self.validate.is_some()
    }

    /// Whether a page that passes is known to be real.
    pub(super) fn proves_pages(&self) -> bool {
        !self.require.is_empty() || self.validate.is_some()
    }

    /// The `gone` rule that a page matches.
    pub(super) fn find_gone(&self, page: &Page<'_>) -> Option<String> {
        find_text("gone", &self.gone, page)
    }

    /// The `logged_out` rule that a page matches.
    pub(super) fn find_logged_out(&self, page: &Page<'_>) -> Option<String> {
        find_text("logged_out", &self.logged_out, page)
    }

    /// The `limited` rule that a page matches.
    pub(super) fn find_limited(&self, page: &Page<'_>) -> Option<String> {
        find_text("limited", &self.limited, page)
    }

    /// Applies the body rules to a whole body, in order, and returns the first rejection.
    pub(super) fn judge_body(
        &self,
        head: &Parts,
        page: &Page<'_>,
        origin: &Origin<'_>,
    ) -> Result<(), Rejection> {
        let body = page.bytes;
        if let Some(rule) = &self.min_length {
            let long_enough = body.len() >= rule.test;
            rule.record(origin, block_unless(long_enough, "min_length", &rule.test))?;
        }
        for rule in &self.require {
            let found = page.search(rule.test.needle().is_ascii(), |body| {
                let tail = &body[body.len().saturating_sub(TAIL)..];
                rule.test.find(tail).or_else(|| rule.test.find(body))
            });
            let text = Quoted(rule.test.needle());
            rule.record(origin, block_unless(found.is_some(), "require", &text))?;
        }
        self.reject.judge(page, origin)?;
        if let Some(rule) = &self.validate {
            let Validator(validate) = &rule.test;
            rule.record(origin, validate(head, body))?;
        }
        Ok(())
    }
}

impl Rejects {
    fn needles(&self) -> &Needles {
        let texts = self.texts.iter().map(|rule| &rule.test[..]);
        self.needles.get_or_init(|| Needles::new(texts))
    }

    fn judge(&self, page: &Page<'_>, origin: &Origin<'_>) -> Result<(), Rejection> {
        if self.texts.is_empty() {
            return Ok(());
        }
        let needles = self.needles();
        let are_ascii = self.texts.iter().all(|rule| rule.test.is_ascii());
        if let Some(index) = page.search(are_ascii, |body| needles.first_in(body)) {
            // The search stops at one match, so nothing is known about the other texts.
            let rule = &self.texts[index];
            return rule.record(origin, Err(block("reject", &Quoted(&rule.test))));
        }
        for rule in &self.texts {
            rule.record(origin, Ok(()))?;
        }
        Ok(())
    }
}

fn find_text(name: &str, texts: &[String], page: &Page<'_>) -> Option<String> {
    let is_in_page = |text: &&String| {
        let found = page.search(text.is_ascii(), |body| holds(body, text).then_some(()));
        found.is_some()
    };
    let text = texts.iter().find(is_in_page)?;
    Some(format!("{name} {text:?}"))
}

fn block_unless(passed: bool, name: &str, argument: &dyn fmt::Debug) -> Result<(), Rejection> {
    if passed {
        Ok(())
    } else {
        Err(block(name, argument))
    }
}

fn block(name: &str, argument: &dyn fmt::Debug) -> Rejection {
    tracing::debug!(target: "tower_egress", rule = name, "a body failed a rule");
    Rejection::blocked(format_args!("{name} {argument:?}"))
}

/// Bytes, printed as a quoted string.
struct Quoted<'a>(&'a [u8]);

impl fmt::Debug for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(self.0).fmt(f)
    }
}
