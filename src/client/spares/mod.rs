//! Tunnels that belong to no request yet: those dialled ahead, and *rivals*, the second dials that
//! race slow ones.
//!
//! A queued request places an [`Order`], and one that needs a connection now makes a [`Claim`].
//! Both count as demand on the *stock* of tunnels for that identity and origin, and a stock never
//! holds more than its demand. The first tunnel that is ready goes to the first claim.

mod budget;
mod claim;
mod key;
mod order;
mod racing;
mod ready;
mod stock;
mod store;
mod times;

pub(super) use self::{
    claim::Claim,
    key::Key,
    order::{Order, Orders},
    ready::Ready,
    store::{Options, Recipe, Spares},
};
