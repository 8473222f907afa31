//! Reduces a page to what is compared: its visible words, and its size.

use std::{
    collections::HashSet,
    hash::{DefaultHasher, Hasher},
};

use http::Uri;
use memchr::memmem;
use percent_encoding::percent_decode_str;

use crate::util::{
    html::{Token, Tokens},
    text::visible_characters,
};

/// A page with more characters of text than this is not thin.
pub(super) const THIN_TEXT: usize = 1500;

/// Words with digits are hashed into this many buckets, by their position.
const BUCKETS: usize = 32;
/// A notice can have a case number, a time and an address.
const MOST_DIFFERENT_NUMBERS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(super) struct Fingerprint {
    words: u64,
    numbers: [u8; BUCKETS],
}

impl Fingerprint {
    /// Whether both pages have the same words, but for a few with digits.
    pub(super) fn matches(&self, other: &Self) -> bool {
        let pairs = self.numbers.iter().zip(other.numbers);
        let different = pairs.filter(|(ours, theirs)| **ours != *theirs);
        self.words == other.words && different.count() <= MOST_DIFFERENT_NUMBERS
    }
}

pub(crate) struct Outline {
    pub(super) fingerprint: Fingerprint,
    /// The characters of its text, and the bytes of all of it.
    pub(super) characters: usize,
    pub(super) size: usize,
    /// The hash of each of its words.
    pub(super) vocabulary: HashSet<u64>,
}

impl Outline {
    /// Whether it has little text, and less than half of the other's.
    pub(super) fn is_thin_beside(&self, other: &Self) -> bool {
        self.characters <= THIN_TEXT && 2 * self.characters < other.characters
    }

    /// The outline of a JSON document, whose words are its names and values.
    pub(crate) fn of_json(document: &[u8], uri: &Uri) -> Self {
        let as_space = |byte: &u8| {
            if byte.is_ascii_punctuation() {
                b' '
            } else {
                *byte
            }
        };
        Self::of(
            &document.iter().map(as_space).collect::<Vec<_>>(),
            uri,
            true,
        )
    }
    /// Words that quote `uri`, the page's own, are left out. The vocabulary stays empty unless it is
    /// asked for.
    pub(crate) fn of(page: &[u8], uri: &Uri, with_vocabulary: bool) -> Self {
        let quotes = Quotes::of(uri);
        let mut words = DefaultHasher::new();
        let mut numbers = [0; BUCKETS];
        let mut number_count = 0;
        let mut characters = 0;
        let mut vocabulary = HashSet::new();
        for word in visible_words(page) {
            characters += visible_characters(word);
            if quotes.has(word) {
                continue;
            }
            if with_vocabulary {
                vocabulary.insert(hash_of(word, 0));
            }
            // In a script with no spaces, a number is a part of a longer word.
            for part in word.chunk_by(|one, next| one.is_ascii() == next.is_ascii()) {
                if part.iter().any(u8::is_ascii_digit) {
                    numbers[number_count % BUCKETS] ^= hash_of(part, number_count) as u8;
                    number_count += 1;
                } else {
                    words.write(part);
                }
            }
        }
        let words = words.finish();
        Self {
            fingerprint: Fingerprint { words, numbers },
            characters,
            size: page.len(),
            vocabulary,
        }
    }
}

/// How a page can name its own URL.
struct Quotes {
    /// The path, as it is and decoded.
    paths: Vec<Vec<u8>>,
    /// Its last segment, and each value in the query.
    names: Vec<Vec<u8>>,
}

impl Quotes {
    fn of(uri: &Uri) -> Self {
        let decode = |text: &str| percent_decode_str(text).collect::<Vec<u8>>();
        let path = Some(uri.path()).filter(|path| *path != "/");
        let values = uri.query().into_iter().flat_map(|it| it.split('&'));
        let values = values.filter_map(|pair| pair.rsplit('=').next());
        let names = values.chain(uri.path().rsplit('/').find(|it| !it.is_empty()));
        // A wiki shows a page's name with its namespace, and without.
        let names = names.flat_map(|name| [name, name.rsplit(':').next().unwrap_or(name)]);
        Self {
            paths: path
                .into_iter()
                .flat_map(|it| [it.into(), decode(it)])
                .collect(),
            names: names.map(decode).filter(|name| !name.is_empty()).collect(),
        }
    }

    fn has(&self, word: &[u8]) -> bool {
        let is_text = |byte: &u8| !byte.is_ascii_punctuation();
        let start = word.iter().position(is_text).unwrap_or(0);
        let end = word.iter().rposition(is_text).map_or(0, |last| last + 1);
        self.names
            .iter()
            .any(|name| name.eq_ignore_ascii_case(&word[start..end]))
            || self
                .paths
                .iter()
                .any(|path| memmem::find(word, path).is_some())
    }
}

fn visible_words(page: &[u8]) -> impl Iterator<Item = &[u8]> {
    let texts = (Tokens { rest: page }).filter_map(|token| match token {
        Token::Text(text) => Some(text),
        Token::Start(tag) => tag.is("title").then_some(tag.content),
        Token::End(_) => None,
    });
    let words = texts.flat_map(|text| text.split(u8::is_ascii_whitespace));
    words.filter(|word| !word.is_empty())
}

fn hash_of(word: &[u8], salt: usize) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write_usize(salt);
    hasher.write(word);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::Outline;

    fn are_alike(page: impl Fn(u32) -> String) -> bool {
        let [one, other] =
            [1, 2].map(|it| Outline::of(page(it).as_bytes(), &Default::default(), false));
        one.fingerprint.matches(&other.fingerprint)
    }

    #[test]
    fn a_few_numbers_may_differ_wherever_they_are() {
        let prices: String = (0..50).map(|price| format!("<li>${price}")).collect();
        assert!(are_alike(|case| format!("{prices}<p>Case {case}a")));
        assert!(are_alike(|case| format!("<p>编号{case}。")));
        assert!(!are_alike(|price| format!("<td>{price}").repeat(20)));
        assert!(!are_alike(|it| format!(
            "<p>{}9元",
            "茶".repeat(it as usize)
        )));
    }

    #[test]
    fn scripts_and_the_pages_own_path_are_left_out() {
        let outline = |path: &str, quoted| {
            let page = format!("<script>{quoted}</script><p>No access to {quoted}.");
            Outline::of(page.as_bytes(), &path.parse().unwrap(), false).fingerprint
        };
        assert!(outline("/tea", "/tea").matches(&outline("/caf%C3%A9", "/café")));
        assert!(outline("/?id=shop:tea", "[Tea]").matches(&outline("/a/milk/", "milk")));
        assert!(!outline("/tea", "/tea").matches(&outline("/tea", "/milk")));
    }
}
