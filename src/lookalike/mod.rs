//! Finds block pages that no rule names. docs/block-pages.md says what users see.
//!
//! `ClassifyLayer` shows each page to its host's [`Memory`], and puts the [`Sighting`] in the response.
//! `IdentityRetryLayer` holds a doubted response, and sends what its [`Inquiry`] asks for.

mod comparison;
mod inquiry;
mod memory;
mod outline;

use std::sync::Arc;

use http::{Method, Request, Uri, header::ACCEPT_LANGUAGE};
use parking_lot::Mutex;

pub(crate) use self::{
    inquiry::{Answer, Inquiry, Question, Step},
    memory::{Likeness, Memory},
    outline::Outline,
};
use crate::{
    Bill, Lease,
    attempt::{Exit, Observers},
    gateway::{recent::Key, standing::Trial},
    util::{host::Host, secret::is_credential},
};

/// The rule of a verdict on a page that is known to be a block.
pub(crate) const RULE: &str = "lookalike";

/// What a request asked for.
#[derive(Clone)]
pub(crate) struct Asked {
    uri: Uri,
    /// Requests with the same key see the site as the same visitor. Only a GET has one.
    visitor: Option<Key>,
}

impl Asked {
    pub(crate) fn of<B>(request: &Request<B>) -> Self {
        let uri = request.uri();
        let personal = (request.headers().iter())
            .filter(|(name, value)| *name == ACCEPT_LANGUAGE || is_credential(name, value));
        let personal: Vec<_> = personal.collect();
        let lease = request.extensions().get::<Lease>();
        let visitor = Key::of((uri.scheme(), uri.authority(), personal, lease));
        Self {
            uri: uri.clone(),
            visitor: (request.method() == Method::GET).then_some(visitor),
        }
    }

    pub(crate) fn uri(&self) -> &Uri {
        &self.uri
    }
}

/// A page, and how it compared with its host's others. It is a response extension.
pub(crate) struct Sighting {
    pub(crate) host: Host,
    pub(crate) memory: Arc<Mutex<Memory>>,
    pub(crate) asked: Asked,
    pub(crate) outline: Outline,
    pub(crate) likeness: Likeness,
    pub(crate) exit: Exit,
    /// It is from a cheap tier whose pages have not been compared with the dearest's.
    pub(crate) needs_comparison: bool,
    /// The tier's trial lasts until that is done.
    pub(crate) _trial: Option<Trial>,
    pub(crate) bill: Option<Bill>,
    pub(crate) observers: Observers,
}
