//! One stored response. The [module docs](super) describe the format.

use std::{
    io::Read,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use flate2::{
    Compression,
    read::{GzDecoder, GzEncoder},
};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header, response::Parts};
use serde::{Deserialize, Serialize};
use tower_egress::{Bill, SessionId, Verdict, auth::is_credential};

use super::key::Key;

const VERSION: u8 = 1;
/// No entry is this long once it is unpacked, unless it is damaged.
const MAX_LENGTH: u64 = 16 << 20;

/// These describe one connection.
const HOP_BY_HOP: [HeaderName; 2] = [header::CONNECTION, header::TRANSFER_ENCODING];

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) status: StatusCode,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
    pub(super) origin: Origin,
}

/// How an entry was fetched.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Origin {
    pub(super) variant: Key,
    /// When the site last sent or confirmed it, in milliseconds since 1970.
    pub(super) checked_at: u64,
    pub(super) session: Option<u64>,
    pub(super) billed: u64,
    pub(super) cost: Option<f64>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    key: Key,
    status: u16,
    headers: Vec<(String, Bytes)>,
    body: Bytes,
    origin: Origin,
}

pub(super) fn now() -> u64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed();
    elapsed.map_or(0, |it| it.as_millis() as u64)
}

impl Entry {
    pub(super) fn new(head: &Parts, body: Bytes, variant: Key) -> Self {
        let kept = head
            .headers
            .iter()
            .filter(|(name, value)| !HOP_BY_HOP.contains(name) && !is_credential(name, value));
        let bill = head.extensions.get::<Bill>();
        Self {
            status: head.status,
            headers: kept
                .map(|(name, value)| (name.clone(), value.clone()))
                .collect(),
            body,
            origin: Origin {
                variant,
                checked_at: now(),
                session: head
                    .extensions
                    .get()
                    .and_then(Verdict::session)
                    .map(SessionId::to_u64),
                billed: bill.map_or(0, Bill::bytes),
                cost: bill.and_then(Bill::cost),
            },
        }
    }

    /// An entry from the future, after the clock was set back, is as old as can be.
    pub(super) fn age(&self) -> Duration {
        Duration::from_millis(
            now()
                .checked_sub(self.origin.checked_at)
                .unwrap_or(u64::MAX),
        )
    }

    pub(super) fn encode(&self, key: Key) -> Option<Vec<u8>> {
        let header = |(name, value): (&HeaderName, &HeaderValue)| {
            (name.to_string(), Bytes::copy_from_slice(value.as_bytes()))
        };
        let stored = Stored {
            key,
            status: self.status.as_u16(),
            headers: self.headers.iter().map(header).collect(),
            body: self.body.clone(),
            origin: self.origin,
        };
        let packed = rmp_serde::to_vec_named(&stored).ok()?;
        let mut bytes = vec![VERSION];
        GzEncoder::new(&packed[..], Compression::fast())
            .read_to_end(&mut bytes)
            .ok()?;
        Some(bytes)
    }

    /// Returns `None` for an entry that is damaged, or that belongs to another key.
    pub(super) fn decode(bytes: &[u8], key: Key) -> Option<Self> {
        let mut packed = Vec::new();
        // gzip checks its CRC at the end.
        let mut unpacked = GzDecoder::new(bytes.strip_prefix(&[VERSION])?).take(MAX_LENGTH);
        unpacked
            .read_to_end(&mut packed)
            .ok()
            .filter(|_| unpacked.limit() > 0)?;
        let stored = rmp_serde::from_slice::<Stored>(&packed)
            .ok()
            .filter(|it| it.key == key)?;
        let mut headers = HeaderMap::new();
        for (name, value) in stored.headers {
            let value = HeaderValue::from_maybe_shared(value).ok()?;
            headers
                .try_append(HeaderName::try_from(name).ok()?, value)
                .ok()?;
        }
        Some(Self {
            status: stored.status.try_into().ok()?,
            headers,
            body: stored.body,
            origin: stored.origin,
        })
    }
}
