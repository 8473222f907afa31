//! Decodes text files, as editors save them.

use std::borrow::Cow;

/// The byte order mark (BOM) that some editors put at the start of a UTF-8 file.
pub(crate) const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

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
