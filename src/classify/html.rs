//! Just enough HTML parsing to separate a page's visible text from its markup.

use memchr::{memchr, memmem};

use crate::util::text::UTF8_BOM;

/// A page with more visible text than this, in bytes that are not whitespace, is not a challenge.
const MAX_VISIBLE_BYTES: usize = 1500;

/// Nor is a page with more tags and texts than this. Its size in bytes says little, because a
/// challenge can hold large scripts and images.
const MAX_PIECES: usize = 1000;

/// Text is counted this many bytes at a time, so that a long text is not read to its end.
const COUNTING_CHUNK: usize = 256;

/// The starts of tags that are not visited. A real page can link to a vendor, allow its frames, or
/// keep a solved challenge's token in its own URL.
const IGNORED_TAGS: [&str; 5] = [
    "/",
    "a ",
    "link ",
    "meta property",
    "meta http-equiv=\"content-security",
];

/// Where in a page a piece of it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// Inside a tag or a script.
    Markup,
    /// In the title.
    Title,
    /// In the visible text.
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
pub(super) fn walk_small_page<'a>(
    mut rest: &'a [u8],
    mut visit: impl FnMut(Place, &'a [u8]),
) -> bool {
    let mut pieces = 0;
    let mut visible_bytes = 0;
    while !rest.is_empty() {
        if !rest.starts_with(b"<") {
            let text = take(&mut rest, |rest| memchr(b'<', rest)).trim_ascii();
            for chunk in text.chunks(COUNTING_CHUNK) {
                visible_bytes += chunk.iter().filter(|byte| **byte > b' ').count();
                if visible_bytes > MAX_VISIBLE_BYTES {
                    return false;
                }
            }
            if !text.is_empty() {
                visit(Place::Text, text);
                pieces += 1;
            }
        }
        if rest.starts_with(b"<!--") {
            take(&mut rest, |rest| {
                memmem::find(rest, b"-->").map(|at| at + "-->".len())
            });
            continue;
        }
        let tag = take(&mut rest, |rest| memchr(b'>', rest).map(|at| at + 1));
        let name = tag.get(1..).unwrap_or_default();
        let is = |start: &str| starts_with(name, start.as_bytes());
        if IGNORED_TAGS.into_iter().any(is) {
            continue;
        }
        visit(Place::Markup, tag);
        pieces += 1;
        if pieces > MAX_PIECES {
            return false;
        }
        if is("script") {
            let script = take(&mut rest, |rest| find_closing_tag(rest, b"script"));
            if memmem::find(tag, b"json").is_none() {
                visit(Place::Markup, script);
                pieces += 1;
            }
        } else if is("style") {
            take(&mut rest, |rest| find_closing_tag(rest, b"style"));
        } else if is("title") {
            let title = take(&mut rest, |rest| memchr(b'<', rest));
            visit(Place::Title, title.trim_ascii());
            pieces += 1;
        }
    }
    true
}

/// Splits off everything before the index that `end` finds, or everything if it finds none.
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

fn find_closing_tag(text: &[u8], name: &[u8]) -> Option<usize> {
    memmem::find_iter(text, b"</").find(|at| starts_with(&text[at + "</".len()..], name))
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
            (Markup, "<TITLE>"),
            (Title, "Wait"),
            (Markup, "<script>"),
            (Markup, "a<b"),
            (Text, "Hello"),
        ];
        assert_eq!(
            pieces("<TITLE> Wait </TITLE><script>a<b</SCRIPT> Hello "),
            Some(expected)
        );
    }

    #[test]
    fn skips_comments_links_styles_and_json() {
        let page = "<!-- <b> --><a href=x></a><style>p{}</style><script type=json>1</script>";
        assert_eq!(
            pieces(page),
            Some(vec![(Markup, "<style>"), (Markup, "<script type=json>")])
        );
    }

    #[test]
    fn stops_at_too_much_text_or_too_many_tags() {
        assert!(pieces(&"x ".repeat(MAX_VISIBLE_BYTES)).is_some());
        assert!(pieces(&"x ".repeat(MAX_VISIBLE_BYTES + 1)).is_none());
        assert!(pieces(&"<br>".repeat(MAX_PIECES)).is_some());
        assert!(pieces(&"<br>".repeat(MAX_PIECES + 1)).is_none());
    }

    #[test]
    fn ends_on_a_page_cut_anywhere() {
        let page = "<!-- c --><title>t</title><style>s</style><script>j</script><p>x";
        for end in 0..page.len() {
            assert!(pieces(&page[..end]).is_some());
        }
    }
}
