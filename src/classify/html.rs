//! Just enough of HTML to tell what a page says from how it is built.

use memchr::{memchr, memmem};

/// A page with more visible text than this, in bytes that are not white space, is not a challenge.
const MOST_TEXT: usize = 1500;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// Inside a tag or a script.
    Markup,
    /// In the title.
    Title,
    /// In the visible text.
    Text,
}

/// The body from its first tag, if it starts with one.
pub(super) fn document(body: &[u8]) -> Option<&[u8]> {
    let body = body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body);
    Some(body.trim_ascii_start()).filter(|body| body.starts_with(b"<"))
}

/// Shows `visit` the pieces of a page, but for comments, styles and JSON data blocks.
///
/// Gives `false` as soon as the page has said too much.
pub(super) fn walk_if_terse<'a>(
    mut rest: &'a [u8],
    mut visit: impl FnMut(Place, &'a [u8]),
) -> bool {
    let (mut pieces, mut said) = (0, 0);
    let mut visit = |place, piece| {
        visit(place, piece);
        pieces += 1;
        pieces
    };
    while !rest.is_empty() {
        if !rest.starts_with(b"<") {
            let text = take(&mut rest, |rest| memchr(b'<', rest)).trim_ascii();
            for part in text.chunks(255) {
                let visible = part.iter().map(|byte| u8::from(*byte > b' '));
                said += usize::from(visible.sum::<u8>());
                if said > MOST_TEXT {
                    return false;
                }
            }
            if !text.is_empty() {
                visit(Place::Text, text);
            }
        }
        if rest.starts_with(b"<!--") {
            take(&mut rest, |rest| {
                memmem::find(rest, b"-->").map(|at| at + 3)
            });
            continue;
        }
        let tag = take(&mut rest, |rest| memchr(b'>', rest).map(|at| at + 1));
        let name = tag.get(1..).unwrap_or_default();
        let is = |start: &str| starts_with(name, start.as_bytes());
        // A real page can link to a vendor, allow its frames, or keep a solved challenge's token in
        // its own URL.
        if is("/")
            || is("a ")
            || is("link ")
            || is("meta property")
            || is("meta http-equiv=\"content-security")
        {
            continue;
        }
        // Challenges are small documents, though they can hold large scripts and images.
        if visit(Place::Markup, tag) > 1000 {
            return false;
        }
        if is("script") {
            let script = take(&mut rest, |rest| closing(rest, b"script"));
            if memmem::find(tag, b"json").is_none() {
                visit(Place::Markup, script);
            }
        } else if is("style") {
            take(&mut rest, |rest| closing(rest, b"style"));
        } else if is("title") {
            let title = take(&mut rest, |rest| memchr(b'<', rest));
            visit(Place::Title, title.trim_ascii());
        }
    }
    true
}

/// Splits off everything before `end`, or everything.
fn take<'a>(rest: &mut &'a [u8], end: impl FnOnce(&[u8]) -> Option<usize>) -> &'a [u8] {
    let (taken, left) = rest.split_at(end(rest).unwrap_or(rest.len()));
    *rest = left;
    taken
}

#[inline]
fn starts_with(text: &[u8], start: &[u8]) -> bool {
    text.get(..start.len())
        .is_some_and(|text| text.eq_ignore_ascii_case(start))
}

fn closing(text: &[u8], name: &[u8]) -> Option<usize> {
    memmem::find_iter(text, b"</").find(|at| starts_with(&text[at + 2..], name))
}
