//! Asks for compressed responses, and decodes them as sites really send them.
//!
//! ```
//! use tower::ServiceBuilder;
//! use tower_egress::{ClassifyLayer, DecodeLayer};
//!
//! let layers = ServiceBuilder::new()
//!     .layer(ClassifyLayer::new())
//!     .layer(DecodeLayer::new());
//! ```
//!
//! It takes the place of tower-http's `DecompressionLayer`, and has the same codecs: gzip, deflate,
//! brotli and zstd. It also reads:
//!
//! - every member of a gzip body, where tower-http stops after the first;
//! - `deflate` with no zlib wrapper, and gzip or zlib under each other's name;
//! - up to three codings on top of each other, those of `Transfer-Encoding` included;
//! - a complete stream that lacks its checksum, or has stray bytes after it;
//! - a complete stream whose connection ends with no TLS close_notify.
//!
//! A stream that is incomplete or fails its checksum is an error of the body, with the kind
//! [`InvalidData`](std::io::ErrorKind::InvalidData). So is a compression that this layer lacks,
//! such as `compress`, unless the request's own `Accept-Encoding` asked for it. A name that is no
//! compression, such as `utf-8`, is ignored. A 206 is passed on as it is.
//!
//! A body is decoded only as fast as it is read, 32 KiB at a time, however far it inflates.
//!
//! At most 64 KiB of stray bytes are ignored. `chunked` before another transfer coding is unreadable.

mod body;
mod coding;
mod decoder;
mod service;
mod stream;

pub use self::{
    body::ResponseBody,
    service::{Decode, DecodeLayer, ResponseFuture},
};
