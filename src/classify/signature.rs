//! Signatures that recognize challenge pages.

use std::borrow::Cow;

use http::{
    HeaderName, HeaderValue, StatusCode,
    header::{CONTENT_TYPE, LOCATION},
    response::Parts,
};
use memchr::memmem;

use super::{
    html::{Place, document, is_blank, walk_small_page},
    matching::Needles,
    page::Page,
};
use crate::Class;

/// A named pattern for a challenge page. A match is [`Class::Identity`](crate::Class::Identity),
/// unless the response is a rate limit, and the verdict's rule is the signature's name.
///
/// A signature has one or more marks, and any one of them is a match. Marks in the body count only
/// in an HTML page with at most 1,500 characters of visible text, so an article or a JSON document
/// that quotes one is not taken for a block. Text in a hidden element, or in a closed `details`, does
/// not count.
///
/// ```
/// use tower_egress::{ClassifyLayer, classify::Signature};
///
/// let layer = ClassifyLayer::new()
///     .signature(Signature::new("shop-wall").markup("id=\"robot-check\""))
///     .without_signature("anubis");
/// ```
///
/// Built in are `cloudflare-challenge`, `cloudflare-block`, `aws-waf`, `vercel`, `datadome`,
/// `perimeterx`, `akamai`, `imperva`, `amazon`, `anubis`, `google`, `linkedin`, `fastly`, `f5`,
/// `radware`, `siteground`, `sucuri`, `imunify360` and `go-away`. Two are Rate: `queue-it`, a waiting
/// room, and `mediawiki-lag`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Signature {
    pub(super) name: Cow<'static, str>,
    statuses: Vec<u16>,
    headers: Vec<(String, String)>,
    locations: Vec<String>,
    marks: Vec<(Place, String)>,
    /// A mark in the body counts only if this one matches too.
    companion: Option<(Place, String)>,
    pages: Pages,
    pub(super) class: Class,
}

/// The pages in which a signature's marks count.
#[derive(Clone, Copy, Debug)]
pub(super) enum Pages {
    Small,
    /// Small ones with a status of 400 or more.
    Refusals,
    /// Pages with no visible content.
    Blank,
}

impl Signature {
    /// A signature with no marks yet.
    pub fn new(name: impl Into<Cow<'static, str>>) -> Self {
        let name = name.into();
        Self {
            name,
            statuses: vec![],
            headers: vec![],
            locations: vec![],
            marks: vec![],
            companion: None,
            pages: Pages::Small,
            class: Class::Identity,
        }
    }

    /// Adds a mark: a header whose value contains `text`, which may be empty.
    pub fn header(mut self, name: &str, text: &str) -> Self {
        self.headers
            .push((name.to_ascii_lowercase(), text.to_owned()));
        self
    }

    /// Adds a mark: text in a redirect's `Location`.
    pub fn location(mut self, text: &str) -> Self {
        self.locations.push(text.to_owned());
        self
    }

    /// Adds a mark: text inside a tag or a script. Links and JSON data blocks do not count.
    pub fn markup(self, text: &str) -> Self {
        self.mark(Place::Markup, text)
    }

    /// Adds a mark: the whole of the page's title.
    pub fn title(self, text: &str) -> Self {
        self.mark(Place::Title, text)
    }

    /// Adds a mark: a part of the page's text.
    pub fn text(self, text: &str) -> Self {
        self.mark(Place::Text, text)
    }

    /// Adds a status to which the signature is limited. With no marks, the status is the mark.
    pub fn status(self, status: StatusCode) -> Self {
        self.with_statuses(&[status.as_u16()])
    }

    /// Adds a mark: text inside the tag of an element that is not hidden.
    pub(super) fn shown_tag(self, text: &str) -> Self {
        self.mark(Place::ShownTag, text)
    }

    pub(super) fn only_with_markup(mut self, text: &str) -> Self {
        self.companion = Some((Place::Markup, text.to_owned()));
        self
    }

    pub(super) fn only_with_text(mut self, text: &str) -> Self {
        self.companion = Some((Place::Text, text.to_owned()));
        self
    }

    pub(super) fn only_in(mut self, pages: Pages) -> Self {
        self.pages = pages;
        self
    }

    pub(super) fn meaning(mut self, class: Class) -> Self {
        self.class = class;
        self
    }

    pub(super) fn with_statuses(mut self, statuses: &[u16]) -> Self {
        self.statuses.extend(statuses);
        self
    }

    fn mark(mut self, place: Place, text: &str) -> Self {
        self.marks.push((place, text.to_owned()));
        self
    }

    fn allows(&self, status: StatusCode) -> bool {
        self.statuses.is_empty() || self.statuses.contains(&status.as_u16())
    }

    fn matches_head(&self, head: &Parts, location: Option<&HeaderValue>) -> bool {
        let has_header = |(name, text): &(String, String)| {
            let mut values = head.headers.get_all(name).iter();
            values.any(|value| holds(value.as_bytes(), text))
        };
        let redirects_to = |text: &String| location.is_some_and(|to| holds(to.as_bytes(), text));
        self.is_status_only()
            || self.headers.iter().any(has_header)
            || self.locations.iter().any(redirects_to)
    }

    fn matches_page(&self, status: StatusCode, page: &[u8], pieces: &[(Place, &[u8])]) -> bool {
        let has = |mark: &(Place, String)| pieces.iter().any(|piece| is_in(mark, *piece));
        let is_right_page = || match self.pages {
            Pages::Small => true,
            Pages::Refusals => status.as_u16() >= 400,
            Pages::Blank => is_blank(page),
        };
        self.marks.iter().any(has) && self.companion.iter().all(has) && is_right_page()
    }

    fn is_status_only(&self) -> bool {
        self.headers.is_empty() && self.locations.is_empty() && self.marks.is_empty()
    }

    fn is_valid(&self) -> bool {
        let mut texts = self
            .locations
            .iter()
            .chain(self.marks.iter().map(|(_, text)| text));
        !(self.is_status_only() && self.statuses.is_empty())
            && texts.all(|text| !text.is_empty())
            && self
                .headers
                .iter()
                .all(|(name, _)| HeaderName::try_from(name).is_ok())
    }
}

/// A set of signatures. A page is parsed only if it contains one of their marks.
pub(super) struct Signatures {
    all: Vec<Signature>,
    marks: Needles,
    marks_are_ascii: bool,
}

impl Signatures {
    pub(super) fn new(all: Vec<Signature>) -> Result<Self, String> {
        if let Some(Signature { name, .. }) = all.iter().find(|signature| !signature.is_valid()) {
            return Err(format!(
                "signature {name:?} has no mark, an empty one or a bad header name"
            ));
        }
        let texts = all.iter().flat_map(|s| &s.marks).map(|(_, text)| text);
        let marks_are_ascii = texts.clone().all(|text| text.is_ascii());
        let marks = Needles::new(texts.map(String::as_bytes));
        Ok(Self {
            all,
            marks,
            marks_are_ascii,
        })
    }

    /// Returns the first signature that matches the status and headers.
    pub(super) fn in_head(&self, head: &Parts) -> Option<&Signature> {
        let location = if head.status.is_redirection() {
            head.headers.get(LOCATION)
        } else {
            None
        };
        self.find(head.status, |signature| {
            signature.matches_head(head, location)
        })
    }

    /// Returns the first signature that matches the body, if that is a small HTML page.
    pub(super) fn in_body(&self, head: &Parts, page: &Page<'_>) -> Option<&Signature> {
        page.search(self.marks_are_ascii, |body| self.in_html(head, body))
    }

    fn in_html(&self, head: &Parts, body: &[u8]) -> Option<&Signature> {
        let body = document(body)?;
        self.marks.first_in(body)?;
        if let Some(content_type) = head.headers.get(CONTENT_TYPE)
            && !holds(&content_type.as_bytes().to_ascii_lowercase(), "html")
        {
            tracing::trace!(target: "tower_egress", "ignoring a challenge mark outside HTML");
            return None;
        }
        let mut pieces = Vec::new();
        if !walk_small_page(body, |place, piece| pieces.push((place, piece))) {
            tracing::trace!(target: "tower_egress", "ignoring a challenge mark in a large page");
            return None;
        }
        self.find(head.status, |signature| {
            signature.matches_page(head.status, body, &pieces)
        })
    }

    fn find(&self, status: StatusCode, matches: impl Fn(&Signature) -> bool) -> Option<&Signature> {
        let signature = self
            .all
            .iter()
            .find(|signature| signature.allows(status) && matches(signature))?;
        tracing::debug!(target: "tower_egress", signature = %signature.name, "a challenge signature matched");
        Some(signature)
    }
}

fn is_in((wanted, text): &(Place, String), (place, piece): (Place, &[u8])) -> bool {
    match (wanted, place) {
        (Place::Title, Place::Title) => piece == text.as_bytes(),
        (Place::Markup, Place::ShownTag) => holds(piece, text),
        _ => *wanted == place && holds(piece, text),
    }
}

/// Returns whether `haystack` contains `text`.
pub(super) fn holds(haystack: &[u8], text: &str) -> bool {
    memmem::find(haystack, text.as_bytes()).is_some()
}

/// The built-in signatures. A vendor has several where its marks differ in strength.
pub(super) fn built_in() -> Vec<Signature> {
    let named = Signature::new;
    vec![
        named("cloudflare-challenge")
            .header("cf-mitigated", "challenge")
            .markup("_cf_chl_opt")
            .markup("cf-browser-verification")
            .markup("__cf_chl_"),
        // Cloudflare's ordinary 5xx pages have this mark too.
        named("cloudflare-block")
            .markup("cf-error-details")
            .with_statuses(&[200, 403]),
        named("aws-waf").header("x-amzn-waf-action", ""),
        named("vercel").header("x-vercel-mitigated", ""),
        // An app can name DataDome's host, or keep PerimeterX's element hidden, in case it is
        // challenged later.
        named("datadome")
            .markup("captcha-delivery.com")
            .only_in(Pages::Refusals),
        named("datadome")
            .shown_tag("captcha-delivery.com/c.js")
            .shown_tag("captcha-delivery.com/i.js")
            .shown_tag("captcha-delivery.com/captcha")
            .shown_tag("captcha-delivery.com/interstitial"),
        named("datadome")
            .markup("var dd=")
            .only_with_markup("captcha-delivery.com"),
        named("perimeterx")
            .markup("px-captcha")
            .only_in(Pages::Refusals),
        named("perimeterx").shown_tag("px-captcha"),
        named("akamai")
            .markup("sec-if-cpt-container")
            .markup("bm-verify"),
        named("imperva")
            .text("Incapsula incident ID")
            .title("Pardon Our Interruption"),
        // Real pages load this script too.
        named("imperva")
            .markup("_Incapsula_Resource")
            .only_in(Pages::Blank),
        named("amazon").markup("/errors/validateCaptcha"),
        named("anubis")
            .markup("id=\"anubis_challenge\"")
            .markup("/.within.website/"),
        named("imunify360").markup("wsidchk-form"),
        named("go-away")
            .markup("/.go-away/")
            .mark(Place::Link, "git.gammaspectra.live/git/go-away")
            .only_in(Pages::Refusals),
        named("google").location("/sorry/index?"),
        named("linkedin").with_statuses(&[999]),
        // Real pages load scripts from this path too.
        named("fastly")
            .title("Client Challenge")
            .only_with_markup("/_fs-ch-"),
        named("fastly").markup("/_fs-ch-").only_in(Pages::Blank),
        named("f5")
            .title("Request Rejected")
            .only_with_text("The requested URL was rejected"),
        named("radware")
            .location("//validate.perfdrive.com")
            .title("Radware Bot Manager Captcha"),
        named("radware")
            .markup("validate.perfdrive.com")
            .only_in(Pages::Blank),
        named("siteground")
            .header("sg-captcha", "")
            .markup("/.well-known/sgcaptcha/"),
        named("sucuri").markup("sucuri_cloudproxy_js"),
        // A waiting room asks everyone to wait, so another exit would only jump the queue.
        named("queue-it")
            .location("queue-it.net/?c=")
            .meaning(Class::Rate),
        named("mediawiki-lag")
            .header("mediawiki-api-error", "maxlag")
            .header("mediawiki-api-error", "ratelimited")
            .meaning(Class::Rate),
    ]
}
