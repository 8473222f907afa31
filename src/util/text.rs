//! Text files as people save them.

/// The text of a UTF-8 file without its BOM. The error names the line, and quotes nothing.
pub(crate) fn decode(bytes: &[u8]) -> Result<&str, String> {
    if matches!(
        bytes,
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..]
    ) {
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
