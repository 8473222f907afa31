//! Adapters for tower-http's layers.

pub(crate) mod encoding;
#[cfg(feature = "tower-http")]
pub mod redirect;
#[cfg(feature = "tower-http")]
pub mod trace;
