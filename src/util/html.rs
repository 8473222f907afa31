//! Just enough of an HTML tokenizer to find tags, their attributes and the text between them.

use memchr::{memchr, memmem};

pub(crate) enum Token<'a> {
    Text(&'a [u8]),
    Start(Tag<'a>),
    /// An end tag's name.
    End(&'a [u8]),
}

/// A start tag.
pub(crate) struct Tag<'a> {
    /// All of it, from `<` to `>`.
    pub(crate) source: &'a [u8],
    pub(crate) name: &'a [u8],
    /// What a `script`, `style` or `title` holds, which is not HTML.
    pub(crate) content: &'a [u8],
}

/// The tokens of a page. Comments are skipped.
pub(crate) struct Tokens<'a> {
    pub(crate) rest: &'a [u8],
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let rest = &mut self.rest;
        loop {
            match *rest {
                [] => return None,
                [b'<', b'!', b'-', b'-', ..] => take(rest, find_comment_end),
                [b'<', b'/', after @ ..] => {
                    let name = name_at(after);
                    *rest = &after[name.len()..];
                    take(rest, find_tag_end);
                    return Some(Token::End(name));
                }
                [b'<', after @ ..] => return Some(Token::Start(take_tag(rest, name_at(after)))),
                _ => return Some(Token::Text(take(rest, |it| memchr(b'<', it)))),
            };
        }
    }
}

/// Splits off a start tag with this name, and its content if that is not HTML.
fn take_tag<'a>(rest: &mut &'a [u8], name: &'a [u8]) -> Tag<'a> {
    let after_name = "<".len() + name.len();
    let find_end = |tag: &[u8]| Some(after_name + find_tag_end(&tag[after_name..])?);
    let mut tag = Tag {
        source: take(rest, find_end),
        name,
        content: &[],
    };
    if tag.is("script") || tag.is("style") {
        tag.content = take(rest, |it| find_end_tag(it, name));
    } else if tag.is("title") {
        tag.content = take(rest, |it| memchr(b'<', it));
    }
    tag
}

impl<'a> Tag<'a> {
    pub(crate) fn is(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name.as_bytes())
    }

    /// Each attribute's name, and its value without quotes.
    pub(crate) fn attributes(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        let mut rest = &self.source[1 + self.name.len()..];
        std::iter::from_fn(move || {
            take(&mut rest, |it| it.iter().position(|byte| !ends_name(*byte)));
            if rest.is_empty() {
                return None;
            }
            let is_end = |byte: &u8| ends_name(*byte) || *byte == b'=';
            let name = take(&mut rest, |it| it.iter().position(is_end));
            Some((name, take_value(&mut rest, b">").unwrap_or_default()))
        })
    }

    pub(crate) fn attribute(&self, wanted: &str) -> Option<&'a [u8]> {
        let is_wanted = |(name, _): &(&[u8], _)| name.eq_ignore_ascii_case(wanted.as_bytes());
        self.attributes().find(is_wanted).map(|(_, value)| value)
    }
}

/// Splits off `= value`, if that is next. Without quotes, it ends at whitespace or one of `ends`.
pub(crate) fn take_value<'a>(rest: &mut &'a [u8], ends: &[u8]) -> Option<&'a [u8]> {
    *rest = rest.trim_ascii_start().strip_prefix(b"=")?;
    *rest = rest.trim_ascii_start();
    if let [quote @ (b'"' | b'\''), after @ ..] = *rest {
        *rest = after;
        let value = take(rest, |it| memchr(*quote, it));
        *rest = rest.get(1..).unwrap_or_default();
        return Some(value);
    }
    let is_end = |byte: &u8| byte.is_ascii_whitespace() || ends.contains(byte);
    Some(take(rest, |it| it.iter().position(is_end)))
}

pub(crate) fn starts_with(text: &[u8], start: &[u8]) -> bool {
    text.get(..start.len())
        .is_some_and(|text| text.eq_ignore_ascii_case(start))
}

/// Splits off everything before the index that `end` finds, or everything if it finds none.
fn take<'a>(rest: &mut &'a [u8], end: impl FnOnce(&[u8]) -> Option<usize>) -> &'a [u8] {
    let (taken, left) = rest.split_at(end(rest).unwrap_or(rest.len()));
    *rest = left;
    taken
}

fn ends_name(byte: u8) -> bool {
    byte <= b' ' || byte == b'/' || byte == b'>'
}

fn name_at(mut text: &[u8]) -> &[u8] {
    take(&mut text, |it| it.iter().position(|byte| ends_name(*byte)))
}

/// The index just past the next `>`.
fn find_tag_end(text: &[u8]) -> Option<usize> {
    memchr(b'>', text).map(|at| at + 1)
}

fn find_comment_end(text: &[u8]) -> Option<usize> {
    memmem::find(text, b"-->").map(|at| at + "-->".len())
}

fn find_end_tag(text: &[u8], name: &[u8]) -> Option<usize> {
    memmem::find_iter(text, b"</").find(|at| starts_with(&text[at + "</".len()..], name))
}

#[cfg(test)]
mod tests {
    use super::{Token, Tokens};

    #[test]
    fn attributes_have_any_quotes_or_none() {
        let rest = br#"<P a = "1 2"b='"' c=/x hidden = ></p>"#;
        let Some(Token::Start(tag)) = (Tokens { rest }).next() else {
            panic!("no start tag");
        };
        let text = |bytes| str::from_utf8(bytes).unwrap();
        let found: Vec<_> = tag.attributes().map(|(n, v)| (text(n), text(v))).collect();
        assert_eq!(
            found,
            [("a", "1 2"), ("b", "\""), ("c", "/x"), ("hidden", "")]
        );
        assert!(tag.is("p"));
    }
}
