//! Text encodings and byte order marks (BOMs).

/// The BOM that some editors put at the start of a UTF-8 file.
pub(crate) const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

/// Whether `bytes` start with a UTF-16 BOM, in either byte order.
pub(crate) fn has_utf16_bom(bytes: &[u8]) -> bool {
    matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..])
}

/// Returns the text of a UTF-8 file, without its BOM.
///
/// The error names the line but does not quote it, since the file may hold a password.
pub(crate) fn decode(bytes: &[u8]) -> Result<&str, String> {
    // Without a BOM, UTF-16 shows as a zero byte in the first ASCII character.
    if has_utf16_bom(bytes) || matches!(bytes, [0, ..] | [_, 0, ..]) {
        return Err("the file is UTF-16; save it as UTF-8".to_owned());
    }
    match str::from_utf8(bytes) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}')),
        Err(error) => {
            let line = memchr::memchr_iter(b'\n', &bytes[..error.valid_up_to()]).count() + 1;
            Err(format!("line {line} is not UTF-8; save the file as UTF-8"))
        }
    }
}
