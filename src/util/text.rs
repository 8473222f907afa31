//! Text as people write it: files that editors save, and the names of places.

use std::{borrow::Cow, ops::RangeInclusive};

use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};

/// The byte order mark (BOM) that some editors put at the start of a UTF-8 file.
pub(crate) const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

/// Unicode's spacing modifier letters, such as the ʻokina. They count as alphabetic, but are
/// written as apostrophes.
const MODIFIER_LETTERS: RangeInclusive<char> = '\u{2b0}'..='\u{2ff}';

/// Returns the text of a file in UTF-8, or in UTF-16 with a BOM.
///
/// The error names the line but does not quote it, since the file may hold a password.
pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let is_bad = |c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER);
    match text.split('\n').position(|line| line.contains(is_bad)) {
        Some(index) => Err(format!(
            "line {} is not UTF-8; save the file as UTF-8",
            index + 1
        )),
        None => Ok(text),
    }
}

/// Converts a place name to lower-case ASCII words joined by `_`.
///
/// A letter with no ASCII form is an error: dropping it would ask for some other place.
pub(crate) fn slug(field: &str, name: &str) -> Result<String, String> {
    let is_letter = |c: char| c.is_alphanumeric() && !MODIFIER_LETTERS.contains(&c);
    let unaccented: String = name.nfd().filter(|c| !is_combining_mark(*c)).collect();
    let words: Vec<_> = unaccented
        .split(|c| !is_letter(c))
        .filter(|word| !word.is_empty())
        .collect();
    let slug = words.join("_").to_ascii_lowercase();
    if slug.is_empty() || !slug.is_ascii() {
        return Err(format!(
            "{field} {name:?} has no ASCII form: write it as the gateway lists it"
        ));
    }
    Ok(slug)
}

/// How many characters of UTF-8 text are not whitespace.
pub(crate) fn visible_characters(text: &[u8]) -> usize {
    let starts_one = |byte: &&u8| matches!(byte, b'!'..0x80 | 0xc0..);
    text.iter().filter(starts_one).count()
}
