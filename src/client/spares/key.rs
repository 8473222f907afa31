//! What makes two tunnels interchangeable.

use std::{any::TypeId, sync::Arc};

use http::HeaderValue;
use smol_str::{SmolStr, StrExt};

use crate::client::{connect::HTTPS_PORT, opener::Dial};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::client) struct Key {
    /// The account's address in memory. A stock keeps its account alive, so this is not reused.
    account: usize,
    /// It holds the place, the session's generation and the password.
    login: HeaderValue,
    host: SmolStr,
    port: u16,
    kind: TypeId,
}

impl Key {
    /// `kind` is the type of the connection.
    pub(in crate::client) fn new(dial: &Dial, kind: TypeId) -> Self {
        let host = dial.target.host().unwrap_or_default();
        Self {
            account: Arc::as_ptr(dial.pass.account()).addr(),
            login: dial.credentials.proxy_authorization().clone(),
            host: host.to_ascii_lowercase_smolstr(),
            port: dial.target.port_u16().unwrap_or(HTTPS_PORT),
            kind,
        }
    }

    /// Whether the two differ in nothing but their login.
    pub(super) fn has_same_origin(&self, other: &Self) -> bool {
        let origin = |key: &Self| (key.account, key.host.clone(), key.port, key.kind);
        origin(self) == origin(other)
    }
}
