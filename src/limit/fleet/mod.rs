//! A host's gate on Redis, and its pace controller shared by a fleet.

mod grant;
mod pace;
#[cfg(all(test, feature = "redis"))]
mod parity;
mod scripts;
mod witness;

pub(super) use self::{
    grant::{Answer, Grant, ask},
    witness::Witness,
};
