//! Separates a page's visible text from its markup, and from what a browser would not show.

use memchr::memmem;

use crate::util::{
    html::{Tag, Token, Tokens, starts_with},
    text::{UTF8_BOM, visible_characters},
};

/// A page with more visible text than this, in characters that are not whitespace, is not a challenge.
const MAX_VISIBLE_CHARACTERS: usize = 1500;

/// Nor is a page with more tags and texts than this. Its size in bytes says little, because a
/// challenge can hold large scripts and images.
const MAX_PIECES: usize = 1000;

/// Hidden elements have a separate limit, since a challenge can be spread over many of them.
const MAX_HIDDEN_PIECES: usize = 5000;

/// Elements that have no visible content of their own.
const SCAFFOLDING: [&str; 10] = [
    "!doctype", "html", "head", "title", "meta", "style", "script", "noscript", "body", "iframe",
];

/// Where in a page a piece of it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// Inside a script, or the tag of a hidden element.
    Markup,
    /// Inside the tag of an element that is not hidden.
    ShownTag,
    /// Inside the tag of a link.
    Link,
    /// In the title.
    Title,
    /// In the text. A challenge often hides its words until a script has run.
    Text,
}

/// Returns the body from its first tag, if it starts with one.
pub(super) fn document(body: &[u8]) -> Option<&[u8]> {
    let body = body.strip_prefix(UTF8_BOM).unwrap_or(body);
    Some(body.trim_ascii_start()).filter(|body| body.starts_with(b"<"))
}

/// Calls `visit` with each piece of a page, except comments, styles and JSON data blocks.
///
/// Returns `false` as soon as the page turns out too large to be a challenge.
pub(super) fn walk_small_page<'a>(page: &'a [u8], mut visit: impl FnMut(Place, &'a [u8])) -> bool {
    let mut hidden = Hidden::default();
    let mut pieces = 0;
    let mut hidden_pieces = 0;
    let mut visible = 0;
    for token in (Tokens { rest: page }) {
        match token {
            Token::Text(text) => {
                let text = text.trim_ascii();
                if text.is_empty() {
                    continue;
                }
                if hidden.is_inside() {
                    hidden_pieces += 1;
                } else {
                    visible += visible_characters(text);
                    if visible > MAX_VISIBLE_CHARACTERS {
                        return false;
                    }
                    pieces += 1;
                }
                visit(Place::Text, text);
            }
            Token::End(name) => {
                if hidden.is_inside() {
                    hidden.end(name);
                }
                continue;
            }
            Token::Start(tag) => {
                let is_hidden = hidden.start(&tag);
                if tag.is("a") {
                    visit(Place::Link, tag.source);
                }
                if is_ignored(&tag) {
                    continue;
                }
                let place = if is_hidden {
                    hidden_pieces += 1;
                    Place::Markup
                } else {
                    pieces += 1;
                    Place::ShownTag
                };
                visit(place, tag.source);
                if tag.is("title") {
                    visit(Place::Title, tag.content.trim_ascii());
                } else if tag.is("script") && memmem::find(tag.source, b"json").is_none() {
                    visit(Place::Markup, tag.content);
                } else if tag.is("style") {
                    hidden.read_styles(tag.content);
                }
            }
        }
        if pieces > MAX_PIECES || hidden_pieces > MAX_HIDDEN_PIECES {
            return false;
        }
    }
    true
}

/// Whether a page has no text or title, and no element that a script could fill.
pub(super) fn is_blank(page: &[u8]) -> bool {
    (Tokens { rest: page }).all(|token| match token {
        Token::Text(text) => text.trim_ascii().is_empty(),
        Token::Start(tag) if tag.is("title") => tag.content.trim_ascii().is_empty(),
        Token::Start(tag) => SCAFFOLDING.iter().any(|name| tag.is(name)),
        Token::End(_) => true,
    })
}

/// A real page can link to a vendor, allow its frames, or keep a solved challenge's token in its
/// own URL.
fn is_ignored(tag: &Tag<'_>) -> bool {
    if tag.is("meta") {
        return starts_with(tag.source, b"<meta property")
            || starts_with(tag.source, b"<meta http-equiv=\"content-security");
    }
    tag.is("a") || tag.is("link")
}

/// What the common CSS frameworks hide.
const HIDDEN_CLASSES: [&[u8]; 2] = [b"hidden", b"d-none"];

/// Each declaration that hides an element.
const HIDING_STYLES: [(&str, &str); 2] = [("display", "none"), ("visibility", "hidden")];

/// Elements that have no content, and no end tag.
const VOID: [&str; 13] = [
    "area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source", "track",
    "wbr",
];

/// Elements that are closed implicitly by the next element of the same name.
const ENDED_BY_SIBLING: [&str; 8] = ["dd", "dt", "li", "option", "p", "td", "th", "tr"];

/// The most selectors that are compared with each tag. A challenge page has few.
const MAX_SELECTORS: usize = 64;

/// Tracks which elements of a page a browser would not show.
#[derive(Default)]
struct Hidden<'a> {
    /// The names of the open elements, from the outermost hidden one inwards.
    open: Vec<&'a [u8]>,
    /// The selectors, such as `.puzzle` or `div#box`, that the page's own styles hide.
    selectors: Vec<&'a [u8]>,
}

impl<'a> Hidden<'a> {
    /// Whether text at this point is hidden.
    fn is_inside(&self) -> bool {
        !self.open.is_empty()
    }

    /// Handles a start tag, and returns whether its element is hidden.
    fn start(&mut self, tag: &Tag<'a>) -> bool {
        if let Some(last) = self.open.last()
            && last.eq_ignore_ascii_case(tag.name)
            && ENDED_BY_SIBLING.iter().any(|name| tag.is(name))
        {
            self.open.pop();
        }
        if !self.is_inside() && !self.hides(tag) {
            return false;
        }
        if !tag.source.ends_with(b"/>") && !VOID.iter().any(|name| tag.is(name)) {
            self.open.push(tag.name);
        }
        true
    }

    /// Handles an end tag. One that matches no open element belongs to an ancestor, and so closes
    /// them all.
    fn end(&mut self, name: &[u8]) {
        let at = self
            .open
            .iter()
            .rposition(|it| it.eq_ignore_ascii_case(name));
        self.open.truncate(at.unwrap_or(0));
    }

    /// Notes the selectors that a style sheet hides, outside any `@media` block.
    fn read_styles(&mut self, css: &'a [u8]) {
        let mut depth = 0_usize;
        for rule in css.split_inclusive(|byte| *byte == b'}') {
            let mut parts = rule.split(|byte| *byte == b'{');
            let selectors = after_comments(parts.next().unwrap_or_default());
            let opened = parts.clone().count();
            if depth == 0 && opened == 1 && parts.any(is_hiding_style) {
                let selectors = selectors
                    .split(|byte| *byte == b',')
                    .map(<[u8]>::trim_ascii);
                let room = MAX_SELECTORS - self.selectors.len();
                self.selectors.extend(selectors.take(room));
            }
            depth = (depth + opened).saturating_sub(1);
        }
    }

    fn hides(&self, tag: &Tag<'_>) -> bool {
        let is_closed = tag.is("details") && tag.attribute("open").is_none();
        if tag.is("template") || tag.is("noscript") || is_closed {
            return true;
        }
        // Real pages hide all of themselves until a script has run.
        if tag.is("html") || tag.is("body") {
            return false;
        }
        tag.attributes()
            .any(|(name, value)| self.attribute_hides(tag, name, value))
    }

    fn attribute_hides(&self, tag: &Tag<'_>, name: &[u8], value: &[u8]) -> bool {
        let is = |wanted: &str| name.eq_ignore_ascii_case(wanted.as_bytes());
        if is("class") {
            let mut classes = value.split(u8::is_ascii_whitespace);
            return classes
                .any(|it| HIDDEN_CLASSES.contains(&it) || self.is_selected(tag, b'.', it));
        }
        is("hidden")
            || (is("style") && is_hiding_style(value))
            || (is("id") && self.is_selected(tag, b'#', value))
    }

    /// Whether a selector is this class or id, alone or after the element's name.
    fn is_selected(&self, tag: &Tag<'_>, sigil: u8, name: &[u8]) -> bool {
        self.selectors.iter().any(|selector| {
            let element = selector
                .strip_suffix(name)
                .and_then(|it| it.strip_suffix(&[sigil]));
            element.is_some_and(|it| it.is_empty() || it.eq_ignore_ascii_case(tag.name))
        })
    }
}

fn after_comments(css: &[u8]) -> &[u8] {
    memmem::rfind(css, b"*/").map_or(css, |at| &css[at + "*/".len()..])
}

fn is_hiding_style(declarations: &[u8]) -> bool {
    declarations.split(|byte| *byte == b';').any(|declaration| {
        let mut parts = declaration.split(|byte| *byte == b':');
        let property = parts.next().unwrap_or_default().trim_ascii();
        let value = parts.next().unwrap_or_default().trim_ascii();
        HIDING_STYLES.iter().any(|(name, hiding)| {
            property.eq_ignore_ascii_case(name.as_bytes()) && starts_with(value, hiding.as_bytes())
        })
    })
}

#[cfg(test)]
mod tests {
    use super::{Place::*, *};

    fn pieces(page: &str) -> Option<Vec<(Place, &str)>> {
        let mut pieces = Vec::new();
        let small = walk_small_page(page.as_bytes(), |place, piece| {
            if !piece.is_empty() {
                pieces.push((place, str::from_utf8(piece).unwrap_or_default()));
            }
        });
        small.then_some(pieces)
    }

    #[test]
    fn a_document_starts_with_a_tag() {
        assert_eq!(document(b"\xef\xbb\xbf \n<p>"), Some(&b"<p>"[..]));
        assert_eq!(document(b"{\"html\": \"<p>\"}"), None);
    }

    #[test]
    fn separates_title_text_and_markup() {
        let expected = vec![
            (ShownTag, "<TITLE>"),
            (Title, "Wait"),
            (ShownTag, "<script>"),
            (Markup, "a<b"),
            (Text, "Hello"),
        ];
        assert_eq!(
            pieces("<TITLE> Wait </TITLE><script>a<b</SCRIPT> Hello "),
            Some(expected)
        );
    }

    #[test]
    fn skips_comments_styles_and_json() {
        let page = "<!-- <b> --><a href=x></a><style>p{}</style><script type=json>1</script>\
            <meta property=x><meta http-equiv=\"Content-Security-Policy\">";
        assert_eq!(
            pieces(page),
            Some(vec![
                (Link, "<a href=x>"),
                (ShownTag, "<style>"),
                (ShownTag, "<script type=json>")
            ])
        );
    }

    #[test]
    fn stops_at_too_much_text_or_too_many_tags() {
        assert!(pieces(&"x ".repeat(MAX_VISIBLE_CHARACTERS)).is_some());
        assert!(pieces(&"x ".repeat(MAX_VISIBLE_CHARACTERS + 1)).is_none());
        assert!(pieces(&"я".repeat(MAX_VISIBLE_CHARACTERS)).is_some());
        assert!(pieces(&"<br>".repeat(MAX_PIECES)).is_some());
        assert!(pieces(&"<br>".repeat(MAX_PIECES + 1)).is_none());
        assert!(pieces(&"x</b>".repeat(MAX_PIECES + 1)).is_none());
        let hidden = |count| format!("<div hidden>{}", "<b>x</b>".repeat(count));
        assert!(pieces(&hidden(MAX_PIECES)).is_some());
        assert!(pieces(&hidden(MAX_HIDDEN_PIECES / 2)).is_none());
    }

    #[test]
    fn text_counts_only_where_it_is_shown() {
        let is_small = |before: &str| pieces(&format!("{before}{}", "x".repeat(2000))).is_some();
        for hiding in [
            "<div hidden><div></div><br>",
            "<p STYLE='color:red; DISPLAY : none !important'>",
            "<span style=visibility:hidden><p>a<p>b</p>",
            "<i class='a d-none'>",
            "<template>",
            "<details>",
            "<noscript>",
            "<style>@media print{b{top:0}} p{top:0} #a, .b{display:none}</style><i class=b>",
            "<style>#a{display:none}</style><i id=a>",
            "<style>/* a */ /* b */ .b{display:none}</style><i class=b>",
            "<style>DIV.b{display:none}</style><div class=b>",
        ] {
            assert!(is_small(hiding), "{hiding}");
        }
        for showing in [
            "<div hidden></div>",
            "<img hidden>",
            "<details open>",
            "<style>p.b, .a .b, .a.b, .ab{display:none}</style><div class=b>",
            "<svg hidden/>",
            "<body style='display:none'>",
            "<li hidden>a<li>",
            "<div><span hidden></div>",
            "<p aria-hidden=true title='hidden' class=hidden-xs style='overflow:hidden'>",
            "<style>@media print{.a{display:none} .b{display:none}}</style><i class='a b'>",
        ] {
            assert!(!is_small(showing), "{showing}");
        }
    }

    #[test]
    fn ends_on_a_page_cut_anywhere() {
        let page = "<!-- c --><title>t</title><style>s</style><script>j</script><p>x";
        for end in 0..page.len() {
            assert!(pieces(&page[..end]).is_some());
        }
    }
}
