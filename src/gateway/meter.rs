//! Charges an attempt's bytes to its request and to the account.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use http::{HeaderMap, header::CONTENT_LENGTH};

use super::account::Account;
use crate::{
    Bill,
    attempt::{Exit, Observer, Observers},
};

/// The `: ` and the line break of a header line.
const HEADER_PUNCTUATION: usize = 4;

/// CONNECT and a TLS handshake, both ways. Certificate chains make it 6 to 8 KB.
const HANDSHAKE_SIZE: u64 = 7000;

#[derive(Clone)]
pub(crate) struct Meter {
    pub(crate) account: Arc<Account>,
    pub(crate) bill: Bill,
    /// The attempt's other observers. They are told if its bytes reach the cap.
    pub(crate) observers: Observers,
}

impl Observer for Meter {
    fn on_bytes(&self, count: u64) {
        let cost = self.account.cost_of(count);
        self.bill.add(count, cost);
        if let Some(tier) = &self.account.tier {
            self.observers.on_tier_bytes(tier, count);
        }
        let spend = &self.account.spend;
        let was_spent = spend.is_spent();
        spend.add(count);
        if !was_spent && spend.is_spent() {
            self.observers.on_gateway(&self.account.status());
        }
    }
}

/// A response extension: the `Content-Length` of an encoded body, saved because decoding removes
/// the header.
#[derive(Clone, Copy)]
pub(crate) struct EncodedLength(pub(crate) u64);

/// A response extension: how many bytes a decoder has read from the wire so far. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct EncodedBytes(Arc<AtomicU64>);

impl EncodedBytes {
    #[cfg(feature = "decode")]
    pub(crate) fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

pub(crate) fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

/// The estimated bytes of connection set-up, for a transport that does not count bytes.
///
/// A rotating `https://` request needs a tunnel of its own. A session shares one among many.
pub(crate) fn setup_size(is_plain: bool, exit: &Exit) -> u64 {
    if is_plain || exit.session().is_some() {
        return 0;
    }
    HANDSHAKE_SIZE
}

/// The bytes that these headers take in HTTP/1.
pub(crate) fn head_size(headers: &HeaderMap) -> u64 {
    let lines = headers.iter();
    let sizes = lines.map(|(name, value)| name.as_str().len() + value.len() + HEADER_PUNCTUATION);
    sizes.sum::<usize>() as u64
}
