//! The gateway: its address, the account's login and the password.

pub(crate) mod address;
pub(crate) mod login;
pub(crate) mod password;
