//! How strictly hyper reads a response's head. docs/sites.md gives users the same lines.

#[cfg(feature = "rustls")]
use hyper_util::client::legacy::Builder;

/// curl and Chrome accept about 300 KB. The rest is room for HTTP/2, which counts 32 extra bytes
/// per line.
#[cfg(feature = "rustls")]
const MAX_HEAD_SIZE: u32 = 400 << 10;

/// hyper sets aside 64 bytes for each of these, for every HTTP/1 response.
pub(super) const MAX_HEADER_LINES: usize = 4000;

/// Configures hyper to skip malformed lines, join folded ones, and accept heads as long as browsers
/// do.
#[cfg(feature = "rustls")]
pub(super) fn read_leniently(builder: &mut Builder) {
    builder
        .http1_allow_spaces_after_header_name_in_responses(true)
        .http1_allow_obsolete_multiline_headers_in_responses(true)
        .http1_ignore_invalid_headers_in_responses(true)
        .http1_max_headers(MAX_HEADER_LINES)
        .http1_max_buf_size(MAX_HEAD_SIZE as usize)
        .http2_max_header_list_size(MAX_HEAD_SIZE);
}
