//! Tunnels that belong to no request yet: those dialled ahead, and the rivals of slow dials.
//!
//! A queued request places an [`Order`], and one that needs a connection now makes a [`Claim`].
//! Either is demand on the stock of its identity and origin, and a stock never holds more than its
//! demand. The first tunnel that is ready goes to the first claim.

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
