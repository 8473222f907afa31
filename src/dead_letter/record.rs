//! The stored form of a letter, version 1. docs/dead-letters.md describes it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderName, HeaderValue, Request, header, request::Parts};
use serde::{Deserialize, Serialize};
use siphasher::sip128::SipHasher24;

use crate::{Error, Lease, Repeatable, util::time::FOREVER};

/// The format version that is written, and the only one that is read.
const VERSION: u32 = 1;

/// A header whose name contains one of these probably carries a credential.
const SENSITIVE_WORDS: [&str; 9] = [
    "auth", "cookie", "token", "secret", "password", "api-key", "apikey", "api_key", "session",
];

/// One line of a dead-letter file.
pub(crate) enum StoredLine {
    Letter(Box<Record>),
    Ack { key: String, count: u32 },
}

/// A parked request, with why and when it was parked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    v: u32,
    pub(super) key: String,
    #[serde(flatten)]
    request: StoredRequest,
    pub(super) kind: String,
    pub(super) error: String,
    pub(super) attempts: u32,
    pub(super) applied: bool,
    pub(super) count: u32,
    #[serde(with = "time")]
    pub(super) parked: SystemTime,
    #[serde(with = "time")]
    pub(super) due: SystemTime,
}

/// The request. The key is a hash of this.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct StoredRequest {
    method: String,
    url: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    headers: Vec<(String, StoredBytes)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    body: Option<StoredBytes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lease: Option<StoredLease>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    repeatable: bool,
}

/// Bytes, stored as text if they are UTF-8, so that the file can be searched.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
enum StoredBytes {
    Text(String),
    Binary { base64: String },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredLease {
    #[serde(skip_serializing_if = "Option::is_none")]
    session: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pool: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_uses: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    country: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    region: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    city: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    asn: Option<u32>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    strict: bool,
}

#[derive(Serialize, Deserialize)]
struct Ack {
    v: u32,
    ack: String,
    count: u32,
}

/// Marks a replayed request, so that it is parked again as the letter that it came from.
#[derive(Clone)]
pub(super) struct Replayed(String);

impl StoredLine {
    /// Only a letter that can be made into a request is accepted. No error quotes the line.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct CommonFields {
            v: u32,
            ack: Option<String>,
            count: u32,
        }
        let unreadable =
            |error: serde_json::Error| format!("it is not a letter (at column {})", error.column());
        let head: CommonFields = serde_json::from_slice(bytes).map_err(unreadable)?;
        if head.v != VERSION {
            return Err(format!(
                "it has format version {}, and this release reads {VERSION}",
                head.v
            ));
        }
        if let Some(key) = head.ack {
            return Ok(Self::Ack {
                key,
                count: head.count,
            });
        }
        let record: Record = serde_json::from_slice(bytes).map_err(unreadable)?;
        record.request()?;
        Ok(Self::Letter(Box::new(record)))
    }

    pub(crate) fn to_json(&self) -> Result<String, String> {
        match self {
            Self::Letter(record) => record.to_json(),
            Self::Ack { key, count } => json(&Ack {
                v: VERSION,
                ack: key.clone(),
                count: *count,
            }),
        }
    }
}

fn json(value: &impl Serialize) -> Result<String, String> {
    serde_json::to_string(value).map_err(|error| error.to_string())
}

impl Record {
    pub(super) fn new(
        (head, body): (&Parts, &[u8]),
        error: &Error,
        wait: Duration,
        keep_sensitive: bool,
    ) -> Result<Self, String> {
        let kept = |(name, value): &(&HeaderName, &HeaderValue)| {
            *name != header::PROXY_AUTHORIZATION && (keep_sensitive || !is_sensitive(name, value))
        };
        let mut headers: Vec<_> = head
            .headers
            .iter()
            .filter(kept)
            .map(|(name, value)| (name.to_string(), value.as_bytes().into()))
            .collect();
        headers.sort_by(|(a, _), (b, _): &(String, StoredBytes)| a.cmp(b));
        let request = StoredRequest {
            method: head.method.to_string(),
            url: head.uri.to_string(),
            headers,
            body: (!body.is_empty()).then(|| body.into()),
            lease: head.extensions.get::<Lease>().map(StoredLease::from),
            repeatable: head.extensions.get::<Repeatable>().is_some(),
        };
        let key = match head.extensions.get() {
            Some(Replayed(key)) => key.clone(),
            None => format!(
                "{:032x}",
                SipHasher24::new()
                    .hash(json(&request)?.as_bytes())
                    .as_u128()
            ),
        };
        let parked = SystemTime::now();
        Ok(Self {
            v: VERSION,
            key,
            request,
            kind: error.kind().to_string(),
            error: error.to_string(),
            attempts: error.attempts().len() as u32,
            applied: false,
            count: 1,
            parked,
            due: parked + wait.min(FOREVER),
        })
    }

    pub(super) fn to_json(&self) -> Result<String, String> {
        json(self)
    }

    pub(super) fn request(&self) -> Result<Request<Vec<u8>>, String> {
        let StoredRequest {
            method,
            url,
            headers,
            body,
            lease,
            repeatable,
        } = &self.request;
        let mut request = Request::builder()
            .method(&**method)
            .uri(url)
            .extension(Replayed(self.key.clone()));
        for (name, value) in headers {
            request = request.header(name, value.decode()?);
        }
        if let Some(lease) = lease {
            request = request.extension(Lease::from(lease));
        }
        if *repeatable {
            request = request.extension(Repeatable);
        }
        let body = body.as_ref().map(StoredBytes::decode).transpose()?;
        request
            .body(body.unwrap_or_default())
            .map_err(|error| format!("its request is unusable: {error}"))
    }
}

fn is_sensitive(name: &HeaderName, value: &HeaderValue) -> bool {
    value.is_sensitive()
        || SENSITIVE_WORDS
            .iter()
            .any(|word| name.as_str().contains(word))
}

impl From<&[u8]> for StoredBytes {
    fn from(bytes: &[u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self::Text(text.to_owned()),
            Err(_) => Self::Binary {
                base64: STANDARD.encode(bytes),
            },
        }
    }
}

impl StoredBytes {
    fn decode(&self) -> Result<Vec<u8>, String> {
        match self {
            Self::Text(text) => Ok(text.clone().into_bytes()),
            Self::Binary { base64 } => STANDARD
                .decode(base64)
                .map_err(|_| "it has bad base64".to_owned()),
        }
    }
}

impl From<&Lease> for StoredLease {
    fn from(lease: &Lease) -> Self {
        // Round up, so that a ttl under a second does not become zero.
        let whole_seconds = |ttl: Duration| {
            if ttl.subsec_nanos() == 0 {
                ttl.as_secs()
            } else {
                ttl.as_secs().saturating_add(1)
            }
        };
        Self {
            session: lease.get_session().map(str::to_owned),
            pool: lease.get_pool().map(str::to_owned),
            max_uses: lease.get_max_uses(),
            ttl: lease.get_ttl().map(whole_seconds),
            country: lease.get_country().map(str::to_owned),
            region: lease.get_region().map(str::to_owned),
            city: lease.get_city().map(str::to_owned),
            asn: lease.get_asn(),
            strict: lease.is_strict(),
        }
    }
}

impl From<&StoredLease> for Lease {
    fn from(stored: &StoredLease) -> Self {
        let mut lease = match &stored.session {
            Some(session) => Self::sticky(session),
            None => Self::rotating(),
        };
        if let Some(pool) = &stored.pool {
            lease = lease.pool(pool);
        }
        if let Some(count) = stored.max_uses {
            lease = lease.max_uses(count);
        }
        if let Some(ttl) = stored.ttl {
            lease = lease.ttl(Duration::from_secs(ttl));
        }
        if let Some(country) = &stored.country {
            lease = lease.country(country);
        }
        if let Some(region) = &stored.region {
            lease = lease.region(region);
        }
        if let Some(city) = &stored.city {
            lease = lease.city(city);
        }
        if let Some(asn) = stored.asn {
            lease = lease.asn(asn);
        }
        lease.strict(stored.strict)
    }
}

/// RFC 3339 in UTC, to the millisecond.
mod time {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use super::{SystemTime, UNIX_EPOCH};

    pub(super) fn serialize<S: Serializer>(
        time: &SystemTime,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_rfc3339_millis(UNIX_EPOCH.max(*time)))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<SystemTime, D::Error> {
        humantime::parse_rfc3339_weak(&String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
