//! How many header lines the ready-made clients accept. docs/sites.md gives users the same number.

/// hyper sets aside 64 bytes for each of these, for every HTTP/1 response.
pub(super) const MAX_HEADER_LINES: usize = 4000;
