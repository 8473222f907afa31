//! Tracks which elements of a page a browser would not show.

use memchr::memmem;

use crate::util::html::{Tag, starts_with};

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

#[derive(Default)]
pub(super) struct Hidden<'a> {
    /// The names of the open elements, from the outermost hidden one inwards.
    open: Vec<&'a [u8]>,
    /// The selectors, such as `.puzzle` or `div#box`, that the page's own styles hide.
    selectors: Vec<&'a [u8]>,
}

impl<'a> Hidden<'a> {
    /// Whether text at this point is hidden.
    pub(super) fn is_inside(&self) -> bool {
        !self.open.is_empty()
    }

    /// Handles a start tag, and returns whether its element is hidden.
    pub(super) fn start(&mut self, tag: &Tag<'a>) -> bool {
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
    pub(super) fn end(&mut self, name: &[u8]) {
        let at = self
            .open
            .iter()
            .rposition(|it| it.eq_ignore_ascii_case(name));
        self.open.truncate(at.unwrap_or(0));
    }

    /// Notes the selectors that a style sheet hides, outside any `@media` block.
    pub(super) fn read_styles(&mut self, css: &'a [u8]) {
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
        if tag.is("template") || tag.is("noscript") {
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
