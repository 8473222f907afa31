//! The codings that a response names.

use std::{fmt, io};

use http::{HeaderMap, HeaderValue, header::CONTENT_ENCODING};

use crate::util::framing::{check_transfer_coding, codings, names_no_coding};

/// A proxy that compresses again makes two, and its transfer coding three. Each takes memory.
const MAX_DEPTH: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Coding {
    Gzip,
    Deflate,
    Brotli,
    Zstd,
}

impl Coding {
    const ALL: [Self; 4] = [Self::Gzip, Self::Deflate, Self::Brotli, Self::Zstd];

    fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
            Self::Brotli => "br",
            Self::Zstd => "zstd",
        }
    }

    fn named(name: &[u8]) -> Option<Self> {
        let is_named = |coding: &Self| coding.name().as_bytes() == name;
        Self::ALL.into_iter().find(is_named)
    }
}

impl fmt::Display for Coding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Whether the response has a coding that the caller asked for, and must undo by itself.
pub(super) fn is_left_to_caller(headers: &HeaderMap, accepted: &HeaderValue) -> bool {
    let is_accepted = |name: &[u8]| {
        let mut words = accepted.as_bytes().split(|byte| b",;".contains(byte));
        words.any(|word| word.trim_ascii().eq_ignore_ascii_case(name))
    };
    codings(headers, CONTENT_ENCODING)
        .any(|name| Coding::named(name).is_none() && is_accepted(name))
}

/// Returns the codings of a normalized head, in the order in which they are undone.
pub(super) fn to_undo(headers: &HeaderMap) -> io::Result<Vec<Coding>> {
    check_transfer_coding(headers).map_err(invalid)?;
    let mut found = Vec::new();
    for name in codings(headers, CONTENT_ENCODING) {
        if let Some(coding) = Coding::named(name) {
            found.push(coding);
            continue;
        }
        let name = String::from_utf8_lossy(name).to_ascii_lowercase();
        if !names_no_coding(&name) {
            return Err(invalid(format!("its coding {name:?} is not supported")));
        }
        tracing::debug!(target: "tower_egress", name, "ignoring a Content-Encoding that is none");
    }
    if found.len() > MAX_DEPTH {
        let count = found.len();
        let why = format!("it has {count} codings, and at most {MAX_DEPTH} are decoded");
        return Err(invalid(why));
    }
    found.reverse();
    Ok(found)
}

/// The error for a body that arrived, and cannot be decoded.
pub(super) fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}
