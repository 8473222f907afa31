//! Adapters for tower-http and reqwest-middleware.

pub(crate) mod encoding;
#[cfg(feature = "reqwest-middleware")]
pub mod middleware;

#[cfg(feature = "tower-http")]
pub mod trace;
